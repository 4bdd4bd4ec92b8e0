"""The family's loop on SB3's two bases: when a rollout ends, and how SB3 names the steps."""

import math
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.checks import Count, Frequency
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.declarations import setting, state


class OnPolicy(FamilyAlgorithm, OnPolicyAlgorithm):
    """Trains after every `n_steps` steps of each env. `log_interval` counts these rollouts."""

    stops_at_budget: ClassVar[bool] = False
    """Cut the last rollout short. Otherwise it is finished past the budget, as in SB3."""
    sb3_arguments: ClassVar = {
        "gae_lambda": 1.0, "ent_coef": 0.0, "vf_coef": 1.0, "max_grad_norm": None, "use_sde": False,
        "sde_sample_freq": -1, "_init_setup_model": False,
    }  # fmt: skip

    n_steps: Count = setting(default=128, doc="Steps from each env for one update.")

    @property
    def rollout_buffer(self) -> Any:  # type: ignore[override]
        return self.trajectory

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill the buffer, going on from where a callback last stopped it. False means that one has stopped it now."""
        trajectory = self._open_rollout(n_rollout_steps)
        if self.stops_at_budget and self._total_timesteps < math.inf:
            steps_left = math.ceil((self._total_timesteps - self.num_timesteps) / self.total_envs)
            n_rollout_steps = min(n_rollout_steps, trajectory.pos + steps_left)
        self.collector.locals.update(rollout_buffer=self.rollout_buffer, n_rollout_steps=n_rollout_steps)
        return self.collector.collect(self, env, callback, lambda _: trajectory.pos >= n_rollout_steps)

    def _open_rollout(self, n_steps: int) -> Any:
        if self.trajectory.closed:
            self.trajectory.reset()
        self.trajectory.resize(max(n_steps, self.trajectory.pos))
        return self.trajectory

    def _collect_rollout(self, callback: BaseCallback) -> bool:
        assert self.env is not None
        return self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=self.n_steps)

    def _rows_per_update(self) -> int:
        return self.n_steps * self.total_envs

    def _steps_between_updates(self) -> int:
        return self.n_steps * self.total_envs

    def _log_clock(self) -> int:
        return self._iteration

    def _dump(self) -> None:
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        self.dump_logs(self._iteration)


class OffPolicy(FamilyAlgorithm, OffPolicyAlgorithm):
    """Trains after every `train_freq` steps of each env, or episodes. `log_interval` counts episodes."""

    sb3_arguments: ClassVar = {"support_multi_env": True, "sde_support": False, "learning_starts": 0}

    train_freq: Frequency = setting(default=1, doc='Steps from each env between updates, or `(n, "episode")`.')  # type: ignore[assignment]

    _first_end: int = state(0, resumed=True)
    """`_n_ends` when the present rollout began."""

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, train_freq: TrainFreq, *sb3_arguments: Any, **sb3_keywords: Any
    ) -> RolloutReturn:
        """Step the env for `train_freq`, or to the end of the budget. SB3's other arguments are read from the model."""
        first_step, first_end = self.num_timesteps, self._n_ends
        in_steps = train_freq.unit is TrainFrequencyUnit.STEP

        def is_over(_: int) -> bool:
            taken = self.trajectory.n_steps  # A rollout that a callback stopped is finished first.
            done = taken if in_steps else self._n_ends - self._first_end
            return done >= train_freq.frequency or (taken > 0 and 0 < self._total_timesteps <= self.num_timesteps)

        if self.trajectory.closed:
            self.trajectory.reset()
        if not self.trajectory.n_steps:
            self._first_end = self._n_ends
        go_on = self.collector.collect(self, env, callback, is_over)
        return RolloutReturn(self.num_timesteps - first_step, self._n_ends - first_end, go_on)

    def _collect_rollout(self, callback: BaseCallback) -> bool:
        assert self.env is not None
        return self.collect_rollouts(
            self.env, callback=callback, train_freq=self.train_freq, replay_buffer=self.replay_buffer,  # type: ignore[arg-type]
            action_noise=self.action_noise, learning_starts=self.learning_starts, log_interval=self._log_interval,
        ).continue_training  # fmt: skip

    def _steps_between_updates(self) -> int:
        count, unit = self.train_freq  # type: ignore[misc]
        return self.total_envs * (count if unit is TrainFrequencyUnit.STEP else 1)

    def _on_episodes_ended(self, ends: np.ndarray) -> None:
        self._log_if_due()

    def _log_clock(self) -> int:
        return self._episode_num

    def _dump(self) -> None:
        self.dump_logs()
