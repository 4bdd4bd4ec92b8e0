"""What a policy knows of action masks when `predict` is given none."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ac_family.maths.arrays import to_numpy
from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.spaces.masks import MaskLayout

MOST_ENTRIES = 2**20
REMEDY = "Pass action_masks= to predict, or evaluate on sb3_ac_family.with_masks(env)."


class SeenMasks:
    """The mask of each observation, and whether it has had several.

    `table` has a row of zeros for an observation that was never met, and no rows if the observations are too many.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, most: int = MOST_ENTRIES) -> None:
        width, size = MaskLayout(action_space).width, 0
        with suppress(ValueError):  # The observations are not finite.
            self.index = ObservationIndex(observation_space)
            size = self.index.size if self.index.size * width <= most else 0
        self.table, self.varies = np.zeros((size, width), bool), np.zeros(size, bool)

    def add(self, cells: np.ndarray, masks: np.ndarray) -> None:
        before = self.table.take(cells, axis=0)
        # A table comes here at every step, mostly with nothing new.
        if before.tobytes() == masks.tobytes() or np.count_nonzero(self.varies.take(cells)) == len(cells):
            return
        self.table[cells] = masks
        # An observation may also differ from itself within the batch, of which the table keeps one row.
        differs = (before != masks) & before.any(axis=1, keepdims=True) | (self.table.take(cells, axis=0) != masks)
        self.varies[cells[differs.any(axis=1)]] = True

    def recall(self, observations: Any, count: int) -> np.ndarray:
        """The masks seen at these observations. Where there is none, everything is allowed."""
        masks = np.zeros((count, self.table.shape[1]), bool)
        if len(self.table):
            masks = self.table[cells := self.index.cells(observations)]
            if len(varying := cells[self.varies[cells]]):
                raise ValueError(
                    f"The observation {next(self.index.each(varying[:1]))!r} has had different action masks in "
                    f"training, so the model cannot tell which actions are allowed now. {REMEDY}"
                )
        unknown = ~masks.any(axis=1, keepdims=True)
        # If one observation has had several masks, the others may have had only one by chance.
        if unknown.any() or self.varies.any():
            warnings.warn(
                "This model was trained with action masks and is acting without them, so it may choose a forbidden "
                f"action. {REMEDY}",
                stacklevel=5,
            )
        return masks | unknown

    def as_tensor(self) -> th.Tensor:
        """The table, with 2 in place of 1 where the mask varies."""
        return th.from_numpy(self.table * (1 + self.varies[:, None].astype(np.float32)))

    def restore(self, tensor: th.Tensor) -> None:
        self.table, self.varies = to_numpy(tensor) != 0, to_numpy((tensor > 1).any(dim=1))
