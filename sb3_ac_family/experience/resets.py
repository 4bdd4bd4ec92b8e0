"""Telling that someone else has used the training env, as an evaluation on it does."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


def reset_marks(env: VecEnv) -> tuple:
    """SB3 counts no resets, but each one replaces both of these lists. Without them, no reset is noticed."""
    simulator = env.unwrapped
    return simulator, getattr(simulator, "_seeds", None), getattr(simulator, "_options", None)


def contents(env: VecEnv | None) -> list[Any]:
    """What the first env and its wrappers hold. A step replaces some of it, through whichever `VecEnv` it is taken."""
    simulator = env and env.unwrapped
    held: list[Any] = []
    # While A3C's workers have the envs, a stand-in takes the place of the list.
    layer = simulator.envs[0] if isinstance(simulator, DummyVecEnv) and type(simulator.envs) is list else None
    while layer is not None:
        held += vars(layer).values()
        layer = layer.env if isinstance(layer, gym.Wrapper) else None
    return held
