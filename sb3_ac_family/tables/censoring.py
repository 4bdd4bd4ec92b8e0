"""How far the episodes in a table are from a fair sample.

The episodes under way at any moment are the longer ones. They bias an average if they are left out, and also if they
come last and a step size that forgets gives them more than their due.
"""

from typing import NamedTuple

import numpy as np


class Censoring(NamedTuple):
    n_learned: float
    """The episodes that were learned from."""
    n_lost: float
    """Those that a reset took away before they ended."""
    n_late: float
    """Those that were under way at the last update, or that it completed."""
    rate: float
    exponent: float
    """The late ones got the step size rate / nᵉˣᵖᵒⁿᵉⁿᵗ. The rate is 0 while they are left out."""

    def unfair_shares(self, counts: np.ndarray, fewest_learned: float) -> np.ndarray:
        """For entries with these numbers of returns, about how much of the average is misplaced."""
        times_their_due = self.rate * counts ** (1 - self.exponent)
        return (self.n_lost + self.n_late * np.abs(times_their_due - 1)) / max(self.n_learned, fewest_learned, 1)
