"""Observations that bring their action masks along.

A loop that was written without masks, such as SB3's `evaluate_policy`, hands `predict` nothing but the observations.
A copy of the batch has its masks too. A part of it, or anything computed from it, is plain and has none.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

ReadMasks = Callable[[], np.ndarray | None]


class WithMasks:
    read_masks: ReadMasks | None = None

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        return attach_masks(copy.copy(plain(self)), self.read_masks)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return attach_masks(copy.deepcopy(plain(self)), self.read_masks)

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = plain(self)
        return values.__reduce_ex__(protocol) if isinstance(values, np.ndarray) else (type(values), (values,))


class ArrayWithMasks(WithMasks, np.ndarray):  # type: ignore[misc]
    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array


class DictWithMasks(WithMasks, dict): ...


class TupleWithMasks(WithMasks, tuple): ...


def attach_masks(observations: Any, read_masks: ReadMasks | None) -> Any:
    if isinstance(observations, dict | tuple):
        observations = (DictWithMasks if isinstance(observations, dict) else TupleWithMasks)(observations)
    else:
        observations = np.asarray(observations).view(ArrayWithMasks)
    observations.read_masks = read_masks
    return observations


def attached_masks(observations: Any) -> np.ndarray | None:
    return observations.read_masks() if isinstance(observations, WithMasks) and observations.read_masks else None


def plain(observations: Any) -> Any:
    if not isinstance(observations, WithMasks):
        return observations
    if isinstance(observations, dict | tuple):
        return dict(observations) if isinstance(observations, dict) else tuple(observations)
    return np.asarray(observations)
