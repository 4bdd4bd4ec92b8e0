"""What the wrappers around an env do to its observations, as far as that can be part of a graph."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.envs.gym_vector import GymVecEnv, keyed_parts


@dataclass
class RawInputs(PlainData):
    """By the key of a Dict's part, or None for a whole observation."""

    transposed: list[Any] = field(default_factory=list)
    """The images that the env gives with their channels last."""
    normalized: dict[Any, tuple[np.ndarray, np.ndarray, float]] = field(default_factory=dict)
    """The mean, the standard deviation and the bound of a `VecNormalize`, laid out as the model sees that part."""
    dtypes: dict[Any, np.dtype] = field(default_factory=dict)
    """The types that those parts had before it."""
    obstacle: str | None = None
    """A wrapper whose work a graph cannot follow."""


def raw_inputs(env: VecEnv) -> RawInputs:
    if not isinstance(env, VecEnvWrapper):
        return RawInputs(list(env.transposed) if isinstance(env, GymVecEnv) else [])
    inputs, inner = raw_inputs(env.venv), keyed_parts(env.venv.observation_space)
    if isinstance(env, VecTransposeImage) and not env.skip:
        inputs.transposed += [key for key, part in inner.items() if is_image_space(part)]
    elif isinstance(env, VecNormalize) and env.norm_obs:
        if inputs.normalized:
            inputs.obstacle = "a second VecNormalize"
        statistics = env.obs_rms if isinstance(env.obs_rms, dict) else {None: env.obs_rms}
        for key, rms in statistics.items():
            inputs.normalized[key] = (np.array(rms.mean), np.sqrt(rms.var + env.epsilon), float(env.clip_obs))
            raw: Any = getattr(env, "old_obs", None)  # In a Dict space, VecNormalize has overwritten an image's type.
            inputs.dtypes[key] = raw[key].dtype if isinstance(raw, dict) else inner[key].dtype
    elif isinstance(env, VecFrameStack):  # The frames are stacked outside the graph, as they come from the env.
        stacks: Any = getattr(env.stacked_obs, "sub_stacked_observations", {None: env.stacked_obs})
        for key, (mean, std, bound) in inputs.normalized.items():
            axis, count = 0 if stacks[key].channels_first else -1, stacks[key].n_stack
            inputs.normalized[key] = (np.concatenate([mean] * count, axis), np.concatenate([std] * count, axis), bound)
    elif inputs.normalized and env.observation_space != env.venv.observation_space:
        inputs.obstacle = f"{type(env).__name__}, which changes what VecNormalize has scaled"
    return inputs
