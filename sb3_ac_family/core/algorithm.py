"""What every algorithm of the family is: its construction, its seeding, and the one `learn` loop."""

import inspect
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import checks
from sb3_ac_family.checks import Count, Fraction, Seed
from sb3_ac_family.core.saving import Saveable
from sb3_ac_family.declarations import REQUIRED, setting, state
from sb3_ac_family.experience.collector import Locals
from sb3_ac_family.experience.last_observation import last_observations_copied
from sb3_ac_family.experience.monitor import BoundedMonitor
from sb3_ac_family.experience.quick_env import QuickVecEnv
from sb3_ac_family.spaces.observations import parts_of
from sb3_ac_family.spaces.support import require_actions, require_observations

SIMPLE_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
FALLING_RATE = utils.LinearSchedule(2e-3, 2e-4, 1.0)
"""For a policy that climbs a learned Q. At a constant rate it dips now and then, and training may end in a dip."""
Stats = dict[str, float]
"""What an update has to report, by its name under `train/`."""


class FamilyAlgorithm(Saveable):
    """Alternates collecting with training. `OnPolicy` and `OffPolicy` put it on SB3's two bases."""

    default_timesteps: ClassVar[int] = 100_000
    default_log_interval: ClassVar[int] = 1
    action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = SIMPLE_SPACES
    observation_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (*SIMPLE_SPACES, spaces.Dict, spaces.Tuple)
    sb3_arguments: ClassVar[dict[str, Any]]
    """What SB3's base is given, where no setting has the name."""

    _policy: str | type[BasePolicy] = setting(
        alias="policy", kw_only=False, doc='`"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class.'
    )
    _env: Any = setting(alias="env", kw_only=False, doc="An env, a `VecEnv` or a Gymnasium id.")
    gamma: Fraction = setting(default=0.99, doc="Discount.")
    policy_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Arguments of the policy.")  # type: ignore[assignment]
    seed: Seed | None = setting(default=None, doc="Seeds the model and its env.")
    device: th.device | str = setting(default="auto", fixed=True, doc='"auto" is the CPU, unless there are images.')  # type: ignore[assignment]
    verbose: int = setting(default=0, doc="1 prints the log.")
    tensorboard_log: str | None = setting(default=None, doc="The folder for TensorBoard's files.")
    _stats_window_size: Count = setting(alias="stats_window_size", default=100, doc="Episodes in the logged means.")

    rng: np.random.Generator = state()
    """The model's own source of randomness."""
    _n_learn_calls: int = state(0, saved=True)
    _device_is_auto: bool = state()
    _n_changes: int = state(0)
    """Counts the assignments to settings."""
    _iteration: int = state(0)
    _log_interval: int | None = state(None)
    _n_dumps: int = state(0)

    # Construction

    def __init__(self, policy: Any, env: Any, *, _init_setup_model: bool = True, **given: Any) -> None:
        checks.refuse_unknown(type(self).__name__, given, self._keywords())
        vars(self).update({name: item.default for name, item in self.states.items() if item.default is not REQUIRED})
        own = {name: item for name, item in self.settings.items() if item.kw_only}
        values = {name: given.get(item.keyword or "", item.default) for name, item in own.items()}
        values["policy_kwargs"] = copy_dicts(values["policy_kwargs"] or {})
        self._device_is_auto = values["device"] == "auto"
        sb3_constructor: Any = super().__init__
        taken = inspect.signature(sb3_constructor).parameters
        for_sb3 = {key: values.pop(name) for name, item in own.items() if (key := item.keyword or name) in taken}
        sb3_constructor(policy, env, **self.sb3_arguments | for_sb3)
        vars(self).update(values)
        self._logger = Logger(None, [])  # So that `train` can be called before any `learn`.
        self._choose_defaults()
        if _init_setup_model:
            self._setup_model()

    def _choose_defaults(self) -> None:
        """Set the saved state that a new model derives from its settings. `load` then puts the file's in its place."""

    @classmethod
    def check_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Raise `AssertionError` for actions and `ValueError` for observations that the algorithm cannot serve."""
        require_actions(cls.__name__, action_space, cls.action_spaces)
        require_observations(cls.__name__, observation_space, SIMPLE_SPACES)

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, str):  # SB3 takes an id in its constructor, but not in load or set_env.
            env = gym.make(env)
        if isinstance(env, gym.Env | VecEnv):
            cls.check_spaces(env.observation_space, env.action_space)
        if monitor_wrapper and isinstance(env, gym.Env) and not is_wrapped(env, Monitor):
            env = BoundedMonitor(env)
        if isinstance(env, gym.Env):
            env = QuickVecEnv(env)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        """Check the settings, which `load` writes without a check, and build the model."""
        if not hasattr(self, "observation_space"):
            raise ValueError(f"{type(self).__name__} needs an env or an env id, got None")
        self._is_built = False
        vars(self).update(
            {name: item.checked(getattr(self, name)) for name, item in self.settings.items() if item.rule}
        )
        self.check_spaces(self.observation_space, self.action_space)
        parts = parts_of(self.observation_space).values() or [self.observation_space]
        if self._device_is_auto and not any(is_image_space(part, normalized_image=True) for part in parts):
            self.device = th.device("cpu")  # Without images, copying to a GPU costs more than the arithmetic.
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._build()
        self._check_combination()
        self._is_built = True

    @abstractmethod
    def _build(self) -> None:
        """Make the policy, the trajectory, and the state that has no default."""

    def _check_combination(self) -> None:
        """Refuse settings that are each fine but have no meaning together."""

    def _on_setting_changed(self, name: str) -> None:
        self._n_changes += 1
        if name == "learning_rate":
            self._setup_lr_schedule()
        elif name == "seed":
            self.set_random_seed(self.seed)
        elif name == "_stats_window_size" and self.ep_info_buffer is not None:
            self.ep_info_buffer = deque(self.ep_info_buffer, self._stats_window_size)
            self.ep_success_buffer = deque(self.ep_success_buffer or (), self._stats_window_size)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model and its env. A model that has learned derives a new seed, so it replays no earlier draws."""
        if seed is not None and self._n_learn_calls:
            seed = int(np.random.default_rng([seed, self._n_learn_calls, self.num_timesteps]).integers(2**31))
        super().set_random_seed(seed)
        entropy = np.random.randint(2**31) if seed is None else seed  # noqa: NPY002 (follows SB3's global seeding)
        # Spawned, because default_rng(seed) is the very stream that Gymnasium gives the env.
        self.rng = np.random.default_rng(entropy).spawn(1)[0]

    # Learning

    def learn(
        self,
        total_timesteps: float | None = None,
        callback: MaybeCallback = None,
        log_interval: int | Literal["auto"] | None = "auto",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as SB3's `learn` does. The budget is the class's `default_timesteps` unless one is given."""
        budget = self.default_timesteps if total_timesteps is None else total_timesteps
        budget = checks.or_infinite(checks.positive_int)("total_timesteps", budget)
        interval = self.default_log_interval if log_interval == "auto" else log_interval
        self._log_interval = checks.optional(checks.positive_int)("log_interval", interval)
        if self.env is None:
            raise ValueError("This model has no env to learn in: pass env= to load, or call set_env")
        self._check_combination()
        self._n_learn_calls += 1
        if self.seed is not None:
            # SB3's buffers and noise draw from the global generators, which any other model may have moved since.
            utils.set_random_seed(int(self.rng.integers(2**31)))
        name = tb_log_name or type(self).__name__
        try:
            budget, callback = self._setup_learn(budget, callback, reset_num_timesteps, name, progress_bar)
            self._iteration = 0
            self._n_dumps = self._log_clock() // (self._log_interval or 1)
            self._follow_progress()
            self._follow_resets(self.env)
            seen = Locals(self=self, total_timesteps=budget, callback=callback, env=self.env, iteration=0)
            seen.update(log_interval=self._log_interval, tb_log_name=name, reset_num_timesteps=reset_num_timesteps)
            seen.on_demand = self._locals_on_demand(seen)
            callback.on_training_start(seen, globals())
            with last_observations_copied(self.env), self._learning(callback):
                self._alternate(callback)
            callback.on_training_end()
        except BaseException:
            # The env may have moved on without us, so the next call must reset it.
            self._last_obs = self._step_under_way = None
            raise
        return self

    def _alternate(self, callback: BaseCallback) -> None:
        n_changes = self._n_changes
        while self._has_budget():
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
        """For a method that learns from whole episodes: say so if the budget is spent and none has ended."""
        first_episode = self._episode_num
        yield
        if self._episode_num == first_episode and not self._has_budget():
            warnings.warn(
                f"No episode finished in {self.num_timesteps - self._num_timesteps_at_start:,} steps, and Monte Carlo "
                "methods learn from whole episodes. Give the env a time limit with gymnasium.wrappers.TimeLimit, or "
                "learn for longer.",
                stacklevel=6,
            )

    def _locals_on_demand(self, seen: Locals) -> dict[str, Any]:
        return {}

    def _has_budget(self) -> bool:
        return self.num_timesteps < self._total_timesteps

    def _on_stop(self) -> None:
        """A callback has stopped training. The model stays as it is, since the stop may have been for its score."""

    def _on_budget_spent(self, callback: BaseCallback) -> None:
        """The last update has been made."""

    def _follow_progress(self) -> None:
        """Schedules are read at a rollout's start, so the last update is not made at a rate of 0."""
        collected = 0 if self.trajectory.closed else self.trajectory.pos * self.n_envs
        self._update_current_progress_remaining(max(self.num_timesteps - collected, 0), self._total_timesteps)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def value_of(self, rate: Any) -> float:
        """The present value of a setting that may be a schedule."""
        return float(rate(self._current_progress_remaining)) if callable(rate) else rate

    def _log_if_due(self) -> None:
        if self._log_interval and self._log_clock() // self._log_interval > self._n_dumps:
            self._n_dumps = self._log_clock() // self._log_interval
            self._dump()

    def _record(self, stats: Stats) -> None:
        for name, value in stats.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


def copy_dicts(options: dict[str, Any]) -> dict[str, Any]:
    """Copy nested dicts, which SB3 edits in place, but not the modules and classes inside them."""
    return {key: copy_dicts(value) if isinstance(value, dict) else value for key, value in options.items()}
