"""One step of the envs, read alike from SB3's `VecEnv`s and from a batched simulator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.envs.vectorized import BatchedVecEnv, BatchStep, Totals
from sb3_ac_family.maths.arrays import Array, copied, take

Infos = list[dict[str, Any]]


class Step(PlainData):
    """What a `VecEnv` has answered, and what the collector makes of it.

    Attributes:
        ends: Where an episode has ended.
        idle: Where the step was only a reset, if the simulator has such steps.
        choices: What the policy drew.
        observations: `new_obs`, encoded.
        breaks: Where no return may run on: at the ends, at idle steps, and where an algorithm cuts an episode.
    """

    idle: Array | None = None
    choices: Array
    observations: Any
    breaks: Array

    def __init__(self, new_obs: Any, rewards: Array, dones: Array, infos: Infos) -> None:
        self.new_obs, self.rewards, self.dones, self.ends, self._infos = new_obs, rewards, dones, dones, infos

    def infos(self) -> Infos:
        return self._infos

    def truncated(self) -> Array:
        """Where an episode has ended at a time limit, and its last observation is known."""
        flags = np.zeros(len(self.ends), bool)
        for env in self.ends.nonzero()[0].tolist():
            info = self._infos[env]
            flags[env] = bool(info.get("TimeLimit.truncated")) and info.get("terminal_observation") is not None
        return flags

    def last_batch(self) -> Any:
        """The observations that the step led to, before any reset. None means that they are in the infos."""
        return None

    def episode_infos(self, most: int) -> Infos:
        """The infos of the episodes that have ended, or of so many of them."""
        return [self._infos[env] for env in self.ends.nonzero()[0][-most:].tolist()]

    def transition_infos(self, whole: bool) -> Infos:
        """Infos for a replay buffer. Unless they are wanted `whole`, they may say only how episodes ended."""
        return self._infos


class BatchedStep(Step):
    """A batched simulator's. `answer` is what came out of the wrappers around it, if there are any."""

    def __init__(self, simulator: BatchedVecEnv, batch: BatchStep, answer: tuple | None = None) -> None:
        super().__init__(*answer or (batch.observations, batch.rewards, batch.dones, None))
        self.simulator, self.batch, self.ends, self.idle = simulator, batch, batch.ends, batch.idle

    def infos(self) -> Infos:
        if self._infos is None:
            self._infos = self.simulator.infos(self.batch)
        return self._infos

    def truncated(self) -> Array:
        return self.batch.truncated

    def last_batch(self) -> Any:
        return self.batch.last if self.idle is None else self.new_obs

    def episode_infos(self, most: int) -> Infos:
        assert self.batch.totals
        return self.simulator.episode_infos(
            Totals(*take(tuple(self.batch.totals), self.batch.totals.ends.nonzero()[0][-most:]))
        )

    def transition_infos(self, whole: bool) -> Infos:
        infos, last = list(self.infos()) if whole else [{}] * len(self.ends), self.last_batch()
        for env in self.ends.nonzero()[0].tolist():
            infos[env] = infos[env] | {"TimeLimit.truncated": bool(self.batch.truncated[env])}
            if last is not None:
                infos[env]["terminal_observation"] = take(last, env)
        return infos


def is_bare(env: Any) -> bool:
    """Whether `env` is a batched simulator with nothing around its steps."""
    return isinstance(env, BatchedVecEnv) and all(
        getattr(getattr(env, name), "__func__", None) is getattr(BatchedVecEnv, name)
        for name in ("step", "step_async", "step_wait")
    )


def stepper(env: VecEnv, keeps_tensors: bool) -> Callable[[Array], Step]:
    """How to step `env`. It gets a copy of the actions, since an env may edit them in place."""
    simulator = env.unwrapped
    if not isinstance(simulator, BatchedVecEnv):
        return lambda actions: Step(*env.step(actions.copy()))

    def directly(actions: Array) -> Step:
        batch = simulator.advance(copied(actions))
        if not keeps_tensors:
            simulator.verify()
        return BatchedStep(simulator, batch if keeps_tensors else batch.on_host())

    def through_wrappers(actions: Array) -> Step:
        answer, batch = env.step(actions.copy()), simulator.latest
        assert batch
        if batch.idle is not None:
            return BatchedStep(simulator, batch.on_host(), answer)
        if batch.last is None and batch.truncated.any():
            raise unknown_last_observation()
        return Step(*answer)

    return directly if is_bare(env) else through_wrappers


def finished_episodes(simulator: BatchedVecEnv, steps: list[Totals], most: int) -> tuple[int, Infos]:
    """The number of episodes that ended in these steps of tensors, and the infos of the latest."""
    totals = tuple(th.cat(column) for column in zip(*steps, strict=True))
    (ended,) = th.where(totals[0])
    return len(ended), simulator.episode_infos(Totals(*take(totals, ended[-most:])))


def unknown_last_observation() -> ValueError:
    return ValueError(
        "The vector env cut an episode short and reset it in the same step, but gave no info['final_obs']. "
        "The value of what would have followed cannot be estimated without it."
    )
