"""What a policy with networks knows of action masks when `predict` is given none."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.spaces.masks import MaskLayout

MOST_ENTRIES = 2**20


class SeenMasks:
    """The mask of each observation, for as long as the observations are few and each has always had the same.

    `table` has a row of zeros for an observation that was never met, and no rows once that no longer holds.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.layout = MaskLayout(action_space)
        self.table = np.zeros((0, self.layout.width), bool)
        with suppress(ValueError):  # The observations are not finite.
            self._index = ObservationIndex(observation_space)
            if self._index.size * self.layout.width <= MOST_ENTRIES:
                self.table = np.zeros((self._index.size, self.layout.width), bool)

    def add(self, observations: Any, masks: np.ndarray) -> None:
        if len(self.table):
            cells = self._index.cells(observations)
            before = self.table[cells]
            self.table[cells] = masks
            if (self.table[cells] != masks).any() or ((before != masks).any(axis=1) & before.any(axis=1)).any():
                self.table = self.table[:0]

    def recall(self, observations: Any, count: int) -> np.ndarray:
        masks = self.table[self._index.cells(observations)] if len(self.table) else np.zeros((count, self.layout.width))
        unknown = ~masks.any(axis=1, keepdims=True)
        if unknown.any():
            warnings.warn(
                "This model was trained with action masks and is acting without them, so it may choose a forbidden "
                "action. Pass action_masks= to predict, or evaluate on sb3_ac_family.with_masks(env).",
                stacklevel=5,
            )
        return (masks != 0) | unknown

    def as_tensor(self) -> th.Tensor:
        return th.tensor(self.table, dtype=th.float32)
