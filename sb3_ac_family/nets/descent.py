"""Moving weights: down flat gradients, by a torch optimiser, and toward another network's."""

import math
from collections.abc import Sequence
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch as th

from sb3_ac_family.kernels.adam import adam_step, follow
from sb3_ac_family.maths.arrays import Array, like, namespace, norm
from sb3_ac_family.nets.network import Network

_OPTIMIZERS = import_module("torch.optim.optimizer")


class Descent:
    """Steps `optimizer` down the summed gradients of `networks`, which may share parameters.

    The optimiser's other parameters get no gradient and stay as they are. Keep it no longer than the networks.
    """

    def __init__(self, optimizer: th.optim.Optimizer, networks: Sequence[Network]) -> None:
        self.optimizer, self._first = optimizer, networks[0]
        self._parameters = list(dict.fromkeys(p for network in networks for p in network.parameters))
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._places: list[np.ndarray] = []
        """Where each network's gradient goes, if they overlap."""
        if sum(network.size for network in networks) > sum(self._sizes):
            spans = dict(zip(self._parameters, pairwise([0, *accumulate(self._sizes)]), strict=True))
            self._places = [np.r_[(slice(0), *(slice(*spans[p]) for p in net.parameters))] for net in networks]
        self._adam: CompiledAdam | None = None

    def step(self, *gradients: Array, max_norm: float | None = None, rate_factor: float = 1.0) -> None:
        """Take one step, given the gradient of a loss for each network, with their sum clipped to `max_norm`.

        The first network's rate is `rate_factor` times the optimiser's.
        """
        total = self._summed(gradients)
        length = norm(total)
        if not math.isfinite(length):
            raise ValueError("Training diverged: a gradient is NaN or infinite. Try a lower learning_rate.")
        factor = max_norm / length if max_norm is not None and length > max_norm else 1.0
        if isinstance(total, np.ndarray) and (adam := self.compiled_adam()):
            adam.step(total, factor, rate_factor, self._first.size)
            return
        total = total if factor == 1 else total * factor
        self.optimizer.zero_grad()  # A gradient that someone else left would be applied too.
        for parameter, piece in zip(self._parameters, th.as_tensor(total).split(self._sizes), strict=True):
            parameter.grad = piece.view_as(parameter).to(parameter)
        before = None if rate_factor == 1 or not self._first.size else self._first.get_vector()
        self.optimizer.step()
        if before is not None:
            self._first.set_vector(before + rate_factor * (self._first.get_vector() - before))
        for parameter in self._parameters:
            parameter.grad = None

    def compiled_adam(self) -> "CompiledAdam | None":
        """What takes the optimiser's steps for it, if a kernel can."""
        if not _is_plain_adam(self.optimizer):
            return None
        if not (self._adam and self._adam.is_current()):
            self._adam = CompiledAdam.of(self.optimizer, self._parameters)
        return self._adam

    def _summed(self, gradients: Sequence[Array]) -> Array:
        if len(gradients) == 1:
            return gradients[0]
        xp = namespace(gradients[0])
        if not self._places:
            return xp.concatenate(gradients)
        total = xp.zeros(sum(self._sizes), dtype=gradients[0].dtype, device=gradients[0].device)
        for place, gradient in zip(self._places, gradients, strict=True):
            total[like(place, total)] += gradient
        return total


class CompiledAdam:
    """Adam's step on the optimiser's own state, which is moved into flat arrays so that one call covers all of it.

    For a small network, `optimizer.step()` spends most of its time on gathering its arguments.
    """

    @classmethod
    def of(cls, optimizer: th.optim.Optimizer, parameters: Sequence[th.Tensor]) -> "CompiledAdam | None":
        """None unless the optimiser has all these parameters, and has stepped each as often as the others."""
        counts = {float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}
        serves = len(counts) == 1 and set(parameters) <= set(optimizer.param_groups[0]["params"])
        return cls(optimizer, parameters) if serves else None

    def __init__(self, optimizer: th.optim.Optimizer, parameters: Sequence[th.Tensor]) -> None:
        self._optimizer, sizes = optimizer, [p.numel() for p in parameters]
        flat = {"step": th.zeros(len(sizes)), "exp_avg": th.zeros(sum(sizes)), "exp_avg_sq": th.zeros(sum(sizes))}
        self._is_shared = parameters[0].is_shared()
        for key, tensor in flat.items():
            first = optimizer.state[parameters[0]].get(key)
            if self._is_shared and th.is_tensor(first) and first.untyped_storage().nbytes() == tensor.nbytes:
                flat[key] = first.as_strided(tensor.shape, (1,), 0)  # Another process has moved it, and uses it too.
                continue
            if self._is_shared:
                tensor.share_memory_()
            for parameter, piece in zip(parameters, tensor if key == "step" else tensor.split(sizes), strict=True):
                state, view = optimizer.state[parameter], piece if key == "step" else piece.view_as(parameter)
                state[key] = view.copy_(th.as_tensor(state.get(key, 0.0)))
        self._counts, self._mean, self._square = (tensor.numpy() for tensor in flat.values())
        self._markers = [(parameter, optimizer.state[parameter]["exp_avg"]) for parameter in parameters]
        self._memory = [parameter.detach().numpy() for parameter in parameters]
        self._weights = np.array([(array.ctypes.data, array.size) for array in self._memory])

    def is_current(self) -> bool:
        """False once any of the optimiser's state has been loaded, cleared or moved, or stepped without the rest."""
        state = self._optimizer.state
        for parameter, marker in self._markers:
            if state.get(parameter, {}).get("exp_avg") is not marker:
                return False
        # Another process may be midway through counting a step of shared state.
        return self._is_shared or len(set(self._counts.tolist())) == 1

    def step(self, gradient: np.ndarray, factor: float, rate_factor: float, n_scaled: int) -> None:
        """Down `factor` times the gradient. The first `n_scaled` weights move `rate_factor` times as far."""
        group, gradient = self._optimizer.param_groups[0], np.ascontiguousarray(gradient, np.float32)
        if gradient.shape != self._mean.shape:
            raise ValueError(f"The gradient has the shape {gradient.shape}, and the weights {self._mean.shape}")
        settings = (float(group["lr"]), *map(float, group["betas"]), group["eps"], factor, rate_factor, n_scaled)
        adam_step(self._weights, gradient, self._counts, self._mean, self._square, *settings)


class Followers:
    """θ̂ ← θ̂ + τ(θ − θ̂) for pairs of a target and a live tensor. Statistics are copied whole."""

    def __init__(self, pairs: list[tuple[th.Tensor, th.Tensor]], may_compile: bool) -> None:
        self._pairs = [(old.detach(), new.detach(), isinstance(new, th.nn.Parameter)) for old, new in pairs]
        self._table = None
        if may_compile and all(
            old.shape == new.shape
            and old.dtype == new.dtype == th.float32
            and old.is_contiguous()
            and new.is_contiguous()
            for old, new in pairs
        ):
            self._table = np.array(
                [(old.data_ptr(), new.data_ptr(), old.numel(), flag) for old, new, flag in self._pairs]
            )

    def step(self, tau: float) -> None:
        if self._table is not None:
            follow(self._table, tau)
            return
        for target, live, is_weight in self._pairs:
            target.copy_(target + tau * (live - target) if is_weight and tau < 1 else live)


def _is_plain_adam(optimizer: Any) -> bool:
    """Whether it is Adam with no option, and with no hook or scheduler that expects to see `step` called.

    torch has no public way to list hooks. If it ever renames these private ones, the answer is no.
    """
    if type(optimizer) is not th.optim.Adam or len(optimizer.param_groups) != 1:
        return False
    group, own, everyones = optimizer.param_groups[0], vars(optimizer), vars(_OPTIMIZERS)
    return not (
        group["amsgrad"]
        or group["weight_decay"]
        or group["maximize"]
        or "step" in own
        or own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or everyones.get("_global_optimizer_pre_hooks", True)
        or everyones.get("_global_optimizer_post_hooks", True)
    )
