"""Assembling whole episodes from trajectories that cut across them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.maths.arrays import Array, PolicyInputs, blank, concatenate, copied, like, merge_envs, on_host, take
from sb3_ac_family.maths.returns import discounted_sum
from sb3_ac_family.maths.sequences import in_sequences
from sb3_ac_family.spaces.observations import Observations


class Visits(NamedTuple):
    """The steps whose returns go into a table, grouped by entry. Within a group, each episode runs backward in time."""

    steps: np.ndarray
    entries: np.ndarray
    episodes: np.ndarray


class Episodes:
    """Whole episodes, laid end to end, env by env. Each array has a row for each step.

    The flags and indices are NumPy arrays, also where the steps themselves are tensors.

    Attributes:
        last: Whether the step ends its episode.
        cut: Whether it does so although the task would go on, as at a time limit.
        cut_at: The observations that those steps reached, a row for each.
    """

    def __init__(self, steps: dict[str, Any], cut_at: Observations | None) -> None:
        self.observations, self.choices, self.rewards = steps["observations"], steps["choices"], steps["rewards"]
        self.last, self.cut, self.envs, self.notes = steps["last"], steps["cut"], steps["envs"], steps["notes"]
        self._steps, self.cut_at = steps, cut_at
        self.ends = np.flatnonzero(self.last)
        self.starts = np.append(0, self.ends[:-1] + 1)

    def inputs(self, longest_sequence: int | None) -> Any:
        """The observations as networks take them, with the sequences of a policy with memory."""
        has_memory = type(self.observations) is PolicyInputs and "memory" in self.observations
        return in_sequences(self.observations, self.times == 0, longest_sequence) if has_memory else self.observations

    @cached_property
    def number(self) -> np.ndarray:
        """Which episode each step belongs to."""
        return np.cumsum(self.last) - self.last

    @property
    def times(self) -> np.ndarray:
        """t: the steps since the episode began."""
        return np.arange(len(self.last)) - self.starts[self.number]

    @property
    def ratios(self) -> np.ndarray:
        """ρ[t] = π(A[t] | S[t]) / b(A[t] | S[t]), for episodes of a behaviour policy."""
        return self.notes["π"] / self.notes["b"]

    def returns(self, gamma: float, beyond: Array | float = 0.0) -> Array:
        """G[t] = R[t] + γ G[t+1]. Where an episode was cut, what would have followed is worth `beyond`."""
        rewards = copied(self.rewards)
        rewards[self.cut] += gamma * beyond
        return discounted_sum(rewards, like(gamma * ~self.last, rewards))

    def visits(self, entries: np.ndarray, first: bool) -> Visits:
        """Every visit to the table entries that the steps have, or only each episode's first."""
        backward = (self.starts + self.ends)[self.number] - np.arange(len(entries))
        steps = backward[np.argsort(entries[backward], kind="stable")]
        visits = Visits(steps, entries[steps], self.number[steps])
        if not first:
            return visits
        changes = (visits.entries[1:] != visits.entries[:-1]) | (visits.episodes[1:] != visits.episodes[:-1])
        earliest = np.flatnonzero(np.append(changes, True))
        return Visits(*(column[earliest] for column in visits))

    @property
    def opens_env(self) -> np.ndarray:
        """Whether each step belongs to the first episode of its env."""
        return self.number == self.number[np.searchsorted(self.envs, self.envs)]

    def select(self, rows: np.ndarray) -> "Episodes | None":
        """The episodes whose steps are marked."""
        cut_at = None if self.cut_at is None else take(self.cut_at, rows[self.cut])
        return Episodes(take(self._steps, rows), cut_at) if rows.any() else None


class EpisodeAssembler(PlainData):
    """Holds each env's steps until its episode ends."""

    def __init__(self, n_envs: int) -> None:
        self._held: list[dict[str, Any]] = []
        self._lengths = np.zeros(n_envs, np.int64)

    def add(self, trajectory: Trajectory, notes: tuple[str, ...] = (), longest: float = np.inf) -> Episodes | None:
        """Take in a trimmed trajectory, with these of its notes. Returns the episodes that ended in it.

        Those that have reached `longest` steps are cut at its end, as a time limit would cut them.
        """
        n_steps, n_envs = trajectory.dones.shape
        if not n_steps:
            return None
        # Small integers are sorted by counting, in linear time.
        envs = np.tile(np.arange(n_envs, dtype=np.min_scalar_type(n_envs)), (n_steps, 1))
        last, cut, idle = on_host((trajectory.dones, trajectory.truncated, trajectory.notes.get("idle")))
        ages = np.where(last.any(axis=0), last[::-1].argmax(axis=0), self._lengths + n_steps)
        cut_envs, lasts = cut.nonzero()[1], [trajectory.cut_observations()] if cut.any() else []
        if (is_long := ages >= longest).any():
            cut_envs = np.append(cut_envs, is_long.nonzero())
            lasts.append(take(trajectory.input_at(n_steps), is_long))
            last, cut = (np.vstack([flags[:-1], flags[-1] | is_long]) for flags in (last, cut))
        columns = {"observations": trajectory.inputs, "choices": trajectory.choices, "rewards": trajectory.rewards}
        columns |= {"last": last, "cut": cut, "envs": envs, "notes": {name: trajectory.notes[name] for name in notes}}
        steps = copied(merge_envs(columns)) if idle is None else take(merge_envs(columns), ~idle.ravel())
        if type(inputs := steps["observations"]) is PolicyInputs and "forbidden" in inputs:
            for held in self._held:
                held["observations"] = _with_nothing_forbidden(
                    held["observations"], inputs["forbidden"], len(held["last"])
                )
        if self._held and type(self._held[0]["rewards"]) is not type(steps["rewards"]):  # Saved on another device.
            names = ("observations", "choices", "rewards", "notes")
            self._held = [held | trajectory.own({name: held[name] for name in names}) for held in self._held]
        self._held.append(steps)
        self._lengths += n_steps
        if not steps["last"].any():
            return None
        return self._take_finished(take(concatenate(lasts), np.argsort(cut_envs, kind="stable")) if lasts else None)

    def _take_finished(self, cut_at: Observations | None) -> Episodes:
        n_envs = len(self._lengths)
        steps = concatenate(self._held)
        envs, ends = steps["envs"], np.flatnonzero(steps["last"])
        latest_end = np.full(n_envs, -1)
        np.maximum.at(latest_end, envs[ends], ends)
        is_finished = np.arange(len(envs)) <= latest_end[envs]
        finished, unfinished = np.flatnonzero(is_finished), np.flatnonzero(~is_finished)
        self._held = [take(steps, unfinished)]
        self._lengths = np.bincount(envs[unfinished], minlength=n_envs)
        return Episodes(take(steps, finished[np.argsort(envs[finished], kind="stable")]), cut_at)


def _with_nothing_forbidden(inputs: Any, example: Array, n_rows: int) -> PolicyInputs:
    """Steps from before an env gave its first mask had nothing forbidden."""
    parts = inputs if type(inputs) is PolicyInputs else {"observations": inputs}
    return inputs if "forbidden" in parts else PolicyInputs(parts, forbidden=blank((n_rows, example.shape[1]), example))


@contextmanager
def expecting_episodes(model: Any) -> Iterator[None]:
    """For a call of `learn` that needs whole episodes: say so if the budget is spent with none to learn from."""
    before = model._episode_num, model._n_updates
    yield
    if (model._episode_num, model._n_updates) == before and not model._has_budget():
        warnings.warn(
            f"No episode finished in {model.num_timesteps - model._num_timesteps_at_start:,} steps, and Monte Carlo "
            "methods learn from whole episodes. Give the env a time limit with gymnasium.wrappers.TimeLimit, or "
            "learn for longer.",
            stacklevel=7,
        )


class EpisodeClock(PlainData):
    """The length of each env's episode so far, at a cost for each step that does not grow with the envs."""

    def __init__(self, n_envs: int) -> None:
        self.now = 0
        self._began = np.zeros(n_envs, np.int64)
        self._earliest = 0
        """No episode under way began before this."""

    def ages(self) -> np.ndarray:
        return self.now - self._began

    def restart(self, envs: np.ndarray) -> None:
        self._began[envs] = self.now

    def as_long_as(self, n_steps: int) -> list[int]:
        """The envs whose episode has this many steps."""
        if self.now - self._earliest < n_steps:
            return []
        self._earliest = int(self._began.min())
        return np.flatnonzero(self._began <= self.now - n_steps).tolist()
