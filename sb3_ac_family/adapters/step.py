"""One step of the envs, as every adapter gives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sb3_ac_family.maths.arrays import Array, map_arrays, on_host, written

Infos = Sequence[dict[str, Any]]
ARRAYS = ("observations", "rewards", "ends", "truncated", "starts", "last", "idle", "masks")


def no_episodes(most: int) -> Infos:
    return ()


@dataclass(slots=True)
class Step:
    """Each array has a row for each env. Observations are in the env's own form."""

    observations: Any
    """What the policy acts on next."""
    rewards: Array
    ends: Array
    """Where an episode has ended."""
    truncated: Array
    """Where it has done so although the task would go on, as at a time limit."""
    starts: Array
    """Where `observations` are the first of an episode. SB3 calls these flags `dones`."""
    last: Any
    """`observations`, with an ended episode's last one in its row. None if the env does not give those."""
    idle: Array | None = None
    """The rows that are no transition, because the env ignored the action. A row may be idle for many steps."""
    masks: Array | None = None
    """What the infos allow next."""
    infos: Callable[[], Infos] = list
    """Gives SB3's dict for each env. With many envs those are costly, so they are made only if they are read."""
    is_eventful: bool = True
    """False if it is known that no episode has ended or started, which spares a look at the arrays."""
    episodes: Callable[[int], Infos] = no_episodes
    """Gives the infos that hold the totals of the episodes that have ended, or of the last so many."""

    def arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ARRAYS}

    def on_host(self) -> "Step":
        return self if isinstance(self.ends, np.ndarray) else replace(self, **on_host(self.arrays()))


def step_of(observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Infos, may_end: bool = True) -> Step:
    """Read the answer of an SB3 `VecEnv`. As in SB3, a time limit counts only with its last observation."""
    if not (may_end and np.count_nonzero(dones)):
        return Step(observations, rewards, dones, dones, dones, observations, None, None, lambda: infos, False)
    ended, truncated = dones.nonzero()[0].tolist(), np.zeros(len(dones), bool)
    for env in ended:
        truncated[env] = infos[env].get("TimeLimit.truncated") and infos[env].get("terminal_observation") is not None
    step = Step(observations, rewards, dones, truncated, dones, with_last(observations, ended, infos))
    step.infos, step.episodes = lambda: infos, lambda most: [infos[env] for env in ended[-most:]]
    return step


def with_last(observations: Any, envs: list[int], infos: Infos) -> Any:
    """A copy of a batch, with the last observations that the infos of these envs hold."""
    batch = map_arrays(np.array, observations)
    for env in envs:
        try:
            if (last := infos[env].get("terminal_observation")) is not None:
                batch = map_arrays(lambda rows, one, env=env: written(rows, env, np.asarray(one)), batch, last)
        except (ValueError, LookupError):
            # A wrapper may reshape all but the last observations. SB3 then fails only where it bootstraps from one.
            if infos[env].get("TimeLimit.truncated"):
                raise
    return batch


def require_one_reward(rewards: Array, n_envs: int) -> Array:
    """The rewards, flat."""
    flat = rewards.reshape(-1)
    if len(flat) != n_envs:
        raise ValueError(
            f"A reward must be one number, but the env gives {len(flat) / n_envs:g} at each step. "
            "Combine them, as gymnasium.wrappers.TransformReward can."
        )
    return flat
