"""Keeping an episode's last observation from the reset that follows it.

SB3's `VecEnv`s reset an env before they copy its last observation. So from an env that reuses one array, they hand
on the next episode's first observation in its place, and a time limit would bootstrap from the wrong state.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv


class CopyingStep:
    """Stands in for an env's `step`."""

    def __init__(self, step: Callable) -> None:
        self.step = step

    def __call__(self, action: Any) -> tuple:
        result = self.step(action)
        return (deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result


@contextmanager
def last_observations_copied(env: VecEnv) -> Iterator[None]:
    """Within the block, the envs give copies of their last observations. Those in other processes go on doing so."""
    simulator = env.unwrapped
    has_arrays = not isinstance(simulator.observation_space, spaces.Discrete)
    if has_arrays and isinstance(simulator, SubprocVecEnv):
        simulator.set_attr("copies_last_observation", InWorker(_guard))
    inner = simulator.envs if has_arrays and isinstance(simulator, DummyVecEnv) else []
    own_steps = [(member, vars(member).get("step")) for member in inner]
    for member in inner:
        vars(member)["step"] = CopyingStep(member.step)
    try:
        yield
    finally:
        for member, own_step in own_steps:
            vars(member).pop("step", None)
            if own_step:
                vars(member)["step"] = own_step


class InWorker:
    """`SubprocVecEnv` has no call that runs a function on its envs. Unpickling this in its worker does that."""

    def __init__(self, function: Callable[[gym.Env], Any]) -> None:
        self.function = function

    def __reduce__(self) -> tuple:
        return _on_the_workers_env, (self.function,)


def _on_the_workers_env(function: Callable[[gym.Env], Any]) -> Any:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("env"), gym.Env):
        frame = frame.f_back
    return frame and function(frame.f_locals["env"])


def _guard(env: Any) -> bool:
    if not isinstance(env.step, CopyingStep):
        env.step = CopyingStep(env.step)
    return True
