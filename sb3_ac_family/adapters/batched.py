"""The base of the adapters for simulators that step all their envs in one call, and keep what happened in arrays."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ac_family.adapters.base import Adapter
from sb3_ac_family.adapters.step import Infos, Step
from sb3_ac_family.maths.arrays import Array, copied, like, map_arrays, namespace, on_device, on_host, select, take
from sb3_ac_family.spaces.parts import Actions
from sb3_ac_family.spaces.structure import parts_of

Info = dict[Any, Any]
"""As in Gymnasium's vector envs: an array under each key, and under "_key" the envs that have one."""
NOT_PASSED_ON = ("final_obs", "final_observation", "final_info", "episode")


class VectorInfos(NamedTuple):
    step: Info
    final: Info
    first: Info
    """`final` is the last info of each episode that has ended, and `first` the reset info of the next."""


class Totals(NamedTuple):
    """For each env, whether it has an episode to report, and if so how that went."""

    reported: Array
    returns: Array
    lengths: Array
    successes: Array
    """1 or 0 from the info's "is_success", and −1 without one."""


class Endings(NamedTuple):
    """What SB3 wants in the info of an episode's last step."""

    totals: Totals
    truncated: Array
    last: Any
    final: Info


class BatchedVecEnv(Adapter):
    """It reports finished episodes itself, as `Monitor` does."""

    has_monitors = False
    """Whether the envs have Monitors. An end that they do not report is then a lost life, and no episode."""
    latest: Step | None = None
    _endings: Endings | None = None
    _returns: Any = 0.0
    _lengths: Any = 0

    def __init__(self, num_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__(num_envs, observation_space, action_space)
        self._start_time = time.time()

    @abstractmethod
    def _reset_all(self) -> tuple[Any, Info]:
        """Reset every env, with `_seeds` and `_options`."""

    @abstractmethod
    def _simulate(self, actions: Array) -> tuple[Step, VectorInfos]:
        """Step every env. The step's arrays must be the caller's to keep."""

    def _score(self, step: Step, info: Info) -> tuple[Array, Array]:
        """The task's own rewards, and where its own episodes end."""
        return step.rewards, step.ends

    def _begin(self) -> Any:
        self.latest, self.next_idle, self._endings, self._returns, self._lengths = None, None, None, 0.0, 0
        observations, info = on_host(self._reset_all())
        self.reset_infos = rows_of(info, range(self.num_envs), self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return observations

    def _advance(self, actions: Array) -> Step:
        step, self._infos = self._simulate(self._own_actions(actions))
        endings = Endings(self._count(step, self._infos), step.truncated, step.last, self._infos.final)
        step.infos = StepInfos(
            self._infos, step.starts, self._for_sb3(step, endings), self.reset_infos, self._start_time
        )
        step.episodes = partial(finished_episodes, endings.totals, self._start_time)
        self.latest = step
        return step

    def _own_actions(self, actions: Any) -> Any:
        """A copy that the simulator may edit, on its device."""
        if type(actions) is np.ndarray and self.tensor_device is None:
            return actions.copy()
        if isinstance(actions, Actions):
            parts = map_arrays(self._own_actions, actions.parts)
            return parts if parts_of(self.action_space) else Actions(parts)  # `FlattenSpaces` takes them one by one.
        if self.tensor_device is None:
            return np.array(on_host(actions))
        return copied(on_device(actions, self.tensor_device))

    def _for_sb3(self, step: Step, endings: Endings) -> Endings | None:
        """SB3 hears of an episode's end with the next one's start, which may come after idle steps."""
        earlier, self._endings = self._endings, endings
        if step.idle is step.starts:  # Each reset takes just one step.
            return earlier
        if step.idle is not None and earlier:
            kept = earlier[:3] if not step.is_eventful else select(step.ends, endings[:3], earlier[:3])
            self._endings = Endings(*kept, final=endings.final)  # type: ignore[misc]
        return self._endings

    def _count(self, step: Step, infos: VectorInfos) -> Totals:
        xp, (rewards, ends) = namespace(step.ends), self._score(step, infos.step)
        returns = self._returns + rewards
        lengths = self._lengths + (xp.ones_like(ends) if step.idle is None else ~step.idle)
        self._returns, self._lengths = returns * ~ends, lengths * ~ends
        reported = ends & False if self.has_monitors else ends
        for info in (infos.step, infos.final):
            if isinstance(own := info.get("episode"), dict) and "_episode" in info and {"r", "l"} <= own.keys():
                # They were counted beneath any wrapper that changes the rewards, or ends episodes at a lost life.
                # Gymnasium's wrapper starts all its counts again when one env is reset, and then has too few steps.
                present, total, length = (like(part, returns) for part in (info["_episode"], own["r"], own["l"]))
                present = present & ends & (length >= lengths)
                returns, lengths = xp.where(present, total, returns), xp.where(present, length, lengths)
                reported = reported | present
        successes = xp.full_like(lengths, -1)
        name = "is_success" if "is_success" in infos.final else "success"  # The second is ManiSkill's.
        if getattr(given := infos.final.get(name), "shape", None) == ends.shape:
            present, given = (like(part, returns) for part in (infos.final.get(f"_{name}", ends), given != 0))
            successes = xp.where(present, 1 * given, successes)
        return Totals(reported, returns, lengths, successes)

    def _masks_after(self, step: Step) -> Array | None:
        masks = self._masks_of(self._infos.step)
        first = masks if self._infos.first is self._infos.step else self._masks_of(self._infos.first)
        if first is masks:
            return masks
        everything = namespace(step.ends).ones_like(first if masks is None else masks)
        return select(step.ends, *(everything if rows is None else rows for rows in (first, masks)))

    def _masks_of(self, info: Info) -> Array | None:
        if (masks := info.get("action_mask")) is None or self.mask_layout is None:
            return None
        if isinstance(masks, dict) and "_action_mask" in info:  # Gymnasium has gathered it from single envs.
            return self.mask_layout.from_each(
                [row or None for row in rows_of(masks, range(self.num_envs), self.num_envs)]
            )
        if getattr(masks, "dtype", None) == np.dtype(object):
            return self.mask_layout.from_each(list(masks))
        masks = self.mask_layout.rows(masks, self.num_envs)
        return masks | ~info["_action_mask"][:, None] if "_action_mask" in info else masks

    def state(self) -> dict[str, Any]:
        return {"batched": on_host((self.tensor_device, self._returns, self._lengths, self.next_idle))}

    def restore(self, state: dict[str, Any]) -> None:
        if "batched" in state and self.latest is None:
            self.tensor_device, *arrays = state["batched"]
            if self.tensor_device is not None:
                if self.has_attr("device"):  # The simulator may be on another one than it was.
                    self.tensor_device = th.empty(0, device=self.get_attr("device", 0)[0]).device
                arrays = [None if array is None else on_device(array, self.tensor_device) for array in arrays]
            self._returns, self._lengths, self.next_idle = arrays

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # SB3 asks this to learn whether infos carry an "episode" entry.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


@dataclass
class StepInfos:
    """Makes SB3's dicts for a step when they are first asked for, and then brings `reset_infos` up to date."""

    infos: VectorInfos
    starts: Array
    endings: Endings | None
    reset_infos: list[dict[str, Any]]
    start_time: float
    made: Infos | None = None

    def __call__(self) -> Infos:
        if self.made is None:
            n_envs, done = len(self.starts), np.flatnonzero(on_host(self.starts)).tolist()
            self.made = made = rows_of(on_host(self.infos.step), range(n_envs), n_envs)
            if done and self.endings:
                totals, truncated, last, final = on_host(tuple(self.endings))
                reports = _as_monitor(take(totals, done), self.start_time)
                finals, firsts = (rows_of(info, done, n_envs) for info in (final, on_host(self.infos.first)))
                for env, report, own, first in zip(done, reports, finals, firsts, strict=True):
                    made[env] = (report if totals[0][env] else {}) | own | {"TimeLimit.truncated": bool(truncated[env])}
                    if last is not None:
                        made[env]["terminal_observation"] = take(take(last, [env]), 0)
                    self.reset_infos[env] = first
        return self.made


def finished_episodes(totals: Totals, start_time: float, most: int) -> Infos:
    whole = [column * 1 for column in (totals.reported, totals.lengths, totals.successes)]
    columns = on_host(namespace(totals.returns).stack(whole))  # Each transfer makes the host wait.
    ended = columns[0].nonzero()[0][-most:]
    reported, lengths, successes = columns[:, ended]
    return _as_monitor((reported, take(totals.returns, ended), lengths, successes), start_time)


def _as_monitor(totals: tuple, start_time: float) -> list[dict[str, Any]]:
    elapsed = round(time.time() - start_time, 6)
    return [
        {"episode": {"r": total, "l": length, "t": elapsed}} | ({} if success < 0 else {"is_success": success > 0})
        for total, length, success in zip(*(column.tolist() for column in totals[1:]), strict=True)
    ]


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
