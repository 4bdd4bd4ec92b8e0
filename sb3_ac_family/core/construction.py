"""Building a model: its settings, its env, its device and its seeds."""

import inspect
from abc import abstractmethod
from collections import deque
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import checks
from sb3_ac_family.checks import Count, Fraction, Seed
from sb3_ac_family.core.resuming import plain
from sb3_ac_family.core.saving import Saveable
from sb3_ac_family.declarations import REQUIRED, Auto, setting, state
from sb3_ac_family.envs import GymVecEnv
from sb3_ac_family.experience.masks import CarriesMasks, attach_masks, pause_masks
from sb3_ac_family.experience.monitor import BoundedMonitor
from sb3_ac_family.experience.quick_env import QuickVecEnv
from sb3_ac_family.inputs.models import require_same_units
from sb3_ac_family.nets.features import require_room_to_learn
from sb3_ac_family.spaces.observations import parts_of
from sb3_ac_family.spaces.support import require_actions, require_observations

SIMPLE_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
GPU_WORK = 1e8
"""From this many rows times parameters in an update, `device="auto"` is a GPU. Below it, calls cost more than sums."""


class Constructed(Saveable):
    """Takes the declared settings, and builds what they describe."""

    action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = SIMPLE_SPACES
    observation_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (*SIMPLE_SPACES, spaces.Dict, spaces.Tuple)
    bytes_per_weight: ClassVar[int] = 40
    """The memory that learning and loading add to each of the policy's weights, at most."""
    sb3_arguments: ClassVar[dict[str, Any]]
    """What SB3's base is given, where no setting has the name."""

    _policy: str | type[BasePolicy] = setting(
        alias="policy", kw_only=False, doc='`"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class.'
    )
    _env: Any = setting(alias="env", kw_only=False, doc="An env, a `VecEnv`, a Gymnasium vector env or id.")
    gamma: Fraction = setting(default=0.99, doc="Discount.")
    policy_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Arguments of the policy.")  # type: ignore[assignment]
    seed: Seed | None = setting(default=None, doc="Seeds the model and its env.")
    device: th.device | str = setting(
        default="auto", fixed=True, doc='"auto" is that of the env\'s tensors, or a GPU for large updates.'
    )  # type: ignore[assignment]
    verbose: int = setting(default=0, doc="1 prints the log.")
    tensorboard_log: str | None = setting(default=None, doc="The folder for TensorBoard's files.")
    _stats_window_size: Count = setting(alias="stats_window_size", default=100, doc="Episodes in the logged means.")

    rng: np.random.Generator = state(resumed=True)
    """The model's own source of randomness."""
    _n_learn_calls: int = state(0, saved=True)
    _device_is_auto: bool = state()
    _automatic: list[str] = state(saved=True)
    """The settings that were left at a default that follows the envs."""
    _sized_for: int = state(0, saved=True)
    """The `n_envs` that they were chosen for."""
    _n_changes: int = state(0)
    """Counts the assignments to settings."""

    def __init__(self, policy: Any, env: Any, *, _init_setup_model: bool = True, **given: Any) -> None:
        checks.refuse_unknown(type(self).__name__, given, self._keywords())
        vars(self).update({name: item.default for name, item in self.states.items() if item.default is not REQUIRED})
        own = {name: item for name, item in self.settings.items() if item.kw_only}
        values = {name: given.get(item.keyword or "", item.default) for name, item in own.items()}
        values["policy_kwargs"] = copy_dicts(values["policy_kwargs"] or {})
        self._device_is_auto = values["device"] == "auto"
        self._automatic = [name for name, value in values.items() if isinstance(value, Auto)]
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
        env = maybe_make_env(env, verbose)  # SB3 takes an id in its constructor, but not in load or set_env.
        if isinstance(env, VectorEnv):  # First, because EnvPool's are also a `gym.Env`.
            env = GymVecEnv(env)
        if isinstance(env, gym.Env | VecEnv):
            cls.check_spaces(env.observation_space, env.action_space)
        if monitor_wrapper and isinstance(env, gym.Env) and not is_wrapped(env, Monitor):
            env = BoundedMonitor(env)
        if isinstance(env, gym.Env):
            env = QuickVecEnv(env)
        wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if wrapped is not env and isinstance(wrapped.unwrapped, GymVecEnv) and wrapped.unwrapped.transposed:
            raise ValueError(
                f"SB3 would take the channels of {env.observation_space} for its height. Stack the frames of so small "
                "an image on a DummyVecEnv, where the channels come last."
            )
        for layer in (env, wrapped):  # So that `evaluate_policy` keeps to the masks on the model's own env.
            attach_masks(layer)
        return wrapped

    def _follow_resets(self, env: VecEnv) -> None:
        """The collector reads the masks itself, and keeps plain observations."""
        super()._follow_resets(env)
        pause_masks(env)
        if isinstance(self._last_obs, CarriesMasks):
            self._last_obs = self._left_at = plain(self._last_obs)

    def __setstate__(self, kept: dict[str, Any]) -> None:
        super().__setstate__(kept)
        attach_masks(self.env)

    def _setup_model(self) -> None:
        """Check the settings, which `load` writes without a check, and build the model."""
        if not hasattr(self, "observation_space"):
            raise ValueError(f"{type(self).__name__} needs an env or an env id, got None")
        self._is_built = False
        if self._sized_for != self.n_envs:
            self._follow_n_envs()
        vars(self).update(
            {name: item.checked(getattr(self, name)) for name, item in self.settings.items() if item.rule}
        )
        self.check_spaces(self.observation_space, self.action_space)
        self._setup_lr_schedule()
        if self._device_is_auto:
            self.device = th.device("cpu")
        self.set_random_seed(self.seed)
        self._build()
        if self._device_is_auto and self._has_work_for_a_gpu() and get_device("auto") != self.device:
            self.device = get_device("auto")
            self.set_random_seed(self.seed)
            self._build()
        self._check_combination()
        if not hasattr(self, "format_version"):  # A file opens wherever it fits.
            require_room_to_learn(self.policy, self.bytes_per_weight)
        self._is_built = True

    def _follow_n_envs(self) -> None:
        self._sized_for = self.n_envs
        for name in sorted(self._automatic, key=lambda name: name != "n_steps"):
            vars(self)[name] = self.settings[name].checked(self.settings[name].default.choose(self))

    def _rows_per_update(self) -> int:
        return 0

    def _has_work_for_a_gpu(self) -> bool:
        parts = parts_of(self.observation_space).values() or [self.observation_space]
        has_images = any(is_image_space(part, normalized_image=True) for part in parts)
        size = sum(parameter.numel() for parameter in self.policy.parameters())
        return (has_images and size > 0) or self._rows_per_update() * size >= GPU_WORK

    @abstractmethod
    def _build(self) -> None:
        """Make the policy, the trajectory, and the state that has no default."""

    def _check_combination(self) -> None:
        """Refuse settings that are each fine but have no meaning together."""

    def _on_setting_changed(self, name: str) -> None:
        self._n_changes += 1
        self._automatic = [other for other in self._automatic if other != name]
        if name == "n_steps":
            self._follow_n_envs()
        if name == "learning_rate":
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
        env = self._wrap_env(env, self.verbose)
        if self.num_timesteps:
            self._follow_wrappers()
        require_same_units(self._raw_inputs, env)
        super().set_env(env, force_reset)
        self._reset_marks = None
        self._resume_if_ready()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model and its env. A model that has learned derives a new seed, so it replays no earlier draws."""
        if seed is not None and self._n_learn_calls:
            seed = int(np.random.default_rng([seed, self._n_learn_calls, self.num_timesteps]).integers(2**31))
        super().set_random_seed(seed)
        entropy = np.random.randint(2**31) if seed is None else seed  # noqa: NPY002 (follows SB3's global seeding)
        self._global_draws = None
        # Spawned, because default_rng(seed) is the very stream that Gymnasium gives the env.
        self.rng = np.random.default_rng(entropy).spawn(1)[0]


def copy_dicts(options: dict[str, Any]) -> dict[str, Any]:
    """Copy nested dicts, which SB3 edits in place, but not the modules and classes inside them."""
    return {key: copy_dicts(value) if isinstance(value, dict) else value for key, value in options.items()}
