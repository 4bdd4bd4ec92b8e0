"""How large importance weights can get, worked out from the single steps that were seen.

An estimate is furthest off when the sample lacks its rare large weights, and the sampled weights cannot show that. The
single steps of such a rare episode are common, though, so the weights' moments can be predicted from their counts.
"""

from typing import Any

import numpy as np
import torch as th
from scipy import sparse

from sb3_ac_family.experience.episodes import Episodes

HUGE = 1e100
MOST_MISSED = 10
"""An action that should have come this often, and never has, is one that the behaviour does not take."""


class TransitionCounts(th.nn.Module):
    """Counts the states that followed each pair of a state and an action. It is saved once it has seen a step."""

    def __init__(self, n_pairs: int) -> None:
        super().__init__()
        self._end, self.longest_episode = n_pairs, 0
        self._counts: np.ndarray = np.zeros(0)
        self._keys = np.zeros(0, np.int64)
        """A key is pair · (n_pairs + 1) + next state, where the state `n_pairs` stands for the end."""
        self._pending: list[np.ndarray] = []
        self._n_pending = 0
        self._inverse_chances: np.ndarray | None = None
        """For each pair, Σ1/b and Σ1/b² over the steps that came from logs."""

    def add(self, pairs: np.ndarray, episodes: Episodes) -> None:
        self.longest_episode = max(self.longest_episode, int((episodes.ends - episodes.starts).max()) + 1)
        self._pending.append(pairs.astype(np.int64) * (self._end + 1) + successors(episodes, self._end))
        self._n_pending += len(pairs) + 16  # An array takes some memory of its own.
        if self._n_pending > max(len(self._keys), 4096):
            self._merge()

    def note_behavior(self, pairs: np.ndarray, chances: np.ndarray) -> None:
        """A log gives its behaviour policy only by the chances of the actions that were taken."""
        if self._inverse_chances is None:
            self._inverse_chances = np.zeros((2, self._end))
        for power, sums in enumerate(self._inverse_chances, start=1):
            np.add.at(sums, pairs, chances.clip(1 / HUGE) ** -power)

    def logged_behavior(self, masks: np.ndarray) -> np.ndarray | None:
        """b(a | s) of the logs, or its harmonic mean if it varied. The actions never taken share what is left of 1."""
        if self._inverse_chances is None:
            return None
        first, second = self._inverse_chances.reshape(2, *masks.shape)
        chances, untaken = np.divide(first, second, out=np.zeros(masks.shape), where=second > 0), masks & (second == 0)
        shares = (1 - chances.sum(axis=1, keepdims=True)).clip(1e-12) / untaken.sum(axis=1, keepdims=True).clip(1)
        # Rounded or varying probabilities leave something over that belongs to no action.
        self._merge()
        counts = np.bincount(self._keys // (self._end + 1), self._counts, self._end).reshape(masks.shape)
        is_missed = (counts == 0) & (shares * counts.sum(axis=1, keepdims=True) > MOST_MISSED)
        return np.where(untaken, np.where(is_missed, 1e-12, shares), chances)

    def _merge(self) -> None:
        if self._pending:
            keys, counts = np.unique(np.concatenate(self._pending), return_counts=True)
            self._keys, places = np.unique(np.append(self._keys, keys), return_inverse=True)
            self._counts, self._pending, self._n_pending = np.bincount(places, np.append(self._counts, counts)), [], 0

    def weight_moments(
        self, target: np.ndarray, behavior: np.ndarray, power: int, gamma: float, n_unlucky: float = 0
    ) -> dict[str, Any]:
        """E[Wᵖᵒʷᵉʳ] for "v" and for "q", over episodes as long as the longest so far. It is 1 where nothing was seen.

        Each step goes on with the chance γᵖᵒʷᵉʳ, for estimators in which later ratios count for less. Each pair gets
        `n_unlucky` more steps, to the state with the largest moment among those that have followed its own.
        """
        self._merge()
        pairs, following = np.divmod(self._keys, self._end + 1)
        seen, firsts, state = np.unique(pairs // target.shape[1], return_index=True, return_inverse=True)
        π, b = target[seen], behavior[seen]
        factors = π * np.divide(π, b, out=np.zeros(π.shape), where=b > 0) ** (power - 1)
        # Only the states that were seen are worked on. One more place, whose moment is 1, stands for all others.
        places = np.full(len(target) + 1, len(seen))
        places[seen] = np.arange(len(seen))
        rows, columns = state * π.shape[1] + pairs % π.shape[1], places[np.minimum(following, len(target))]
        counts = sparse.csr_array((self._counts, (rows, columns)), (π.size, len(seen) + 1))
        shares = gamma**power / (np.bincount(rows, self._counts, π.size) + n_unlucky).clip(1).reshape(π.shape)

        def of_pairs(U: np.ndarray) -> np.ndarray:
            excess = np.append(U - 1, 0)
            unlucky = n_unlucky and n_unlucky * np.maximum.reduceat(excess[columns], firsts)[:, None]
            return 1 + shares * ((counts @ excess).reshape(π.shape) + unlucky)

        U = np.ones(len(seen))
        for _ in range(self.longest_episode):
            before, U = U, (factors * of_pairs(U)).sum(axis=1).clip(1, HUGE)
            if (before * (1 + 1e-6) >= U).all():
                break
        v, q = np.ones(len(target)), np.ones(target.shape)
        v[seen], q[seen] = U, of_pairs(U)
        return {"v": v, "q": q.ravel()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._merge()
        if self.longest_episode:
            destination[f"{prefix}counts"] = th.from_numpy(np.array([self._keys, self._counts]))
            destination[f"{prefix}longest_episode"] = th.tensor(self.longest_episode, dtype=th.float64)
        if self._inverse_chances is not None:
            destination[f"{prefix}inverse_chances"] = th.from_numpy(self._inverse_chances)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        keys, counts = state_dict.get(f"{prefix}counts", th.zeros(2, 0)).cpu().numpy()
        self._keys, self._counts, self._pending, self._n_pending = keys.astype(np.int64), counts.copy(), [], 0
        self.longest_episode = int(state_dict.get(f"{prefix}longest_episode", 0))
        sums = state_dict.get(f"{prefix}inverse_chances")
        self._inverse_chances = None if sums is None else sums.cpu().numpy().copy()


def successors(episodes: Episodes, end: int = -1) -> np.ndarray:
    """The state that each step led to, or `end` where nothing follows."""
    following = np.where(episodes.last, end, np.append(episodes.observations[1:], 0))
    if episodes.cut_at is not None:
        following[episodes.cut] = episodes.cut_at
    return following
