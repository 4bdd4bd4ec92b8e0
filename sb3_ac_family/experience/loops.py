"""Noticing episodes that go round in circles."""

import numpy as np

from sb3_ac_family.declarations import PlainData

WINDOW = 16
LONGEST_PERIOD = 4


class LoopDetector(PlainData):
    """An episode loops when its last `WINDOW` states repeat with a short period, as chance transitions rarely do."""

    def __init__(self) -> None:
        self._recent: list[np.ndarray] = []

    def looping(self, states: np.ndarray, ages: np.ndarray) -> list[int]:
        """Given each env's new state and the steps of its episode so far, the envs that loop."""
        self._recent.append(states.copy())
        if len(self._recent) < WINDOW:
            return []
        history = np.array(self._recent)
        del self._recent[:LONGEST_PERIOD]  # Look again in a few steps, not at every one.
        repeats = [(history[period:] == history[:-period]).all(axis=0) for period in range(1, LONGEST_PERIOD + 1)]
        return np.flatnonzero(np.any(repeats, axis=0) & (ages >= WINDOW)).tolist()
