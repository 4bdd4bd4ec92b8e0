"""The importance weights that a log lacks.

An estimate is furthest off when the log lacks its rare large weights, and the logged weights cannot show that. The
single steps of such a rare episode are common, though, so its weight can be predicted from their ratios.
"""

import math

import numpy as np

from sb3_ac_family.logs import cells
from sb3_ac_family.logs.reading import Log
from sb3_ac_family.logs.samples import LARGEST_LOG_WEIGHT, OffPolicyData
from sb3_ac_family.maths.arrays import take
from sb3_ac_family.maths.importance import log_ratios_so_far

OUT_OF_REACH = 10
"""An action that was never logged is out of reach if its ratio must be so many times the largest that was."""
ROUNDING = 1e-6
FALSE_ALARMS = 1e-3
"""At most this share of sound logs is taken to lack an action."""
SCANNED_PAIRS, SCANNED_COORDINATES = 2**18, 32


class MissingWeights:
    """Sums over the steps that the target policy could have got to."""

    def __init__(self, data: OffPolicyData) -> None:
        self._log, self._chances, longest = data.log, data.chances, int(data.lengths.max())
        self._n_steps, self._going_on, self._ending = np.zeros((3, longest))
        self._rarest = np.full(self._chances.size, np.inf)
        self._arrivals, self._largest_ratio = np.zeros(len(self._chances)), 1.0
        self._times_taken, self._weights_taken = np.zeros((2, self._chances.shape[1]))
        for _, episodes in data.blocks():
            ρ, times, states = episodes.ratios.clip(max=1e100), episodes.times, episodes.observations
            log_before = np.roll(log_ratios_so_far(ρ, episodes.last), 1)
            log_before[episodes.starts] = 0
            possible = log_before > -np.inf
            np.add.at(self._n_steps, times, 1.0 * possible)
            np.add.at(self._going_on, times, ρ**2 * (possible & ~episodes.last))
            np.add.at(self._ending, times, ρ**2 * (possible & episodes.last))
            arrivals = data.gamma**times * np.exp(log_before.clip(max=LARGEST_LOG_WEIGHT))
            np.add.at(self._arrivals, states, arrivals)
            np.add.at(self._times_taken, episodes.choices, 1.0)
            np.add.at(self._weights_taken, episodes.choices, arrivals * ρ)
            np.minimum.at(self._rarest, states * self._chances.shape[1] + episodes.choices, episodes.notes["b"])
            self._largest_ratio = max(self._largest_ratio, float(ρ.max()))

    def mean_square(self, gamma: float) -> float:
        """E[W²], if an episode's t-th step were drawn from all t-th steps. Later ones count for less by γ²."""
        going_on, ending = self._going_on / self._n_steps.clip(1), self._ending / self._n_steps.clip(1)
        with np.errstate(divide="ignore"):
            log_reached = np.append(0, np.cumsum(np.log(gamma**2 * going_on))[:-1])
        return float(np.exp(log_reached.clip(max=LARGEST_LOG_WEIGHT)) @ (ending + (1 - gamma**2) * going_on))

    def steps_out_of_reach(self) -> float:
        """How often the target, in as many episodes, would take actions that the behaviour all but never does."""
        logged = np.nan_to_num(self._rarest, posinf=0).reshape(self._chances.shape)
        return max(self._in_single_states(logged), self._in_the_whole_log(logged), self._in_regions(logged > 0))

    def _in_single_states(self, logged: np.ndarray) -> float:
        """In each state, the actions that were not logged share what the logged probabilities leave of 1."""
        wanted = np.where(logged > 0, 0, self._chances).sum(axis=1)
        left = 1 - logged.sum(axis=1)
        # Probabilities that sum to more than 1 are those of a behaviour that has changed.
        left = np.where(left < -ROUNDING, 1 - logged.max(axis=1), left)
        return float(self._arrivals @ (wanted * (wanted > OUT_OF_REACH * self._largest_ratio * left)))

    def _in_the_whole_log(self, logged: np.ndarray) -> float:
        """The steps with actions that were never logged, beyond three times what chance would explain.

        By chance, they weigh as much as those that were logged once (Good and Turing). And a few steps' worth may be
        missing if the logged probabilities leave room for them.
        """
        wanted = float((self._arrivals @ self._chances) @ (self._times_taken == 0))
        room = np.clip((1 - logged.max(axis=0).sum()) * self._times_taken.sum(), 0, 3)
        return wanted - 3 * float(self._weights_taken @ (self._times_taken == 1) + room)

    def _in_regions(self, is_logged: np.ndarray) -> float:
        """Real vectors do not repeat. So they are sorted, by each coordinate and by the target's chance of an action,
        and searched for a stretch in which the target takes that action too often for the log to lack it by chance."""
        stride = -(-is_logged.size // SCANNED_PAIRS)
        is_logged, π = is_logged[::stride], self._chances[::stride]
        points = cells.flat(take(self._log.observations, np.s_[::stride]))
        visits, arrivals = np.bincount(self._log.states, minlength=len(self._chances)), stride * self._arrivals
        due, wanted = (counts[::stride, None] * π * ~is_logged for counts in (visits, arrivals))
        keys = [π, *cells.some_columns(points, SCANNED_COORDINATES).T[:, :, None]]
        most, found = self._largest_ratio * math.log(len(keys) * (is_logged.sum() + 1) / FALSE_ALARMS), 0.0
        if due.sum(axis=0).max() <= most:
            return found
        for key in keys:
            places = (key.argsort(axis=0) * π.shape[1] + np.arange(π.shape[1])).T
            opens = is_logged.take(places)
            opens[:, 0] = True
            dues, steps = (np.add.reduceat(each.take(places).ravel(), np.flatnonzero(opens)) for each in (due, wanted))
            found = max(found, float(steps @ (dues > most)))
        return found


def misweighted(log: Log, choices: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The pairs of a state and an action whose ratios are far from adding up to how often the target would take it.

    Then the log's probabilities are wrong, or the behaviour ruled the action out for a time. A log without
    probabilities is taken for the target's own.
    """
    got, visits, largest = np.zeros(chances.size), np.zeros(len(chances)), 1.0
    for _, steps in log.blocks():
        pairs = log.states[steps] * chances.shape[1] + choices[steps]
        ρ = np.ones(len(pairs)) if log.probabilities is None else chances.take(pairs) / log.probabilities[steps]
        np.add.at(got, pairs, ρ)
        np.add.at(visits, log.states[steps], 1.0)
        largest = max(largest, float(ρ.max()))
    # A Chernoff bound, on the scale of square roots. The probabilities may also be rounded.
    root = np.sqrt(visits[:, None] * chances)
    most = math.sqrt(largest * math.log(2 * chances.size / FALSE_ALARMS)) + 0.01 * root
    return np.abs(np.sqrt(got).reshape(chances.shape) - root) > most
