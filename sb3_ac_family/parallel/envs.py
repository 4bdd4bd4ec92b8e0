"""The envs of A3C's workers: those that live in the workers' own processes, and those of a `SubprocVecEnv`."""

import copy
import multiprocessing
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecMonitor, VecTransposeImage

from sb3_ac_family.adapters.base import Adapter, layers_of
from sb3_ac_family.adapters.choice import monitored, with_channels_first
from sb3_ac_family.adapters.single import GymEnvAdapter
from sb3_ac_family.adapters.step import Step, step_of
from sb3_ac_family.adapters.vec_env import TransposedAdapter, VecEnvAdapter
from sb3_ac_family.parallel.processes import can_fork, end_with_parent, run_sent_job

Factory = Callable[[], Any]
STATELESS, STATEFUL = (VecEnvAdapter, TransposedAdapter, VecTransposeImage), (VecFrameStack, VecMonitor)
"""The wrappers that treat each env by itself. The second kind keeps something of the episodes under way."""


def make_envs(factories: Sequence[Factory], in_processes: bool = True) -> VecEnv:
    if in_processes and len(factories) > 1 and can_fork():
        return WorkerVecEnv(factories)
    return GymEnvAdapter(*(monitored(make()) for make in factories))


class WorkerVecEnv(Adapter, SubprocVecEnv):
    """A `SubprocVecEnv` whose processes also run the workers, so that no step passes through a pipe.

    The processes last until it is closed or garbage-collected. If one has died, or a step was interrupted, the next
    reset makes all envs again.
    """

    def __init__(self, factories: Sequence[Factory]) -> None:
        self._factories = factories
        self._start()

    def _start(self) -> None:
        lock = multiprocessing.get_context("fork").Lock()
        try:
            SubprocVecEnv.__init__(
                self, [partial(self._host, env, lock) for env in range(len(self._factories))], "fork"
            )
        except (EOFError, ConnectionError) as error:
            _kill(self.processes, os.getpid())
            raise RuntimeError("An env could not be made in its process, which has printed the cause.") from error
        self._stop = weakref.finalize(self, _kill, self.processes, os.getpid())

    def _host(self, env: int, lock: Any) -> "WorkerHost":
        """In a new process. If it kept the later ones' ends of their pipes open, their deaths would go unnoticed."""
        for remote in self.work_remotes[env + 1 :]:
            remote.close()
        return WorkerHost(self._factories[env], lock)

    def _begin(self) -> Any:
        if self._is_broken():
            self._stop()
            self._start()
        return SubprocVecEnv.reset(self)

    def _advance(self, actions: np.ndarray) -> Step:
        try:
            self.waiting = True
            SubprocVecEnv.step_async(self, actions)
            return step_of(*SubprocVecEnv.step_wait(self))
        except (EOFError, ConnectionError) as error:
            raise RuntimeError("An env has failed in its process, which has printed the cause.") from error

    def _is_broken(self) -> bool:
        return not self.closed and (self.waiting or not all(process.is_alive() for process in self.processes))

    def close(self) -> None:
        if self._is_broken():
            self._stop()
            self.closed = True
        super().close()

    @cached_property
    def _has_mask_method(self) -> bool:
        return self.env_method("has_mask_method", indices=0)[0]


class WorkerHost(gym.Wrapper):
    """The env in one of those processes."""

    def __init__(self, make: Factory, lock: Any) -> None:
        end_with_parent()
        multiprocessing.current_process().daemon = False  # The env may start processes of its own.
        np.random.seed()  # noqa: NPY002 (a fork has its parent's generator, and the envs must not all draw alike)
        super().__init__(monitored(make()))
        self._lock = lock

    def reset(self, **options: Any) -> tuple:
        if options.get("seed") is not None:  # For an env that draws from the global generators.
            set_random_seed(options["seed"] % 2**32)
        return self.env.reset(**options)  # Gymnasium's wrapper would add `options`, which SB3 lets an env leave out.

    def step(self, action: Any) -> tuple:
        answer = self.env.step(action)
        return (copy.deepcopy(answer[0]), *answer[1:]) if answer[2] or answer[3] else answer

    def has_mask_method(self) -> bool:
        return GymEnvAdapter(self.env)._has_mask_method

    def run_worker(self, *message: Any) -> Any:
        return run_sent_job(with_channels_first(GymEnvAdapter(self.env), 0, False), self._lock, *message)


def _kill(processes: list[Any], parent: int) -> None:
    for process in processes if os.getpid() == parent else ():  # A fork may drop its copy of the env too.
        process.kill()
        process.join()


def indivisible_part(env: VecEnv) -> VecEnv | None:
    """The first layer of `env` that joins its envs, as `VecNormalize` does, or that keeps them in this process."""
    divisible = (*STATELESS, *STATEFUL, SubprocVecEnv, WorkerVecEnv)
    return next((layer for layer in layers_of(env) if type(layer) not in divisible), None)


def single_env(env: Any, index: int) -> VecEnv:
    """Env number `index` of a divisible `VecEnv`, inside wrappers of the same kinds, which go on with its episode."""
    if isinstance(env, SubprocVecEnv):
        view = copy.copy(env)
        view.remotes, view.num_envs = (env.remotes[index],), 1
        return view
    inner = single_env(env.venv, index)
    if isinstance(env, VecTransposeImage):
        return VecTransposeImage(inner, env.skip)
    if isinstance(env, VecFrameStack):
        orders: Any = {key: "first" if stack.channels_first else "last" for key, stack in _stacks(env).items()}
        stacked = VecFrameStack(inner, env.stacked_obs.n_stack, orders.get(None, orders))
        for key, stack in _stacks(stacked).items():
            stack.stacked_obs[:] = _stacks(env)[key].stacked_obs[index]
        return stacked
    if isinstance(env, VecMonitor):  # Its counts are 0, since the envs have just been reset.
        monitor = VecMonitor(inner, info_keywords=env.info_keywords)
        monitor.results_writer, monitor.t_start = env.results_writer, env.t_start
        return monitor
    return inner


def _stacks(env: VecFrameStack) -> dict[Any, Any]:
    return getattr(env.stacked_obs, "sub_stacked_observations", {None: env.stacked_obs})
