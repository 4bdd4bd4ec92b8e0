"""A network as a function with derivatives, which is all that an update rule knows of it.

Its outputs and gradients are NumPy arrays or torch tensors, whichever computes it. Large batches pass through it in
chunks, which stay in the processor's cache and bound the memory in use.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch as th
from torch import nn

from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, PolicyInputs, concatenate, n_rows, take
from sb3_ac_family.maths.sequences import Sequences

CHUNK_FEATURES, KEPT_FEATURES = 2**24, 2**26
"""The most numbers at the widest layer in a chunk, and in all that a linearization holds."""


class Linearization(ABC):
    """A network's outputs z on one batch, and products with J = ∂z/∂θ there. It holds until θ changes."""

    outputs: Array

    @abstractmethod
    def gradient(self, u: Array) -> Array:
        """Jᵀu, summed over the batch, as one vector like θ."""

    def mean_gradient(self, u: Array, factor: float = 1.0) -> Array:
        """`factor` times the mean of Jᵀu over the rows of all ranks."""
        return ranks.average(self.gradient(u * (factor / len(u))), len(u))

    def row_gradients(self, u: Array) -> Array:
        """Jᵀu for each row of the batch, of shape (rows, size of θ)."""
        raise NotImplementedError

    def action_gradient(self, u: Array) -> Array:
        """For a network of (observations, actions): the gradient of Σ u·z in the actions."""
        raise NotImplementedError

    @abstractmethod
    def tangent(self, v: Array) -> Array:
        """Jv: how the outputs move as θ moves along v."""

    def map_chunks(self, function: Callable[[slice, "Linearization"], Any]) -> Iterable[Any]:
        """`function` of each chunk's rows and of the linearization on them, in order."""
        return [function(slice(None), self)]


class Network(ABC):
    """Maps a batch of inputs to outputs of shape (rows, width). θ is `parameters`, laid end to end.

    The inputs may be `PolicyInputs`. Then an actor's outputs are those among the allowed actions, and a network with
    memory runs through each sequence from the hidden state of its first row.
    """

    restrict: Callable[[Array, Array], Array] | None = None
    """An actor's `Distribution.restricted`."""
    recurrence: Any = None
    """A `Recurrence`, if the network has memory."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        edges = [0, *accumulate(parameter.numel() for parameter in parameters)]
        self.size = edges[-1]
        self.width = max((p.shape[1] for p in parameters if p.ndim == 2), default=1)
        """The numbers in a row of the widest layer's input. Features can be far more than the observations."""
        self.most_rows = max(CHUNK_FEATURES // self.width, 1)
        self._layout = [(slice(*span), tuple(p.shape)) for span, p in zip(pairwise(edges), parameters, strict=True)]

    @abstractmethod
    def own(self, batch: Any) -> Any:
        """A batch of arrays as this network's kind of array."""

    @abstractmethod
    def compute(self, inputs: Any) -> Array:
        """The outputs in one pass, with no regard to masks."""

    @abstractmethod
    def differentiate(self, inputs: Any) -> Linearization:
        """The same, with derivatives."""

    def evaluate(self, inputs: Any) -> Array:
        """The outputs, in one pass."""
        if type(inputs) is not PolicyInputs:
            return self.compute(inputs)
        return self._allowed(self.compute(inputs if self.recurrence else inputs["observations"]), inputs)

    def linearize_whole(self, inputs: Any) -> Linearization:
        if type(inputs) is not PolicyInputs:
            return self.differentiate(inputs)
        # J needs no change: a distribution's derivatives are exactly 0 at the outputs that a mask has fixed.
        linearization = self.differentiate(inputs if self.recurrence else inputs["observations"])
        linearization.outputs = self._allowed(linearization.outputs, inputs)
        return linearization

    def _allowed(self, outputs: Array, inputs: PolicyInputs) -> Array:
        return (
            self.restrict(outputs, self.own(inputs["forbidden"]))
            if self.restrict and "forbidden" in inputs
            else outputs
        )

    @abstractmethod
    def chunk_rows(self, inputs: Any) -> int: ...

    def kept_rows(self, inputs: Any) -> int:
        """How many rows' activations a linearization may hold. The other rows' are computed again for each product."""
        return KEPT_FEATURES // self.width

    def spans(self, inputs: Any) -> list[slice]:
        """The rows of each chunk."""
        size, sequences = self.chunk_rows(inputs), Sequences(inputs)
        if not sequences.are_rows:
            return sequences.spans(size)
        return [slice(first, first + size) for first in range(0, n_rows(inputs), size)]

    def map_spans(self, function: Callable[[slice], Any], spans: list[slice]) -> Iterable[Any]:
        return map(function, spans)

    def __call__(self, inputs: Any) -> Array:
        if n_rows(inputs) <= self.chunk_rows(inputs):
            return self.evaluate(inputs)
        return concatenate(self.map_spans(lambda rows: self.evaluate(take(inputs, rows)), self.spans(inputs)))

    def linearize(self, inputs: Any) -> Linearization:
        if n_rows(inputs) <= self.chunk_rows(inputs):
            return self.linearize_whole(inputs)
        return ChunkedLinearization(self, inputs)

    def split(self, vector: Array) -> list[Array]:
        """Views of a vector like θ, one in the shape of each parameter."""
        return [vector[span].reshape(shape) for span, shape in self._layout]

    def get_vector(self) -> Array:
        return self.own(nn.utils.parameters_to_vector(self.parameters).detach())

    def set_vector(self, vector: Array) -> None:
        """Write θ in place, so that views of the weights stay true."""
        for parameter, values in zip(self.parameters, self.split(th.as_tensor(vector)), strict=True):
            parameter.detach().copy_(values)


class ChunkedLinearization(Linearization):
    def __init__(self, network: Network, inputs: Any) -> None:
        self._network, self._inputs, self._spans = network, inputs, network.spans(inputs)
        self._kept: dict[int, Linearization] = {}
        limit = network.kept_rows(inputs)

        def outputs(rows: slice) -> Array:
            if rows.start >= limit:
                return network.evaluate(take(inputs, rows))
            self._kept[rows.start] = network.linearize_whole(take(inputs, rows))
            return self._kept[rows.start].outputs

        self.outputs = concatenate(network.map_spans(outputs, self._spans))

    def map_chunks(self, function: Callable[[slice, Linearization], Any]) -> Iterable[Any]:
        def apply(rows: slice) -> Any:
            return function(rows, self._kept.get(rows.start) or self._network.linearize_whole(take(self._inputs, rows)))

        return self._network.map_spans(apply, self._spans)

    def gradient(self, u: Array) -> Array:
        return sum(self.map_chunks(lambda rows, chunk: chunk.gradient(u[rows])))

    def row_gradients(self, u: Array) -> Array:
        return concatenate(self.map_chunks(lambda rows, chunk: chunk.row_gradients(u[rows])))

    def action_gradient(self, u: Array) -> Array:
        return concatenate(self.map_chunks(lambda rows, chunk: chunk.action_gradient(u[rows])))

    def tangent(self, v: Array) -> Array:
        return concatenate(self.map_chunks(lambda _, chunk: chunk.tangent(v)))
