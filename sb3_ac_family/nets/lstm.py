"""An LSTM (Hochreiter and Schmidhuber, 1997) through sequences of rows, on the weights of torch's `nn.LSTM`.

The recursion is written out, because fused kernels may lack the second derivative that a Fisher product needs.
A layer's state is [h, c] in one row, and the gates are in torch's order: input, forget, candidate, output.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from sb3_ac_family.maths.arrays import Array, PolicyInputs, like, map_arrays, namespace, to_numpy
from sb3_ac_family.maths.sequences import Sequences
from sb3_ac_family.nets.in_numpy import NumpyLinearization, NumpyNetwork
from sb3_ac_family.nets.layers import Layer, column_sums
from sb3_ac_family.nets.network import Linearization, Network

CHUNK_ROWS = 4096


class Memory(NamedTuple):
    """An LSTM within a network: what it reads, where its state is in the policy's memory, and what reads it."""

    features: Callable[[Any], Array]
    lstm: nn.LSTM
    slot: slice
    top: Callable[[Array], Array]


class Recurrence:
    """Computes a `Memory`, by torch or on NumPy views of its weights."""

    def __init__(self, memory: Memory, in_numpy: bool = False) -> None:
        self.features, lstm, self.slot, self.top = memory
        self.width = lstm.hidden_size
        self._weights: Any = lstm.all_weights
        if in_numpy:
            self._weights = [[weight.detach().numpy() for weight in layer] for layer in lstm.all_weights]
        # σ(z) = ½ + ½ tanh(z/2), so one tanh serves all four gates.
        self._halves = like(np.array([0.5, 0.5, 1, 0.5], np.float32).repeat(self.width)[None], self._weights[0][0])
        self._lifts = 1 - self._halves

    def _cell(self, z: Array, h: Array, c: Array, recurrent: Array) -> tuple[Array, Array, Array]:
        xp, n = namespace(z), self.width
        gates = xp.tanh((z + h @ recurrent.T) * self._halves) * self._halves + self._lifts
        c = gates[:, n : 2 * n] * c + gates[:, :n] * gates[:, 2 * n : 3 * n]
        return gates, gates[:, 3 * n :] * xp.tanh(c), c

    def unroll(self, x: Array, state: Array, times: Sequence[slice]) -> list[tuple[Array, Array, Array]]:
        """The gates, h and c of each layer, for inputs in the order of `Sequences.by_time`."""
        layers, n = [], self.width
        for index, (reading, recurrent, *biases) in enumerate(self._weights):
            z, steps = sum(biases, x @ reading.T), []
            h, c = (state[:, (2 * index + part) * n : (2 * index + part + 1) * n] for part in (0, 1))
            for rows in times:
                going_on = slice(None if rows.stop is None else rows.stop - rows.start)
                steps.append(self._cell(z[rows], h[going_on], c[going_on], recurrent))
                _, h, c = steps[-1]
            layers.append(
                steps[0] if len(steps) == 1 else tuple(map(namespace(z).concatenate, zip(*steps, strict=True)))
            )
            x = layers[-1][1]
        return layers

    def advance(self, observations: Any, memory: Array) -> Array:
        """This LSTM's state after one step."""
        layers = self.unroll(self.features(observations), memory[:, self.slot], [slice(None)])
        return namespace(memory).concatenate([part for layer in layers for part in layer[1:]], axis=1)

    def outputs(self, state: Array) -> Array:
        """The network's outputs at the step that led to `state`."""
        return self.top(state[:, -2 * self.width : -self.width])

    def __call__(self, inputs: PolicyInputs) -> Array:
        sequences = Sequences(inputs)
        if sequences.are_rows:
            return self.outputs(self.advance(inputs["observations"], inputs["memory"]))
        order, times = sequences.by_time()
        x, state = self.features(inputs["observations"])[order], inputs["memory"][order[times[0]], self.slot]
        return self.top(self.unroll(x, state, times)[-1][1][np.argsort(order)])


class NumpyLstmNetwork(Network):
    """Fixed features, an LSTM of one layer, and then `layers`."""

    def __init__(self, features: Callable, memory: Memory, layers: list[Layer]) -> None:
        self.head = NumpyNetwork(np.asarray, [layers])
        super().__init__([*memory.lstm.all_weights[0], *self.head.parameters])
        self.recurrence = Recurrence(memory._replace(features=features, top=self.head.compute), in_numpy=True)
        self.recurrent_weights = memory.lstm.weight_hh_l0.detach().numpy()  # type: ignore[operator]

    def own(self, batch: Any) -> Any:
        return map_arrays(to_numpy, batch)

    def chunk_rows(self, inputs: Any) -> int:
        return min(CHUNK_ROWS, self.most_rows)

    def compute(self, inputs: PolicyInputs) -> np.ndarray:
        assert self.recurrence
        return self.recurrence(inputs)

    def differentiate(self, inputs: PolicyInputs) -> "LstmLinearization":
        return LstmLinearization(self, inputs)


class LstmLinearization(Linearization):
    """Backpropagation through time, and its transpose. Within it, rows are in the order of time."""

    def __init__(self, network: NumpyLstmNetwork, inputs: PolicyInputs) -> None:
        recurrence, sequences = network.recurrence, Sequences(inputs)
        assert recurrence
        self._network, n = network, recurrence.width
        if sequences.are_rows:
            self._order, self._times = np.arange(sequences.count), [slice(0, sequences.count)]
        else:
            self._order, self._times = sequences.by_time()
        self._unorder = np.argsort(self._order)
        self._x = recurrence.features(inputs["observations"])[self._order]
        first = inputs["memory"][self._order[self._times[0]], recurrence.slot]
        ((self._gates, h, self._c),) = recurrence.unroll(self._x, first, self._times)
        steps = zip(self._times, self._times[1:], strict=False)
        before = [slice(rows.start, rows.start + later.stop - later.start) for rows, later in steps]
        self._h_before = np.concatenate([first[:, :n], *(h[rows] for rows in before)])
        self._c_before = np.concatenate([first[:, n:], *(self._c[rows] for rows in before)])
        self._head = NumpyLinearization(network.head, h)
        self.outputs = self._head.outputs[self._unorder]

    @cached_property
    def _slopes(self) -> tuple[np.ndarray, ...]:
        """With z the gates' inputs: ∂c/∂z for the first three gates, ∂h/∂z for the last, ∂h/∂c and ∂c/∂c_before."""
        (i, f, g, o), squashed = np.split(self._gates, 4, axis=1), np.tanh(self._c)
        of_c = np.stack([g * i * (1 - i), self._c_before * f * (1 - f), i * (1 - g * g)], axis=1)
        return of_c, squashed * o * (1 - o), o * (1 - squashed * squashed), f.copy()

    def gradient(self, u: np.ndarray) -> np.ndarray:
        of_c, of_h, through_c, forget = self._slopes
        head_gradient, dh = self._head.gradients_with_input(u[self._order])
        dz, later_h, later_c = np.empty((len(dh), 4, dh.shape[1]), np.float32), dh[:0], dh[:0]
        for rows in reversed(self._times):
            h = dh[rows]
            h[: len(later_h)] += later_h
            c = through_c[rows] * h
            c[: len(later_c)] += later_c
            dz[rows, :3], dz[rows, 3] = of_c[rows] * c[:, None], of_h[rows] * h
            later_h, later_c = dz[rows].reshape(len(h), -1) @ self._network.recurrent_weights, forget[rows] * c
        flat = dz.reshape(len(dz), -1)
        biases = column_sums(flat)
        return np.concatenate([flat.T @ self._x, flat.T @ self._h_before, biases, biases, head_gradient], axis=None)

    def tangent(self, v: np.ndarray) -> np.ndarray:
        of_c, of_h, through_c, forget = self._slopes
        v = v.astype(np.float32, copy=False)
        reading, recurrent, *biases = self._network.split(v)[:4]
        direct = self._x @ reading.T + self._h_before @ recurrent.T + sum(biases)
        dh = np.empty_like(of_h)
        h = c = np.zeros_like(of_h[self._times[0]])
        for rows in self._times:
            count = rows.stop - rows.start
            dz = (direct[rows] + h[:count] @ self._network.recurrent_weights.T).reshape(count, 4, -1)
            c = forget[rows] * c[:count] + np.einsum("rgn,rgn->rn", of_c[rows], dz[:, :3])
            h = dh[rows] = of_h[rows] * dz[:, 3] + through_c[rows] * c
        return self._head.tangent(v[len(v) - self._network.head.size :], dh)[self._unorder]
