"""Lending the envs of a `VecEnv` to forked workers, one each."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecTransposeImage,
)

from sb3_ac_family.experience.quick_env import QuickVecEnv

DIVISIBLE = (QuickVecEnv, DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecTransposeImage)


def indivisible_part(env: VecEnv) -> VecEnv | None:
    """The first layer of `env` that joins its envs, as `VecNormalize` does."""
    if type(env) not in DIVISIBLE:
        return env
    return indivisible_part(env.venv) if isinstance(env, VecEnvWrapper) else None


def single_env(env: Any, index: int) -> VecEnv:
    """Env number `index` of a divisible `VecEnv`, inside wrappers of the same kinds."""
    if isinstance(env, DummyVecEnv):
        return QuickVecEnv(env.envs[index])
    if isinstance(env, SubprocVecEnv):
        view = copy.copy(env)
        view.remotes, view.num_envs = (env.remotes[index],), 1
        return view
    inner = single_env(env.venv, index)
    if isinstance(env, VecTransposeImage):
        return VecTransposeImage(inner, env.skip)
    if isinstance(env, VecFrameStack):
        stacks = getattr(env.stacked_obs, "sub_stacked_observations", None)
        order: Any = {key: _order(stack) for key, stack in stacks.items()} if stacks else _order(env.stacked_obs)
        return VecFrameStack(inner, env.stacked_obs.n_stack, order)
    monitor = VecMonitor(inner, info_keywords=env.info_keywords)
    monitor.results_writer, monitor.t_start = env.results_writer, env.t_start
    return monitor


def _order(stack: Any) -> str:
    return "first" if stack.channels_first else "last"


class Tripwire(list):
    """Stands in for a `VecEnv`'s list of envs or of pipes while workers have them, and calls `recall` on any use."""

    def __init__(self, items: Any, recall: Callable[[], None]) -> None:
        super().__init__(items)
        self._recall = recall

    def __getitem__(self, index: Any) -> Any:
        self._recall()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self._recall()
        return super().__iter__()

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return list, (tuple(self),)
