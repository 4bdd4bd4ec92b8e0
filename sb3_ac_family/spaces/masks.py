"""Action masks, in sb3-contrib's layouts: an entry for each option, with the groups of options side by side."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ac_family.maths.arrays import Array, like, namespace, on_host

MASKABLE = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class MaskLayout:
    """A Discrete space has one group of options, a MultiDiscrete one for each choice, and a bit the options 0 and 1."""

    def __init__(self, space: spaces.Space) -> None:
        if not isinstance(space, MASKABLE):
            raise ValueError(f"Action masks need Discrete, MultiDiscrete or MultiBinary actions, not {space}")
        if isinstance(space, spaces.MultiBinary):
            sizes = np.full(spaces.flatdim(space), 2)
        else:
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.space, self.width = space, int(sizes.sum())
        self._members = np.eye(len(sizes), dtype=np.float32).repeat(sizes, axis=0)

    def rows(self, masks: Any, n_rows: int) -> Array:
        """Masks in any usual form as booleans, with a row for each observation."""
        if isinstance(masks, tuple) and all(getattr(part, "ndim", 0) == 2 for part in masks):  # A batch for each group.
            masks = namespace(masks[0]).concatenate(masks, axis=1)
        if not hasattr(masks, "dtype") or masks.dtype == object:
            masks = _flat(masks)
        if (size := np.prod(masks.shape) if masks.ndim != 1 else len(masks)) != n_rows * self.width:
            raise ValueError(
                f"An action mask for {self.space} needs {self.width} entries for each observation, got "
                f"{size / n_rows:g}. To ignore an env's masks, pass use_action_mask=False."
            )
        return masks.reshape(n_rows, self.width) != 0

    def from_each(self, masks: Sequence[Any]) -> np.ndarray:
        """The same from one mask for each env. None allows everything."""
        if len(masks) == 1 and masks[0] is not None:
            return self.rows(masks[0], 1)
        return self.rows([np.ones(self.width, bool) if mask is None else mask for mask in masks], len(masks))

    def require_options(self, masks: Array, place: Callable[[int], str]) -> None:
        """Refuse a row that leaves no action. `place` says where a row comes from."""
        xp = namespace(masks)
        counts = (masks if xp is np else masks.float()) @ like(self._members, masks if xp is np else masks.float())
        if xp.count_nonzero(counts) < len(masks) * self._members.shape[1]:
            row = int(np.flatnonzero((on_host(counts) == 0).any(axis=1))[0])
            raise ValueError(f"The action mask allows no action {place(row)}.")


def _flat(masks: Any) -> np.ndarray:
    """Gymnasium gives the mask of a MultiDiscrete space as a tuple of arrays, which may differ in length."""
    try:
        if (array := np.asarray(masks)).dtype != object:
            return array
    except ValueError:
        pass
    return np.concatenate([_flat(part).ravel() for part in masks])
