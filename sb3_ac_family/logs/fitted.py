"""Q of the target policy in the MDP that a log's counted steps describe."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from scipy import sparse

from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.logs import cells
from sb3_ac_family.logs.reading import Log
from sb3_ac_family.maths.arrays import leaves
from sb3_ac_family.tables.estimates import endless_states, solve_values
from sb3_ac_family.tables.transitions import successors

MOST_GROUPS, STEPS_IN_GROUP, MOST_COORDINATES = 256, 50, 64
MOST_VALUES, MOST_WORK = 4_000_000, 200_000_000
"""Bound the memory and the arithmetic of Q by steps left."""
FEWEST_VISITS = 5
"""An action that was taken less often in a state says too little about its own error."""


def has_few_states(log: Log) -> bool:
    """Whether the observations repeat, so that each can be a state of its own."""
    is_whole = all(part.dtype.kind != "f" for part in leaves(log.observations))
    return is_whole or 10 * log.n_states <= len(log.states)


def grouped(log: Log, candidates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A group for each state. Real vectors go with the nearest of some `candidates`, in units of their spread."""
    if has_few_states(log):
        return np.arange(log.n_states)
    if not len(candidates):
        return np.zeros(log.n_states, np.int64)
    points = cells.some_columns(cells.flat(log.observations), MOST_COORDINATES)
    sample = points[rng.choice(candidates, 4096)].astype(float)
    centre, spread = sample.mean(axis=0), np.where(np.ptp(sample, axis=0) > 0, sample.std(axis=0), np.inf)
    anchors = (sample[: np.clip(len(candidates) // STEPS_IN_GROUP, 1, MOST_GROUPS)] - centre) / spread
    offsets, groups = (anchors**2).sum(axis=1) / 2, np.zeros(log.n_states, np.int64)
    for first in range(0, log.n_states, 256):
        rows = slice(first, first + 256)
        groups[rows] = ((points[rows] - centre) / spread @ anchors.T - offsets).argmax(axis=1)
    return groups


class EmpiricalMDP:
    """The mean reward and the next states of each pair of a group of states and an action.

    Args:
        blocks: Episodes, each with the marks of the steps that are to be counted.
        groups: The group of each state.
        chances: π(· | s) for each state.
        gamma: The discount.
        horizon: The step at which episodes are taken to be stopped from outside, if there is one.
    """

    def __init__(
        self,
        blocks: Iterable[tuple[Episodes, np.ndarray]],
        groups: np.ndarray,
        chances: np.ndarray,
        gamma: float,
        horizon: int | None = None,
    ) -> None:
        self.groups, self.gamma, self.horizon = groups, gamma, horizon
        self.shape = n_groups, n_actions = int(groups.max()) + 1, chances.shape[1]
        counts, rewards, counted_links = np.zeros((3, n_groups * n_actions))
        links = []
        for episodes, wanted in blocks:
            pairs, following = self.pairs(episodes), successors(episodes)
            np.add.at(counts, pairs[wanted], 1.0)
            np.add.at(rewards, pairs[wanted], episodes.rewards[wanted])
            # An end at the horizon says nothing of how often the action ends an episode earlier on.
            wanted = wanted if horizon is None else wanted & (episodes.times < horizon - 1)
            np.add.at(counted_links, pairs[wanted], 1.0)
            wanted = wanted & (following >= 0)
            links.append(np.unique(pairs[wanted] * n_groups + groups[following[wanted]], return_counts=True))
        keys, repeats = map(np.concatenate, zip(*links, strict=True))
        rows, columns = np.divmod(keys, n_groups)
        self.counts, self.rewards = counts.reshape(self.shape), rewards / counts.clip(1)
        self.onward = sparse.csr_array(
            (gamma * repeats / counted_links[rows], (rows, columns)), (len(counts), n_groups)
        )
        summed = np.stack([np.bincount(groups, column) for column in chances.T], axis=1)
        self.π = summed / summed.sum(axis=1, keepdims=True).clip(1e-300)
        # π is renormalised over the actions that were taken, since the others have no estimate.
        known = np.where(self.counts > 0, self.π + 1e-12, 0.0)
        self._known_π = known / known.sum(axis=1, keepdims=True).clip(1e-300)

    def pairs(self, episodes: Episodes) -> np.ndarray:
        return self.groups[episodes.observations] * self.shape[1] + episodes.choices

    def backup(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Q = r + γ P V, and its V. What was never tried gets the value of its state, or else the mean value."""
        q = (self.rewards + self.onward @ values).reshape(self.shape)
        values, visits = (self._known_π * q).sum(axis=1), self.counts.sum(axis=1)
        values[visits == 0] = values @ visits / max(visits.sum(), 1)
        return np.where(self.counts > 0, q, values[:, None]), values

    def q_by_steps_left(self) -> np.ndarray:
        """Q with 1, 2, … steps left to the horizon. The last layer serves for any more."""
        if self.horizon is None:
            return self.backup(self.values)[0][None]
        most = min(self.horizon, MOST_VALUES // self.counts.size, MOST_WORK // (self.onward.nnz + 100_000))
        layers, values = [], np.zeros(self.shape[0])
        for _ in range(max(most, 1)):
            before, (q, values) = values, self.backup(values)
            layers.append(q)
            if np.abs(values - before).max() <= 1e-13 * np.abs(values).max():
                break
        return np.array(layers)

    @cached_property
    def _chain(self) -> tuple[sparse.csr_array, np.ndarray]:
        """γP under π, and the groups whose episodes never end. Those have no value, and lead nowhere."""
        size, n_actions = self.counts.size, self.shape[1]
        choosing = sparse.csr_array((self._known_π.ravel(), np.arange(size), np.arange(0, size + 1, n_actions)))
        chain = choosing @ self.onward
        endless = endless_states(chain) if self.gamma == 1 else np.zeros(self.shape[0], bool)
        return sparse.csr_array(sparse.diags_array(1.0 * ~endless) @ chain), endless

    @cached_property
    def values(self) -> np.ndarray:
        """V with no horizon. It is 0 where nothing is known."""
        chain, endless = self._chain
        return solve_values(chain, (self._known_π * self.rewards.reshape(self.shape)).sum(axis=1) * ~endless)

    def sensitivities(self, mass: np.ndarray) -> tuple[np.ndarray, float]:
        """How much one TD error of each pair moves mass · V, and how much of the mass goes on into the unknown."""
        chain, endless = self._chain
        visits = solve_values(sparse.csr_array(chain.T), mass)
        unknown = np.where(endless, 1.0, (self.π * (self.counts < FEWEST_VISITS)).sum(axis=1))
        return ((visits * ~endless)[:, None] * self._known_π / self.counts.clip(1)).ravel(), float(visits @ unknown)
