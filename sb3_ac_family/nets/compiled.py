"""Networks computed by the kernels. They take and give NumPy arrays."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch as th

from sb3_ac_family.kernels.layers import side_by_side
from sb3_ac_family.maths.arrays import map_arrays, to_numpy
from sb3_ac_family.nets.features import Features
from sb3_ac_family.nets.layers import Layer, Layers
from sb3_ac_family.nets.network import CHUNK_FEATURES, Linearization, Network
from sb3_ac_family.nets.threads import map_in_threads

CHUNK_ROWS = 512
THREADS_WORK = 10**7
"""In rows times weights."""


class KernelNetwork(Network):
    def own(self, batch: Any) -> Any:
        return map_arrays(to_numpy, batch)

    def chunk_rows(self, inputs: Any) -> int:
        return min(CHUNK_ROWS, self.most_rows)

    def compute(self, inputs: Any) -> np.ndarray:
        return self.differentiate(inputs).outputs

    def map_spans(self, function: Callable[[slice], Any], spans: list[slice]) -> Iterable[Any]:
        """Threads are worth their start only on much work, and hold each chunk's result until all are done."""
        is_worth_threads = spans[-1].start * self.size >= THREADS_WORK and len(spans) * self.size <= CHUNK_FEATURES
        is_narrow = self.most_rows >= CHUNK_ROWS * th.get_num_threads()
        return map_in_threads(function, spans) if is_worth_threads and is_narrow else map(function, spans)


class CompiledNetwork(KernelNetwork):
    """Fixed features, and then layers in sequence. Several heads on those features give a column each."""

    def __init__(self, features: Features, heads: list[Layers]) -> None:
        super().__init__([parameter for head in heads for parameter in head.parameters])
        self.features, self.heads = features, heads

    def compute(self, inputs: Any) -> np.ndarray:
        if len(self.heads) > 1:
            return super().compute(inputs)
        return self.heads[0].forward(self.features(inputs))[0]

    def differentiate(self, inputs: Any) -> "HeadLinearization | JointLinearization":
        x = self.features(inputs)
        if len(self.heads) == 1:
            return HeadLinearization(self.heads[0], x, inputs)
        return JointLinearization([HeadLinearization(head, x, inputs) for head in self.heads])


class HeadLinearization(Linearization):
    def __init__(self, head: Layers, x: np.ndarray, inputs: Any) -> None:
        self.head, self._x, self._inputs = head, x, inputs
        self.outputs, self._work = head.forward(x)

    def gradient(self, u: np.ndarray) -> np.ndarray:
        return self.head.backward(self._x, self._work, u, 1)[0][0]

    def row_gradients(self, u: np.ndarray) -> np.ndarray:
        return self.head.backward(self._x, self._work, u, len(self._x))[0]

    def action_gradient(self, u: np.ndarray) -> np.ndarray:
        return self.head.backward(self._x, self._work, u, 0, to_input=True)[1][:, -self._inputs[1].shape[1] :]

    def tangent(self, v: np.ndarray) -> np.ndarray:
        return self.head.tangent(self._x, self._work, v)

    def backpropagate(self, u: np.ndarray) -> Iterable[tuple[Layer, np.ndarray, np.ndarray]]:
        return self.head.backpropagate(self._x, self._work, u)


class JointLinearization(Linearization):
    """Of heads that give a column each."""

    def __init__(self, parts: list[HeadLinearization]) -> None:
        self._parts, self.outputs = parts, np.concatenate([part.outputs for part in parts], axis=1)

    def _columns(self, u: np.ndarray) -> Iterable[tuple[HeadLinearization, np.ndarray]]:
        return zip(self._parts, u.T[:, :, None], strict=True)

    def gradient(self, u: np.ndarray) -> np.ndarray:
        return np.concatenate([part.gradient(column) for part, column in self._columns(u)])

    def row_gradients(self, u: np.ndarray) -> np.ndarray:
        return np.concatenate([part.row_gradients(column) for part, column in self._columns(u)], axis=1)

    def action_gradient(self, u: np.ndarray) -> Any:
        return sum(part.action_gradient(column) for part, column in self._columns(u))

    def tangent(self, v: np.ndarray) -> np.ndarray:
        pieces = np.split(v, np.cumsum([part.head.size for part in self._parts])[:-1])
        return np.concatenate([part.tangent(piece) for part, piece in zip(self._parts, pieces, strict=True)], axis=1)


def with_actions(features: Features) -> Callable[[tuple[Any, np.ndarray]], np.ndarray]:
    """The features of (observations, actions): those of the observations, and then the actions themselves."""
    return lambda pairs: side_by_side(features(pairs[0]), np.ascontiguousarray(pairs[1], np.float32))
