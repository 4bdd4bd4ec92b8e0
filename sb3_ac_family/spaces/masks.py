"""Action masks, in sb3-contrib's layouts: an entry for each option, with the groups of options side by side."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ac_family.maths.arrays import Array, like, namespace, on_host
from sb3_ac_family.spaces.structure import Path, given_at, leaves_of, name_of, original_of, parts_of

MASK_PART = "action_mask"


def option_counts(space: spaces.Space) -> list[int]:
    """A Discrete space has one group of options, a MultiDiscrete one for each choice, and a bit the options 0 and 1."""
    if parts := parts_of(original_of(space)):
        return [count for part in parts.values() for count in option_counts(part)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * spaces.flatdim(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return []


def mask_part(observation_space: spaces.Space) -> str | None:
    """The key of the observations' part that is the action mask, or what the keys of its own parts begin with."""
    keys = (f"/{key}/".partition(f"/{MASK_PART}/") for key in parts_of(observation_space))
    names = {(before + found).strip("/") for before, found, _ in keys if found}
    if len(names) > 1:
        raise ValueError(f"The observations have several masks, {sorted(names)}. Keep one, or use_action_mask=False.")
    return next(iter(names), None)


class MaskLayout:
    """The groups of options of an action space. A Box among its parts has none."""

    def __init__(self, space: spaces.Space) -> None:
        if not (sizes := option_counts(space)):
            raise ValueError(f"Action masks need Discrete, MultiDiscrete or MultiBinary actions, not {space}")
        self.space, self.width = original_of(space), sum(sizes)
        self._members = np.eye(len(sizes), dtype=np.float32).repeat(sizes, axis=0)
        leaves = leaves_of(self.space).items()
        self._parts = {path: MaskLayout(leaf) for path, leaf in leaves if path and option_counts(leaf)}

    def rows(self, masks: Any, n_rows: int) -> Array:
        """Masks in any usual form as booleans, with a row for each observation."""
        if self._parts and isinstance(masks, dict | tuple):
            return self._of_parts({path: given_at(masks, path) for path in self._parts}, n_rows)
        if isinstance(masks, tuple) and all(getattr(part, "ndim", 0) == 2 for part in masks):  # A batch for each group.
            masks = namespace(masks[0]).concatenate(masks, axis=1)
        if not hasattr(masks, "dtype") or masks.dtype == object:
            masks = _flat(masks)
        if (size := math.prod(masks.shape)) != n_rows * self.width:
            raise ValueError(
                f"An action mask for {self.space} needs {self.width} entries for each observation, got "
                f"{size / n_rows:g}. To ignore an env's masks, pass use_action_mask=False."
            )
        return masks.reshape(n_rows, self.width) != 0

    def _of_parts(self, given: dict[Path, Any], n_rows: int) -> Array:
        """A part that has no mask allows everything."""
        rows = {path: self._parts[path].rows(own, n_rows) for path, own in given.items() if own is not None}
        if not rows:
            raise ValueError(f"The action mask has none of the parts {list(map(name_of, self._parts))} of the actions.")
        xp = namespace(first := next(iter(rows.values())))
        allowed = xp.ones_like(first[:, :1])
        free = {path: xp.broadcast_to(allowed, (n_rows, part.width)) for path, part in self._parts.items()}
        return xp.concatenate(list((free | rows).values()), axis=1)

    def in_observations(self, observations: dict[str, Any], name: str) -> Array | None:
        """The masks in the part `name` of flat observations, which may be one or a batch. None if it is missing."""
        if name in observations:
            return self._of_part(observations[name], name)
        if not (inner := [part for key, part in observations.items() if key.startswith(name + "/")]):
            return None
        if not self._parts:  # Gymnasium's mask of a MultiDiscrete space has a part for each choice.
            return self._of_part(namespace(inner[0]).concatenate(inner, axis=-1), name)
        given = {path: part.in_observations(observations, name_of((name, *path))) for path, part in self._parts.items()}
        return self._of_parts(given, next((rows.shape[0] for rows in given.values() if rows is not None), 1))

    def _of_part(self, masks: Any, name: str) -> Array:
        masks = masks if hasattr(masks, "dtype") else np.asarray(masks)
        if isinstance(masks, np.ndarray) and masks.dtype.kind == "f" and (masks * (masks - 1)).any():
            raise ValueError(
                f"The observation's part {name!r} is the action mask, and must hold only 0 and 1. Leave it out of "
                "VecNormalize's norm_obs_keys, or pass use_action_mask=False if it is no mask."
            )
        is_batch = masks.ndim > 1 and math.prod(masks.shape[1:]) == self.width
        return self.rows(masks, masks.shape[0] if is_batch else 1)

    def from_each(self, masks: Sequence[Any]) -> np.ndarray:
        """The same from one mask for each env. None allows everything."""
        if len(masks) == 1 and masks[0] is not None:
            return self.rows(masks[0], 1)
        masks = [np.ones(self.width, bool) if mask is None else mask for mask in masks]
        return self.rows([self.rows(mask, 1) for mask in masks] if self._parts else masks, len(masks))

    def require_options(self, masks: Array, place: Callable[[int], str]) -> None:
        """Refuse a row that leaves no action. `place` says where a row comes from."""
        if isinstance(masks, np.ndarray) and self._members.shape[1] == len(masks) == 1 and np.count_nonzero(masks):
            return  # The usual case, which comes at every step.
        numbers = masks if isinstance(masks, np.ndarray) else masks.float()
        if not (counts := numbers @ like(self._members, numbers)).all():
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
