"""NumPy forms of the torch layers that small networks are made of, on views of the same weights.

A torch call costs microseconds before any arithmetic, which is most of the time that a 64×64 network takes.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ac_family.nets.value_units import ValueHead


class Layer:
    """y = f(x; parameters), for a batch x of shape (rows, width)."""

    parameters: Sequence[Any] = ()

    def forward(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        """The gradient at x, from the gradient `dy` at y."""
        raise NotImplementedError

    def row_gradients(self, x: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
        """The gradient at each parameter, flat, with a row for each row of x."""
        return ()

    def gradients(self, x: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
        """The same, summed over the rows."""
        return [column_sums(rows) for rows in self.row_gradients(x, dy)]

    def tangent(self, x: np.ndarray, y: np.ndarray, dx: np.ndarray | None, changes: Sequence[np.ndarray]) -> np.ndarray:
        """The change in y when x changes by `dx` (None: not at all) and the parameters by `changes`."""
        # Right for elementwise layers, whose Jacobian is symmetric.
        return np.zeros_like(y) if dx is None else self.backward(x, y, dx)


@lru_cache(64)
def _constants(size: int, value: float, dtype: np.dtype) -> np.ndarray:
    return np.full(size, value, dtype)


def column_sums(values: np.ndarray) -> np.ndarray:
    return _constants(len(values), 1, values.dtype).dot(values)  # Several times faster than sum(0).


class Linear(Layer):
    def __init__(self, module: nn.Linear) -> None:
        self.parameters = (module.weight, module.bias)
        self.weight, self.bias = module.weight.detach().numpy(), module.bias.detach().numpy()
        self._transposed, self._bias_row = self.weight.T, self.bias[None]

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = x.dot(self._transposed)
        y += self._bias_row
        return y

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy.dot(self.weight)

    def row_gradients(self, x: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
        return np.einsum("ri,rj->rij", dy, x).reshape(len(x), -1), dy

    def gradients(self, x: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
        return dy.T.dot(x), dy if len(dy) == 1 else column_sums(dy)

    def tangent(self, x: np.ndarray, y: np.ndarray, dx: np.ndarray | None, changes: Sequence[np.ndarray]) -> np.ndarray:
        dy = x.dot(changes[0].T)
        dy += changes[1]
        if dx is not None:
            dy += dx.dot(self._transposed)
        return dy


class Tanh(Layer):
    forward = staticmethod(np.tanh)  # type: ignore[assignment]

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        dx = y * y
        np.subtract(1, dx, out=dx)
        dx *= dy
        return dx


class ReLU(Layer):
    def forward(self, x: np.ndarray) -> np.ndarray:
        y = np.zeros(x.shape, x.dtype)  # NumPy's maximum is vectorised for two arrays, but not against a scalar.
        return np.maximum(x, y, out=y)

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy * (y > 0)


class LeakyReLU(Layer):
    def __init__(self, module: nn.LeakyReLU) -> None:
        self._slope = np.float32(module.negative_slope)

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self.backward(x, x, x)

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy * ((x > 0) * (1 - self._slope) + self._slope)


class ELU(Layer):
    def __init__(self, module: nn.ELU) -> None:
        self._alpha = np.float32(module.alpha)

    def forward(self, x: np.ndarray) -> np.ndarray:
        negative = np.minimum(x, np.zeros(x.shape, x.dtype))
        return x - negative + self._alpha * (np.exp(negative) - 1)

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy * ((x <= 0) * (y + (self._alpha - 1)) + 1)


class SiLU(Layer):
    def forward(self, x: np.ndarray) -> np.ndarray:
        return x * _sigmoid(x)

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy * (y + _sigmoid(x) * (1 - y))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.tanh(x / 2) / 2 + 0.5  # Several times faster than SciPy's expit.


class Scale(Layer):
    """Multiplies by a number that is no parameter: the unit that a critic counts in."""

    def __init__(self, factor: np.ndarray) -> None:
        self._factor = factor

    def forward(self, x: np.ndarray) -> np.ndarray:
        return x * self._factor

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy * self._factor


class Gain(Layer):
    """The parameters of a LayerNorm: a factor and an offset for each column."""

    def __init__(self, module: nn.LayerNorm) -> None:
        self.parameters = (module.weight, module.bias)
        self._weight, self._bias = module.weight.detach().numpy(), module.bias.detach().numpy()

    def forward(self, x: np.ndarray) -> np.ndarray:
        return x * self._weight + self._bias

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy * self._weight

    def row_gradients(self, x: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
        return dy * x, dy

    def tangent(self, x: np.ndarray, y: np.ndarray, dx: np.ndarray | None, changes: Sequence[np.ndarray]) -> np.ndarray:
        return x * changes[0] + changes[1] + (0 if dx is None else dx * self._weight)


class Normalize(Layer):
    """LayerNorm without parameters: each row less its mean, over its standard deviation."""

    def __init__(self, module: nn.LayerNorm) -> None:
        (width,) = module.normalized_shape
        self._share, self._eps = np.float32(1 / width), np.float32(module.eps)
        self._averager = np.full((width, 1), self._share)
        self._latest: tuple[np.ndarray, np.ndarray] | None = None

    def _normalize(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = x - x.dot(self._averager)
        inverse_std = ((np.vecdot(y, y) * self._share + self._eps) ** -0.5)[:, None]
        y *= inverse_std
        return y, inverse_std

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._latest = self._normalize(x)
        return self._latest[0]

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        _, inverse_std = self._latest if self._latest and self._latest[0] is y else self._normalize(x)
        dx = y * (np.vecdot(dy, y) * -self._share)[:, None]
        dx += dy
        dx -= dy.dot(self._averager)
        dx *= inverse_std
        return dx


class Append(Layer):
    """Puts a parameter vector beside every row: a Gaussian's log standard deviations beside its means."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameters = (parameter,)
        self._vector = parameter.detach().numpy()

    def _join(self, x: np.ndarray, vector: np.ndarray) -> np.ndarray:
        width = x.shape[1]
        y = np.empty((len(x), width + len(vector)), x.dtype)
        y[:, :width], y[:, width:] = x, vector
        return y

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self._join(x, self._vector)

    def backward(self, x: np.ndarray, y: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy[:, : x.shape[1]]

    def row_gradients(self, x: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
        return (dy[:, x.shape[1] :],)

    def tangent(self, x: np.ndarray, y: np.ndarray, dx: np.ndarray | None, changes: Sequence[np.ndarray]) -> np.ndarray:
        return self._join(np.zeros_like(x) if dx is None else dx, changes[0])


LAYERS: dict[type, Callable[[Any], Layer]] = {
    nn.Linear: Linear,
    nn.Tanh: lambda _: Tanh(),
    nn.ReLU: lambda _: ReLU(),
    nn.LeakyReLU: LeakyReLU,
    nn.ELU: ELU,
    nn.SiLU: lambda _: SiLU(),
    nn.Parameter: Append,
    th.Tensor: lambda unit: Scale(unit.numpy()),
}


def numpy_layers(parts: Iterable[nn.Module | th.Tensor]) -> list[Layer] | None:
    """The NumPy form of parts in sequence, or None if one is not of a type that is known exactly.

    A parameter among them is appended to each row, and any other tensor multiplies it.
    """
    layers: list[Layer] = []
    for part in parts:
        has_bias = getattr(part, "bias", True) is not None
        if type(part) is nn.Sequential and (inner := numpy_layers(part)) is not None:
            layers += inner
        elif type(part) is nn.LayerNorm and len(part.normalized_shape) == 1 and has_bias == part.elementwise_affine:
            layers += [Normalize(part), Gain(part)] if has_bias else [Normalize(part)]
        elif type(part) is ValueHead:
            layers += [Linear(part), Scale(part.unit.numpy())]
        elif type(part) in LAYERS and has_bias:
            layers.append(LAYERS[type(part)](part))
        else:
            return None
    return layers
