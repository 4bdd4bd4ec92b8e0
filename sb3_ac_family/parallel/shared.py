"""The policy and optimiser state that all workers write to, without locks."""

import copy
import multiprocessing

import numpy as np
import torch as th

from sb3_ac_family.policies.actor_critic import MlpPolicy


class SharedState:
    """A copy of the policy `source` in shared memory, with its optimiser's state. Make it before forking."""

    def __init__(self, source: MlpPolicy, n_workers: int) -> None:
        _create_optimizer_state(source)
        self._source, self.policy = source, copy.deepcopy(source)
        for tensor in _weights(self.policy) + _optimizer_state(self.policy):
            tensor.share_memory_()
        networks = self.policy.networks()
        if networks.in_numpy:  # This moves Adam's state, which must happen once and not in each worker.
            networks.descent(self.policy.optimizer, networks.actor, networks.critic).numpy_adam()
        self._weights = [(a.numpy(), b.numpy()) for a, b in zip(_weights(source), _weights(self.policy), strict=True)]
        self._first_steps = [float(count) for count in _step_counts(source)]
        # A slot for each worker: with one writer, a count needs no lock and loses no increment.
        self.updates, self.has_stepped = np.frombuffer(multiprocessing.RawArray("q", 2 * n_workers), np.int64).reshape(
            2, -1
        )
        self.n_started = multiprocessing.Value("q")
        """The rollouts that the workers have begun."""

    def pull_weights(self) -> None:
        """Copy the shared weights into this process's `source`."""
        for own, shared in self._weights:
            own[...] = shared

    def own_weights(self) -> bytes:
        return b"".join(own.tobytes() for own, _ in self._weights)

    def pull_everything(self) -> int:
        """Copy the optimiser's state too. Returns the number of updates that are in it."""
        n_updates = int(self.updates.sum())
        self.pull_weights()
        for own, shared in zip(_optimizer_state(self._source), _optimizer_state(self.policy), strict=True):
            own.copy_(shared)
        # The optimiser's own counters miss a step when two workers add to them at once.
        for count, first in zip(_step_counts(self._source), self._first_steps, strict=True):
            count.fill_(first + n_updates)
        return n_updates


def _weights(policy: MlpPolicy) -> list[th.Tensor]:
    return [tensor.detach() for tensor in (*policy.parameters(), *policy.buffers())]


def _states(policy: MlpPolicy) -> list[dict]:
    return [policy.optimizer.state.get(parameter, {}) for parameter in policy.parameters()]


def _optimizer_state(policy: MlpPolicy) -> list[th.Tensor]:
    return [value for state in _states(policy) for _, value in sorted(state.items()) if th.is_tensor(value)]


def _step_counts(policy: MlpPolicy) -> list[th.Tensor]:
    return [state["step"] for state in _states(policy) if th.is_tensor(state.get("step"))]


def _create_optimizer_state(policy: MlpPolicy) -> None:
    """torch creates it at the first step, when each worker would get its own. So take a step and undo it."""
    if policy.optimizer.state:
        return
    weights = copy.deepcopy(policy.state_dict())
    for parameter in policy.parameters():
        parameter.grad = th.zeros_like(parameter) if parameter.requires_grad else None
    policy.optimizer.step()
    policy.optimizer.zero_grad()
    policy.load_state_dict(weights)
    for count in _step_counts(policy):
        count.zero_()
