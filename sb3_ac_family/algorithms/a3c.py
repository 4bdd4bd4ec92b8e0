"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.adapters import GymVecEnv, PettingZooVecEnv
from sb3_ac_family.checks import Count, Flag, Fraction, FractionRate, Limit, NonNegative, Rate
from sb3_ac_family.core.exploration import FADING_NOVELTY, FALLING_FLOOR
from sb3_ac_family.core.policy_gradient import Batch, PolicyGradientAlgorithm
from sb3_ac_family.core.schedules import DefaultSchedule
from sb3_ac_family.declarations import setting, state
from sb3_ac_family.experience.collector import ActFunction
from sb3_ac_family.experience.locals import Lazy
from sb3_ac_family.maths.arrays import Array, take
from sb3_ac_family.maths.returns import standardize
from sb3_ac_family.parallel.envs import WorkerVecEnv, make_envs
from sb3_ac_family.parallel.playback import Playback
from sb3_ac_family.parallel.pool import WorkerPool, worker_pool
from sb3_ac_family.parallel.worker import Worker
from sb3_ac_family.policies.actor_critic import MlpPolicy


class A3C(PolicyGradientAlgorithm):
    """Ψ = n-step return − V(s), from a worker for each env.

    Each copies the shared weights, collects `n_steps`, and applies its gradient to the shared weights. The workers are
    processes, none of which waits for another. Where that could change what an env or a callback does, they take turns
    in this process.
    """

    default_timesteps = 300_000
    can_distribute = False
    default_log_interval = 25
    normalized_actors = (spaces.Space,)
    earlier_defaults: ClassVar = PolicyGradientAlgorithm.earlier_defaults | {"normalize_advantage": False}

    _env: Any = setting(
        alias="env", kw_only=False, doc="An env id, a function that makes an env, an env or a `VecEnv`."
    )
    n_steps: Count = setting(default=128, doc="Steps of one worker for one update.")
    gae_lambda: Fraction = setting(default=0.9, doc="λ of the advantage estimate. 1 is the paper's n-step return.")
    vf_coef: NonNegative = setting(default=0.5, doc="Weight of the critic's loss.")
    learning_rate: Rate = setting(default=DefaultSchedule(3e-3, 3e-4, 1.0), doc="Of the shared optimiser.")
    actor_rate_factor: NonNegative = 0.5
    normalize_advantage: Flag = setting(default=True, doc="Standardise the advantages of each rollout.")
    entropy_floor: FractionRate = FALLING_FLOOR
    novelty_coef: Rate = FADING_NOVELTY
    max_grad_norm: Limit | None = setting(default=None, doc="Clip each gradient to this length.")
    n_workers: Count = setting(default=1, fixed=True, doc="How many envs to make, where `env` is an id or a function.")
    processes: Flag = setting(default=True, doc="False makes the workers take turns, which is repeatable.")

    _pool: WorkerPool | None = state(None, copied=False)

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
        own_rows = [np.flatnonzero(envs == env) for env in np.unique(envs)]
        for gradients in [self.gradients(Batch(*take(tuple(batch), rows))) for rows in own_rows]:
            self.apply(gradients, self.policy)
        self._n_updates += len(own_rows) - 1

    @classmethod
    def _make_env(cls, env: Any, settings: dict[str, Any]) -> Any:
        n_workers = cls.settings["n_workers"].checked(settings.get("n_workers", 1))
        if isinstance(env, str) or (callable(env) and not isinstance(env, gym.Env | VecEnv)):
            make = partial(maybe_make_env, env, 0) if isinstance(env, str) else env
            return make() if n_workers == 1 else make_envs([make] * n_workers, settings.get("processes", True))
        return env

    def _choose_defaults(self) -> None:
        super()._choose_defaults()
        if self.env is not None and self.n_workers not in (1, self.n_envs):
            raise ValueError(
                f"n_workers={self.n_workers} is the number of envs to make, and so needs an env id or a function that "
                f"makes an env. The env that was given has {self.n_envs}, and each gets a worker."
            )

    @classmethod
    def _wrap_env(cls, env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> Any:
        env = super()._wrap_env(env, verbose, monitor_wrapper)
        if isinstance(env.unwrapped, GymVecEnv | PettingZooVecEnv):
            raise ValueError(
                "A3C takes no Gymnasium vector env and no parallel agents: they step all at once, and each of its "
                "workers steps at its own pace. Give it an env id and n_workers=, or use NPG or QActorCritic."
            )
        return env

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        with warnings.catch_warnings():
            if isinstance(self.env, WorkerVecEnv):  # Its class was not the user's choice, and it has no wrappers.
                warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
            return super()._setup_learn(*args, **kwargs)

    def _rows_per_update(self) -> int:
        return 0  # Its workers are processes only on the CPU.

    def _overridden_method(self) -> str | None:
        """A worker's process would pass over these."""
        names = ("train", "update", "collect_rollouts")
        return next((n for n in names if n in vars(self) or getattr(type(self), n) is not getattr(A3C, n)), None)

    # While the workers are processes, this one shows their steps to the callbacks and follows their weights.

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        with super()._learning(callback), worker_pool(self, callback) as self._pool:
            try:
                yield
            finally:
                self._pool = None

    def _has_budget(self) -> bool:
        return bool(self._pool and self._pool.has_rollouts()) or super()._has_budget()

    def _collect_rollout(self, callback: BaseCallback) -> bool:
        return self._pool.show(callback) if self._pool and self._pool.is_working else super()._collect_rollout(callback)

    def _train_on_rollout(self) -> None:
        if not (self._pool and self._pool.follow()):
            super()._train_on_rollout()

    def _actor(self) -> ActFunction:
        return self.collector.act if isinstance(self.collector, Playback) else super()._actor()

    def _lazy_locals(self) -> Lazy:
        indices = self.collector.env_indices if isinstance(self.collector, Playback) else np.arange(self.n_envs)
        return super()._lazy_locals() | {"env_indices": indices.copy}

    def get_env(self) -> VecEnv | None:
        """As SB3's. A callback that reaches into the envs while the workers step them makes the workers take turns."""
        return self._pool.env_for_callbacks() if self._pool and self._pool.is_working else self.env
