"""Standard units for observations and values, so that one learning rate suits tasks of any scale."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ac_family.maths.arrays import Array, like, namespace, precise, root_mean_square

CLIP = 10.0
"""A standardised observation lies within this many standard deviations of the mean."""


def blend_weight(n_batches: th.Tensor, least: float = 0.05) -> float:
    """Count one more batch and return its weight: a plain average at first, then one that forgets slowly."""
    n_batches += 1
    return max(1 / max(float(n_batches), 1), least)


class Standardize(nn.Module):
    """(x − mean) / std, clipped. A component that has never varied reads 0. Before any batch, it passes x on."""

    mean: th.Tensor
    inverse_std: th.Tensor
    n_batches: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("inverse_std", th.ones(shape))
        self.register_buffer("n_batches", th.tensor(0.0))

    def forward(self, x: th.Tensor) -> th.Tensor:
        y = (x - self.mean) * self.inverse_std
        return th.where(self.n_batches > 0, y.clamp(-CLIP, CLIP), y)

    def in_numpy(self) -> Callable[[np.ndarray], np.ndarray]:
        # Rows of one, because NumPy is quickest on arrays of the same shape.
        mean, inverse_std = self.mean.numpy()[None], self.inverse_std.numpy()[None]
        n_batches = self.n_batches.numpy()
        low, high = (np.full(mean.shape, bound, np.float32) for bound in (-CLIP, CLIP))

        def standardize_columns(x: np.ndarray) -> np.ndarray:
            y = np.array(x.reshape(len(x), -1).T, np.float32, order="C")
            y -= mean.reshape(-1, 1)
            y *= inverse_std.reshape(-1, 1)
            return (y.clip(-CLIP, CLIP, out=y) if n_batches.item() > 0 else y).T.reshape(x.shape)

        def standardize(x: np.ndarray) -> np.ndarray:
            if len(x) > 64 and x[0].size < 32:  # NumPy is slow along a short last axis.
                return standardize_columns(x)
            y = x.astype(np.float32, copy=False) - mean
            y *= inverse_std
            return np.minimum(np.maximum(y, low, out=y), high, out=y) if n_batches.item() > 0 else y

        return standardize

    def observe(self, batch: Array, least_weight: float = 0.05, share: float = 1.0) -> tuple[Array, Array]:
        """Move the mean and the standard deviation toward those of a batch, which has a `share` of its usual weight.

        Returns a and c such that the former outputs are a·(new outputs) + c, flat. Where the batch is clipped
        nothing gives that exactly, and they are the closest fit.
        """
        xp = namespace(batch)
        x = precise(xp.asarray(batch, dtype=xp.float32)).reshape(len(batch), -1)
        if xp is np:
            x = np.asfortranarray(x)  # Sums over the rows of a few columns are several times faster so.
        old_mean, old_inverse = (precise(like(buffer, x)).ravel() for buffer in (self.mean, self.inverse_std))
        counted = x
        if share < 1:  # Values beyond the clip count as at it, so that the spread grows by a bounded factor.
            reach = xp.where(old_inverse > 0, CLIP * _reciprocal(old_inverse), math.inf)
            counted = x.clip(old_mean - reach, old_mean + reach)
        weight, centre = share * blend_weight(self.n_batches, least_weight), counted.mean(0)
        shift, spread = centre - old_mean, ((counted - centre) ** 2).mean(0)
        variance = (1 - weight) * (_reciprocal(old_inverse) ** 2 + weight * shift**2) + weight * spread
        mean = centre - (1 - weight) * shift
        # A spread within the rounding of float32 is no spread.
        inverse = _reciprocal(xp.sqrt(variance) * (variance > (3e-7 * mean) ** 2))
        self.mean.copy_(th.as_tensor(mean).view_as(self.mean))
        self.inverse_std.copy_(th.as_tensor(inverse).view_as(self.mean))

        mean = precise(like(self.mean, x)).ravel()
        factor, offset = old_inverse * _reciprocal(inverse), (mean - old_mean) * old_inverse
        extremes = xp.stack([xp.amin(x, 0), xp.amax(x, 0)])
        clipped = xp.amax(xp.maximum(abs(extremes - old_mean) * old_inverse, abs(extremes - mean) * inverse), 0) > CLIP
        old = ((x[:, clipped] - old_mean[clipped]) * old_inverse[clipped]).clip(-CLIP, CLIP)
        new = ((x[:, clipped] - mean[clipped]) * inverse[clipped]).clip(-CLIP, CLIP)
        centred = new - new.mean(0)
        factor[clipped] = (old * centred).mean(0) * _reciprocal((centred**2).mean(0), least=1e-12)
        offset[clipped] = old.mean(0) - factor[clipped] * new.mean(0)
        return factor, offset


def _reciprocal(x: Array, least: float = 1e-30) -> Array:
    return (x > least) / x.clip(least)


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
        return scalers[0] if self.keys == [None] else lambda observations: self._scaled(observations, scalers)

    def observe(self, observations: Any, readers: Collection[nn.Module] = (), **weighting: float) -> None:
        """Move the statistics toward those of a batch, and the layers `readers` so that their outputs stay the same."""
        for key, scaler in zip(self.keys, self.scalers, strict=True):
            batch, first = observations if key is None else observations[key], self._first_feature(key)
            factor, offset = scaler.observe(batch, **weighting)  # type: ignore[operator]
            for layer in readers:
                weight, bias = input_weights(layer)
                weights = weight.detach()[:, first : first + len(factor)]
                if bias is not None:
                    bias.detach().add_(weights @ like(offset, weights))
                weights.mul_(like(factor, weights))

    def _first_feature(self, key: Any) -> int:
        first = 0
        for name, part in getattr(self.extractor, "extractors", {}).items():
            if name == key:
                break
            first += getattr(part, "features_dim", None) or spaces.flatdim(self._observation_space[name])  # type: ignore[index]
        return first


def input_weights(layer: Any) -> tuple[nn.Parameter, nn.Parameter | None]:
    """The weight and the bias with which a linear layer or an LSTM reads its input."""
    if isinstance(layer, nn.LSTM):
        return layer.get_parameter("weight_ih_l0"), getattr(layer, "bias_ih_l0", None)
    return layer.weight, layer.bias


class ValueHead(nn.Linear):
    """A critic's last layer, whose weights count in `unit`s of reward. Its outputs are in the env's units."""

    unit: th.Tensor
    n_batches: th.Tensor

    def __init__(self, head: nn.Linear) -> None:
        """It takes over the parameters of `head`."""
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight, self.bias = head.weight, head.bias
        self.register_buffer("unit", th.tensor(1.0))
        self.register_buffer("n_batches", th.tensor(0.0))

    def forward(self, features: th.Tensor) -> th.Tensor:
        return self.unit * super().forward(features)


class ValueUnit:
    """The amount of reward that a critic's last layers, `heads`, count as 1. The critic is `unit` times their output.

    Adam's steps have a fixed length, too long for values of 1e-6 and too short for values of 1e6. So critics learn in
    a unit near the size of their targets. Changing the unit rescales the heads, which leaves the values as they are.
    """

    def __init__(self, heads: Iterable[nn.Module], unit: th.Tensor | None = None) -> None:
        self._heads = list(heads)
        self._unit = getattr(self._heads[0], "unit", th.ones((), dtype=th.float64)) if unit is None else unit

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
        before, size = float(self) or 1.0, root_mean_square(precise(targets))
        if 0 < size < math.inf:
            self.change_to(before * 2.0 ** round(math.log2(size / before)))
        try:
            yield float(self)
        finally:
            self.change_to(before)
