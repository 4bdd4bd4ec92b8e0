"""Networks computed by torch: any differentiable function, on any device."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch as th
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_ac_family.maths.arrays import dot, leaves, n_rows, norm, on_device, take
from sb3_ac_family.nets.network import Linearization, Network

CHUNK_ROWS, CHUNK_NUMBERS = 4096, 2**22
"""A chunk has at most so many rows, and so many numbers in its inputs. On a GPU it has `GPU_FACTOR` times as many."""
GPU_FACTOR = 16
CACHED_NUMBERS, FEWEST_ROWS = 2**18, 64
"""On the CPU a chunk of wide rows is smaller still, so that it stays in the cache."""
KEPT_NUMBERS = 2**24
"""A linearization holds the activations of so many input numbers, or on a GPU of `GPU_FACTOR` times as many."""
BATCHED_ROWS_SIZE = 200_000
"""One batched pass gives every row's gradient at rows² times a row's cost, which pays below this many parameters."""


class TorchNetwork(Network):
    """`function` of a batch of tensors. With `whole_batches` it is never given chunks, as batch norm needs."""

    def __init__(
        self, function: Callable, parameters: Sequence[nn.Parameter], device: th.device, whole_batches: bool = False
    ) -> None:
        super().__init__(parameters)
        self.function, self.device, self._whole_batches = function, device, whole_batches
        self._factor = 1 if device.type == "cpu" else GPU_FACTOR
        self.has_second_derivative: bool | None = None
        """None until a batch has settled it for every parameter."""
        # Two passes forward take half the time of a convolution's second derivative. A GPU rounds too much for them.
        self.prefers_differences = device.type == "cpu" and any(p.ndim == 4 for p in self.parameters)

    def own(self, batch: Any) -> Any:
        return on_device(batch, self.device)

    def chunk_rows(self, inputs: Any) -> int:
        if self._whole_batches:
            return n_rows(inputs)
        rows = min(CHUNK_ROWS * self._factor, self._rows_in(CHUNK_NUMBERS, inputs))
        return min(rows, max(self._rows_in(CACHED_NUMBERS, inputs), FEWEST_ROWS)) if self._factor == 1 else rows

    def kept_rows(self, inputs: Any) -> int:
        return min(16 * CHUNK_ROWS * self._factor, self._rows_in(KEPT_NUMBERS, inputs))

    def _rows_in(self, numbers: int, inputs: Any) -> int:
        width = max(sum(math.prod(part.shape[1:]) for part in leaves(inputs)), self.width)
        return max(numbers * self._factor // width, 1)

    def compute(self, inputs: Any) -> th.Tensor:
        with th.no_grad():
            return self.function(self.own(inputs))

    def differentiate(self, inputs: Any) -> "TorchLinearization":
        return TorchLinearization(self, self.own(inputs))


class TorchLinearization(Linearization):
    def __init__(self, network: TorchNetwork, inputs: Any) -> None:
        if isinstance(inputs, tuple):
            inputs = (inputs[0], inputs[1].detach().float().requires_grad_())
        # The fused kernels for attention have no second derivative.
        with th.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            self._outputs = network.function(inputs)
        self.outputs, self._network, self._inputs = self._outputs.detach(), network, inputs

    def _pull_back(self, u: th.Tensor, batched: bool = False, create_graph: bool = False) -> th.Tensor:
        parameters, shape = self._network.parameters, u.shape[: int(batched)]
        if not (parameters and self._outputs.requires_grad):
            return self.outputs.new_zeros((*shape, self._network.size))
        pieces = th.autograd.grad(
            self._outputs, parameters, u.to(self.outputs), retain_graph=True, create_graph=create_graph,
            allow_unused=True, is_grads_batched=batched,
        )  # fmt: skip
        whole = [p.new_zeros(shape + p.shape) if g is None else g for p, g in zip(parameters, pieces, strict=True)]
        return th.cat([piece.reshape(*shape, -1) for piece in whole], dim=-1)

    def gradient(self, u: th.Tensor) -> th.Tensor:
        return self._pull_back(u)

    def row_gradients(self, u: th.Tensor) -> th.Tensor:
        if len(u) == 1:
            return self._pull_back(u)[None]
        if self._network.size < BATCHED_ROWS_SIZE:
            with suppress(RuntimeError):  # Not every backward function can be batched.
                return self._pull_back(th.eye(len(u), device=u.device)[:, :, None] * u, batched=True)
        rows = [slice(row, row + 1) for row in range(len(u))]
        return th.stack([self._network.differentiate(take(self._inputs, row)).gradient(u[row]) for row in rows])

    def action_gradient(self, u: th.Tensor) -> th.Tensor:
        return th.autograd.grad(self._outputs, self._inputs[1], u.to(self.outputs), retain_graph=True)[0]

    def tangent(self, v: th.Tensor) -> th.Tensor:
        v = v.to(self.outputs)
        is_exact = not self._network.prefers_differences and self._differentiates_twice
        return self._exact_tangent(v) if is_exact else self._difference(v)

    @cached_property
    def _transposed_map(self) -> tuple[th.Tensor, th.Tensor]:
        u = th.zeros_like(self._outputs, requires_grad=True)
        with th.enable_grad():
            return u, self._pull_back(u, create_graph=True)

    def _exact_tangent(self, v: th.Tensor) -> th.Tensor:
        # u ↦ Jᵀu is linear, so its own gradient is a product with J, and the forward pass is not run again.
        u, pulled_back = self._transposed_map
        return th.autograd.grad(pulled_back, u, v, retain_graph=True)[0]

    @cached_property
    def _differentiates_twice(self) -> bool:
        """Test u·Jv = Jᵀu·v. A backward function that autograd cannot follow raises an error, or drops its term."""
        network = self._network
        if network.has_second_derivative is not None:
            return network.has_second_derivative
        u = th.randn(self.outputs.shape, generator=th.Generator().manual_seed(0)).to(self.outputs)
        pulled_back = self._pull_back(u)
        sizes = [dot(piece, piece) for piece in network.split(pulled_back)]
        # Each parameter gets an equal share of the product, so that a small term cannot go missing unseen.
        floor = 1e-9 * sum(sizes)
        if not floor > 0:
            return False
        pieces = zip(network.split(pulled_back), sizes, strict=True)
        v = th.cat([piece.ravel() / max(size, floor) for piece, size in pieces])
        try:
            agrees = math.isclose(dot(u, self._exact_tangent(v)), dot(pulled_back, v), rel_tol=1e-3)
        except RuntimeError:
            agrees = False
        if not agrees or min(sizes) > floor:  # A parameter that this batch did not reach is still untested.
            network.has_second_derivative = agrees
        return agrees

    def _difference(self, v: th.Tensor) -> th.Tensor:
        """Jv by a central difference. The weights are swapped, not edited, so that the graph of this batch holds."""
        network, length = self._network, 1e-2 / max(norm(v), 1e-30)
        originals, ends = [parameter.data for parameter in network.parameters], []
        try:
            for step in (length * v, -length * v):
                for parameter, original, change in zip(network.parameters, originals, network.split(step), strict=True):
                    parameter.data = original + change
                ends.append(network.compute(self._inputs))
        finally:
            for parameter, original in zip(network.parameters, originals, strict=True):
                parameter.data = original
        return (ends[0] - ends[1]) / (2 * length)
