"""A network on observations with sets, computed by the kernels. Only the entities that are present cost anything."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from sb3_ac_family.nets.columns import Columns
from sb3_ac_family.nets.compiled import KernelNetwork
from sb3_ac_family.nets.layers import Layer, Layers
from sb3_ac_family.nets.network import Linearization
from sb3_ac_family.nets.sets import Pooling
from sb3_ac_family.spaces.flat import PRESENT


class PooledNetwork(KernelNetwork):
    """θ is the weights of each set's network, and then those of `head`."""

    def __init__(self, features: Columns, entity_layers: list[Layers], head: Layers) -> None:
        super().__init__([parameter for layers in (*entity_layers, head) for parameter in layers.parameters])
        self.features, self.entity_layers, self.head = features, entity_layers, head

    def differentiate(self, inputs: Any) -> "PooledLinearization":
        return PooledLinearization(self, inputs)


class PooledLinearization(Linearization):
    def __init__(self, network: PooledNetwork, inputs: Any) -> None:
        self._head, self._x = network.head, network.features(inputs)
        self._sets: list[tuple[Layers, slice, np.ndarray, np.ndarray, Pooling]] = []
        for layers, (key, span, features, _) in zip(network.entity_layers, network.features.sets, strict=True):
            present = inputs[key + PRESENT] != 0
            outputs, work = layers.forward(x := features(inputs[key][present]))
            self._x[:, span] = (pooling := Pooling(outputs, present.sum(1))).features()
            self._sets.append((layers, span, x, work, pooling))
        self.outputs, self._work = self._head.forward(self._x)

    def gradient(self, u: np.ndarray) -> np.ndarray:
        of_head, dx = self._head.backward(self._x, self._work, u, 1, to_input=True)
        own = [layers.backward(x, work, pool.gradient(dx[:, span]), 1)[0] for layers, span, x, work, pool in self._sets]
        return np.concatenate([*own, of_head], axis=None)

    def row_gradients(self, u: np.ndarray) -> np.ndarray:
        of_head, dx = self._head.backward(self._x, self._work, u, len(u), to_input=True)
        own = [
            pooling.sums(layers.backward(x, work, pooling.gradient(dx[:, span]), len(x))[0])
            for layers, span, x, work, pooling in self._sets
        ]
        return np.concatenate([*own, of_head], axis=1)

    def tangent(self, v: np.ndarray) -> np.ndarray:
        *pieces, of_head = np.split(v, list(accumulate(layers.size for layers, *_ in self._sets)))
        dx = np.zeros_like(self._x)
        for piece, (layers, span, x, work, pooling) in zip(pieces, self._sets, strict=True):
            dx[:, span.start : span.stop - 1] = pooling.tangent(layers.tangent(x, work, piece))
        return self._head.tangent(self._x, self._work, of_head, dx)

    def backpropagate(self, u: np.ndarray) -> Iterable[tuple[Layer, np.ndarray, np.ndarray]]:
        raise ValueError("kfac=True takes no sets, whose entities share their layers. Use kfac=False.")
