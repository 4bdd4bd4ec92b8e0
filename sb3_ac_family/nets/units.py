"""Standard units for observations and values, so that one learning rate suits tasks of any scale."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ac_family.maths.arrays import Array, precise, root_mean_square, to_numpy

CLIP = 10.0
"""A standardised observation lies within this many standard deviations of the mean."""


def blend_weight(n_batches: th.Tensor) -> float:
    """Count one more batch and return its weight: a plain average at first, then one that forgets slowly."""
    n_batches += 1
    return max(1 / max(float(n_batches), 1), 0.05)


class Standardize(nn.Module):
    """(x − mean) / std, clipped. A component that has never varied reads 0."""

    mean: th.Tensor
    inverse_std: th.Tensor
    n_batches: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("inverse_std", th.ones(shape))
        self.register_buffer("n_batches", th.tensor(0.0))

    def forward(self, x: th.Tensor) -> th.Tensor:
        return ((x - self.mean) * self.inverse_std).clamp(-CLIP, CLIP)

    def in_numpy(self) -> Callable[[np.ndarray], np.ndarray]:
        mean, inverse_std = self.mean.numpy(), self.inverse_std.numpy()

        def standardize(x: np.ndarray) -> np.ndarray:
            y = x.astype(np.float32, copy=False) - mean
            y *= inverse_std
            return y.clip(-CLIP, CLIP, out=y)

        return standardize

    def observe(self, batch: Array) -> None:
        """Move the mean and the standard deviation toward those of a batch."""
        x, weight = to_numpy(batch).astype(np.float32).astype(np.float64), blend_weight(self.n_batches)
        mean, variance = self.mean.cpu().numpy(), _reciprocal(self.inverse_std.cpu().numpy()) ** 2
        shift = x.mean(0) - mean
        variance = (1 - weight) * (variance + weight * shift**2) + weight * x.var(0)
        self.mean.copy_(th.as_tensor(x.mean(0) - (1 - weight) * shift))
        self.inverse_std.copy_(th.as_tensor(_reciprocal(np.sqrt(variance))))


def _reciprocal(x: np.ndarray) -> np.ndarray:
    return np.divide(1, x, out=np.zeros(x.shape), where=x > 1e-30, dtype=np.float64)


class Standardized(BaseFeaturesExtractor):
    """`extractor`, on observations whose real-valued parts are standardised. Images and discrete parts pass."""

    def __init__(self, space: spaces.Space, extractor: BaseFeaturesExtractor, float_images: bool) -> None:
        super().__init__(space, extractor.features_dim)
        self.extractor = extractor
        parts: dict[Any, spaces.Space] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
        shapes = {
            key: part.shape
            for key, part in parts.items()
            if isinstance(part, spaces.Box) and not is_image_space(part, normalized_image=float_images)
        }
        self.keys, self.scalers = list(shapes), nn.ModuleList(map(Standardize, shapes.values()))

    def _scaled(self, observations: Any, scalers: Any) -> Any:
        if not isinstance(observations, dict):
            return scalers[0](observations) if scalers else observations
        return observations | {key: scale(observations[key]) for key, scale in zip(self.keys, scalers, strict=True)}

    def forward(self, observations: Any) -> th.Tensor:
        return self.extractor(self._scaled(observations, self.scalers))

    def in_numpy(self) -> Callable[[Any], Any]:
        """The standardising alone, without the extractor."""
        scalers = [scaler.in_numpy() for scaler in self.scalers]  # type: ignore[operator]
        return lambda observations: self._scaled(observations, scalers)

    def observe(self, observations: Any) -> None:
        for key, scaler in zip(self.keys, self.scalers, strict=True):
            scaler.observe(observations if key is None else observations[key])  # type: ignore[operator]


class ValueUnit:
    """The amount of reward that a critic's last layers, `heads`, count as 1. The critic is `unit` times their output.

    Adam's steps have a fixed length, too long for values of 1e-6 and too short for values of 1e6. So critics learn in
    a unit near the size of their targets. Changing the unit rescales the heads, which leaves the values as they are.
    """

    def __init__(self, heads: Iterable[nn.Module], unit: th.Tensor | None = None) -> None:
        self._heads, self._unit = list(heads), th.ones((), dtype=th.float64) if unit is None else unit

    def __float__(self) -> float:
        return float(self._unit)

    def change_to(self, unit: float) -> None:
        if 1e-20 < unit < 1e20 and all(isinstance(head, nn.Linear) for head in self._heads):
            old = float(self)
            self._unit.fill_(unit)
            for head in self._heads:
                for parameter in head.parameters():
                    parameter.detach().mul_(old / float(self))

    def follow(self, size: float, n_batches: th.Tensor) -> None:
        """Move toward `size`, as a running root mean square."""
        if 1e-15 < size < 1e15:
            weight = blend_weight(n_batches)
            self.change_to(math.sqrt((1 - weight) * float(self) ** 2 + weight * size**2))

    @contextmanager
    def suited_to(self, targets: Array) -> Iterator[float]:
        """For the block, change to the power of two nearest the size of `targets`. Changing back is then exact."""
        before, size = float(self), root_mean_square(precise(targets))
        if 0 < size < math.inf:
            self.change_to(2.0 ** round(math.log2(size)))
        try:
            yield float(self)
        finally:
            self.change_to(before)
