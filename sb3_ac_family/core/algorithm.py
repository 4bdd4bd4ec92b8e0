"""The base of every algorithm: SB3's interface on a model's parts, and the hooks that an algorithm fills in."""

import copy
import inspect
import os
import secrets
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ac_family import checks
from sb3_ac_family.adapters import GymVecEnv
from sb3_ac_family.adapters.copies import EnvParts
from sb3_ac_family.adapters.masks import attached_masks
from sb3_ac_family.adapters.step import Infos, Step
from sb3_ac_family.checks import Count, Flag, Fraction, Seed
from sb3_ac_family.core import construction, learning, loading, resuming, saving
from sb3_ac_family.core.diagnosis import Diagnosis
from sb3_ac_family.core.display import model_html
from sb3_ac_family.core.schedules import DefaultSchedule, Horizon, is_default
from sb3_ac_family.core.self_play import Pool
from sb3_ac_family.declarations import REQUIRED, Auto, Declared, setting, state
from sb3_ac_family.experience.collector import ActFunction, Collector
from sb3_ac_family.experience.locals import Lazy
from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.export.writing import export
from sb3_ac_family.files.archive import Reader
from sb3_ac_family.files.atomic import File
from sb3_ac_family.files.generators import global_draws_kept
from sb3_ac_family.inputs.models import followed, inputs_of, require_same_units
from sb3_ac_family.inputs.wrappers import RawInputs
from sb3_ac_family.maths import ranks
from sb3_ac_family.spaces.masks import option_counts
from sb3_ac_family.spaces.observations import Observations
from sb3_ac_family.spaces.support import SIMPLE_SPACES, require_actions, require_observations

FALLING_RATE = DefaultSchedule(2e-3, 2e-4, 1.0)
"""At a constant rate a policy dips now and then, and training may end in a dip."""
Stats = dict[str, float]
"""What an update has to report, by its name under `train/`."""


class FamilyAlgorithm(Declared, BaseAlgorithm):
    """Alternates collecting with training. `OnPolicy` and `OffPolicy` put it on SB3's two bases.

    Its parts are the `policy`, the `collector` and the `trajectory` that the collector fills.
    """

    algorithm_name: ClassVar[str]
    """Written into saved files, so that a user's subclass and its parent open each other's."""
    earlier_defaults: ClassVar[dict[str, Any]] = {}
    """What the releases did whose files lack these settings."""
    sb3_arguments: ClassVar[dict[str, Any]]
    """What SB3's base is given, where no setting has the name."""
    action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = SIMPLE_SPACES
    observation_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (
        *SIMPLE_SPACES,
        spaces.Dict,
        spaces.Tuple,
        spaces.Sequence,
    )
    bytes_per_weight: ClassVar[int] = 40
    """The memory that learning and loading add to each of the policy's weights, at most."""
    keeps_raw_rewards: ClassVar[bool] = False
    """Whether to record rewards as they were before `VecNormalize`."""
    can_distribute: ClassVar[bool] = False
    default_timesteps: ClassVar[int] = 100_000
    default_log_interval: ClassVar[int] = 1
    default_steps_per_env: ClassVar[int] = 0
    """With many envs, the default budget is this many steps of each."""

    _policy: str | type[BasePolicy] = setting(
        alias="policy", kw_only=False, doc='`"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class.'
    )
    _env: Any = setting(
        alias="env",
        kw_only=False,
        doc="An env or its id, a `VecEnv`, a Gymnasium vector env, or a PettingZoo env or a list of its copies.",
    )
    gamma: Fraction = setting(default=0.99, doc="Discount.")
    use_action_mask: Flag = setting(
        default=True, doc='Keep to the actions that `info["action_mask"]` and `env.action_masks()` allow.'
    )
    policy_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Arguments of the policy.")  # type: ignore[assignment]
    seed: Seed | None = setting(default=None, doc="Seeds the model and its env.")
    device: th.device | str = setting(
        default="auto", fixed=True, doc='"auto" is that of the env\'s tensors, or a GPU for large updates.'
    )  # type: ignore[assignment]
    distributed: Flag = setting(default=False, fixed=True, doc="Under `torchrun`, learn one model in all processes.")
    verbose: int = setting(default=0, doc="1 prints the log.")
    tensorboard_log: str | None = setting(default=None, doc="The folder for TensorBoard's files.")
    _stats_window_size: Count = setting(alias="stats_window_size", default=100, doc="Episodes in the logged means.")

    policy: Any = state()
    collector: Collector = state()
    trajectory: Trajectory = state()
    rng: np.random.Generator = state(resumed=True)
    """The model's own source of randomness."""
    format_version: int = state(saved=True)
    """Only a model that has been loaded has one."""

    _is_built: bool = state(False)
    _device_is_auto: bool = state()
    _automatic: list[str] = state(saved=True)
    """The settings that were left at a default that follows the envs."""
    _given: list[str] = state(saved=True)
    """The settings that the user has chosen."""
    _sized_for: int = state(0, saved=True)
    """The `total_envs` that they were chosen for."""
    _n_changes: int = state(0)
    """Counts the assignments to settings."""
    _n_learn_calls: int = state(0, saved=True)
    _n_ends: int = state(0, saved=True)
    """The episodes that have ended or been cut short since the model was built."""
    _horizon: Horizon = state(Horizon(), saved=True)
    _diagnosis: Diagnosis = state(saved=True)
    _raw_inputs: RawInputs | None = state(None, saved=True)
    """What the wrappers of the env that it learned in did to the observations."""
    _pool_of_copies: Pool | None = state(None, saved=True)
    """Its opponents, if it has played itself."""
    _global_draws: tuple | None = state(None)
    """The global generators as the last `learn` left them. SB3's buffers and noise draw from those."""
    _postponed: dict[str, Any] | None = state(None)
    """What a file had under way, until the model has an env."""
    _unshared: list[tuple[int, Infos]] | None = state(None, copied=False)
    """While ranks learn together: the episodes that the others have not been told of."""
    _iteration: int = state(0)
    _log_interval: int | None = state(None)
    _n_dumps: int = state(0)

    # Building

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        parent = next(base for base in cls.__bases__ if issubclass(base, FamilyAlgorithm))
        if cls.__module__.startswith("sb3_ac_family.") or parent.__module__.startswith("sb3_ac_family.core."):
            cls.algorithm_name = cls.__name__

    def __init__(
        self,
        policy: Any,
        env: Any = None,
        *,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        _init_setup_model: bool = True,
        **given: Any,
    ) -> None:
        checks.refuse_unknown(type(self).__name__, given, self.all_keywords())
        vars(self).update({name: item.default for name, item in self.states.items() if item.default is not REQUIRED})
        own = {name: item for name, item in self.settings.items() if item.kw_only}
        values = {name: given.get(item.keyword or "", item.default) for name, item in own.items()}
        values["policy_kwargs"] = construction.copy_dicts(values["policy_kwargs"] or {})
        self.collector, self._device_is_auto = Collector(), values["device"] == "auto"
        self._diagnosis = Diagnosis()
        self._given = [name for name, item in own.items() if item.keyword in given]
        self._automatic = [name for name, value in values.items() if isinstance(value, Auto)]
        sb3_constructor: Any = super().__init__
        taken = inspect.signature(sb3_constructor).parameters
        for_sb3 = {key: values.pop(name) for name, item in own.items() if (key := item.keyword or name) in taken}
        # SB3 is not shown the env, since it would refuse actions that have no bounds.
        sb3_constructor(policy, None, **self.sb3_arguments | for_sb3)
        vars(self).update(values)
        if env is not None or _init_setup_model:
            env = env if env is None else self._wrap_env(self._make_env(env, values), self.verbose)
            construction.take_spaces(self, policy, env, observation_space, action_space)
        self._logger = Logger(None, [])  # So that `train` can be called before any `learn`.
        self._choose_defaults()
        if _init_setup_model:
            self._setup_model()

    @classmethod
    def check_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Raise `AssertionError` for actions and `ValueError` for observations that the algorithm cannot serve."""
        require_actions(cls.__name__, action_space, cls.action_spaces)
        require_observations(cls.__name__, observation_space, SIMPLE_SPACES)

    @classmethod
    def _make_env(cls, env: Any, settings: dict[str, Any]) -> Any:
        """Turn what only this class takes as an env into something that SB3 takes."""
        return env

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return construction.wrap_env(env, cls.check_spaces, verbose, monitor_wrapper)

    def _choose_defaults(self) -> None:
        """Set the saved state that a new model derives from its settings. `load` then puts the file's in its place."""

    def _setup_model(self) -> None:
        construction.set_up(self)

    @abstractmethod
    def _build(self) -> None:
        """Make the policy, the trajectory, and the state that has no default."""

    def _check_combination(self) -> None:
        """Refuse settings that are each fine but have no meaning together."""

    def _rows_per_update(self) -> int:
        return 0

    def _has_work_for_a_gpu(self) -> bool:
        return construction.has_work_for_a_gpu(self.policy, self._rows_per_update())

    # Ranks

    @property
    def rank(self) -> int:
        """This process's number in a distributed run. Rank 0 prints and writes."""
        return ranks.place()[0] if self.distributed else 0

    @property
    def n_ranks(self) -> int:
        return ranks.place()[1] if self.distributed else 1

    @property
    def total_envs(self) -> int:
        """Those of all ranks."""
        return getattr(self, "n_envs", 1) * self.n_ranks

    # Changes

    def _on_setting_changed(self, name: str) -> None:
        self._n_changes += 1
        self._given = sorted({*self._given, name})
        self._automatic = [other for other in self._automatic if other != name]
        if name == "n_steps":
            construction.choose_auto_defaults(self)
        elif name == "learning_rate":
            self._setup_lr_schedule()
        elif name == "seed":
            self.set_random_seed(self.seed)
        elif name == "_stats_window_size" and self.ep_info_buffer is not None:
            self.ep_info_buffer = deque(self.ep_info_buffer, self._stats_window_size)
            self.ep_success_buffer = deque(self.ep_success_buffer or (), self._stats_window_size)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As SB3's. It takes whatever the constructor does."""
        simulator = self.env and self.env.unwrapped
        if isinstance(simulator, GymVecEnv) and env is simulator.vector_env:
            env = simulator  # It knows how far the episodes have got.
        env = self._wrap_env(self._make_env(env, vars(self)), self.verbose)
        if self.num_timesteps:
            self._read_normalizer()
        require_same_units(self._raw_inputs, env)
        construction.replace_env(self, env)
        if force_reset:
            self._last_obs = None
        resuming.take_env(self)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model and its env. A model that has learned derives a new seed, so it replays no earlier draws."""
        if seed is not None and self._n_learn_calls:
            seed = int(np.random.default_rng([seed, self._n_learn_calls, self.num_timesteps]).integers(2**31))
        if self.n_ranks > 1:  # The envs get the seeds that one process would give them all, and never the same.
            seed = secrets.randbits(31) if seed is None else seed + self.rank * self.n_envs
        super().set_random_seed(seed)
        self.rng, self._global_draws = resuming.own_generator(seed), None

    # SB3 keeps its place in the episodes in these two. An assignment to the first says that the envs were reset.

    _last_obs: Any = property(
        attrgetter("collector.observations"), lambda self, value: self.collector.set_observations(value)
    )
    _last_episode_starts: Any = property(
        attrgetter("collector.starts"), lambda self, value: setattr(self.collector, "starts", value)
    )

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
        """Train as SB3's `learn` does. The budget is the class's `default_timesteps`, or more for many envs."""
        interval = self.default_log_interval if log_interval == "auto" else log_interval
        name = tb_log_name or type(self).__name__
        learning.learn(self, total_timesteps, callback, interval, name, reset_num_timesteps, progress_bar)
        return self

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
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def value_of(self, rate: Any) -> float:
        """The present value of a setting that may be a schedule."""
        if not callable(rate):
            return rate
        progress = self._current_progress_remaining
        return float(rate(self._horizon.remaining(progress, self._total_timesteps) if is_default(rate) else progress))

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

    def _repr_html_(self) -> str:
        return model_html(self)

    # Acting

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's, among the actions that `action_masks` allows. Without it, the mask seen in training holds."""
        action_masks = self._masks_for(observation, action_masks)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def action_probabilities(self, observation: Any, action_masks: Any = None, **memory: Any) -> np.ndarray:
        """The chance that `predict` picks each discrete action, for one observation or a batch.

        It is laid out like a mask. A policy with memory also takes `predict`'s `state` and `episode_start`.
        """
        if not option_counts(self.action_space):
            raise ValueError(f"action_probabilities needs discrete actions, not {self.action_space}")
        return self.policy.action_probabilities(observation, self._masks_for(observation, action_masks), **memory)

    def _masks_for(self, observation: Any, given: Any) -> Any:
        """A policy that has learned without masks is told of those in the observation, if they forbid anything."""
        if given is not None or not self.use_action_mask or type(observation) is np.ndarray:
            return given
        if (own := attached_masks(observation)) is None and option_counts(self.action_space):
            own = self.policy.masks_in(observation)
        return None if own is None or own.all() else own

    # Saving, loading and copying

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, but as JSON and arrays. An existing file is replaced only once the new one is whole."""
        self._read_normalizer()
        if self.rank == 0:
            saving.save(self, path, exclude or (), include or ())

    def export(self, path: str | os.PathLike[str], distribution: bool = False) -> None:
        """Write the greedy policy, from raw observations to the env's actions, as a `.onnx` or a `.pt2` file.

        With `distribution`, it also gives what is needed to sample: the probabilities, or the mean and σ.
        """
        if self.rank == 0:
            export(self, inputs_of(self), Path(path), checks.boolean("distribution", distribution))

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trusted: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does, but run no code from the file, import no module that it names, and reseed nothing.

        Args:
            path: The file.
            env: An env to go on learning in.
            device: Where the networks are to be.
            custom_objects: Replacements for fields of the file, and for classes in it by their names.
            print_system_info: Print the versions that are installed, and those that wrote the file.
            force_reset: With False, `env` is taken to be as it was, and the run goes on exactly where it was saved.
            trusted: Let the file run code. Only a file that holds some needs this, and the error says so.
            **kwargs: Settings to change.
        """
        with loading.opened(cls, path, trusted, custom_objects) as file, global_draws_kept():
            if print_system_info:
                loading.print_systems(file)
            return loading.load(cls, file, env, device, force_reset, kwargs)

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: th.device | str = "auto",
        *,
        trusted: bool = False,
    ) -> None:
        """Set parameters as SB3 does, from a dict or from a file of the same algorithm."""
        if isinstance(load_path_or_dict, dict):
            # torch's optimisers keep the tensors they are given, which would tie two models together.
            return super().set_parameters(copy.deepcopy(load_path_or_dict), exact_match, device)
        with loading.opened(type(self), load_path_or_dict, trusted) as file:
            return loading.take_weights(self, file, exact_match)

    def _require_same_networks(self, file: Reader) -> None:
        """Refuse weights that would fit these networks, and mean something else in them."""

    def _excluded_save_params(self) -> list[str]:
        unsaved = (name for name, item in self.states.items() if not item.saved)
        return [*super()._excluded_save_params(), *unsaved, "lr_schedule", "format_version"]

    def _read_normalizer(self, has_learned: bool = False) -> None:
        self._raw_inputs = followed(self, has_learned)

    def _parts(self) -> dict[str, resuming.Part]:
        """The parts that have episodes under way, by their names in a file."""
        return {"env": self.collector.adapter, "collector": self.collector, "trajectory": self.trajectory}

    def _match_env_device(self) -> None:
        """Have the trajectory hold the env's tensors, if the algorithm can learn from them where they are."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy has everything but the logger, whose files are the original's."""
        kept = super().__getstate__() | {"_logger": Logger(None, []), "_custom_logger": False}
        return kept | {"env": EnvParts.of(self.env), "_vec_normalize_env": None}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        vars(self).update(kept, env=kept["env"].assembled())
        if self.env is not None:
            self._vec_normalize_env = unwrap_vec_normalize(self.env)
            self.collector.attach(self.env)
