"""The one `learn` loop."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, Literal, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import utils
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ac_family import checks
from sb3_ac_family.core.construction import Constructed
from sb3_ac_family.core.display import model_html
from sb3_ac_family.core.resuming import global_draws, set_global_draws
from sb3_ac_family.core.schedules import DefaultSchedule, Run, is_default
from sb3_ac_family.declarations import state
from sb3_ac_family.experience.last_observation import last_observations_copied
from sb3_ac_family.experience.locals import Locals
from sb3_ac_family.experience.masks import attached_masks, evaluations_masked

FALLING_RATE = DefaultSchedule(2e-3, 2e-4, 1.0)
"""At a constant rate a policy dips now and then, and training may end in a dip."""
Stats = dict[str, float]
"""What an update has to report, by its name under `train/`."""


class FamilyAlgorithm(Constructed):
    """Alternates collecting with training. `OnPolicy` and `OffPolicy` put it on SB3's two bases."""

    default_timesteps: ClassVar[int] = 100_000
    default_log_interval: ClassVar[int] = 1
    default_steps_per_env: ClassVar[int] = 0
    """With many envs, the default budget is this many steps of each."""

    _iteration: int = state(0)
    _log_interval: int | None = state(None)
    _n_dumps: int = state(0)
    _run: Run = state(Run(), saved=True)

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
        budget = self._default_budget() if total_timesteps is None else total_timesteps
        # A checkpoint at a budget's last step has only its update left.
        only_finishes = budget == 0 and self._is_continuing(reset_num_timesteps) and self._has_open_round()
        budget = 0 if only_finishes else checks.or_infinite(checks.positive_int)("total_timesteps", budget)
        interval = self.default_log_interval if log_interval == "auto" else log_interval
        self._log_interval = checks.optional(checks.positive_int)("log_interval", interval)
        if self.env is None:
            raise ValueError("This model has no env to learn in: pass env= to load, or call set_env")
        self._check_combination()
        self._n_learn_calls += 1
        self._run = self._run.continued(
            self.num_timesteps, self._total_timesteps, budget, reset_num_timesteps, self._default_budget()
        )
        is_continuing, draws, self._global_draws = self._is_continuing(reset_num_timesteps), self._global_draws, None
        if is_continuing and draws:
            set_global_draws(draws, self.device)
        elif self.seed is not None:
            # SB3's buffers and noise draw from the global generators, which any other model may have moved since.
            utils.set_random_seed(int(self.rng.integers(2**31)))
        name = tb_log_name or type(self).__name__
        try:
            with self._noise_kept() if is_continuing else nullcontext():
                budget, callback = self._setup_learn(budget, callback, reset_num_timesteps, name, progress_bar)
            self._iteration = 0
            self._n_dumps = self._log_clock() // (self._log_interval or 1)
            self._follow_resets(self.env)
            self._finish_step()
            self._follow_progress()
            self._follow_wrappers(has_learned=True)
            seen = Locals(self=self, total_timesteps=budget, callback=callback, env=self.env, iteration=0)
            seen.update(log_interval=self._log_interval, tb_log_name=name, reset_num_timesteps=reset_num_timesteps)
            seen.on_demand = self._locals_on_demand(seen)
            callback.on_training_start(seen, globals())
            with last_observations_copied(self.env), self._learning(callback), evaluations_masked(callback):
                self._alternate(callback, only_finishes)
            callback.on_training_end()
        except BaseException:
            # The env may have moved on without us, so the next call must reset it.
            self._last_obs = self._step_under_way = None
            raise
        self._global_draws = None if self.seed is None else global_draws(self.device)
        self._follow_wrappers()
        return self

    @contextmanager
    def _noise_kept(self) -> Iterator[None]:
        """SB3 resets the action noise at each `learn`, also in the middle of an episode."""
        noise, vars(self)["action_noise"] = self.action_noise, None
        try:
            yield
        finally:
            vars(self)["action_noise"] = noise

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's, among the actions that `action_masks` allows. Without it, the mask seen in training holds."""
        self._notice_play()
        action_masks = self._masks_for(observation, action_masks)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def action_probabilities(self, observation: Any, action_masks: Any = None, **memory: Any) -> np.ndarray:
        """The chance that `predict` picks each discrete action, for one observation or a batch.

        It is laid out like a mask. A policy with memory also takes `predict`'s `state` and `episode_start`.
        """
        if isinstance(self.action_space, spaces.Box):
            raise ValueError(f"action_probabilities needs discrete actions, not {self.action_space}")
        return self.policy.action_probabilities(observation, self._masks_for(observation, action_masks), **memory)

    def _repr_html_(self) -> str:
        return model_html(self)

    def _masks_for(self, observation: Any, given: Any) -> Any:
        return attached_masks(observation) if given is None and self.use_action_mask else given

    def _alternate(self, callback: BaseCallback, must_finish: bool) -> None:
        n_changes = self._n_changes
        while must_finish or self._has_budget():
            must_finish = False
            self._follow_progress()
            if not self._collect_rollout(callback):
                self._on_stop()
                return
            self._iteration += 1
            self._log_if_due()
            if n_changes != (n_changes := self._n_changes):
                self._check_combination()
            self._train_on_rollout()
        self._on_budget_spent(callback)

    @abstractmethod
    def _collect_rollout(self, callback: BaseCallback) -> bool:
        """Call `collect_rollouts` as SB3's base does. False means that a callback has stopped training."""

    @abstractmethod
    def _train_on_rollout(self) -> None:
        """Call `train` as SB3's base does."""

    @abstractmethod
    def _log_clock(self) -> int:
        """The count that `log_interval` refers to."""

    @abstractmethod
    def _dump(self) -> None:
        """Call `dump_logs` as SB3's base does."""

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        """Holds whatever lasts for one call of `learn`."""
        yield

    @contextmanager
    def _expecting_episodes(self) -> Iterator[None]:
        """For a method that learns from whole episodes: say so if the budget is spent with none to learn from."""
        before = self._episode_num, self._n_updates
        yield
        if (self._episode_num, self._n_updates) == before and not self._has_budget():
            warnings.warn(
                f"No episode finished in {self.num_timesteps - self._num_timesteps_at_start:,} steps, and Monte Carlo "
                "methods learn from whole episodes. Give the env a time limit with gymnasium.wrappers.TimeLimit, or "
                "learn for longer.",
                stacklevel=6,
            )

    def _locals_on_demand(self, seen: Locals) -> dict[str, Any]:
        return {}

    def _default_budget(self) -> int:
        return max(self.default_timesteps, self.default_steps_per_env * getattr(self, "n_envs", 1))

    def _has_budget(self) -> bool:
        return self.num_timesteps < self._total_timesteps

    def _on_stop(self) -> None:
        """A callback has stopped training. The model stays as it is, since the stop may have been for its score."""

    def _on_budget_spent(self, callback: BaseCallback) -> None:
        """The last update has been made."""

    def _follow_progress(self) -> None:
        """Schedules are read at a rollout's start, so the last update is not made at a rate of 0."""
        first_step = max(self.num_timesteps - self._steps_into_round(), 0)
        self._update_current_progress_remaining(first_step, self._total_timesteps)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def value_of(self, rate: Any) -> float:
        """The present value of a setting that may be a schedule."""
        if not callable(rate):
            return rate
        progress = self._current_progress_remaining
        return float(rate(self._run.remaining(progress, self._total_timesteps) if is_default(rate) else progress))

    def _update_learning_rate(self, optimizers: Any) -> None:
        self.logger.record("train/learning_rate", rate := self.value_of(self.lr_schedule))
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            utils.update_learning_rate(optimizer, rate)

    def _log_if_due(self) -> None:
        if self._log_interval and self._log_clock() // self._log_interval > self._n_dumps:
            self._n_dumps = self._log_clock() // self._log_interval
            self._dump()

    def _record(self, stats: Stats) -> None:
        for name, value in stats.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
