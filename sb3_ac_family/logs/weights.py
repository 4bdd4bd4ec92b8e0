"""The importance weights that a log lacks.

An estimate is furthest off just when its rare large weights have not come, and then the others look well behaved. But
an episode too rare to have been logged is made of steps that have been.
"""

import numpy as np

from sb3_ac_family.logs.samples import LARGEST_LOG_WEIGHT, Evidence
from sb3_ac_family.maths.importance import log_ratios_so_far

OUT_OF_REACH = 10
"""An action that was never logged is out of reach if its ratio must be so many times the largest that was."""
ROUNDING = 1e-6


class MissingWeights:
    """Sums over the steps that the target policy could have got to."""

    def __init__(self, evidence: Evidence) -> None:
        self._chances, longest = evidence.chances, int(evidence.lengths.max())
        self._n_steps, self._going_on, self._ending = np.zeros((3, longest))
        self._rarest = np.full(self._chances.size, np.inf)
        self._arrivals, self._largest_ratio = np.zeros(len(self._chances)), 1.0
        for _, episodes in evidence.blocks():
            ρ, times, states = episodes.ratios.clip(max=1e100), episodes.times, episodes.observations
            log_before = np.roll(log_ratios_so_far(ρ, episodes.last), 1)
            log_before[episodes.starts] = 0
            possible = log_before > -np.inf
            np.add.at(self._n_steps, times, 1.0 * possible)
            np.add.at(self._going_on, times, ρ**2 * (possible & ~episodes.last))
            np.add.at(self._ending, times, ρ**2 * (possible & episodes.last))
            np.add.at(self._arrivals, states, evidence.gamma**times * np.exp(log_before.clip(max=LARGEST_LOG_WEIGHT)))
            np.minimum.at(self._rarest, states * self._chances.shape[1] + episodes.choices, episodes.notes["b"])
            self._largest_ratio = max(self._largest_ratio, float(ρ.max()))

    def mean_square(self, gamma: float) -> float:
        """E[W²], if an episode's t-th step were drawn from all t-th steps. Later ones count for less by γ²."""
        going_on, ending = self._going_on / self._n_steps.clip(1), self._ending / self._n_steps.clip(1)
        with np.errstate(divide="ignore"):
            log_reached = np.append(0, np.cumsum(np.log(gamma**2 * going_on))[:-1])
        return float(np.exp(log_reached.clip(max=LARGEST_LOG_WEIGHT)) @ (ending + (1 - gamma**2) * going_on))

    def steps_out_of_reach(self) -> float:
        """How often the target, in as many episodes, would take actions that the behaviour all but never does.

        In each state, those that were not logged share what the logged probabilities leave of 1.
        """
        rarest = self._rarest.reshape(self._chances.shape)
        is_logged = np.isfinite(rarest)
        logged, wanted = np.where(is_logged, rarest, 0), np.where(is_logged, 0, self._chances).sum(axis=1)
        left = 1 - logged.sum(axis=1)
        # Probabilities that sum to more than 1 are those of a behaviour that has changed.
        left = np.where(left < -ROUNDING, 1 - logged.max(axis=1), left)
        return float(self._arrivals @ (wanted * (wanted > OUT_OF_REACH * self._largest_ratio * left)))
