"""The one place that picks the kernels or torch for a policy's networks.

torch is the reference. The kernels are chosen only on proof that they compute the same: layers of exactly known
types, each used once, on trainable float32 weights on the CPU, with no hooks. torch has no public way to list hooks, so
private names are read here. A name that is missing counts as a hook.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ac_family.maths.arrays import on_device
from sb3_ac_family.nets.columns import Columns, numpy_features
from sb3_ac_family.nets.compiled import CompiledNetwork, with_actions
from sb3_ac_family.nets.descent import Descent, Followers
from sb3_ac_family.nets.in_torch import TorchNetwork
from sb3_ac_family.nets.layers import compiled_layers
from sb3_ac_family.nets.lstm import CompiledLstmNetwork, Memory, Recurrence
from sb3_ac_family.nets.network import Network
from sb3_ac_family.nets.pooled import PooledNetwork

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass
class Plan:
    """One network of a policy, in the two forms that there are to choose from.

    Args:
        function: What torch computes.
        example: A batch of its inputs: observations, or (observations, actions).
        extractor: With `heads`, what the function is made of if the policy's classes are ours.
        heads: Parts in sequence on the features, as `compiled_layers` takes them. Several heads give a column each.
        held: Parameters that the function uses and that its gradient leaves out.
        learning: Modules that are in training mode while it runs.
        restrict: What a mask does to its outputs.
        memory: An LSTM between the extractor and the head. It takes the place of `function`.
    """

    function: Callable[[Any], th.Tensor]
    example: Any
    extractor: nn.Module
    heads: Sequence[Sequence[nn.Module | th.Tensor]]
    held: Collection[nn.Parameter] = ()
    learning: Sequence[nn.Module] = ()
    restrict: Callable | None = None
    memory: Memory | None = None

    def parameters(self) -> set[nn.Parameter]:
        """Those of the modules among the extractor and the heads."""
        parts = chain([self.extractor], *self.heads)
        return {parameter for part in parts if isinstance(part, nn.Module) for parameter in part.parameters()}


class Networks:
    """A policy's networks by name, as attributes. They hold while `is_current()`.

    `as_planned` says whether the policy computes just what the plans' extractors and heads do.
    """

    def __init__(self, policy: nn.Module, space: spaces.Space, plans: dict[str, Plan], as_planned: bool) -> None:
        self._policy, self._modules = policy, list(policy.modules())
        self._tensors = [*policy.parameters(), *policy.buffers()]
        self._hooks = [getattr(nn.modules.module, f"_global{name}", True) for name in HOOKS]
        self._hooks += [getattr(module, name, True) for module in self._modules for name in HOOKS]
        members = (
            vars(module).get(name) for module in self._modules for name in ("_modules", "_parameters", "_buffers")
        )
        self._members = [table for table in members if table]
        self._fingerprint = self._take_fingerprint()
        self._descents: dict[tuple, Descent] = {}
        self._parts: dict[tuple, Network] = {}
        self._followers: dict[Callable, Followers] = {}
        self.batch_norms = [module for module in self._modules if vars(module).get("track_running_stats")]

        fast = _all_compiled(plans, space) if as_planned and self._is_plain() else None
        self.in_numpy = fast is not None
        policy.train(False)  # Gradients are those of the network that acts.
        vars(self).update(fast or self._all_in_torch(plans))
        for name, plan in plans.items():
            vars(self)[name].restrict = plan.restrict

    def __getattr__(self, name: str) -> Network:
        raise AttributeError(f"This policy has no network named {name!r}")

    def is_current(self) -> bool:
        """False once a weight has moved or been frozen, a layer has been replaced, or hooks have come or gone."""
        return self._take_fingerprint() == self._fingerprint

    def descent(self, optimizer: th.optim.Optimizer, *networks: Network) -> Descent:
        if (optimizer, networks) not in self._descents:
            self._descents[optimizer, networks] = Descent(optimizer, networks)
        return self._descents[optimizer, networks]

    def apart(self, network: Network, other: Network) -> Network:
        """`network`, with the parameters that it shares with `other` held fixed."""
        shared = set(other.parameters)
        if not isinstance(network, TorchNetwork) or shared.isdisjoint(network.parameters):
            return network
        if (network, other) not in self._parts:
            free = [parameter for parameter in network.parameters if parameter not in shared]
            self._parts[network, other] = TorchNetwork(network.function, free, network.device)
            self._parts[network, other].recurrence = network.recurrence
        return self._parts[network, other]

    def follow(self, pairs: Callable[[], list[tuple[th.Tensor, th.Tensor]]], tau: float) -> None:
        """Move each target of `pairs()` toward its live tensor."""
        if pairs not in self._followers:
            self._followers[pairs] = Followers(pairs(), self.in_numpy)
        self._followers[pairs].step(tau)

    def _take_fingerprint(self) -> tuple:
        return (
            any(self._hooks),
            list(map(th.Tensor.data_ptr, self._tensors)),
            list(map(attrgetter("requires_grad"), self._tensors)),
            list(map(id, chain.from_iterable(map(dict.values, self._members)))),
        )

    def _is_plain(self) -> bool:
        patched = any("forward" in vars(module) for module in self._modules)
        return not (patched or any(self._hooks)) and all(
            p.is_cpu
            and p.dtype == th.float32
            and p.is_contiguous()
            and p.requires_grad
            and not getattr(p, "_backward_hooks", True)
            for p in self._policy.parameters()
        )

    def _all_in_torch(self, plans: dict[str, Plan]) -> dict[str, Network]:
        """Each network's θ is the trainable parameters that its outputs depend on, less those held."""
        device, free = self._tensors[0].device, [p for p in self._policy.parameters() if p.requires_grad]
        unrolled = [plan.memory.lstm for plan in plans.values() if plan.memory]  # torch never runs these itself.
        recurrent = any(isinstance(module, nn.RNNBase) and module not in unrolled for module in self._modules)
        functions = {name: Recurrence(plan.memory) if plan.memory else plan.function for name, plan in plans.items()}
        used = {}
        for name, plan in plans.items():
            with th.enable_grad():
                total = _run(functions[name], (), recurrent, on_device(plan.example, device)).sum()
            gradients = th.autograd.grad(total, free, allow_unused=True) if free and total.requires_grad else ()
            used[name] = {p for p, gradient in zip(free, gradients, strict=False) if gradient is not None}
        # What no example reached may lie on a branch that other inputs take. It belongs to the networks whose modules
        # hold it, and could belong to any if none does.
        unreached = set(free).difference(*used.values())
        holders = {name: plan.parameters() for name, plan in plans.items()}
        unclaimed = unreached.difference(*holders.values())
        networks: dict[str, Network] = {}
        for name, plan in plans.items():
            own = (used[name] | (unreached & holders[name]) | unclaimed).difference(plan.held)
            networks[name] = TorchNetwork(
                partial(_run, functions[name], plan.learning, recurrent),
                [parameter for parameter in free if parameter in own],
                device,
                whole_batches=not set(plan.learning).isdisjoint(self.batch_norms),
            )
            networks[name].recurrence = functions[name] if plan.memory else None
        return networks


def _run(function: Callable, learning: Sequence[nn.Module], recurrent: bool, inputs: Any) -> th.Tensor:
    # cuDNN's recurrent layers have no gradient outside training mode. Its `flags` would also touch the precision.
    cudnn, was_enabled = th.backends.cudnn, th.backends.cudnn.enabled
    try:
        if recurrent:
            cudnn.enabled = False
        for module in learning:
            module.training = True
        return function(inputs)
    finally:
        if recurrent:
            cudnn.enabled = was_enabled
        for module in learning:
            module.training = False


def _all_compiled(plans: dict[str, Plan], space: spaces.Space) -> dict[str, Network] | None:
    networks: dict[str, Network] = {}
    for name, plan in plans.items():
        features = numpy_features(plan.extractor, space)
        heads: list[Any] = [compiled_layers(head) for head in plan.heads]
        if not (features and all(heads)):
            return None
        if isinstance(features, Columns) and features.sets:
            entity_layers: list[Any] = [compiled_layers([own.layers]) for own in features.sets]
            if plan.memory or isinstance(plan.example, tuple) or not all(entity_layers):
                return None
            networks[name] = PooledNetwork(features, entity_layers, heads[0])
        elif plan.memory is None:
            features = with_actions(features) if isinstance(plan.example, tuple) else features
            networks[name] = CompiledNetwork(features, heads)
        elif type(lstm := plan.memory.lstm) is nn.LSTM and lstm.num_layers == 1 and lstm.bias:
            networks[name] = CompiledLstmNetwork(features, plan.memory, heads[0])
        else:
            return None
    # Two plans may be the same network. Short of that, a weight that occurs twice is tied to another.
    distinct = {tuple(map(id, network.parameters)): network for network in networks.values()}
    addresses = [p.data_ptr() for network in distinct.values() for p in network.parameters]
    return networks if len(set(addresses)) == len(addresses) else None
