"""Networks computed by NumPy, on views of the torch weights."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sb3_ac_family.maths.arrays import map_arrays, to_numpy
from sb3_ac_family.nets.features import Features
from sb3_ac_family.nets.layers import Layer
from sb3_ac_family.nets.network import Linearization, Network

CHUNK_ROWS = 512
Trace = list[tuple[Layer, np.ndarray, np.ndarray]]
"""Each layer of a head, with its input and its output."""


class NumpyNetwork(Network):
    """Fixed features, and then layers in sequence. Several heads on those features give a column each."""

    def __init__(self, features: Features, heads: list[list[Layer]]) -> None:
        super().__init__([parameter for head in heads for layer in head for parameter in layer.parameters])
        self.features, self.heads = features, heads
        self._steps = [layer.forward for layer in heads[0]]

    def own(self, batch: Any) -> Any:
        return map_arrays(to_numpy, batch)

    def chunk_rows(self, inputs: Any) -> int:
        return min(CHUNK_ROWS, self.most_rows)

    def compute(self, inputs: Any) -> np.ndarray:
        if len(self.heads) > 1:
            return self.differentiate(inputs).outputs
        x = self.features(inputs)
        for step in self._steps:
            x = step(x)
        return x

    def differentiate(self, inputs: Any) -> "NumpyLinearization":
        return NumpyLinearization(self, inputs)


class NumpyLinearization(Linearization):
    def __init__(self, network: NumpyNetwork, inputs: Any) -> None:
        self._network, self._inputs, self._features = network, inputs, network.features(inputs)
        self._traces: list[Trace] = []
        for head in network.heads:
            trace, x = [], self._features
            for layer in head:
                trace.append((layer, x, y := layer.forward(x)))
                x = y
            self._traces.append(trace)
        self.outputs = _side_by_side([trace[-1][2] for trace in self._traces])

    def _heads(self, u: np.ndarray) -> Iterable[tuple[Trace, np.ndarray]]:
        u = u.astype(np.float32, copy=False)
        return [(self._traces[0], u)] if len(self._traces) == 1 else zip(self._traces, u.T[:, :, None], strict=True)

    def backpropagate(self, u: np.ndarray) -> list[tuple[Layer, np.ndarray, np.ndarray]]:
        """Each layer that has parameters, in order, with its input and the gradient at its output."""
        steps = []
        for trace, dy in self._heads(u):
            backward = []
            for layer, x, y in reversed(trace):
                if layer.parameters:
                    backward.append((layer, x, dy))
                if x is not self._features:
                    dy = layer.backward(x, y, dy)
            steps += reversed(backward)
        return steps

    def gradient(self, u: np.ndarray) -> np.ndarray:
        return np.concatenate([g for layer, x, dy in self.backpropagate(u) for g in layer.gradients(x, dy)], None)

    def gradients_with_input(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one head that begins with a linear layer: Jᵀu, and the gradient at the features."""
        steps = self.backpropagate(u)
        first, x, dy = steps[0]
        gradients = [g for layer, x, dy in steps for g in layer.gradients(x, dy)]
        return np.concatenate(gradients, None), first.backward(x, x, dy)

    def row_gradients(self, u: np.ndarray) -> np.ndarray:
        if len(u) == 1:
            return self.gradient(u)[None]
        return _side_by_side([g for layer, x, dy in self.backpropagate(u) for g in layer.row_gradients(x, dy)])

    def action_gradient(self, u: np.ndarray) -> np.ndarray:
        total: Any = 0
        for trace, dy in self._heads(u):
            for layer, x, y in reversed(trace):
                dy = layer.backward(x, y, dy)
            total = total + dy[:, -self._inputs[1].shape[1] :]
        return total

    def tangent(self, v: np.ndarray, feature_change: np.ndarray | None = None) -> np.ndarray:
        changes, columns = iter(self._network.split(v.astype(np.float32, copy=False))), []
        for trace in self._traces:
            dx: Any = feature_change
            for layer, x, y in trace:
                dx = layer.tangent(x, y, dx, [next(changes) for _ in layer.parameters])
            columns.append(dx)
        return _side_by_side(columns)


def with_actions(features: Features) -> Callable[[tuple[Any, np.ndarray]], np.ndarray]:
    """The features of (observations, actions): those of the observations, and then the actions themselves."""
    return lambda pairs: np.concatenate([features(pairs[0]), pairs[1]], axis=1, dtype=np.float32)


def _side_by_side(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)
