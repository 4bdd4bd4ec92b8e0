"""The parts of a model and the settings that all have: how it is built, and what follows when one changes."""

import inspect
import secrets
from abc import abstractmethod
from collections import deque
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import checks
from sb3_ac_family.adapters import GymVecEnv
from sb3_ac_family.checks import Count, Flag, Fraction, Seed
from sb3_ac_family.core import construction, resuming
from sb3_ac_family.core.diagnosis import Diagnosis
from sb3_ac_family.core.display import model_html
from sb3_ac_family.declarations import REQUIRED, Auto, Declared, setting, state
from sb3_ac_family.experience.collector import Collector
from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.inputs.models import followed, require_same_units
from sb3_ac_family.inputs.wrappers import RawInputs
from sb3_ac_family.maths import ranks
from sb3_ac_family.spaces.support import SIMPLE_SPACES, require_actions, require_observations


class ModelBase(Declared, BaseAlgorithm):
    """Its parts are the `policy`, the `collector` and the `trajectory` that the collector fills."""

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
    can_distribute: ClassVar[bool] = False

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
    _diagnosis: Diagnosis = state(saved=True)
    _raw_inputs: RawInputs | None = state(None, saved=True)
    """What the wrappers of the env that it learned in did to the observations."""
    _global_draws: tuple | None = state(None)
    """The global generators as the last `learn` left them. SB3's buffers and noise draw from those."""

    # Building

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
        if name in construction.FOLLOWED:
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

    def _read_normalizer(self, has_learned: bool = False) -> None:
        self._raw_inputs = followed(self, has_learned)

    def _repr_html_(self) -> str:
        return model_html(self)

    # SB3 keeps its place in the episodes in these two. An assignment to the first says that the envs were reset.

    _last_obs: Any = property(
        attrgetter("collector.observations"), lambda self, value: self.collector.set_observations(value)
    )
    _last_episode_starts: Any = property(
        attrgetter("collector.starts"), lambda self, value: setattr(self.collector, "starts", value)
    )
