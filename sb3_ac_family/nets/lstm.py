"""An LSTM (Hochreiter and Schmidhuber, 1997) through sequences of rows, on the weights of torch's `nn.LSTM`.

The recursion is written out, because fused kernels may lack the second derivative that a Fisher product needs.
A layer's state is [h, c] in one row, and the gates are in torch's order: input, forget, candidate, output.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_ac_family.kernels import lstm as kernels
from sb3_ac_family.maths.arrays import Array, PolicyInputs, concatenate, take
from sb3_ac_family.maths.sequences import Sequences
from sb3_ac_family.nets.compiled import KernelNetwork
from sb3_ac_family.nets.features import Features
from sb3_ac_family.nets.layers import Layers
from sb3_ac_family.nets.network import Linearization


class Memory(NamedTuple):
    """An LSTM within a network: what it reads, where its state is in the policy's memory, and what reads it."""

    features: Callable[[Any], Array]
    lstm: nn.LSTM
    slot: slice
    top: Callable[[Array], Array]


class Recurrence:
    """Computes a `Memory` by torch."""

    def __init__(self, memory: Memory) -> None:
        self.features, self._lstm, self.slot, self.top = memory
        self.width = self._lstm.hidden_size

    def unroll(self, x: Array, state: Array, counts: Sequence[int] = ()) -> list[tuple[Array, Array]]:
        """The h and c of each layer, for inputs in the order of `Sequences.by_time`, with `counts` rows at each time.

        Without `counts` it takes one step, in a form that `export` can trace for any number of rows.
        """
        layers, states = [], state.split(self.width, dim=1)
        for index, (reading, recurrent, *biases) in enumerate(self._lstm.all_weights):
            h, c, steps = states[2 * index], states[2 * index + 1], []
            inputs = sum(biases, x @ reading.T)
            for z in inputs.split(counts) if counts else [inputs]:
                h, c = (h[: len(z)], c[: len(z)]) if counts else (h, c)
                i, f, g, o = (z + h @ recurrent.T).chunk(4, dim=1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                steps.append((h := o.sigmoid() * c.tanh(), c))
            layers.append(concatenate(steps))
            x = layers[-1][0]
        return layers

    def advance(self, observations: Any, memory: Array) -> Array:
        """This LSTM's state after one step."""
        layers = self.unroll(self.features(observations), memory[:, self.slot])
        return th.cat([part for layer in layers for part in layer], dim=1)

    def outputs(self, state: Array) -> Array:
        """The network's outputs at the step that led to `state`."""
        return self.top(state[:, -2 * self.width : -self.width])

    def __call__(self, inputs: PolicyInputs) -> Array:
        sequences = Sequences(inputs)
        if sequences.are_rows:
            return self.outputs(self.advance(inputs["observations"], inputs["memory"]))
        order, edges = sequences.by_time()
        x, state = self.features(inputs["observations"])[order], inputs["memory"][order[: edges[1]], self.slot]
        return self.top(self.unroll(x, state, np.diff(edges).tolist())[-1][0][np.argsort(order)])


class CompiledRecurrence:
    """The same by the kernels, for an LSTM of one layer."""

    def __init__(self, features: Features, memory: Memory, head: Layers) -> None:
        self.features, self.slot, self.head, self.width = features, memory.slot, head, memory.lstm.hidden_size
        self._weights = [weight.detach().numpy() for weight in memory.lstm.all_weights[0]]
        self._addresses = np.array([weight.ctypes.data for weight in self._weights])
        self.recurrent, self._n_in = self._weights[1], memory.lstm.input_size

    def unroll(self, x: np.ndarray, memory: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, ...]:
        """For rows in the order of time: the last states, each h, the h before it, and the kernels' slopes."""
        state = memory[:, self.slot].astype(np.float32, "C")
        if (given := (x.shape[1], state.shape)) != (wanted := (self._n_in, (edges[1], 2 * self.width))):
            raise ValueError(f"The LSTM's features and memory have the sizes {given}, and must have {wanted}")
        return state, *kernels.unroll(self._addresses, x, edges, state)

    def advance(self, observations: Any, memory: np.ndarray) -> np.ndarray:
        x = self.features(observations)
        return self.unroll(x, memory, np.array([0, len(x)]))[0]

    def outputs(self, state: np.ndarray) -> np.ndarray:
        return self.head.forward(np.ascontiguousarray(state[:, : self.width]))[0]


class CompiledLstmNetwork(KernelNetwork):
    """Fixed features, an LSTM of one layer, and then `head`."""

    def __init__(self, features: Features, memory: Memory, head: Layers) -> None:
        super().__init__([*memory.lstm.all_weights[0], *head.parameters])
        self.recurrence = CompiledRecurrence(features, memory, head)

    def differentiate(self, inputs: PolicyInputs) -> "LstmLinearization":
        return LstmLinearization(self, inputs)


class LstmLinearization(Linearization):
    """Backpropagation through time, and its transpose. Within it, rows are in the order of time."""

    def __init__(self, network: CompiledLstmNetwork, inputs: PolicyInputs) -> None:
        self._network, lstm = network, network.recurrence
        self._head, (self._order, edges) = lstm.head, Sequences(inputs).by_time()
        self._unorder = np.argsort(self._order)
        self._x = take(lstm.features(inputs["observations"]), self._order)
        _, self._h, self._h_before, slopes = lstm.unroll(self._x, inputs["memory"][self._order[: edges[1]]], edges)
        self._through_time = (lstm.recurrent, edges, slopes)
        outputs, self._work = self._head.forward(self._h)
        self.outputs = outputs[self._unorder]

    def gradient(self, u: np.ndarray) -> np.ndarray:
        head_gradient, dh = self._head.backward(self._h, self._work, u[self._order], 1, to_input=True)
        dz = kernels.unroll_backward(dh, *self._through_time)
        biases = dz.sum(0)
        return np.concatenate([dz.T @ self._x, dz.T @ self._h_before, biases, biases, head_gradient], axis=None)

    def tangent(self, v: np.ndarray) -> np.ndarray:
        v = v.astype(np.float32, copy=False)
        reading, recurrent, bias, second_bias = self._network.split(v)[:4]
        dz = self._x @ reading.T
        dz += self._h_before @ recurrent.T
        dz += bias + second_bias
        dh = kernels.unroll_tangent(dz, *self._through_time)
        return self._head.tangent(self._h, self._work, v[len(v) - self._head.size :], dh)[self._unorder]
