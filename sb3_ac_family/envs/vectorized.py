"""The base of the simulators that step all their envs in one call, and keep what happened in arrays."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_ac_family.maths.arrays import Array, copied, like, namespace, on_device, on_host, precise, take

Info = dict[Any, Any]
"""As in Gymnasium's vector envs: an array under each key, and under "_key" the envs that have one."""
NOT_PASSED_ON = ("final_obs", "final_observation", "final_info", "episode")


class Totals(NamedTuple):
    """For each env, whether an episode has ended, and if so how."""

    ends: Array
    returns: Array
    lengths: Array
    successes: Array
    """1 or 0 from the info's "is_success", and −1 without one."""


@dataclass
class BatchStep:
    """One step of every env, in the simulator's own kind of array."""

    observations: Any
    rewards: Array
    ends: Array
    truncated: Array
    """Where an episode has ended although the task would go on."""
    last: Any
    """The observations, with an ended episode's last one in place of the next one's first. None if they are unknown."""
    info: Info
    final_info: Info
    reset_info: Info
    """These two hold for the episodes that have ended, and for those that follow them."""
    idle: Array | None = None
    """In next-step mode, the envs for which this step was only a reset."""
    totals: Totals | None = None
    previous: "BatchStep | None" = None
    """In next-step mode, the step before."""

    @property
    def dones(self) -> Array:
        """SB3's flags, which mark an episode's first observation. In next-step mode they come a step late."""
        return self.ends if self.idle is None else self.idle

    def on_host(self) -> "BatchStep":
        if isinstance(self.ends, np.ndarray):
            return self
        parts = on_host({name: value for name, value in vars(self).items() if name not in ("totals", "previous")})
        totals = self.totals and Totals(*on_host(tuple(self.totals)))
        return BatchStep(**parts, totals=totals, previous=self.previous and self.previous.on_host())


class BatchedVecEnv(VecEnv):
    """It reports finished episodes itself, as `Monitor` does. `step` gives NumPy arrays and a dict for each env."""

    tensor_device: th.device | None = None
    """Where the simulator's tensors are, or None if it returns NumPy arrays. It is known after a reset."""
    has_monitors = False
    """Whether the envs report their own episodes, so that an end without a report is only that of a life."""
    latest: BatchStep | None = None
    _returns: Any = 0.0
    _lengths: Any = 0

    def __init__(self, num_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__(num_envs, observation_space, action_space)
        self._start_time = time.time()

    @abstractmethod
    def _begin(self) -> tuple[Any, Info]:
        """Reset every env, with `_seeds` and `_options`."""

    @abstractmethod
    def _simulate(self, actions: Array) -> BatchStep:
        """Step every env. The arrays must be the caller's to keep."""

    def reset(self) -> Any:
        self.latest, self._returns, self._lengths = None, 0.0, 0
        observations, info = on_host(self._begin())
        self.reset_infos = rows_of(info, range(self.num_envs), self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return observations

    def advance(self, actions: Array) -> BatchStep:
        """Step every env, and make no dict for any. Tensors stay on their device."""
        step = self._simulate(actions if self.tensor_device is None else on_device(actions, self.tensor_device))
        xp, ends, final = namespace(step.ends), step.ends, step.final_info
        returns = self._returns + step.rewards
        lengths = self._lengths + (xp.ones_like(ends) if step.idle is None else ~step.idle)
        self._returns, self._lengths = returns * ~ends, lengths * ~ends
        reported = ends & False if self.has_monitors else ends
        for info in (step.info, final):
            if isinstance(own := info.get("episode"), dict) and "_episode" in info and {"r", "l"} <= own.keys():
                # They were counted beneath any wrapper that changes the rewards, or ends episodes at a lost life.
                # Gymnasium's wrapper starts all its counts again when one env is reset, and then has too few steps.
                present, total, length = (like(part, returns) for part in (info["_episode"], own["r"], own["l"]))
                present = present & ends & (length >= lengths)
                returns, lengths = xp.where(present, total, returns), xp.where(present, length, lengths)
                reported = reported | present
        successes = xp.full_like(lengths, -1)
        if (given := final.get("is_success")) is not None:
            present, given = (like(part, returns) for part in (final.get("_is_success", ends), given != 0))
            successes = xp.where(present, 1 * given, successes)
        step.totals = Totals(reported, returns, lengths, successes)
        if step.idle is not None and self.latest:
            step.previous = replace(self.latest, previous=None)
        self.latest = step
        return step

    def verify(self) -> None:
        """Raise for whatever was found wrong on the device. It waits for the device, so `advance` does not call it."""

    @property
    def resting(self) -> Array | None:
        """In next-step mode, the envs whose episode has ended, and whose next step will only reset them."""
        return self.latest.ends if self.latest and self.latest.idle is not None else None

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        step = self.advance(self._actions).on_host()
        self.verify()
        return step.observations, step.rewards, step.dones.copy(), self.infos(step)

    def infos(self, step: BatchStep) -> list[dict[str, Any]]:
        """SB3's dicts for a step. It brings `reset_infos` up to date too."""
        step = step.on_host()
        infos, done = rows_of(step.info, range(self.num_envs), self.num_envs), np.flatnonzero(step.dones).tolist()
        closing = step.previous or step
        if done and closing.totals:
            episodes = self.episode_infos(Totals(*take(tuple(closing.totals), done)))
            rows = zip(
                done,
                rows_of(closing.final_info, done, self.num_envs),
                episodes,
                rows_of(step.reset_info, done, self.num_envs),
                strict=True,
            )
            last = None if closing.last is None else copied(take(closing.last, done))
            for row, (env, final, episode, first) in enumerate(rows):
                infos[env] = (
                    (episode if closing.totals.ends[env] else {})
                    | final
                    | {"TimeLimit.truncated": bool(closing.truncated[env])}
                )
                if last is not None:
                    infos[env]["terminal_observation"] = take(last, row)
                self.reset_infos[env] = first
        return infos

    def episode_infos(self, ended: Totals) -> list[dict[str, Any]]:
        """What `Monitor` would report of these episodes."""
        elapsed = round(time.time() - self._start_time, 6)
        return [
            {"episode": {"r": total, "l": length, "t": elapsed}} | ({} if success < 0 else {"is_success": success > 0})
            for total, length, success in zip(*(column.tolist() for column in ended[1:]), strict=True)
        ]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # SB3 asks this to learn whether infos carry an "episode" entry.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


def rows_of(info: Info, envs: Sequence[int], n_envs: int) -> list[dict[str, Any]]:
    """A dict for each of these envs. What has no entry for each of the `n_envs` goes into every one."""
    rows: list[dict[str, Any]] = [{} for _ in envs]
    for key, column in info.items():
        if key in NOT_PASSED_ON or (str(key).startswith("_") and key[1:] in (*info, *NOT_PASSED_ON)):
            continue
        if isinstance(column, dict):
            values = rows_of(column, envs, n_envs)
        else:
            values = list(column[list(envs)]) if getattr(column, "shape", ())[:1] == (n_envs,) else [column] * len(envs)
        present = info.get(f"_{key}")
        for row, env, value in zip(rows, envs, values, strict=True):
            if present is None or present[env]:
                row[key] = value
    return rows


def as_rewards(rewards: Array, idle: Array | None) -> Array:
    """A flat copy in float64. A step that only resets earns nothing, whatever a wrapper adds to it."""
    rewards = precise(rewards).reshape(-1)
    return rewards if idle is None else namespace(rewards).where(idle, 0.0, rewards)
