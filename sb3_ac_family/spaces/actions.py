"""From a policy's choices to an env's actions.

A choice is flat. Discrete choices count from zero, and those for a Box are on a scale of −1 to 1.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ac_family.maths.arrays import Array, like, namespace, normal_cdf, normal_quantile
from sb3_ac_family.maths.distributions import Bernoulli, Categorical, Distribution, Gaussian
from sb3_ac_family.spaces.masks import MaskLayout, option_counts
from sb3_ac_family.spaces.structure import Path, leaves_of

FIRST_LOG_STD = -0.5
"""A new Gaussian policy's log standard deviation, on the scale of its choices."""
NO_BOUND, FAR = 1e30, 1e4
"""Some envs write the largest float32 where they mean no bound. On the scale of choices, `FAR` stands for none."""


class ActionCodec:
    """Translates batches of choices for one action space.

    Where a Box lacks a bound, the scale is that of the env, and the first mean is 0 or lies 1 from the other bound.
    A Box of whole numbers is cut into bins that a new policy's Gaussian hits equally often. Without `even_bins` it is
    scaled and truncated, which is what the weights in format 1 files of such tasks were learned for.
    """

    choice_space: spaces.Space
    distribution: Distribution
    """The family from which an actor draws its choices."""

    def __init__(self, space: spaces.Space, even_bins: bool = True) -> None:
        self.space, self._batch_shape = space, (-1, *(space.shape or ()))
        self.is_box = isinstance(space, spaces.Box)
        self.has_bins = even_bins and is_bounded(space) and not np.issubdtype(space.dtype, np.floating)
        # Rows of one, because NumPy is quickest on arrays of the same shape.
        self.start = np.reshape(getattr(space, "start", 0), (1, -1)).astype(np.int64)
        self._moves = bool(self.start.any())
        if isinstance(space, spaces.Box):
            self._scale_to(space)
        elif isinstance(space, spaces.Discrete):
            self.choice_space, self.distribution = spaces.Discrete(space.n), Categorical([int(space.n)])
        elif isinstance(space, spaces.MultiDiscrete):
            self.choice_space = spaces.MultiDiscrete(space.nvec.ravel())
            self.distribution = Categorical(space.nvec.ravel().tolist())
        else:
            size = spaces.flatdim(space)
            self.choice_space, self.distribution = spaces.MultiBinary(size), Bernoulli(size)

    @cached_property
    def mask_layout(self) -> MaskLayout:
        """It raises unless the actions have options."""
        return MaskLayout(self.space)

    @property
    def policy_space(self) -> Any:
        """That of the actions which SB3's methods of a policy, such as `forward`, give and take."""
        return self.space

    @property
    def parts(self) -> dict[Path, "ActionCodec"]:
        """The codec of each innermost part of the actions."""
        return {(): self}

    def _scale_to(self, space: spaces.Box) -> None:
        precision = np.result_type(space.dtype, np.float32)
        self.low, self.high = (bound.reshape(1, -1).astype(precision) for bound in (space.low, space.high))
        has_low, has_high = (own.reshape(1, -1) for own in _has_bounds(space))
        low = np.where(has_low, self.low, np.where(has_high, self.high - 2, -1))
        high = np.where(has_high, self.high, low + 2)
        self.centre, self.radius = low / 2 + high / 2, np.where(high > low, high / 2 - low / 2, 1).astype(precision)
        self._moves = bool(self.centre.any() or (self.radius != 1).any())
        bound = max(float(self.bin_edges(self.high + 0.5).max()), 1.0) if self.has_bins else 1.0
        self.choice_space = spaces.Box(-1, 1, (low.size,), np.float32)
        self.distribution = Gaussian(low.size, bound, np.where(has_low, -bound, -FAR), np.where(has_high, bound, FAR))

    def choice_masks(self, masks: Array) -> Array:
        """What the env's action masks allow of the choices."""
        return masks

    def unclipped(self, choices: Array) -> Array:
        """Choices in the env's units, still flat, and free to lie outside a Box of floats."""
        if self.has_bins:
            low, high = like(self.low, choices), like(self.high, choices)
            xp, quantiles = namespace(choices), normal_cdf(choices / math.exp(FIRST_LOG_STD))
            return xp.minimum(low + xp.floor(quantiles * (high - low + 1)), high)
        if not self._moves:
            return choices
        if self.is_box:
            return like(self.centre, choices) + like(self.radius, choices) * choices
        return choices + like(self.start[0], choices)

    def decode(self, choices: Array) -> Array:
        """What the env executes, as a new array."""
        actions = self.unclipped(choices) if self._moves or self.has_bins else choices
        if not isinstance(actions, np.ndarray):
            dtype = getattr(th, np.dtype(self.space.dtype).name)
            if self.is_box:
                actions = actions.double() if dtype is th.float64 else actions
                actions = actions.clamp(like(self.low, actions), like(self.high, actions))
            return actions.reshape(self._batch_shape).to(dtype, copy=True)
        if self.is_box:  # Clipped in the env's units, where rounding cannot carry an action past a bound.
            actions = np.minimum(np.maximum(actions, self.low), self.high)
        return actions.reshape(self._batch_shape).astype(self.space.dtype)

    def encode(self, actions: Any) -> np.ndarray:
        """The choices that a batch of the env's actions stand for. Nothing is checked or clipped."""
        flat = np.asarray(actions, float).reshape(len(actions), -1)
        if self.has_bins:
            return self.bin_edges(flat + 0.5)
        return (flat - self.centre) / self.radius if self.is_box else flat - self.start

    def clipped(self, choices: np.ndarray) -> np.ndarray:
        if not (real := self.distribution.real):
            return choices
        return np.hstack([choices[:, : -len(real.low)], real.executed(choices[:, -len(real.low) :])])

    def misfits(self, choices: np.ndarray) -> np.ndarray:
        """The rows that stand for no action of the space."""
        options = choices[:, : len(counts := option_counts(self.space))]
        is_no_option = (options != np.rint(options)) | (options < 0) | (options >= counts)
        return is_no_option.any(axis=1) | (np.abs(choices - self.clipped(choices)) > 1e-3).any(axis=1)

    def takes_forbidden(self, choices: np.ndarray, forbidden: np.ndarray) -> Array:
        if not forbidden.size:
            return np.zeros(len(choices), bool)
        firsts = np.cumsum([0, *option_counts(self.space)[:-1]])
        return np.take_along_axis(forbidden, choices[:, : len(firsts)].astype(int) + firsts, axis=1).any(axis=1)

    def bin_edges(self, actions: Array) -> Array:
        """The choice at which the bin of each whole action begins, which is −∞ for the lowest."""
        low, high = like(self.low, actions), like(self.high, actions)
        return math.exp(FIRST_LOG_STD) * normal_quantile(((actions - low) / (high - low + 1)).clip(0, 1))


def n_real_actions(space: spaces.Space | None) -> int:
    boxes = (part for part in leaves_of(space).values() if isinstance(part, spaces.Box))
    return sum(box.low.size for box in boxes if np.issubdtype(box.dtype, np.floating))


def is_bounded(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and bool(np.all(_has_bounds(space)))


def _has_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    low, high = (np.asarray(bound, np.float64) for bound in (space.low, space.high))
    return space.bounded_below & (low > -NO_BOUND), space.bounded_above & (high < NO_BOUND)
