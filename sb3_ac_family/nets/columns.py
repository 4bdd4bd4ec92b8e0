"""The default extractors by the kernels: the observations' parts side by side, in standard units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_ac_family.kernels.acting import standardize
from sb3_ac_family.kernels.compiling import load_kernels
from sb3_ac_family.maths.distributions import Categorical
from sb3_ac_family.nets.critic_only import ActorFeatures
from sb3_ac_family.nets.features import Features, FourierBasis, TileCoding
from sb3_ac_family.nets.sets import CombinedWithSets, EntitySet
from sb3_ac_family.nets.units import Standardized


class SetColumns(NamedTuple):
    key: str
    span: slice
    features: "Columns"
    """Of each entity."""
    layers: nn.Module


class Columns:
    """From a batch to a float32 matrix of `width` columns. Those of `sets`, and any that no part has, are left at 0."""

    def __init__(self, width: int) -> None:
        load_kernels()
        self.width, self.sets = width, list[SetColumns]()
        self.units = np.zeros((0, 7), np.int64)
        """For each part that is standardised: its first column, its width, and the addresses of its statistics."""
        self._parts: list[tuple[Any, slice, tuple[int, ...], Features | None]] = []
        self._statistics: list[np.ndarray] = []

    def add(self, key: Any, first: int, space: spaces.Space, scaler: Any) -> None:
        """The key None is the whole observation."""
        width = spaces.flatdim(space)
        self._parts.append((key, slice(first, first + width), space.shape or (), _one_hot(space)))
        if scaler is not None:
            buffers = (scaler.origin, scaler.mean, scaler.inverse_std, scaler.limits, scaler.n_batches)
            self._statistics += (arrays := [buffer.numpy() for buffer in buffers])
            self.units = np.vstack([self.units, [first, width, *(array.ctypes.data for array in arrays)]])

    def writer(self, x: np.ndarray) -> Callable[[Any], None]:
        """What writes each batch into the float64 matrix x, as it is before `units`."""
        views = [
            (key, x[:, span] if one_hot else x[:, span].reshape(len(x), *shape), one_hot)
            for key, span, shape, one_hot in self._parts
        ]

        def write(batch: Any) -> None:
            for key, view, one_hot in views:
                part = batch if key is None else batch[key]
                view[...] = one_hot(part) if one_hot else part

        return write

    def __call__(self, batch: Any) -> np.ndarray:
        if not isinstance(batch, dict):
            return standardize(self.units, np.ascontiguousarray(batch, np.float64).reshape(len(batch), self.width))
        x = np.zeros((len(next(iter(batch.values()))), self.width))
        for key, span, _, one_hot in self._parts:
            x[:, span] = one_hot(batch[key]) if one_hot else batch[key].reshape(len(x), span.stop - span.start)
        return standardize(self.units, x)


def numpy_features(extractor: Any, space: spaces.Space) -> Features | None:
    """SB3's preprocessing and then `extractor`, in NumPy. None if that is not known exactly."""
    width, scalers = getattr(extractor, "features_dim", 0), {}
    extractor = extractor.extractor if type(extractor) is ActorFeatures else extractor
    if type(extractor) is Standardized:
        scalers, extractor = dict(zip(extractor.keys, extractor.scalers, strict=True)), extractor.extractor
    if not all(map(_suits_the_kernel, scalers.values())) or is_image_space(space):
        return None
    if type(extractor) in (CombinedExtractor, CombinedWithSets) and isinstance(space, spaces.Dict):
        return _of_parts(extractor.extractors, space, scalers, width)
    if type(extractor) in (TileCoding, FourierBasis) and not scalers:
        return extractor.features
    if type(extractor) is not FlattenExtractor:
        return None
    return _one_hot(space) or _of_whole(space, scalers.get(None))


def _of_whole(space: spaces.Space, scaler: Any) -> Columns:
    (columns := Columns(spaces.flatdim(space))).add(None, 0, space, scaler)
    return columns


def _of_parts(extractors: nn.ModuleDict, space: Any, scalers: dict[Any, Any], width: int) -> Columns | None:
    columns, first = Columns(width), 0
    for key, part in extractors.items():
        if type(part) is EntitySet:
            entities = _of_whole(spaces.Box(0, 1, space[key].shape[1:]), scalers.get(key))
            columns.sets.append(
                SetColumns(key, slice(first, first := first + part.features_dim), entities, part.layers)
            )
        elif type(part) is nn.Flatten and not is_image_space(space[key]):
            columns.add(key, first, space[key], scalers.get(key))
            first += spaces.flatdim(space[key])
        else:
            return None
    return columns if first <= width else None


def _one_hot(space: spaces.Space) -> Features | None:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None
    options = Categorical([int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.tolist())
    start = space.start.astype(np.int64)
    return lambda batch: options.one_hot(batch.reshape(len(batch), -1).astype(np.int64, copy=False) - start)


def _suits_the_kernel(scaler: Any) -> bool:
    """Whether its buffers are still laid out as the kernel reads them."""
    has_shapes = scaler.origin.shape == scaler.mean.shape == scaler.inverse_std.shape and len(scaler.limits) == 2
    return has_shapes and all(own.dtype == th.float32 and own.is_contiguous() for own in scaler.buffers())
