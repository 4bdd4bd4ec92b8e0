"""Numbering the observations of a finite space."""

import math
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ac_family.spaces.flat import in_form_of
from sb3_ac_family.spaces.structure import leaves_of, nested, original_of


class ObservationIndex:
    """Maps observations to the cells of a table, which has one axis for each number in an observation.

    A cell is a position in the flattened table. Tuples and Dicts are read depth first, in the space's own order.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._parts = list(leaves_of(space).values())
        self._layout = nested(space, repeat(None))
        sizes, starts = zip(*map(_axes, self._parts), strict=True)
        self.shape = tuple(int(size) for size in np.concatenate(sizes))
        self.size = math.prod(self.shape)
        self._starts = np.concatenate(starts).astype(np.int64)
        self._splits = np.cumsum([len(part) for part in sizes])[:-1]
        self._is_plain = isinstance(space, spaces.Discrete) and space.start == 0

    def cells(self, observations: Any) -> np.ndarray:
        """The cell of each observation in a batch, as a flat array. A single observation gives an array of one."""
        try:
            if self._is_plain and isinstance(observations, np.ndarray) and observations.dtype.kind == "i":
                # Each observation is its own cell, so this call only checks the bounds.
                return np.ravel_multi_index((observations.ravel(),), self.shape)
            values = _split(self._layout, in_form_of(self.space, observations))
            blocks = [_rows(value, part.shape or ()) for value, part in zip(values, self._parts, strict=True)]
            numbers = np.concatenate(blocks, axis=1)  # Raises if the parts hold different numbers of observations.
            return np.ravel_multi_index(tuple((numbers - self._starts).T), self.shape)
        except (ValueError, TypeError, LookupError):
            raise self._refusal(observations) from None

    def is_batch(self, observation: Any) -> bool:
        """Whether `observation` has a leading batch axis."""
        try:
            return np.ndim(_split(self._layout, in_form_of(self.space, observation))[0]) > len(
                self._parts[0].shape or ()
            )
        except (ValueError, TypeError, LookupError):
            raise self._refusal(observation) from None

    def batch(self, cells: np.ndarray) -> Any:
        """The observations of these cells, laid out as a `VecEnv` returns them."""
        if self._is_plain:
            return cells.astype(self.space.dtype)
        numbers = np.stack(np.unravel_index(cells, self.shape), axis=1) + self._starts
        arrays = (
            columns.reshape(len(cells), *(part.shape or ())).astype(part.dtype)
            for columns, part in zip(np.split(numbers, self._splits, axis=1), self._parts, strict=True)
        )
        return nested(self.space, arrays)

    def each(self, cells: np.ndarray) -> Iterator[Any]:
        """The observations of these cells one by one, as a single env returns them."""
        columns = [
            values.tolist() if isinstance(part, spaces.Discrete) else map(np.asarray, values)
            for values, part in zip(_split(self._layout, self.batch(cells)), self._parts, strict=True)
        ]
        return (nested(original_of(self.space), iter(values)) for values in zip(*columns, strict=True))

    def _refusal(self, observation: Any) -> ValueError:
        return ValueError(f"The observation {observation!r} is not in the space {self.space}.")


def _split(layout: Any, whole: Any) -> list[Any]:
    """The innermost parts of an observation or a batch that is nested as `layout` is."""
    if layout is None:
        return [whole]
    if len(whole) != len(layout):
        raise ValueError("wrong number of parts")
    parts = []
    for key, inner in layout.items() if isinstance(layout, dict) else enumerate(layout):
        parts += _split(inner, whole[key])
    return parts


def _axes(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The number of values and the lowest value of each number in an observation."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n]), np.array([space.start])
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel(), space.start.ravel()
    if isinstance(space, spaces.MultiBinary):
        return np.full(math.prod(space.shape), 2), np.zeros(math.prod(space.shape), dtype=int)
    raise ValueError(
        f"A table cannot be indexed by the observation space {space}. It needs Discrete, MultiDiscrete or MultiBinary "
        "observations, or a Tuple or Dict of these. For a Box, wrap the env in "
        "gymnasium.wrappers.DiscretizeObservation(env, bins=10)."
    )


def _rows(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """One part's integers, with a row for each observation. Any axes before `shape` are batch axes."""
    array = np.asarray(value)
    if shape and array.shape[-len(shape) :] != shape:
        raise ValueError("wrong shape")
    if array.dtype.kind not in "ib":
        if not np.all((np.abs(array) < np.float64(2**63)) & (array == np.floor(array))):
            raise ValueError("not whole numbers that fit in int64")
        array = array.astype(np.int64)
    return array.reshape(-1, math.prod(shape))
