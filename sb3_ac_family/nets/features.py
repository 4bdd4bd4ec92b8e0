"""Feature extractors without parameters, and their NumPy forms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ac_family import checks
from sb3_ac_family.maths.arrays import Array, like, precise
from sb3_ac_family.memory import require_memory

Features = Callable[[Any], np.ndarray]
"""From a batch of observations to a contiguous float32 matrix."""
MAX_FEATURES = 1_000_000


class FixedBasis(BaseFeaturesExtractor, ABC):
    """Fixed functions of a Box observation, which is first mapped from [low, high] to [0, 1] and clipped."""

    def __init__(self, observation_space: spaces.Space, count: Callable[[int], int], low: Any, high: Any) -> None:
        name = type(self).__name__
        if not isinstance(observation_space, spaces.Box):
            raise ValueError(f"{name} takes Box observations, not {observation_space}")
        self.low, high = (
            np.broadcast_to(own if given is None else given, observation_space.shape).astype(np.float64).ravel()
            for given, own in ((low, observation_space.low), (high, observation_space.high))
        )
        self.span = high - self.low
        # Some envs write the largest float32 where they mean no bound.
        if not np.all((self.span > 0) & (self.span < 1e30)):
            raise ValueError(
                f"{name} needs finite bounds with low < high, got {self.low} and {high}. "
                "Give low= and high= in features_extractor_kwargs."
            )
        if (n_features := count(self.low.size)) > MAX_FEATURES:
            raise ValueError(
                f"{name} would have {n_features:,} features in {self.low.size} dimensions, and the limit is "
                f"{MAX_FEATURES:,}. Use a coarser basis or a network."
            )
        super().__init__(observation_space, n_features)

    @abstractmethod
    def expand(self, unit: Array) -> Array:
        """The features of points in the unit cube."""

    def features(self, observations: np.ndarray) -> np.ndarray:
        # In float32, as SB3 hands them to `forward`, so that both ways put a point on a border in the same tile.
        unit = (observations.reshape(len(observations), -1).astype(np.float32, copy=False) - self.low) / self.span
        return self.expand(np.minimum(np.maximum(unit, 0.0), 1.0))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        points = precise(observations.detach().flatten(1))
        return self.expand(((points - like(self.low, points)) / like(self.span, points)).clamp(0, 1))


class TileCoding(FixedBasis):
    """Overlapping grids, in each of which one tile is on (Sutton and Barto, section 9.5.4).

    Args:
        n_tilings: Number of grids. Each is shifted from the last by (1, 3, 5, ...) / `n_tilings` of a tile.
        n_tiles: Tiles across the range of each dimension.
        low: Lower bounds, if not the space's.
        high: Upper bounds, if not the space's.
    """

    def __init__(
        self, observation_space: spaces.Space, n_tilings: int = 8, n_tiles: int = 8, low: Any = None, high: Any = None
    ) -> None:
        n_tilings, n_tiles = checks.positive_int("n_tilings", n_tilings), checks.positive_int("n_tiles", n_tiles)
        # A shifted grid needs one more tile to cover the range.
        super().__init__(observation_space, lambda size: n_tilings * (n_tiles + 1) ** size, low, high)
        dimensions, tilings = np.arange(self.low.size), np.arange(n_tilings)
        self.n_tiles = n_tiles
        self.shifts = np.outer(tilings, 2 * dimensions + 1) % n_tilings / n_tilings
        self.strides = (n_tiles + 1) ** dimensions
        self.first_tiles = tilings * (self.features_dim // n_tilings)

    def expand(self, unit: Array) -> Array:
        if isinstance(unit, th.Tensor):
            cells = (unit[:, None] * self.n_tiles + like(self.shifts, unit)).long()
            tiles = (cells * like(self.strides, unit)).sum(2) + like(self.first_tiles, unit)
            return unit.new_zeros((unit.shape[0], self.features_dim), dtype=th.float32).scatter(1, tiles, 1.0)
        cells = (unit[:, None] * self.n_tiles + self.shifts).astype(np.int64)
        features = np.zeros((len(unit), self.features_dim), np.float32)
        features[np.arange(len(unit))[:, None], cells @ self.strides + self.first_tiles] = 1
        return features


class FourierBasis(FixedBasis):
    """cos(π c·x) for every vector c of whole numbers from 0 to `order` (Sutton and Barto, section 9.5.2).

    Args:
        order: Highest frequency in each dimension.
        low: Lower bounds, if not the space's.
        high: Upper bounds, if not the space's.
    """

    def __init__(self, observation_space: spaces.Space, order: int = 3, low: Any = None, high: Any = None) -> None:
        order = checks.positive_int("order", order)
        super().__init__(observation_space, lambda size: (order + 1) ** size, low, high)
        # A contiguous copy, since torch warns when it exports a transposed constant.
        self.frequencies = np.pi * np.array(list(product(range(order + 1), repeat=self.low.size))).T.copy()

    def expand(self, unit: Array) -> Array:
        if isinstance(unit, th.Tensor):
            return (unit @ like(self.frequencies, unit)).float().cos()
        return np.cos(unit @ self.frequencies).astype(np.float32, order="C")


def require_room_to_learn(policy: nn.Module, bytes_per_weight: int) -> None:
    """Refuse layers on a basis whose gradients, optimiser state and chunks of features would not fit in memory."""
    if widths := [module.features_dim for module in policy.modules() if isinstance(module, FixedBasis)]:
        n_weights = sum(parameter.numel() for parameter in policy.parameters())
        require_memory(
            bytes_per_weight * n_weights + min(2**30, 2**14 * max(widths)),
            f"To learn {n_weights:,} weights on {max(widths):,} features",
            "Use a coarser basis, or net_arch=[] for a linear function of it.",
        )
