"""The hyperparameter files that ship with the package, and their `default` entries."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ac_family.adapters.flatten import FlattenSpaces
from sb3_ac_family.nets.frames import is_frame_stack
from sb3_ac_family.nets.grids import is_grid
from sb3_ac_family.spaces.flat import needs_flattening, sets_of
from sb3_ac_family.spaces.masks import MASK_PART
from sb3_ac_family.spaces.structure import parts_of

PACKAGE = Path(__file__).parent.parent
REGISTERED_FILES: dict[str, Path] = {}
"""The file that `register_algorithm` was given for each key."""


def hyperparams_path(key: str) -> Path:
    """The file of an algorithm's entries: inside an installed package, or beside it in a checkout."""
    folder = PACKAGE / "hyperparams" if (PACKAGE / "hyperparams").is_dir() else PACKAGE.parent / "hyperparams"
    return folder / f"{key}.yml"


def needs_wrapper(env: gym.Env, is_ours: bool) -> bool:
    """Whether it needs `FlattenSpaces`. Only this package's algorithms take actions that have parts."""
    return needs_flattening(env.observation_space) or (bool(parts_of(env.action_space)) and not is_ours)


def fit_to_spaces(entry: dict[str, Any], env: gym.Env, is_ours: bool = True) -> dict[str, Any]:
    """A `default` entry, which was written for vectors, with the wrapper, policy and normalisation that `env` needs.

    Only this package's `CnnPolicy` takes small grids.
    """
    entry, observation_space = dict(entry), env.observation_space
    if needs_wrapper(env, is_ours):
        earlier, observation_space = entry.get("env_wrapper") or [], FlattenSpaces(env).observation_space
        entry["env_wrapper"] = [*(earlier if isinstance(earlier, list) else [earlier]), "sb3_ac_family.FlattenSpaces"]
    is_plain = is_ours and entry.get("policy") == "MlpPolicy"
    if is_ours and _is_minigrids(observation_space) and "env_wrapper" not in entry:
        return (
            entry | {"env_wrapper": "minigrid.wrappers.ImgObsWrapper"} | ({"policy": "CnnPolicy"} if is_plain else {})
        )
    is_small_image = is_grid(observation_space) and observation_space.dtype in (bool, np.uint8)
    if is_plain and (is_small_image or is_frame_stack(observation_space)):
        entry["policy"] = "CnnPolicy"
    is_dict = isinstance(observation_space, spaces.Dict)
    if entry.get("policy") == "MlpPolicy" and (is_dict or is_image_space(observation_space)):
        entry["policy"] = "MultiInputPolicy" if is_dict else "CnnPolicy"
    if entry.get("normalize") is True and not _is_vector(observation_space):
        if isinstance(observation_space, spaces.Tuple):  # VecNormalize cannot step these at all.
            entry["normalize"] = False
        elif isinstance(observation_space, spaces.Dict):
            vectors = (key for key, part in observation_space.items() if _is_vector(part))
            keys = [key for key in vectors if key not in sets_of(observation_space) and MASK_PART not in key.split("/")]
            entry["normalize"] = {"norm_obs_keys": keys} if keys else {"norm_obs": False}
        else:
            entry["normalize"] = {"norm_obs": False}
    return entry


def _is_minigrids(space: spaces.Space) -> bool:
    """MiniGrid's observation has these three parts. The mission is text, which no network here reads."""
    has_parts = isinstance(space, spaces.Dict) and space.keys() == {"image", "direction", "mission"}
    return has_parts and space["mission"].shape is None  # type: ignore[index]


def _is_vector(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not (is_image_space(space) or is_frame_stack(space))
