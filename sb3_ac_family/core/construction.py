"""Building a model from its settings: its env, its sizes and its device."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import check_for_correct_spaces, get_device
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ac_family.adapters.base import innermost
from sb3_ac_family.adapters.choice import as_vec_env, is_batched, with_channels_first
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.inputs.wrappers import raw_inputs
from sb3_ac_family.nets.features import require_room_to_learn
from sb3_ac_family.nets.frames import is_frame_stack
from sb3_ac_family.spaces.flat import MAX_ENTITIES, FlatDict, sets_of
from sb3_ac_family.spaces.structure import original_of, parts_of
from sb3_ac_family.spaces.support import is_made_of

GPU_WORK = 1e8
"""From this many rows times parameters in an update, `device="auto"` is a GPU. Below it, calls cost more than sums."""
FOLLOWED = {"n_steps", "train_freq", "gradient_steps", "tau", "target_update_interval"}
"""The settings on which the defaults of others depend."""


def wrap_env(
    env: Any, check_spaces: Callable[[spaces.Space, spaces.Space], None], verbose: int, monitor: bool
) -> VecEnv:
    env = maybe_make_env(env, verbose)  # SB3 takes an id in its constructor, but not in load or set_env.
    env = env if isinstance(env, gym.Env) and not is_batched(env) else as_vec_env(env)
    if isinstance(env, gym.Env | VecEnv):  # First, since a `DummyVecEnv` fails obscurely on some spaces.
        check_spaces(env.observation_space, original_of(env.action_space))
    return with_channels_first(as_vec_env(env, monitor), verbose, monitor)


def take_spaces(model: Model, policy: Any, env: VecEnv | None, *given: Any) -> None:
    """Those of the env, or else the `given` observation space and action space."""
    if any((space is None) == (env is None) for space in given):
        raise ValueError(
            f"{type(model).__name__} needs an env or an env id. To learn only from logs, give it env=None with both "
            "observation_space= and action_space=."
        )
    described = env or model._wrap_env(Spaces(*given))
    observations, actions = described.observation_space, original_of(described.action_space)
    if policy == "CnnPolicy" and isinstance(observations, spaces.Dict):
        raise ValueError("CnnPolicy takes one image. For observations that have parts, use MultiInputPolicy.")
    if model.use_sde and not is_made_of(actions, (spaces.Box,)):
        raise ValueError(f"use_sde=True needs continuous actions, not {actions}")
    hidden = getattr(innermost(described).observation_space, "critic_only", ())
    if hidden and isinstance(observations, spaces.Dict) and not isinstance(observations, FlatDict):  # `VecFrameStack`
        seen = spaces.Dict([(key, part) for key, part in observations.items() if key not in hidden])
        observations = FlatDict(observations.items(), seen, MAX_ENTITIES)
    model.observation_space, model.action_space, model.n_envs = observations, actions, described.num_envs
    if env:
        replace_env(model, env)
    else:
        model._raw_inputs = raw_inputs(described)


class Spaces(gym.Env):
    """Stands for an env of which only the spaces are known."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


def replace_env(model: Model, env: VecEnv) -> None:
    if env.num_envs != model.n_envs:  # SB3 raises the same kind of error.
        raise AssertionError(
            f"The model has {model.n_envs} envs, and set_env was given {env.num_envs}. "
            f"For another number of environments, use {type(model).__name__}.load(path, env)."
        )
    require_spaces(env, model.observation_space, model.action_space)
    normalizer = unwrap_vec_normalize(env)
    if scaled := {*sets_of(env.observation_space)} & {*(getattr(normalizer, "norm_obs_keys", None) or ())}:
        raise ValueError(
            f"VecNormalize scales each row of the set {min(scaled)!r} apart. Leave it out of norm_obs_keys."
        )
    model.env, model._vec_normalize_env = env, normalizer


def require_spaces(env: VecEnv, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """SB3's check, which also accepts the same actions behind `FlattenSpaces`."""
    is_same = original_of(env.action_space) == action_space
    check_for_correct_spaces(env, observation_space, env.action_space if is_same else action_space)


def set_up(model: Model) -> None:
    """Check the settings, which `load` writes without a check, and build the model."""
    model._is_built = False
    if model.distributed and not model.can_distribute:
        raise ValueError(
            f"{type(model).__name__} takes no distributed=True. NPG, QActorCritic, REINFORCE and PathwisePG do."
        )
    if model.n_ranks > 1 and th.cuda.is_available():
        th.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % th.cuda.device_count())
    checked = {name: item.checked(getattr(model, name)) for name, item in model.settings.items() if item.rule}
    model.__dict__.update(checked)
    if model._sized_for != model.total_envs:
        choose_auto_defaults(model)
    model.check_spaces(model.observation_space, model.action_space)
    if model.env is not None:
        model.collector.attach(model.env)
    model._setup_lr_schedule()
    if model._device_is_auto:
        model.device = th.device("cpu")
    model.set_random_seed(model.seed)
    model._build()
    if model._device_is_auto and model._has_work_for_a_gpu() and get_device("auto") != model.device:
        model.device = get_device("auto")
        model.set_random_seed(model.seed)
        model._build()
    model._check_combination()
    if not hasattr(model, "format_version"):  # A file opens wherever it fits.
        require_room_to_learn(model.policy, model.bytes_per_weight)
    model._is_built = True


def choose_auto_defaults(model: Model) -> None:
    """Choose the defaults that follow the envs and other settings. `n_steps` is first, since several follow it."""
    model._sized_for = model.total_envs
    for name in sorted(model._automatic, key=lambda name: name != "n_steps"):
        model.__dict__[name] = model.settings[name].checked(model.settings[name].default.choose(model))


def has_work_for_a_gpu(policy: BasePolicy, rows_per_update: int) -> bool:
    parts = parts_of(policy.observation_space).values() or [policy.observation_space]
    has_images = any(is_image_space(part, normalized_image=True) or is_frame_stack(part) for part in parts)
    size = sum(parameter.numel() for parameter in policy.parameters())
    return (has_images and size > 0) or rows_per_update * size >= GPU_WORK


def copy_dicts(options: dict[str, Any]) -> dict[str, Any]:
    """Copy nested dicts, which SB3 edits in place, but not the modules and classes inside them."""
    return {key: copy_dicts(value) if isinstance(value, dict) else value for key, value in options.items()}
