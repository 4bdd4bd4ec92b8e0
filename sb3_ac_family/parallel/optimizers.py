"""Readying an optimiser for several processes, which can share nothing of it but tensors that exist before the fork."""

import copy
from typing import Any

import torch as th
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch.optim import Optimizer

from sb3_ac_family.parallel.processes import MustTakeTurns


def make_shareable(optimizer: Optimizer) -> None:
    """Create the state that torch would create at the first step, or raise `MustTakeTurns` and change nothing."""
    try:
        ready = _ready_copy(optimizer)
        is_shareable = _is_copied_whole(optimizer, ready) and _steps_alike(copy.deepcopy(ready), optimizer)
    except Exception as error:
        raise MustTakeTurns(f"a copy of the optimiser {type(optimizer).__name__} cannot step ({error})") from error
    if not is_shareable:
        raise MustTakeTurns(f"the optimiser {type(optimizer).__name__} has hooks or state that processes cannot share")
    for own, twin in zip(_parameters(optimizer), _parameters(ready), strict=True):
        if not optimizer.state.get(own) and ready.state.get(twin):
            optimizer.state[own] = ready.state[twin]


def _ready_copy(optimizer: Optimizer) -> Optimizer:
    """A copy in which the parameters without state have taken a step of nothing, which is not counted."""
    ready = copy.deepcopy(optimizer)
    new = [parameter for parameter in _parameters(ready) if not ready.state.get(parameter)]
    _step(ready, new, 0.0)
    for parameter in new:
        if th.is_tensor(count := ready.state.get(parameter, {}).get("step")):
            count.zero_()
    return ready


def _is_copied_whole(optimizer: Optimizer, twin: Optimizer) -> bool:
    """torch's copies leave out hooks, a scheduler's wrapper of `step`, and the attributes of a subclass."""
    return not any(
        bool(value) if name.endswith("_hooks") else not (name.startswith("_") or name in vars(twin))
        for name, value in vars(optimizer).items()
    )


def _steps_alike(ready: Optimizer, optimizer: Optimizer) -> bool:
    """Whether `ready` takes the step that `optimizer` would, and writes only into the tensors that it has."""
    reference, before = copy.deepcopy(optimizer), _layout(ready)
    for twin in (ready, reference):
        _step(twin, _parameters(twin), 1.0)
    # The tolerance is for RMSpropTFLike, whose average starts at 1 and decays by 1% in the step with no gradient.
    pairs = zip(_parameters(ready), _parameters(reference), strict=True)
    return _layout(ready) == before and all(th.allclose(a, b, rtol=0.01, atol=0) for a, b in pairs)


def _step(optimizer: Optimizer, parameters: list[th.Tensor], gradient: float) -> None:
    """Step from weights of 0, so that they show the step exactly and weight decay adds nothing."""
    optimizer.zero_grad()
    for parameter in parameters:
        parameter.detach().zero_()
        parameter.grad = th.full_like(parameter, gradient) if parameter.requires_grad else None
    optimizer.step()


def _layout(optimizer: Optimizer) -> list[Any]:
    """Where its tensors are, and the rest of its state by value."""
    tables = [*optimizer.param_groups, *(optimizer.state.get(p, {}) for p in _parameters(optimizer))]
    skipped = ("params", "step") if type(optimizer) is RMSpropTFLike else ("params",)  # It never reads its count.
    values = [value for table in tables for name, value in table.items() if name not in skipped]
    # A view keeps its tensor's memory from being used again, so equal addresses mean the same memory.
    return [_Place(value) if th.is_tensor(value) else repr(value) for value in (*_parameters(optimizer), *values)]


class _Place:
    def __init__(self, tensor: th.Tensor) -> None:
        self.view = tensor.detach()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Place) and self.view.data_ptr() == other.view.data_ptr()


def _parameters(optimizer: Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
