"""The table through which the kernels compute torch's layers, on the weights' own memory."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_ac_family.kernels import activations, layers
from sb3_ac_family.kernels.compiling import load_kernels
from sb3_ac_family.kernels.layers import APPEND, GAIN, LAYER, LINEAR, NORMALIZE, SCALE
from sb3_ac_family.nets.value_units import ValueHead

NO_ROWS = np.zeros((0, 0), np.float32)
ACTIVATIONS: dict[type, Any] = {
    nn.Tanh: lambda _: (activations.TANH, 0.0),
    nn.ReLU: lambda _: (activations.RELU, 0.0),
    nn.LeakyReLU: lambda module: (activations.RELU, module.negative_slope),
    nn.ELU: lambda module: (activations.ELU, module.alpha),
    nn.SiLU: lambda _: (activations.SILU, 0.0),
    nn.GELU: lambda module: (activations.TANH_GELU if module.approximate == "tanh" else activations.GELU, 0.0),
    nn.Mish: lambda _: (activations.MISH, 0.0),
}


class Layer(NamedTuple):
    kind: int
    constant: float = 0.0
    tensors: tuple[Any, ...] = ()
    n_in: int | None = None
    """None if it takes any width."""

    @property
    def parameters(self) -> tuple[nn.Parameter, ...]:
        return () if self.kind == SCALE else self.tensors


class Layers:
    """Layers in sequence, on batches of shape (rows, `n_in`). The kernels check no shape, so this class does."""

    def __init__(self, steps: list[Layer], n_in: int) -> None:
        load_kernels()
        self.steps = steps if steps[0].kind == LINEAR else [Layer(APPEND), *steps]  # A copy, to change in place.
        self.parameters = [parameter for step in self.steps for parameter in step.parameters]
        self._memory = [[tensor.detach().numpy() for tensor in step.tensors] for step in self.steps]
        self.table = np.zeros(len(self.steps), LAYER)
        self.n_in, self.n_out, self.size, self.n_columns, output = n_in, n_in, 0, 0, -1
        for index, (step, arrays) in enumerate(zip(self.steps, self._memory, strict=True)):
            if step.n_in not in (None, width := self.n_out):
                raise ValueError(f"A layer of the policy takes {step.n_in} inputs, and the one before it gives {width}")
            source = output
            if step.kind in (LINEAR, APPEND):
                self.n_out = len(arrays[0]) if step.kind == LINEAR else width + sum(array.size for array in arrays)
                output, self.n_columns = self.n_columns, self.n_columns + self.n_out
            weight, bias, *_ = [array.ctypes.data for array in arrays] + [0, 0]
            places = (self.size, source, output, self.n_columns)
            self.table[index] = (step.kind, width, self.n_out, weight, bias, *places, step.constant)
            self.n_columns += 0 if step.kind in (LINEAR, APPEND, SCALE) else width + (step.kind == NORMALIZE)
            self.size += sum(parameter.numel() for parameter in step.parameters)

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and the `work` that the derivatives need. x must be contiguous float32."""
        rows, width = x.shape
        if width != self.n_in:
            raise ValueError(f"The network takes rows of {self.n_in} features, not of {width}")
        outputs, work = np.empty((rows, self.n_out), np.float32), np.empty((rows, self.n_columns), np.float32)
        layers.forward(self.table, x, work, outputs)
        return outputs, work

    def backward(
        self, x: np.ndarray, work: np.ndarray, u: np.ndarray, n_gradients: int, to_input: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Jᵀu in `n_gradients` rows, which is 0, 1 or the rows of x. With `to_input`, also the gradient at x."""
        gradients = (np.empty if len(x) else np.zeros)((n_gradients, self.size), np.float32)
        return gradients, layers.backward(self.table, x, work, _exactly(u, (len(x), self.n_out)), gradients, to_input)

    def tangent(self, x: np.ndarray, work: np.ndarray, v: np.ndarray, x_change: np.ndarray = NO_ROWS) -> np.ndarray:
        return layers.tangent(self.table, x, work, _exactly(v, (self.size,)), x_change)

    def backpropagate(self, x: np.ndarray, work: np.ndarray, u: np.ndarray) -> Iterator[tuple[Layer, Any, np.ndarray]]:
        """Each layer that has parameters, with its input and the gradient at its output."""
        u = _exactly(u, (len(x), self.n_out))
        for index, (step, entry) in enumerate(zip(self.steps, self.table, strict=True)):
            if step.parameters:
                first = entry["kept" if step.kind == GAIN else "input"] * len(x)
                own_x = x if first < 0 else work.ravel()[first : first + len(x) * entry["n_in"]].reshape(len(x), -1)
                yield step, own_x, layers.backward(self.table[index + 1 :], x, work, u, NO_ROWS, True)


def _exactly(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.ascontiguousarray(array if array.shape == shape else np.broadcast_to(array, shape), np.float32)


def compiled_layers(parts: Iterable[nn.Module | th.Tensor]) -> Layers | None:
    """The compiled form of parts in sequence, or None if one is not of a type that is known exactly.

    A parameter among them is appended to each row, and any other tensor multiplies it.
    """
    steps: list[Any] = [step for part in parts for step in _steps_of(part)]
    if None in steps:
        return None
    n_in = next((step.n_in for step in steps if step.n_in is not None), None)
    return Layers(steps, n_in) if n_in else None


def _steps_of(part: Any) -> list[Layer | None]:
    kind, has_bias = type(part), getattr(part, "bias", None) is not None
    if kind is nn.Sequential:
        return [step for inner in part for step in _steps_of(inner)]
    if kind in (nn.Linear, ValueHead) and has_bias and part.bias.shape == part.weight.shape[:1]:
        linear = Layer(LINEAR, tensors=(part.weight, part.bias), n_in=part.weight.shape[1])
        return [linear, *_steps_of(part.unit)] if kind is ValueHead else [linear]
    if kind is nn.LayerNorm and len(part.normalized_shape) == 1 and has_bias == part.elementwise_affine:
        gain = [Layer(GAIN, tensors=(part.weight, part.bias), n_in=len(part.weight))] if has_bias else []
        return [Layer(NORMALIZE, part.eps, n_in=part.normalized_shape[0]), *gain]
    if kind in (nn.Parameter, th.Tensor) and part.dtype == th.float32:
        return [Layer(APPEND if kind is nn.Parameter else SCALE, tensors=(part,))]
    return [Layer(*ACTIVATIONS[kind](part)) if kind in ACTIVATIONS else None]
