"""The hyperparameter files that ship with the package, and their `default` entries."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ac_family.nets.grids import is_grid

PACKAGE = Path(__file__).parent.parent
REGISTERED_FILES: dict[str, Path] = {}
"""The file that `register_algorithm` was given for each key."""


def hyperparams_path(key: str) -> Path:
    """The file of an algorithm's entries: inside an installed package, or beside it in a checkout."""
    folder = PACKAGE / "hyperparams" if (PACKAGE / "hyperparams").is_dir() else PACKAGE.parent / "hyperparams"
    return folder / f"{key}.yml"


def fit_to_observations(entry: dict[str, Any], observation_space: spaces.Space, is_ours: bool = True) -> dict[str, Any]:
    """A `default` entry, which was written for vectors, with the policy and normalisation that this space allows.

    Only this package's `CnnPolicy` takes small grids.
    """
    entry = dict(entry)
    is_plain = is_ours and entry.get("policy") == "MlpPolicy"
    if is_ours and _is_minigrids(observation_space) and "env_wrapper" not in entry:
        return (
            entry | {"env_wrapper": "minigrid.wrappers.ImgObsWrapper"} | ({"policy": "CnnPolicy"} if is_plain else {})
        )
    if is_plain and is_grid(observation_space) and observation_space.dtype in (bool, np.uint8):
        entry["policy"] = "CnnPolicy"
    is_dict = isinstance(observation_space, spaces.Dict)
    if entry.get("policy") == "MlpPolicy" and (is_dict or is_image_space(observation_space)):
        entry["policy"] = "MultiInputPolicy" if is_dict else "CnnPolicy"
    if entry.get("normalize") is True and not _is_vector(observation_space):
        if isinstance(observation_space, spaces.Tuple):  # VecNormalize cannot step these at all.
            entry["normalize"] = False
        elif isinstance(observation_space, spaces.Dict):
            keys = [key for key, part in observation_space.items() if _is_vector(part)]
            entry["normalize"] = {"norm_obs_keys": keys} if keys else {"norm_obs": False}
        else:
            entry["normalize"] = {"norm_obs": False}
    return entry


def _is_minigrids(space: spaces.Space) -> bool:
    """MiniGrid's observation has these three parts. The mission is text, which no network here reads."""
    has_parts = isinstance(space, spaces.Dict) and space.keys() == {"image", "direction", "mission"}
    return has_parts and space["mission"].shape is None  # type: ignore[index]


def _is_vector(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not is_image_space(space)
