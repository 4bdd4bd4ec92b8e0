"""Whole rows for a replay buffer, from envs that now and then have no transition to give."""

from typing import Any

import numpy as np

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.experience.trajectory import written
from sb3_ac_family.maths.arrays import blank, map_arrays, take

MOST_STEPS = 256


class Backlog(PlainData):
    """A queue of transitions for each env. SB3's buffers take one from every env at once, in each env's order.

    A transition is the arguments of `ReplayBuffer.add`. An env that is `MOST_STEPS` ahead loses its newest.
    """

    def __init__(self, n_envs: int) -> None:
        self._counts, self._first, self._rows = np.zeros(n_envs, np.int64), 0, ()

    def exchange(self, transitions: tuple, real: np.ndarray) -> tuple | None:
        """Take in the transitions of the envs that are marked `real`. Returns a row, if each env has one waiting."""
        transitions = (*transitions[:-1], np.array(transitions[-1], object))
        self._rows = self._rows or take(transitions, None)
        if len(self._rows[-1]) < MOST_STEPS:  # Pages that are never written take no memory.
            self._rows = map_arrays(
                lambda rows: written(blank((MOST_STEPS, *rows.shape[1:]), rows), slice(len(rows)), rows), self._rows
            )
        is_full = self._counts == MOST_STEPS
        self._cut(np.flatnonzero(real & is_full))
        envs = np.flatnonzero(real & ~is_full)
        places = ((self._first + self._counts[envs]) % MOST_STEPS, envs)
        self._rows = map_arrays(lambda rows, new: written(rows, places, new[envs]), self._rows, transitions)
        self._counts[envs] += 1
        if not self._counts.all():
            return None
        *row, infos = take(self._rows, self._first)
        self._counts, self._first = self._counts - 1, (self._first + 1) % MOST_STEPS
        return *row, list(infos)

    def __getstate__(self) -> dict[str, Any]:
        """Only the rows in use."""
        used = (self._first + np.arange(self._counts.max())) % MOST_STEPS
        return {"_counts": self._counts, "_first": 0, "_rows": take(self._rows, used)}

    def end_episodes(self) -> None:
        self._cut(np.flatnonzero(self._counts))

    def _cut(self, envs: np.ndarray) -> None:
        """Mark the newest transitions of these envs as a time limit is marked, so that no return runs on from them."""
        rows: Any = self._rows
        for env in envs.tolist():
            place = ((self._first + self._counts[env] - 1) % MOST_STEPS, env)
            if not rows[-2][place]:
                rows[-2][place], rows[-1][place] = True, rows[-1][place] | {"TimeLimit.truncated": True}
