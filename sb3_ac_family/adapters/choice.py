"""Which adapter serves which env."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from sb3_ac_family.adapters.agents import PettingZooVecEnv, is_pettingzoo
from sb3_ac_family.adapters.base import Adapter
from sb3_ac_family.adapters.flatten import flattened_if_needed
from sb3_ac_family.adapters.gym_vector import GymVecEnv
from sb3_ac_family.adapters.monitor import BoundedMonitor
from sb3_ac_family.adapters.simulators import is_simulator
from sb3_ac_family.adapters.single import GymEnvAdapter
from sb3_ac_family.adapters.turns import TurnBasedEnv
from sb3_ac_family.adapters.vec_env import TransposedAdapter, VecEnvAdapter, steps_as


def as_vec_env(env: Any, monitor: bool = True) -> Any:
    """A Gymnasium env or vector env, or PettingZoo envs, inside their adapter. Anything else stays as it is."""
    copies = env if isinstance(env, list | tuple) and env else [env]
    if is_pettingzoo(copies[0], "ParallelEnv"):
        return PettingZooVecEnv(copies)
    if is_pettingzoo(copies[0], "AECEnv"):
        if len({id(game.unwrapped) for game in copies}) < len(copies):
            raise ValueError("The list holds the same game twice. Make a new one for each copy.")
        return GymEnvAdapter(*(monitored(TurnBasedEnv(game)) for game in copies))
    if is_batched(env):
        return GymVecEnv(env)
    if isinstance(env, gym.Env):
        if getattr(env.unwrapped, "num_envs", 1) > 1 and hasattr(env.unwrapped, "single_action_space"):
            raise ValueError(
                f"{env} is a batch of envs that does not reset them. For ManiSkill, use ManiSkillVectorEnv."
            )
        return GymEnvAdapter(monitored(env) if monitor else flattened_if_needed(env))
    return env


def is_batched(env: Any) -> bool:
    """EnvPool's and Isaac Lab's are also a `gym.Env`."""
    return isinstance(env, VectorEnv) or (not isinstance(env, VecEnv) and is_simulator(env))


def monitored(env: gym.Env) -> gym.Env:
    """As a `VecEnv` wants it: with a `Monitor`, and with observations that it can hold."""
    return flattened_if_needed(env) if is_wrapped(env, Monitor) else BoundedMonitor(flattened_if_needed(env))


def with_channels_first(env: Any, verbose: int, monitor: bool) -> VecEnv:
    """What SB3 makes of an env, which for images is a `VecTransposeImage` around it."""
    wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor)
    if wrapped is env or not isinstance(wrapped, VecTransposeImage):
        return wrapped
    if isinstance(simulator := wrapped.unwrapped, GymVecEnv) and simulator.transposed:
        raise ValueError(
            f"SB3 would take the channels of {env.observation_space} for its height. Stack the frames of so small "
            "an image on a DummyVecEnv, where the channels come last."
        )
    return TransposedAdapter(wrapped) if isinstance(env, Adapter) else wrapped


def adapter_for(env: VecEnv) -> Adapter:
    """`env` itself if it is an adapter whose step methods are not overridden, or else a new adapter around it."""
    return env if isinstance(env, Adapter) and steps_as(env, Adapter) else VecEnvAdapter(env)


def with_masks(env: gym.Env | VectorEnv | VecEnv) -> VecEnv:
    """A `VecEnv` around `env`, whose observations bring their action masks along to `predict`.

    SB3's plain `evaluate_policy` then keeps to the masks. Apply it last, outside any other wrapper.
    """
    return VecEnvAdapter(as_vec_env(env))


def gives_masks(env: VecEnv) -> bool:
    """It resets the env to find out."""
    observations = (adapter := adapter_for(env)).reset()
    return adapter.mask_layout is not None and adapter.present_masks(observations, adapter.first_masks()) is not None
