"""The parts of returns that lie beyond a cut, such as a time limit.

A return that is cut after k steps goes on with γᵏ V(last state). Adding today's estimate of that V would keep its
error in the average for ever. So a table averages only the rewards that were seen, r, and the discounts are averaged
beside them, by last state, into a matrix P. The values are then the solution of V = r + PV.
"""

from typing import NamedTuple

import numpy as np

PRODUCTS = ("p", "pp", "pr", "px", "ppp", "ppr", "ppx", "prr", "prx", "pxx")
"""What is summed over episodes. x is an episode's share of the entry, and p and r are its shares of P and of r."""
ROWS = ("entry", "state", *PRODUCTS)


class Tail(NamedTuple):
    """For each step of some episodes, the weight of V(last state) in its return, and that state."""

    discounts: np.ndarray
    states: np.ndarray


class Tails:
    """Sums for each pair of a table entry and a last state that has occurred.

    When an entry takes in new returns, its old sums fade. That is noted for the entry and applied when they are read,
    so an update costs no more than its own steps.
    """

    def __init__(self, n_entries: int) -> None:
        self._log_fading = np.zeros(n_entries)
        self._blocks: list[tuple[np.ndarray, np.ndarray]] = []
        """Sums as `ROWS`, each with the fading of its entries when it was added."""
        self._n_merged = self._n_added = 0

    def fade(self, entries: np.ndarray, factors: np.ndarray) -> None:
        if self._blocks:
            self._log_fading[entries] += np.log(np.maximum(factors, 1e-100))

    def add(self, entries: np.ndarray, states: np.ndarray, p: np.ndarray, r: np.ndarray, x: np.ndarray) -> None:
        cut = p > 0
        if not cut.any():
            return
        entries, states, p, r, x = entries[cut], states[cut], p[cut], r[cut], x[cut]
        pp, pr, px = p * p, p * r, p * x
        block = np.array([entries, states, p, pp, pr, px, pp * p, pp * r, pp * x, pr * r, pr * x, px * x])
        self._blocks.append((block, self._log_fading[entries]))
        self._n_added += len(entries) + 4  # A block takes some memory of its own.
        if self._n_added > max(self._n_merged, len(self._log_fading), 4096):
            self.replace(self.merged())

    def merged(self) -> np.ndarray:
        """The sums as they are now, as `ROWS`, with one column for each pair."""
        if not self._blocks:
            return np.zeros((len(ROWS), 0))
        table, then = (np.concatenate(parts, axis=-1) for parts in zip(*self._blocks, strict=True))
        entries, states = table[:2].astype(np.int64)
        fading = np.exp(self._log_fading[entries] - then)
        _, firsts, pair = np.unique(entries * len(self._log_fading) + states, return_index=True, return_inverse=True)
        powers = {1: fading, 2: fading * fading, 3: fading * fading * fading}
        sums = [np.bincount(pair, row * powers[len(name)]) for name, row in zip(PRODUCTS, table[2:], strict=True)]
        return np.vstack([table[:2, firsts], *sums])

    def replace(self, table: np.ndarray | None) -> None:
        self._log_fading[:] = 0
        self._blocks = [] if table is None else [(table.astype(np.float64), np.zeros(table.shape[1]))]
        self._n_merged, self._n_added = 0 if table is None else table.shape[1], 0
