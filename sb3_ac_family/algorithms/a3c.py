"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ac_family.checks import Count, Flag, Fraction, Limit, NonNegative, Rate
from sb3_ac_family.core.policy_gradient import Batch, PolicyGradientAlgorithm
from sb3_ac_family.core.schedules import DefaultSchedule
from sb3_ac_family.declarations import setting, state
from sb3_ac_family.envs import GymVecEnv
from sb3_ac_family.experience.locals import Locals
from sb3_ac_family.maths.arrays import Array, take
from sb3_ac_family.maths.returns import standardize
from sb3_ac_family.parallel.team import Team, team_for
from sb3_ac_family.parallel.worker import Worker
from sb3_ac_family.policies.actor_critic import MlpPolicy


class A3C(PolicyGradientAlgorithm):
    """Ψ = n-step return − V(s), from a worker for each env.

    Each copies the shared weights, collects `n_steps`, and applies its gradient to the shared weights. The workers are
    processes, none of which waits for another. Where that could change what an env or a callback does, they take turns
    in this process.
    """

    default_timesteps = 300_000
    default_log_interval = 25
    normalized_actors = (spaces.Space,)
    earlier_defaults: ClassVar = {"actor_rate_factor": 1.0, "normalize_advantage": False}

    n_steps: Count = setting(default=128, doc="Steps of one worker for one update.")
    gae_lambda: Fraction = setting(default=0.9, doc="λ of the advantage estimate. 1 is the paper's n-step return.")
    vf_coef: NonNegative = setting(default=0.5, doc="Weight of the critic's loss.")
    learning_rate: Rate = setting(default=DefaultSchedule(3e-3, 3e-4, 1.0), doc="Of the shared optimiser.")
    actor_rate_factor: NonNegative = 0.5
    normalize_advantage: Flag = setting(default=True, doc="Standardise the advantages of each rollout.")
    max_grad_norm: Limit | None = setting(default=None, doc="Clip each gradient to this length.")
    processes: Flag = setting(default=True, doc="False makes the workers take turns, which is repeatable.")

    _team: Team | None = state(None, copied=False)
    _cut_short_in: Any = state(None, copied=False)
    """The envs, if the last processes could not hand their episodes back. Calls that go on then take turns."""

    def gradients(self, batch: Batch) -> tuple[Array, Array]:
        """Of one worker's losses, at this model's weights: −Ψ log π(a|s) − ent_coef·H, and vf_coef·(R − V(s))²."""
        networks = self.policy.networks()
        π, V = networks.actor.linearize(batch.observations), networks.critic.linearize(batch.observations)
        Ψ = standardize(batch.advantages) if self.normalize_advantage else batch.advantages
        g = self.policy_gradient(π, batch.actions, Ψ) / (1.0 if self.normalize_advantage else self.value_unit)
        return -g, self.vf_coef * self.value_gradient(V, batch.returns)

    def apply(self, gradients: tuple[Array, Array], shared: MlpPolicy) -> None:
        networks = shared.networks()
        descent = networks.descent(shared.optimizer, networks.actor, networks.critic)
        descent.step(*gradients, max_norm=self.max_grad_norm, rate_factor=self.actor_rate_factor)

    def work(self, worker: Worker) -> None:
        """The life of a worker process. `self` is its own copy of the model, with one env."""
        while worker.has_work():
            worker.copy_shared_weights()
            if batch := worker.collect():
                self.apply(self.gradients(batch), worker.shared_policy)
                worker.report()

    def update(self, batch: Batch) -> None:
        """Workers that take turns: all copied the same weights and collected, and now each applies its gradient."""
        envs = self.trajectory.rows(np.broadcast_to(np.arange(self.n_envs), self.trajectory.dones.shape))
        own_rows = [np.flatnonzero(envs == env) for env in range(self.n_envs)]
        for gradients in [self.gradients(Batch(*take(tuple(batch), rows))) for rows in own_rows]:
            self.apply(gradients, self.policy)
        self._n_updates += self.n_envs - 1

    @classmethod
    def _wrap_env(cls, env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> Any:
        env = super()._wrap_env(env, verbose, monitor_wrapper)
        if isinstance(env.unwrapped, GymVecEnv):
            raise ValueError(
                "A3C takes no Gymnasium vector env: each of its workers steps an env of its own, at its own pace, and "
                "a vector env steps all at once. Use SB3's make_vec_env, or NPG or QActorCritic."
            )
        return env

    def _rows_per_update(self) -> int:
        return 0  # Its workers are processes only on the CPU.

    def _locals_on_demand(self, seen: Locals) -> dict[str, Any]:
        return super()._locals_on_demand(seen) | {"env_indices": lambda: np.arange(self.n_envs)}

    # While there is a team of processes, this process shows their steps to the callbacks and follows their weights.

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        with super()._learning(callback), team_for(self, callback, self.work) as self._team:
            try:
                yield
            finally:
                self._team = None

    def __getstate__(self) -> dict[str, Any]:
        """What the callbacks are shown is not where the envs are, so a copy must reset them."""
        return super().__getstate__() | ({"_last_obs": None} if self._team else {})

    def _has_budget(self) -> bool:
        return bool(self._team and self._team.has_rollouts()) or super()._has_budget()

    def _collect_rollout(self, callback: BaseCallback) -> bool:
        return self._team.show(callback) if self._team and self._team.is_working else super()._collect_rollout(callback)

    def _train_on_rollout(self) -> None:
        if not (self._team and self._team.follow()):
            self.train()
