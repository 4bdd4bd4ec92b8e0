"""Drawing starts and outcomes of a `FiniteMDP`, for one env or for an array of them."""

from typing import Any

import numpy as np

from sb3_ac_family.mdp import FiniteMDP


class Sampler:
    """Turns uniform numbers in [0, 1) into states and outcomes by inverting cumulative probabilities."""

    def __init__(self, mdp: FiniteMDP) -> None:
        self._n_actions = mdp.n_actions
        self._starts = np.flatnonzero(mdp.initial)
        self._start_bounds = np.cumsum(mdp.initial[self._starts])[:-1]
        counts = np.bincount(mdp.outcomes.state * mdp.n_actions + mdp.outcomes.action)
        self._last = np.cumsum(counts) - 1
        self._first = self._last - counts + 1
        self._strides = [2**power for power in reversed(range(int(counts.max() - 1).bit_length()))]
        running = np.cumsum(mdp.outcomes.probability)
        self._bounds = running - np.repeat(np.append(0.0, running[self._last[:-1]]), counts)
        # Rounding can leave an action's last bound below 1, and a draw above it would pick the next action's outcome.
        self._bounds[self._last] = np.inf

    def start(self, uniform: Any) -> Any:
        """The start state that each uniform number selects."""
        return self._starts[self._start_bounds.searchsorted(uniform, side="right")]

    def outcome(self, state: Any, action: Any, uniform: Any) -> Any:
        """The drawn outcome's position in `mdp.outcomes`, found by bisection among those of this state and action."""
        pair = state * self._n_actions + action
        found, last = self._first[pair], self._last[pair]
        for stride in self._strides:
            found = found + stride * (self._bounds[np.minimum(found + (stride - 1), last)] <= uniform)
        return found
