"""Whole rows for a replay buffer, from envs that now and then have no transition to give."""

from typing import Any

import numpy as np

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.maths.arrays import blank, map_arrays, take, written

MOST_STEPS = 256


class TransitionQueues(PlainData):
    """A queue of transitions for each env. SB3's buffers take one from every env at once, in each env's order.

    A transition is the arguments of `ReplayBuffer.add`. An env that is more than `MOST_STEPS` ahead puts its newest in
    the queue of one that has none, so that nothing is lost and the buffer goes on filling.
    """

    def __init__(self, n_envs: int) -> None:
        self._counts, self._first, self._rows = np.zeros(n_envs, np.int64), 0, ()

    def exchange(self, transitions: tuple, real: np.ndarray) -> tuple | None:
        """Take in the transitions of the envs that are marked `real`. Returns a row, if each env has one waiting."""
        transitions = (*transitions[:-1], np.array(transitions[-1], object))
        self._rows = self._rows or take(transitions, None)
        if len(self._rows[-1]) <= MOST_STEPS:  # Pages that are never written take no memory.
            self._rows = map_arrays(
                lambda rows: written(blank((MOST_STEPS + 1, *rows.shape[1:]), rows), slice(len(rows)), rows), self._rows
            )
        full, empty = np.flatnonzero(real & (self._counts == MOST_STEPS)), np.flatnonzero(~real & (self._counts == 0))
        full, empty = full[: len(empty)], empty[: len(full)]
        queues = np.arange(len(real))
        queues[full] = empty
        places = (self._place(self._counts[queues[real]]), queues[real])
        self._rows = map_arrays(lambda rows, new: written(rows, places, new[real]), self._rows, transitions)
        self._counts[queues[real]] += 1
        self._cut(np.concatenate([full, empty]))
        if not self._counts.all():
            return None
        *row, infos = take(self._rows, self._first)
        self._counts, self._first = self._counts - 1, self._place(1)
        return *row, list(infos)

    def _place(self, position: Any) -> Any:
        return (self._first + position) % (MOST_STEPS + 1)

    def __getstate__(self) -> dict[str, Any]:
        """Only the rows in use."""
        used = self._place(np.arange(self._counts.max()))
        return {"_counts": self._counts, "_first": 0, "_rows": take(self._rows, used)}

    def end_episodes(self) -> None:
        self._cut(np.flatnonzero(self._counts))

    def _cut(self, envs: np.ndarray) -> None:
        """Mark the newest transitions of these envs as a time limit is marked, so that no return runs on from them."""
        rows: Any = self._rows
        for env in envs.tolist():
            place = (self._place(self._counts[env] - 1), env)
            if not rows[-2][place]:
                rows[-2][place], rows[-1][place] = True, rows[-1][place] | {"TimeLimit.truncated": True}
