"""The policy and optimiser state that all workers write to, without locks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch as th

from sb3_ac_family.parallel.optimizers import make_shareable
from sb3_ac_family.policies.actor_critic import MlpPolicy


class SharedState:
    """A copy of the policy `source` in shared memory, with its optimiser's state."""

    def __init__(self, source: MlpPolicy, n_workers: int) -> None:
        make_shareable(source.optimizer)
        self._source, self.policy = source, copy.deepcopy(source)
        for tensor in _weights(self.policy) + _optimizer_state(self.policy):
            tensor.share_memory_()
        networks = self.policy.networks()
        if networks.in_numpy:  # This moves Adam's state, which must happen once and not in each worker.
            networks.descent(self.policy.optimizer, networks.actor, networks.critic).compiled_adam()
        self._first_steps = [float(count) for count in _step_counts(source)]
        # A slot for each worker: with one writer, a count needs no lock and loses no increment.
        self.n_updates = th.zeros(n_workers, dtype=th.int64).share_memory_()
        self.n_started = th.zeros((), dtype=th.int64).share_memory_()
        """The rollouts that the workers have begun."""

    @cached_property
    def _weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Views, which a pickle would turn into copies. So each process makes its own."""
        return [(a.numpy(), b.numpy()) for a, b in zip(_weights(self._source), _weights(self.policy), strict=True)]

    def pull_weights(self) -> None:
        """Copy the shared weights into this process's `source`."""
        for own, shared in self._weights:
            own[...] = shared

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """Pull the weights, and add what the block changes in them to the shared ones, which others may be moving."""
        self.pull_weights()
        before = [own.copy() for own, _ in self._weights]
        yield
        for (own, shared), old in zip(self._weights, before, strict=True):
            if not np.array_equal(own, old):
                shared[...] = own + (shared - old)

    def pull_everything(self) -> int:
        """Copy the optimiser's state too. Returns the number of updates that are in it."""
        n_updates = int(self.n_updates.sum())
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
    states = (state for p, state in zip(policy.parameters(), _states(policy), strict=True) if p.requires_grad)
    return [state["step"] for state in states if th.is_tensor(state.get("step"))]
