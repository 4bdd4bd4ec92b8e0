"""What each logged episode says about the target policy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.logs import cells
from sb3_ac_family.logs.fitted import EmpiricalMDP, grouped, has_few_states
from sb3_ac_family.logs.reading import BLOCK_STEPS, Log
from sb3_ac_family.maths.arrays import leaves
from sb3_ac_family.maths.importance import following, log_discounting_aware_weights, log_ratios_so_far
from sb3_ac_family.tables.transitions import successors

LARGEST_LOG_WEIGHT = 200.0
"""Only keeps sums finite. Long before this, one episode is all that counts."""


class Samples(NamedTuple):
    """A number for each episode. W[t] = ρ[0] ⋯ ρ[t], and δ is the TD error of Q."""

    returns: np.ndarray
    """G = Σ γᵗ R[t]"""
    per_decision: np.ndarray
    """Σ γᵗ W[t] R[t]"""
    doubly_robust: np.ndarray
    """V(S[0]) + Σ γᵗ W[t] δ[t], which is Jiang and Li's recursion unrolled."""
    residuals: np.ndarray
    """Σ γᵗ δ[t]"""
    log_weights: np.ndarray
    """log W[T−1]"""
    log_step_weights: np.ndarray
    """The same for the mean of W[t], where a step counts as much as the discount lets it."""


class TailUncertainty(NamedTuple):
    """What the values at the cuts add to the error of an estimate."""

    errors: np.ndarray | float
    """Each episode's part in the error of those values."""
    offset: float
    """How far the user's values are from the fitted ones."""
    unknown: float
    """The share of the estimate that rests on values of which the log says too little."""


class OffPolicyData:
    """A log and a target policy, given by its `chances` in each state."""

    def __init__(self, log: Log, choices: np.ndarray, chances: np.ndarray, gamma: float, q: np.ndarray | None) -> None:
        self.log, self.choices, self.chances, self.gamma, self.q = log, choices, chances, gamma, q
        self.lengths = np.diff(log.ends, prepend=-1)
        self._beyond = np.zeros(log.n_states)
        self._whole: EmpiricalMDP | None = None
        self._order, self._seed = self._canonical_order()
        if (log.cut_at >= 0).any():
            self._whole = self._fit(~log.is_open, horizon=None)
            self._beyond = self._whole.values[self._whole.groups] if q is None else (chances * q).sum(axis=1)

    def chances_at(self, steps: slice) -> np.ndarray:
        return self.chances[self.log.states[steps], self.choices[steps]]

    def blocks(self) -> Iterator[tuple[slice, Episodes]]:
        assert self.log.probabilities is not None
        for which, steps in self.log.blocks():
            notes = {"π": self.chances_at(steps), "b": self.log.probabilities[steps]}
            yield which, self.log.episodes(which, steps, self.choices[steps], notes)

    def samples(self) -> Samples:
        found = np.zeros((len(Samples._fields), len(self.lengths)))
        folds, critics = self._critics()
        for which, episodes in self.blocks():
            R, ρ = episodes.rewards.copy(), episodes.ratios
            starts, discounts = episodes.starts, self.gamma**episodes.times
            if episodes.cut_at is not None:
                R[episodes.cut] += self.gamma * self._beyond[episodes.cut_at]
            log_W = log_ratios_so_far(ρ, episodes.last)
            weights = discounts * np.exp(log_W.clip(max=LARGEST_LOG_WEIGHT))
            Q, V = self._values(episodes, folds[which][episodes.number], critics)
            δ = R + self.gamma * following(V, episodes.last) - Q
            sums = np.add.reduceat([discounts * R, weights * R, weights * δ, discounts * δ], starts, axis=1)
            sums[2] += V[starts]
            log_U = log_W[episodes.ends]
            if self.gamma < 1:
                log_U = log_discounting_aware_weights(ρ, episodes.last, self.gamma)[0][starts]
            found[:, which] = *sums, log_W[episodes.ends], log_U
        return Samples(*found)

    def tail_uncertainty(self, weights: np.ndarray) -> TailUncertainty:
        """For the mean over episodes of weight · γᵀ V(last state)."""
        log, model, is_cut = self.log, self._whole, self.log.cut_at >= 0
        shares, states = (weights * self.gamma**self.lengths)[is_cut] / len(weights), log.cut_at[is_cut]
        if model is None or not has_few_states(log):  # Where states are grouped, the error of that is unknown.
            return TailUncertainty(0.0, 0.0, float(shares.sum()))
        sensitivities, unknown = model.sensitivities(np.bincount(states, shares, log.n_states))
        Q, errors = model.rewards + model.onward @ model.values, np.zeros(len(weights))
        V = np.append(model.values, 0.0)
        for which, episodes in self.blocks():
            pairs = model.pairs(episodes)
            δ = episodes.rewards + self.gamma * V[successors(episodes)] - Q[pairs]
            errors[which] = np.add.reduceat(sensitivities[pairs] * δ, episodes.starts) * len(weights)
        return TailUncertainty(errors, abs(float(shares @ (self._beyond - model.values)[states])), unknown)

    # Each half of the episodes is corrected with a Q that was fitted on the other half, so that Q adds no bias.

    def _critics(self) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray, int]]]:
        """The fold of each episode, and for each fold Q by steps left, the groups of states, and the horizon."""
        folds = np.zeros(len(self.lengths), np.int8)
        if self.q is not None:
            return folds, [(self.q[None], np.arange(self.log.n_states), 1)]
        folds[self._order] = np.random.default_rng(self._seed).permutation(np.arange(len(folds), dtype=np.int64) % 2)
        critics = []
        for others in (folds == 1, folds == 0):
            # Under a time limit, a value depends on the time that is left. Otherwise the layers soon agree.
            longest = int(self.lengths[others].max(initial=1))
            model = self._fit(others, None if self._beyond.any() else longest)
            critics.append((model.q_by_steps_left(), model.groups, longest))
        return folds, critics

    def _fit(self, wanted: np.ndarray, horizon: int | None) -> EmpiricalMDP:
        log, candidates = self.log, np.zeros(0, np.int64)
        if not has_few_states(log):
            some = self._order[wanted[self._order]]
            lengths = self.lengths[some]
            candidates = log.states[
                np.repeat(log.ends[some] + 1 - lengths.cumsum(), lengths) + np.arange(lengths.sum())
            ]
        groups = grouped(log, candidates, np.random.default_rng([self._seed, 1]))
        blocks = ((episodes, wanted[which][episodes.number]) for which, episodes in self.blocks())
        return EmpiricalMDP(blocks, groups, self.chances, self.gamma, horizon)

    def _values(self, episodes: Episodes, folds: np.ndarray, critics: list) -> tuple[np.ndarray, np.ndarray]:
        """Q(S[t], A[t]) and V(S[t])."""
        states, times = episodes.observations, episodes.times
        rows = np.zeros((len(states), self.chances.shape[1]))
        for fold, (layers, groups, horizon) in enumerate(critics):
            own = np.flatnonzero(folds == fold)
            rows[own] = layers[(horizon - 1 - times[own]).clip(0, len(layers) - 1), groups[states[own]]]
        return rows[np.arange(len(rows)), episodes.choices], np.einsum("sa,sa->s", rows, self.chances[states])

    def _canonical_order(self) -> tuple[np.ndarray, int]:
        """The episodes sorted by what is in them, and a seed from that. The split is then the same in any order."""
        marks, keys = np.zeros(self.log.n_states, np.uint64), np.zeros(len(self.lengths), np.uint64)
        for part in leaves(self.log.observations):
            columns = part.reshape(len(part), -1)
            for first in range(0, len(marks), BLOCK_STEPS):
                rows = slice(first, first + BLOCK_STEPS)
                for column in cells.some_columns(columns[rows], 16).T:
                    marks[rows] = pd.util.hash_array(marks[rows] + _hashed(column))
        for which, episodes in self.blocks():
            step = (episodes.times * self.chances.shape[1] + episodes.choices).astype(np.uint64)
            mixed = pd.util.hash_array(marks[episodes.observations] + 3 * _hashed(episodes.rewards) + step)
            keys[which] = np.add.reduceat(mixed, episodes.starts)
        return np.argsort(keys), int(keys.sum())


class RealActionData(OffPolicyData):
    """The target is given by its density at each step. No Q is fitted, so all actions count as one whose Q is 0."""

    def __init__(self, log: Log, densities: np.ndarray, gamma: float) -> None:
        self.log, self.gamma, self._densities, self.lengths = log, gamma, densities, np.diff(log.ends, prepend=-1)
        self.choices, self.chances = np.zeros(len(densities), np.int64), np.ones((log.n_states, 1))
        self.q, self._beyond, self._whole = 0 * self.chances, np.zeros(log.n_states), None

    def chances_at(self, steps: slice) -> np.ndarray:
        return self._densities[steps]


def _hashed(values: np.ndarray) -> np.ndarray:
    """In single precision, because a text file may change a number's last digit."""
    with np.errstate(over="ignore"):
        return pd.util.hash_array(values.astype(np.float32) + 0)
