"""Standard units for observations, so that one learning rate suits tasks of any scale."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ac_family.maths.arrays import Array, like, namespace, precise
from sb3_ac_family.maths.robust import OUTLIER_DEVIATIONS, in_order, sparse_spread, typical_deviation
from sb3_ac_family.spaces.flat import PRESENT, sets_of
from sb3_ac_family.spaces.structure import keyed_parts

KNEE, BOUND = 4.0, 16.0
"""A standardised observation is linear up to `KNEE`, and then grows like a logarithm up to `BOUND`."""
REACH = 10.0
"""In the statistics, a value counts as at most so many standard deviations from the centre."""
FAR, NARROW = 6.0, 0.1
"""A batch does not fit the statistics if it lies beyond `FAR` standard deviations, or spans less than `NARROW`."""
PATIENCE = 4
"""The statistics start again after so many batches in a row that do not fit."""
YOUNG, FULL_ROWS = 16, 1024
"""Once the statistics have more than `YOUNG` batches, a narrow one counts in full only if it has so many rows."""
SORTED_ROWS = 256


def compressed(y: Array, knee: Array, bound: Array) -> Array:
    linear = y.clip(-knee, knee)
    return (linear + namespace(y).asinh(y - linear)).clip(-bound, bound)


class Standardize(nn.Module):
    """(x − centre) / std, with compressed tails. What has never varied reads 0. Before any batch, it passes x on.

    The centre is `origin + mean`. If x is `wide`, with more digits than float32, `origin` comes off before the cast.
    """

    origin: th.Tensor
    mean: th.Tensor
    inverse_std: th.Tensor
    limits: th.Tensor
    n_batches: th.Tensor
    history: th.Tensor
    """For each component: the batches in its statistics, the misfits in a row, and the last median less the centre."""

    def __init__(self, shape: tuple[int, ...], wide: bool = False) -> None:
        super().__init__()
        self.wide = wide
        self.register_buffer("origin", th.zeros(shape))
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("inverse_std", th.ones(shape))
        self.register_buffer("limits", th.tensor([KNEE, BOUND]))
        self.register_buffer("n_batches", th.tensor(0.0))
        self.register_buffer("history", th.zeros(3, math.prod(shape)))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "n_batches" in state_dict and prefix + "limits" not in state_dict:  # Format 2 clipped at 10.
            history = th.zeros_like(self.history)
            history[0] = state_dict[prefix + "n_batches"]
            added = {"origin": th.zeros_like(self.origin), "limits": th.tensor([10.0, 10.0]), "history": history}
            state_dict.update({prefix + name: tensor for name, tensor in added.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, x: th.Tensor) -> th.Tensor:
        y = ((precise(x) - self.origin if self.wide else x).float() - self.mean) * self.inverse_std
        return th.where(self.n_batches > 0, compressed(y, self.limits[0], self.limits[1]), y)

    def observe(self, batch: Array, share: float = 1.0, damps_sparse: bool = False) -> tuple[Array, Array]:
        """Average a batch into the statistics, with a `share` of its usual weight.

        A plain average, since forgetting would let the spread of an input that rarely changes fall toward 0. A task
        that changes is followed by starting again, after `PATIENCE` batches in a row that do not fit.

        Returns a and c, flat, such that a·(new outputs) + c is closest to the former outputs. For a component that has
        moved far away they are 1 and 0: its former outputs were saturated, and the weights suit the new ones better.
        """
        xp = namespace(batch)
        x = precise(batch if self.wide else xp.asarray(batch, dtype=xp.float32)).reshape(len(batch), -1)
        if xp is np:
            x = np.asfortranarray(x)  # Sums over the rows of a few columns are several times faster so.
        old_centre, old_inverse = self._statistics(x)
        x -= old_centre
        old_std, (count, misfits, last_median) = _reciprocal(old_inverse), precise(like(self.history, x))

        sample = in_order(x[:: math.ceil(len(x) / SORTED_ROWS) | 1])
        median, tail = sample[len(sample) // 2], len(sample) // 40
        low, high = sample[tail], sample[-1 - tail]
        is_settled = (count > 1) & (old_std > 0)
        is_far = is_settled & (xp.maximum(low, -high) > FAR * old_std)
        is_narrow = is_settled & (low < high) & (sample[-1] - sample[0] + abs(median - last_median) < NARROW * old_std)
        # A good policy may hold an input still for most of each episode, so a short batch is little evidence.
        evidence = xp.where(is_narrow & (count > YOUNG), min(len(x) / FULL_ROWS, 1.0), 1.0)
        misfits = (misfits + evidence) * (is_far | is_narrow)
        stays = misfits < PATIENCE
        counts = ~(is_far & stays)

        own_reach = OUTLIER_DEVIATIONS * typical_deviation(sample - median)
        is_outlier = (abs(x - median) > own_reach) & (own_reach > 0)
        reach = xp.where((is_settled | (share < 1)) & stays & (old_std > 0), REACH * old_std, math.inf)
        counted = xp.where(is_outlier, median, x).clip(-reach, reach)
        middle = median.clip(-reach, reach)
        count = count * stays + counts
        weight = xp.where(count > 1, share * counts / count.clip(1), 1.0)
        shift = weight * middle
        variance = (1 - weight) * (old_std**2 + shift**2) + weight * ((counted - shift) ** 2).mean(0)
        std = xp.maximum(xp.sqrt(variance), sparse_spread(x)) if damps_sparse else xp.sqrt(variance)
        self._set_statistics(old_centre + shift, std)
        self.history.copy_(th.as_tensor(xp.stack([count, misfits * stays, median - shift])))

        centre, inverse = self._statistics(x)
        factor, offset = self._closest_map(x, old_inverse, centre - old_centre, inverse)
        return xp.where(is_far & ~stays, 1.0, factor), xp.where(is_far & ~stays, 0.0, offset)

    def _statistics(self, reference: Array) -> tuple[Array, Array]:
        buffers = self.origin, self.mean, self.inverse_std
        origin, mean, inverse = (precise(like(buffer, reference)).ravel() for buffer in buffers)
        return origin + mean, inverse

    def _set_statistics(self, centre: Array, std: Array) -> None:
        rounding = (1e-13 if self.wide else 3e-7) * abs(centre)  # A spread within it is no spread.
        self.inverse_std.copy_(th.as_tensor(_reciprocal(std * (std > rounding))).view_as(self.mean))
        centre = th.as_tensor(centre).view_as(self.mean)
        if self.wide:
            self.origin.copy_(centre)
        self.mean.copy_(centre - self.origin.to(centre))
        self.n_batches += 1

    def _closest_map(self, x: Array, old_inverse: Array, shift: Array, inverse: Array) -> tuple[Array, Array]:
        """It is exact where x, which counts from the former centre, is not compressed. Elsewhere it is a fit."""
        xp, (knee, bound) = namespace(x), like(self.limits, x)
        factor, offset = old_inverse * _reciprocal(inverse), shift * old_inverse
        extremes = xp.stack([xp.amin(x, 0), xp.amax(x, 0)])
        bent = xp.amax(xp.maximum(abs(extremes) * old_inverse, abs(extremes - shift) * inverse), 0) > knee
        bent &= extremes[0] < extremes[1]
        old = compressed(x[:, bent] * old_inverse[bent], knee, bound)
        new = compressed((x[:, bent] - shift[bent]) * inverse[bent], knee, bound)
        centred = new - new.mean(0)
        factor[bent] = (old * centred).mean(0) * _reciprocal((centred**2).mean(0), least=1e-12)
        offset[bent] = old.mean(0) - factor[bent] * new.mean(0)
        return factor, offset


def _reciprocal(x: Array, least: float = 1e-30) -> Array:
    return (x > least) / x.clip(least)


class Standardized(BaseFeaturesExtractor):
    """`extractor`, on observations whose real-valued parts are standardised. Images and discrete parts pass."""

    def __init__(self, space: spaces.Space, extractor: BaseFeaturesExtractor, float_images: bool) -> None:
        super().__init__(space, extractor.features_dim)
        self.extractor = extractor
        parts = keyed_parts(space)
        self._sets = sets_of(space)  # All entities of a set have the same units.
        scalers = {
            key: Standardize(part.shape[key in self._sets :], wide=not np.can_cast(part.dtype, np.float32))
            for key, part in parts.items()
            if isinstance(part, spaces.Box) and not is_image_space(part, normalized_image=float_images)
        }
        self.keys, self.scalers = list(scalers), nn.ModuleList(scalers.values())

    def forward(self, observations: Any) -> th.Tensor:
        scalers = zip(self.keys, self.scalers, strict=True)
        if isinstance(observations, dict):
            return self.extractor(observations | {key: scale(observations[key]) for key, scale in scalers})
        return self.extractor(self.scalers[0](observations) if self.keys else observations)

    def with_all_digits(self, preprocessed: Any, observations: Any) -> Any:
        """SB3's preprocessing casts to float32, so the parts that are standardised are put back as they came."""
        if not isinstance(observations, dict):
            return observations if self.keys else preprocessed
        return preprocessed | {key: observations[key] for key in self.keys}

    def observe(self, observations: Any, readers: Collection[nn.Module] = (), **options: Any) -> None:
        """Move the statistics toward those of a batch, and the layers `readers` so that their outputs stay the same."""
        for key, scaler in zip(self.keys, self.scalers, strict=True):
            batch, first, own = observations if key is None else observations[key], self._first_feature(key), readers
            if key in self._sets:
                batch, first = batch[observations[key + PRESENT] != 0], 0
                own = [self.entity_readers()[key]] if readers else []
            if not len(batch):
                continue
            factor, offset = scaler.observe(batch, **options)  # type: ignore[operator]
            for layer in own:
                weight, bias = input_weights(layer)
                weights = weight.detach()[:, first : first + len(factor)]
                if bias is not None:
                    bias.detach().add_(weights @ like(offset, weights))
                weights.mul_(like(factor, weights))

    @property
    def has_begun(self) -> bool:
        """Whether it has been shown a batch. A set may have been empty so far, which leaves no trace."""
        return bool(self._sets) or any(scaler.n_batches for scaler in self.scalers)

    def entity_readers(self) -> dict[str, nn.Module]:
        """The first layer of each set's network."""
        return {key: self.extractor.extractors[key].layers[0] for key in self._sets}  # type: ignore[index, union-attr]

    def _first_feature(self, key: Any) -> int:
        first = 0
        for name, part in getattr(self.extractor, "extractors", {}).items():
            if name == key:
                break
            first += getattr(part, "features_dim", None) or spaces.flatdim(self._observation_space[name])  # type: ignore[index]
        return first


def first_standardized(extractor: nn.Module) -> Standardized | None:
    return next((module for module in extractor.modules() if isinstance(module, Standardized)), None)


def input_weights(layer: Any) -> tuple[nn.Parameter, nn.Parameter | None]:
    """The weight and the bias with which a linear layer or an LSTM reads its input."""
    if isinstance(layer, nn.LSTM):
        return layer.get_parameter("weight_ih_l0"), getattr(layer, "bias_ih_l0", None)
    return layer.weight, layer.bias
