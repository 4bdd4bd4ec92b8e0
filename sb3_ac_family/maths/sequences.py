"""The sequences of steps through which a policy with memory is differentiated."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_ac_family.maths.arrays import Array, PolicyInputs, like, n_rows, on_host, take


def in_sequences(inputs: PolicyInputs, starts: Array, longest: int | None) -> PolicyInputs:
    """Number the sequences of rows. One begins at each of `starts`, and after `longest` steps."""
    starts, rows = on_host(starts), np.arange(len(starts))
    if longest:
        starts = (rows - np.maximum.accumulate(rows * starts)) % longest == 0
    return PolicyInputs(inputs, sequence=like(np.cumsum(starts), inputs["memory"]))


class Sequences:
    """The sequences in a batch. Without memory, each row is one."""

    def __init__(self, inputs: Any) -> None:
        self.are_rows, self.count = not (type(inputs) is PolicyInputs and "sequence" in inputs), n_rows(inputs)
        if not self.are_rows:
            self.starts = np.flatnonzero(np.diff(on_host(inputs["sequence"]), prepend=-1))
            self.lengths, self.count = np.diff(self.starts, append=self.count), len(self.starts)

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        """The rows of these sequences."""
        if self.are_rows:
            return chosen
        lengths = self.lengths[chosen]
        return np.repeat(self.starts[chosen] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())

    def spans(self, size: int) -> list[slice]:
        """Slices of about `size` rows that cut no sequence."""
        edges = self.starts[np.flatnonzero(np.diff(self.starts // size, prepend=-1))].tolist()
        return [slice(*span) for span in pairwise([*edges, int(self.lengths.sum())])]

    def by_time(self) -> tuple[np.ndarray, np.ndarray]:
        """An order of the rows by their time within a sequence, and the edges between the times in it.

        The longest sequences come first, so those that go on are always the first of those before.
        """
        if self.are_rows:
            return np.arange(self.count), np.array([0, self.count])
        longest_first = np.argsort(-self.lengths, kind="stable")
        times, ranks = np.nonzero(np.arange(self.lengths.max())[:, None] < self.lengths[longest_first])
        return self.starts[longest_first][ranks] + times, np.cumsum([0, *np.bincount(times)])


def spaced_rows(inputs: Any, most_rows: float) -> np.ndarray:
    """Those of evenly spaced sequences, about so many at most."""
    sequences = Sequences(inputs)
    return sequences.rows(np.arange(0, sequences.count, math.ceil(n_rows(inputs) / most_rows)))


def thinned(inputs: Any, most_rows: float) -> Any:
    return take(inputs, spaced_rows(inputs, most_rows))
