"""From a policy's choices to an env's actions.

A choice is flat. Discrete choices count from zero, and those for a Box are on a scale of −1 to 1.
"""

import math

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ac_family.maths.arrays import Array, like, namespace, normal_cdf, normal_quantile
from sb3_ac_family.maths.distributions import Bernoulli, Categorical, Distribution, Gaussian

FIRST_LOG_STD = -0.5
"""A new Gaussian policy's log standard deviation, on the scale of its choices."""


class ActionCodec:
    """Translates batches of choices for one action space.

    A Box of whole numbers is cut into bins that a new policy's Gaussian hits equally often. Without `even_bins` it is
    scaled and truncated, which is what the weights in format 1 files of such tasks were learned for.
    """

    choice_space: spaces.Space
    distribution: Distribution
    """The family from which an actor draws its choices."""

    def __init__(self, space: spaces.Space, even_bins: bool = True) -> None:
        self.space, self._batch_shape = space, (-1, *(space.shape or ()))
        self.is_box = isinstance(space, spaces.Box)
        self.has_bins = self.is_box and even_bins and not np.issubdtype(space.dtype, np.floating)
        # Rows of one, because NumPy is quickest on arrays of the same shape.
        self.start = np.reshape(getattr(space, "start", 0), (1, -1)).astype(np.int64)
        self._moves = bool(self.start.any())
        if isinstance(space, spaces.Box):
            precision = np.result_type(space.dtype, np.float32)
            self.low, self.high = (bound.reshape(1, -1).astype(precision) for bound in (space.low, space.high))
            self.centre = self.low / 2 + self.high / 2
            self.radius = np.where(self.high > self.low, self.high / 2 - self.low / 2, 1).astype(precision)
            self._moves = bool(self.centre.any() or (self.radius != 1).any())
            bound = self.bin_edges(self.high + 0.5).max() if self.has_bins else 1.0
            self.choice_space = spaces.Box(-1, 1, (self.low.size,), np.float32)
            self.distribution = Gaussian(self.low.size, max(float(bound), 1.0))
        elif isinstance(space, spaces.Discrete):
            self.choice_space, self.distribution = spaces.Discrete(space.n), Categorical([int(space.n)])
        elif isinstance(space, spaces.MultiDiscrete):
            self.choice_space = spaces.MultiDiscrete(space.nvec.ravel())
            self.distribution = Categorical(space.nvec.ravel().tolist())
        else:
            size = spaces.flatdim(space)
            self.choice_space, self.distribution = spaces.MultiBinary(size), Bernoulli(size)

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

    def bin_edges(self, actions: Array) -> Array:
        """The choice at which the bin of each whole action begins, which is −∞ for the lowest."""
        low, high = like(self.low, actions), like(self.high, actions)
        return math.exp(FIRST_LOG_STD) * normal_quantile(((actions - low) / (high - low + 1)).clip(0, 1))
