"""What lets one function serve NumPy arrays and torch tensors, and batches that have parts.

The two libraries agree on most names, so a function asks `namespace` for the one that its argument belongs to.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy.special
import torch as th

Array = Any
"""A NumPy array, or a torch tensor on any device."""


class PolicyInputs(dict):
    """A batch of `observations`, with whatever else a policy acts on. Each entry has a row for each step.

    `forbidden` marks the options that an action mask rules out. `memory` is the hidden state before the step. Rows
    that are neighbours and have the same `sequence` number follow each other in time.
    """


def observations_of(inputs: Any) -> Any:
    return inputs["observations"] if type(inputs) is PolicyInputs else inputs


def namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else th


def like(values: Array, reference: Array) -> Array:
    """`values` in the library of `reference` and on its device. Floats that become tensors take its precision."""
    if isinstance(reference, np.ndarray):
        return to_numpy(values) if isinstance(values, th.Tensor) else values
    tensor = th.as_tensor(values)
    return _moved(tensor, reference.device, reference.dtype if tensor.is_floating_point() else None)


def _moved(tensor: th.Tensor, device: th.device, dtype: th.dtype | None) -> th.Tensor:
    """A copy from the host's ordinary memory is taken at once, so it need not wait for the GPU. On Apple's it must."""
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu and device.type not in ("cpu", "mps"))


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def on_host(batch: Any) -> Any:
    """A batch with NumPy arrays in place of its tensors. Anything else in it stays as it is."""
    return map_arrays(lambda part: to_numpy(part) if isinstance(part, th.Tensor) else part, batch)


def on_device(batch: Any, device: th.device) -> Any:
    """A batch as tensors. Apple's GPUs have no float64, and a convolution rounds differently for another layout."""

    def convert(array: Array) -> th.Tensor:
        tensor = th.as_tensor(array)
        is_too_wide = tensor.dtype == th.float64 and device.type == "mps"
        return _moved(tensor, device, th.float32 if is_too_wide else None).contiguous()

    return map_arrays(convert, batch)


def copied(batch: Any) -> Any:
    if isinstance(batch, np.ndarray):
        return batch.copy()
    return batch.detach().clone() if isinstance(batch, th.Tensor) else map_arrays(copied, batch)


def blank(shape: tuple[int, ...], reference: Array) -> Array:
    """Zeros of the kind and type of `reference`."""
    return namespace(reference).zeros(shape, dtype=reference.dtype, device=reference.device)


def select(rows: Array, chosen: Any, other: Any) -> Any:
    """The marked rows of the batch `chosen`, and the other rows of `other`."""
    where = namespace(rows).where
    return map_arrays(lambda a, b: where(rows.reshape(-1, *[1] * (b.ndim - 1)), a, b), chosen, other)


def equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and bool((like(first, second) == second).all())


def cast(array: Array, dtype: Any) -> Array:
    return array.astype(dtype) if isinstance(array, np.ndarray) else array.to(dtype)


def precise(array: Array) -> Array:
    """A copy in float64, or in float32 on Apple's GPUs, which have nothing wider."""
    if isinstance(array, np.ndarray):
        return array.astype(np.float64)
    return array.to(th.float32 if array.is_mps else th.float64, copy=True)


def dot(first: Array, second: Array) -> float:
    """The sum of all products of two arrays of one shape."""
    return float(first.dot(second) if first.ndim == 1 else first.ravel().dot(second.ravel()))


def weighted_sum(weights: Array, rows: Array) -> Array:
    """weights @ rows. NumPy's `dot` is several times faster than its `@` on a single row."""
    return weights.dot(rows) if isinstance(rows, np.ndarray) else weights @ rows


def norm(array: Array) -> float:
    return math.sqrt(dot(array, array))


def root_mean_square(array: Array) -> float:
    return norm(array) / math.sqrt(math.prod(array.shape))


def sigmoid(x: Array) -> Array:
    return scipy.special.expit(x) if isinstance(x, np.ndarray) else th.sigmoid(x)


def log_sigmoid(x: Array) -> Array:
    return scipy.special.log_expit(x) if isinstance(x, np.ndarray) else th.nn.functional.logsigmoid(x)


def normal_cdf(x: Array) -> Array:
    return scipy.special.ndtr(x) if isinstance(x, np.ndarray) else th.special.ndtr(x)


def normal_quantile(p: Array) -> Array:
    return scipy.special.ndtri(p) if isinstance(p, np.ndarray) else th.special.ndtri(p)


def map_arrays(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to arrays, or part by part to dicts or tuples of arrays."""
    if type(first) is dict and not others:  # A step with parts comes here several times.
        return {key: map_arrays(function, part) for key, part in first.items()}
    if isinstance(first, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(first, *others, strict=True))
    if isinstance(first, dict):
        parts = {key: map_arrays(function, part, *(other[key] for other in others)) for key, part in first.items()}
        return PolicyInputs(parts) if type(first) is PolicyInputs else parts
    return function(first, *others)


def leaves(batch: Any) -> list[Array]:
    """The arrays of a batch that may have parts."""
    if isinstance(batch, dict | tuple):
        return [leaf for part in (batch.values() if isinstance(batch, dict) else batch) for leaf in leaves(part)]
    return [batch]


def n_rows(batch: Any) -> int:
    return len(batch) if isinstance(batch, np.ndarray) else len(leaves(batch)[0])


def take(batch: Any, index: Any) -> Any:
    """Index a batch along its first axes."""
    if not isinstance(batch, np.ndarray):
        if type(index) is np.ndarray:  # An index that is left on the host makes it wait for the device.
            return map_arrays(lambda part: part[like(index, part)], batch)
        return map_arrays(lambda part: part[index], batch)
    by_rows = type(index) is np.ndarray and index.dtype.kind == "i"
    return batch.take(index, axis=0) if by_rows else batch[index]  # `take` is several times faster on short rows.


def concatenate(batches: Iterable[Any]) -> Any:
    """Join batches along their first axis."""
    return map_arrays(lambda *parts: namespace(parts[0]).concatenate(parts), *batches)


def merge_envs(steps: Any) -> Any:
    """From the shape (steps, envs, ...) to (steps × envs, ...)."""
    return map_arrays(lambda array: array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]), steps)


def written(stored: Array, index: Any, values: Array) -> Array:
    """`stored` with `values` at `index`, in a wider type if they need one.

    A wrapper can give observations of another type than its space says, as `VecNormalize` does with booleans.
    """
    if values.dtype is stored.dtype and values.shape == stored.shape[1:]:  # As at every step.
        stored[index] = values
        return stored
    if isinstance(stored, th.Tensor):
        stored = stored if stored.is_floating_point() else stored.to(th.promote_types(stored.dtype, values.dtype))
    elif not np.can_cast(values.dtype, stored.dtype) and not (stored.dtype.kind == values.dtype.kind == "f"):
        stored = stored.astype(np.result_type(stored, values))
    stored[index] = values.reshape(stored[index].shape)
    return stored
