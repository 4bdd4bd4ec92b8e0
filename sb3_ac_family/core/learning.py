"""The one `learn` loop, which collects a rollout and trains on it until the budget is spent, and its hooks."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, Literal, Self

import numpy as np
from stable_baselines3.common import utils
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ac_family import checks
from sb3_ac_family.adapters.evaluations import evaluations_adapted
from sb3_ac_family.adapters.step import Infos, Step
from sb3_ac_family.core import distributed, resuming
from sb3_ac_family.core.model import ModelBase
from sb3_ac_family.core.schedules import DefaultSchedule, Horizon, is_default
from sb3_ac_family.core.self_play import Pool, playing_itself
from sb3_ac_family.declarations import state
from sb3_ac_family.experience.collector import ActFunction
from sb3_ac_family.experience.locals import Lazy, Locals
from sb3_ac_family.maths import ranks
from sb3_ac_family.spaces.observations import Observations

FALLING_RATE = DefaultSchedule(2e-3, 2e-4, 1.0)
"""At a constant rate a policy dips now and then, and training may end in a dip."""
Stats = dict[str, float]
"""What an update has to report, by its name under `train/`."""


class Learner(ModelBase):
    """Alternates collecting with training."""

    keeps_raw_rewards: ClassVar[bool] = False
    """Whether to record rewards as they were before `VecNormalize`."""
    default_timesteps: ClassVar[int] = 100_000
    default_log_interval: ClassVar[int] = 1
    default_steps_per_env: ClassVar[int] = 0
    """With many envs, the default budget is this many steps of each."""

    _n_ends: int = state(0, saved=True)
    """The episodes that have ended or been cut short since the model was built."""
    _horizon: Horizon = state(Horizon(), saved=True)
    _pool_of_copies: Pool | None = state(None, saved=True)
    """Its opponents, if it has played itself."""
    _unshared: list[tuple[int, Infos]] | None = state(None, copied=False)
    """While ranks learn together: the episodes that the others have not been told of."""
    _scheduled_step: int = state(0)
    """The step at which the schedules are read."""
    _iteration: int = state(0)
    _log_interval: int | None = state(None)
    _n_dumps: int = state(0)

    def learn(
        self,
        total_timesteps: float | None = None,
        callback: MaybeCallback = None,
        log_interval: int | Literal["auto"] | None = "auto",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as SB3's `learn` does. The budget is the class's `default_timesteps`, or more for many envs."""
        interval = self.default_log_interval if log_interval == "auto" else log_interval
        name = tb_log_name or type(self).__name__
        if (env := self.env) is None:
            raise ValueError("This model has no env to learn in: pass env= to load, or call set_env")
        self.collector.attach(env)
        is_continuing = not reset_num_timesteps and self.collector.is_under_way
        budget = self._default_budget() if total_timesteps is None else total_timesteps
        # A checkpoint at a budget's last step has only its update left.
        only_finishes = budget == 0 and is_continuing and self._steps_into_rollout() > 0
        budget = 0 if only_finishes else checks.or_infinite(checks.positive_int)("total_timesteps", budget)
        self._log_interval = checks.optional(checks.positive_int)("log_interval", interval)
        self._check_combination()
        self._n_learn_calls += 1
        self._horizon = self._horizon.continued(
            self.num_timesteps, self._total_timesteps, budget, reset_num_timesteps, self._default_budget()
        )
        if self.rank:
            callback, progress_bar = distributed.without_writers(callback), False
        try:
            with distributed.together(self, budget), resuming.global_generators_resumed(self, is_continuing):
                with resuming.noise_kept(self) if is_continuing else nullcontext():
                    budget, started = self._setup_learn(budget, callback, reset_num_timesteps, name, progress_bar)
                seen = Locals(self=self, total_timesteps=budget, callback=started, env=env, iteration=0)
                seen.update(log_interval=self._log_interval, tb_log_name=name, reset_num_timesteps=reset_num_timesteps)
                self._run(started, seen, only_finishes)
        except BaseException:
            # The env may have moved on without us, so the next call must reset it.
            self._last_obs = self.collector.pending = None
            raise
        self._read_normalizer()
        if self.rank == 0:
            self._diagnosis.warn(self)
        return self

    def _run(self, callback: BaseCallback, seen: Locals, must_finish: bool) -> None:
        self._iteration, self.collector.locals = 0, seen
        self._n_dumps = self._log_clock() // (self._log_interval or 1)
        self.collector.reset_if_due(self, seen["env"])
        self.collector.record_pending(self)
        self._update_progress()
        self._read_normalizer(has_learned=True)
        with evaluations_adapted(callback, seen["env"]), playing_itself(self):
            callback.on_training_start(seen, globals())
            with self._learning(callback):
                self._alternate(callback, must_finish)
            callback.on_training_end()

    def _alternate(self, callback: BaseCallback, must_finish: bool) -> None:
        n_changes = self._n_changes
        while must_finish or self._has_budget():
            must_finish = False
            self._update_progress()
            if not distributed.agree(self, self._collect_rollout(callback)):
                self._on_stop()
                return
            self._iteration += 1
            self._log_if_due()
            if n_changes != (n_changes := self._n_changes):
                self._check_combination()
            self._diagnosis.observe(self)
            with ranks.pooling(True) if self.n_ranks > 1 else nullcontext():
                self._train_on_rollout()
        self._on_budget_spent(callback)

    # What the loop calls

    @abstractmethod
    def _collect_rollout(self, callback: BaseCallback) -> bool:
        """Call `collect_rollouts` as SB3's base does. False means that a callback has stopped training."""

    def _train_on_rollout(self) -> None:
        self.train()  # type: ignore[attr-defined]

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        """Holds whatever lasts for one call of `learn`."""
        yield

    def _on_stop(self) -> None:
        """A callback has stopped training. The model stays as it is, since the stop may have been for its score."""

    def _on_budget_spent(self, callback: BaseCallback) -> None:
        """The last update has been made."""

    # What the collector calls

    @abstractmethod
    def _actor(self) -> ActFunction:
        """How to act in the steps about to be collected."""

    def _before_callbacks(self, step: Step, encoded: Observations) -> None:
        """Intervene before the callbacks see a step, by cutting episodes or by changing its observations."""

    def _after_step(self, step: Step) -> None:
        """The step has been recorded. An online algorithm learns here."""

    def _reads_infos(self) -> bool:
        """Whether `_after_step` needs a step's infos, which must then be saved with one that is pending."""
        return False

    def _on_env_reset(self) -> None:
        """The envs have begun new episodes: end whatever return or trace was under way."""
        self.trajectory.forget()

    def _count_episodes(self, count: int, latest: Infos) -> None:
        if self._unshared is not None:
            results = [{key: info.get(key) for key in ("episode", "is_success")} for info in latest]
            self._unshared.append((count, results))
            return
        self._episode_num += count
        self._n_ends += count
        self._update_info_buffer(latest, [True] * len(latest))  # type: ignore[arg-type]

    def _on_episodes_ended(self, ends: np.ndarray) -> None:
        """The marked envs have finished an episode, and it has been counted."""

    def _lazy_locals(self) -> Lazy:
        return {}

    # The budget and the schedules

    def _default_budget(self) -> int:
        return max(self.default_timesteps, self.default_steps_per_env * self.total_envs)

    def _has_budget(self) -> bool:
        return self.num_timesteps < self._total_timesteps

    @abstractmethod
    def _steps_between_updates(self) -> int: ...

    def _steps_into_rollout(self) -> int:
        """The steps of all envs that are still to be learned from."""
        steps = self.trajectory
        return self.total_envs * (steps.n_steps * (not steps.closed) + (self.collector.pending is not None))

    def _update_progress(self) -> None:
        """Schedules are read at a rollout's start, so the last update is not made at a rate of 0."""
        first_step = max(self.num_timesteps - self._steps_into_rollout(), 0)
        self._update_current_progress_remaining(first_step, self._total_timesteps)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._scheduled_step = num_timesteps
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def value_of(self, rate: Any) -> float:
        """The present value of a setting that may be a schedule."""
        if not callable(rate):
            return rate
        progress = self._current_progress_remaining
        if not is_default(rate):
            return float(rate(progress))
        if self._total_timesteps == np.inf:
            return float(rate(self._horizon.remaining_without_end(self._scheduled_step, self._default_budget())))
        return float(rate(self._horizon.remaining(progress, self._total_timesteps)))

    def _update_learning_rate(self, optimizers: Any) -> None:
        self.logger.record("train/learning_rate", rate := self.value_of(self.lr_schedule))
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            utils.update_learning_rate(optimizer, rate)

    # Logging

    @abstractmethod
    def _log_clock(self) -> int:
        """The count that `log_interval` refers to."""

    @abstractmethod
    def _dump(self) -> None:
        """Call `dump_logs` as SB3's base does."""

    def _log_if_due(self) -> None:
        if self._log_interval and self._log_clock() // self._log_interval > self._n_dumps:
            self._n_dumps = self._log_clock() // self._log_interval
            self._dump()

    def _log_stats(self, stats: Stats) -> None:
        for name, value in stats.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
