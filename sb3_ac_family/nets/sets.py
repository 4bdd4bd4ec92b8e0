"""Sets of entities: one small network on each, and a pooling that no order and no padding can change.

This is the form of Deep Sets (Zaheer et al., 2017).
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ac_family.nets.grids import CombinedWithGrids
from sb3_ac_family.spaces.flat import PRESENT, sets_of


class EntitySet(BaseFeaturesExtractor):
    """Its features are the mean and the maximum of the network's outputs, and log(1 + count). With none, all are 0."""

    def __init__(self, rows: Any, width: int) -> None:
        super().__init__(rows, 2 * width + 1)
        self.layers = nn.Sequential(nn.Linear(rows.shape[1], width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())

    def forward(self, rows: th.Tensor, present: th.Tensor) -> th.Tensor:
        outputs, count = self.layers(rows) * present[:, :, None], present.sum(1, keepdim=True)
        return th.cat([outputs.sum(1) / count.clamp(min=1), outputs.amax(1), count.log1p()], dim=1)


class CombinedWithSets(CombinedWithGrids):
    """SB3's `CombinedExtractor`, with an `EntitySet` for each Sequence.

    Args:
        entity_width: Of both layers of the network that each entity passes through.
    """

    def __init__(self, observation_space: spaces.Dict, entity_width: int = 32, **options: Any) -> None:
        sets = {key: EntitySet(observation_space[key], entity_width) for key in sets_of(observation_space)}
        flat = [
            (key, spaces.Box(0, 1, (sets[key].features_dim,)) if key in sets else part)
            for key, part in observation_space.items()
            if key in sets or key.removesuffix(PRESENT) not in sets
        ]
        super().__init__(spaces.Dict(flat), **options)
        self._observation_space, self._sets = observation_space, list(sets)
        self.extractors.update(sets)

    def forward(self, observations: Any) -> th.Tensor:
        features = [
            part(observations[key], observations[key + PRESENT]) if key in self._sets else part(observations[key])
            for key, part in self.extractors.items()
        ]
        return th.cat(features, dim=1)


class Pooling:
    """`EntitySet`'s pooling in NumPy, and its derivatives. `outputs` has a row for each entity, set after set."""

    def __init__(self, outputs: np.ndarray, counts: np.ndarray) -> None:
        self._outputs, self._counts, self._filled = outputs, counts, counts.nonzero()[0]
        self._firsts = (counts.cumsum() - counts)[self._filled]
        self._maxima = self.sums(outputs, np.maximum)

    def sums(self, rows: np.ndarray, function: np.ufunc = np.add) -> np.ndarray:
        """Over each set's entities."""
        sums = np.zeros((len(self._counts), rows.shape[1]), np.float32)
        sums[self._filled] = function.reduceat(rows, self._firsts)
        return sums

    def features(self) -> np.ndarray:
        counts = self._counts[:, None]
        return np.concatenate([self.sums(self._outputs) / counts.clip(1), self._maxima, np.log1p(counts)], axis=1)

    @cached_property
    def _slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the mean and of the maximum, in each output. As in torch, equal outputs share the maximum's."""
        wins = (self._outputs == self._maxima.repeat(self._counts, axis=0)).astype(np.float32)
        of_mean = 1 / self._counts.astype(np.float32).repeat(self._counts)[:, None]
        return of_mean, wins / self.sums(wins).repeat(self._counts, axis=0)

    def tangent(self, change: np.ndarray) -> np.ndarray:
        """The features' change, but for the count's, from that of the outputs."""
        return np.concatenate([self.sums(change * slope) for slope in self._slopes], axis=1)

    def gradient(self, u: np.ndarray) -> np.ndarray:
        """At the outputs, from that at the features."""
        (of_mean, of_maximum), u, width = self._slopes, u.repeat(self._counts, axis=0), self._outputs.shape[1]
        return u[:, :width] * of_mean + u[:, width : 2 * width] * of_maximum
