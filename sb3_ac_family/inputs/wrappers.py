"""What the wrappers around an env do to its observations.

Raw observations are those that enter the normaliser. Any wrapper inside it counts as part of the env.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorObservationWrapper, VectorWrapper
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.spaces.structure import keyed_parts

IN_EACH_ENV = "each env's NormalizeObservation"
CLOSED = "envs that were closed before any NormalizeObservation in them could be read"
KEEP_OBSERVATIONS = {
    "Autoreset", "BoundedMonitor", "ClipAction", "ClipReward", "HumanRendering", "Monitor", "NormalizeReward",
    "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection",
    "RescaleAction", "StickyAction", "TimeLimit", "TransformAction", "TransformReward", "ActionMasker",
    "WorkerHost",
}  # fmt: skip
"""The wrappers of a single env that may be outside its normaliser. Another process tells only their names."""


@dataclass
class RawInputs(PlainData):
    """By the key of a Dict's part, or None for a whole observation."""

    transposed: list[Any] = field(default_factory=list)
    """The images that the env gives with their channels last."""
    normalized: dict[Any, tuple[np.ndarray, np.ndarray, float]] = field(default_factory=dict)
    """The normaliser's mean, standard deviation and bound, laid out as the model sees that part."""
    dtypes: dict[Any, np.dtype] = field(default_factory=dict)
    """The types that those parts had before it."""
    obstacle: str | None = None
    """What keeps these from describing the way from raw observations to the model's."""
    normalizer: str = "VecNormalize"
    is_new: bool = False
    """Whether the normaliser has neither been given statistics nor seen more than a reset."""
    steps: int | None = None
    """The model's steps when this was read. Files without it know nothing of Gymnasium's normalisers."""

    def normalize(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            return {key: self._normalized(key, part) for key, part in batch.items()}
        return self._normalized(None, batch)

    def _normalized(self, key: Any, part: Any) -> Any:
        if key not in self.normalized:
            return part
        mean, std, bound = self.normalized[key]
        return np.clip((part - mean) / std, -bound, bound).astype(np.float32)


def raw_inputs(env: VecEnv, ask_each_env: bool = True) -> RawInputs:
    """What `env` does now. To ask each env may take a message to every process."""
    inputs = _in_each_env(env) if ask_each_env else RawInputs()
    for inner, wrapper in _layers(env):
        before, parts = _space(inner), keyed_parts(_space(inner))
        if statistics := _statistics(wrapper):
            name = "VecNormalize" if isinstance(wrapper, VecNormalize) else "NormalizeObservation"
            inputs.obstacle = f"a second normaliser, {name}" if inputs.normalized else inputs.obstacle
            inputs.normalizer, inputs.is_new = name, all(_is_new(rms, env.num_envs) for rms in statistics.values())
            bound = float(wrapper.clip_obs) if isinstance(wrapper, VecNormalize) else np.inf
            raw = vars(wrapper).get("old_obs")  # In a Dict space, VecNormalize has overwritten an image's type.
            for key, rms in statistics.items():
                inputs.normalized[key] = (np.array(rms.mean), np.sqrt(rms.var + wrapper.epsilon), bound)
                inputs.dtypes[key] = raw[key].dtype if isinstance(raw, dict) else parts[key].dtype
        elif isinstance(wrapper, VecTransposeImage) and not wrapper.skip:
            inputs.transposed += [key for key, part in parts.items() if is_image_space(part)]
        elif isinstance(wrapper, VecFrameStack):  # The frames are stacked as they come from the env.
            stacks: Any = getattr(wrapper.stacked_obs, "sub_stacked_observations", {None: wrapper.stacked_obs})
            for key, (mean, std, bound) in inputs.normalized.items():
                axis, n = 0 if stacks[key].channels_first else -1, stacks[key].n_stack
                inputs.normalized[key] = (np.concatenate([mean] * n, axis), np.concatenate([std] * n, axis), bound)
        elif inputs.normalized and (isinstance(wrapper, VectorObservationWrapper) or _space(wrapper) != before):
            inputs.obstacle = _outside(type(wrapper).__name__, inputs.normalizer)
    inputs.transposed += vars(env.unwrapped).get("transposed", [])  # GymVecEnv puts the channels first itself.
    return inputs


def give_statistics(env: VecEnv, inputs: RawInputs, count: int) -> None:
    """Write `inputs` into the one normaliser of `env`, as the statistics of `count` observations."""

    def fill(rms: Any, key: Any, epsilon: float) -> Any:
        mean, std, _ = inputs.normalized[key]
        frame = tuple(map(slice, rms.mean.shape))
        rms.mean, rms.var, rms.count = np.array(mean[frame]), np.maximum(std[frame] ** 2 - epsilon, 0), count
        return rms

    for _, wrapper in _layers(env):
        for key, rms in _statistics(wrapper).items():
            fill(rms, key, wrapper.epsilon)
    if _in_each_env(env).normalized:
        call = _caller(env)
        own = zip(call("get_wrapper_attr", "obs_rms"), _epsilons(env), strict=True)
        filled = [fill(rms, None, epsilon) for rms, epsilon in own]
        if not hasattr(_pool(env), "envs"):  # Those were copies, from other processes.
            call("set_wrapper_attr", "obs_rms", filled[0])


def refuse_gymnasiums_normalizer(env: VecEnv, problem: str) -> None:
    inputs = raw_inputs(env)
    if inputs.normalized and inputs.normalizer != "VecNormalize":
        raise ValueError(f"The env has Gymnasium's NormalizeObservation, {problem}")


def refuse_unshared_statistics(env: Any) -> None:
    """For the zoo, which hands only a `VecNormalize`'s statistics to its evaluations."""
    refuse_gymnasiums_normalizer(env, "whose statistics would not reach the evaluations. Use `normalize: true`.")


def could_be_gymnasiums(space: spaces.Space) -> bool:
    """Whether it is the space that `NormalizeObservation` declares."""
    return isinstance(space, spaces.Box) and space == spaces.Box(-np.inf, np.inf, space.shape, np.float32)


def _layers(env: Any) -> list[tuple[Any, Any]]:
    """SB3's and Gymnasium's vector wrappers from the inside out, each after what it wraps."""
    if isinstance(env, VecEnvWrapper | VectorWrapper):
        inner = env.venv if isinstance(env, VecEnvWrapper) else env.env
        return [*_layers(inner), (inner, env)]
    return _layers(env.vector_env) if "vector_env" in vars(env) else []


def _statistics(wrapper: Any) -> dict[Any, Any]:
    if isinstance(wrapper, wrappers.vector.NormalizeObservation) or (
        isinstance(wrapper, VecNormalize) and wrapper.norm_obs
    ):
        return wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
    return {}


def _is_new(rms: Any, n_envs: int) -> bool:
    if rms.count < 1:  # A user may have set the mean and the variance, and not the count.
        return not np.any(rms.mean) and bool(np.all(rms.var == 1))
    return bool(rms.count < n_envs + 0.5)


def _in_each_env(env: VecEnv) -> RawInputs:
    """Each env's normaliser has statistics of its own. The model has learned under them all, so they are pooled."""
    try:
        call = _caller(env)
        if not any(is_normalized := _are_normalized(env)):
            return RawInputs()
        if not all(is_normalized):
            return RawInputs(obstacle="NormalizeObservation in only some of its envs")
        own, epsilon = call("get_wrapper_attr", "obs_rms"), _epsilons(env)[0]
        names = re.findall(r"<(\w+)", call("__str__")[0])
    except (EOFError, OSError, gym.error.ClosedEnvironmentError, gym.error.AlreadyPendingCallError):
        return RawInputs(obstacle=CLOSED if could_be_gymnasiums(env.unwrapped.observation_space) else None)
    counts = [rms.count for rms in own]
    mean = np.average([rms.mean for rms in own], 0, counts)
    variance = np.average([rms.var + (rms.mean - mean) ** 2 for rms in own], 0, counts)
    inputs = RawInputs(normalizer=IN_EACH_ENV, is_new=all(_is_new(rms, 1) for rms in own))
    inputs.normalized[None], inputs.dtypes[None] = (mean, np.sqrt(variance + epsilon), np.inf), own[0].mean.dtype
    if names.count("NormalizeObservation") > 1:
        inputs.obstacle = "a second normaliser, NormalizeObservation"
    elif (outermost := next(name for name in [*names, "?"] if name not in KEEP_OBSERVATIONS)) != "NormalizeObservation":
        inputs.obstacle = _outside(outermost, "NormalizeObservation")
    return inputs


def _epsilons(env: VecEnv) -> list[float]:
    """A search by name finds that of a `NormalizeReward` first, so it serves only for envs in other processes."""
    if members := getattr(_pool(env), "envs", None):
        return [vars(unwrap_wrapper(member, wrappers.NormalizeObservation))["epsilon"] for member in members]
    return _caller(env)("get_wrapper_attr", "epsilon")


def _are_normalized(env: VecEnv) -> list[bool]:
    if isinstance(pool := _pool(env), vec_env.DummyVecEnv | vec_env.SubprocVecEnv):
        return pool.env_is_wrapped(wrappers.NormalizeObservation)
    return ["<NormalizeObservation<" in text for text in _caller(env)("__str__")]


def _pool(env: VecEnv) -> Any:
    simulator: Any = env.unwrapped
    return simulator.vector_env.unwrapped if "vector_env" in vars(simulator) else simulator


def _caller(env: VecEnv) -> Callable[..., Any]:
    """Calls a method of each single env. A batched simulator has none."""
    pool = _pool(env)
    if isinstance(pool, vec_env.SubprocVecEnv) and (pool.closed or pool.waiting):
        raise EOFError
    if isinstance(pool, vec_env.DummyVecEnv | vec_env.SubprocVecEnv):
        return pool.env_method
    return pool.call if isinstance(pool, SyncVectorEnv | AsyncVectorEnv) else lambda *_: []


def _outside(wrapper: str, normalizer: str) -> str:
    return f"{wrapper} outside {normalizer}, where it may change what that has scaled. Put it inside"


def _space(env: Any) -> spaces.Space:
    """That of one env. SuperSuit's vector envs have no `single_observation_space`, and give it as SB3's do."""
    space = env.observation_space
    return space if isinstance(env, VecEnv) else getattr(env, "single_observation_space", space)
