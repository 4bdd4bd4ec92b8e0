"""A table of running averages. Every tabular algorithm learns by its one update rule."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_ac_family.experience.episodes import Visits
from sb3_ac_family.maths.arrays import take
from sb3_ac_family.maths.importance import following
from sb3_ac_family.maths.returns import discounted_sum
from sb3_ac_family.tables.censoring import Censoring
from sb3_ac_family.tables.tails import Tail, Tails
from sb3_ac_family.tables.transitions import TransitionCounts

StepSize = Callable[[np.ndarray], np.ndarray]
"""α as a function of n, the number of returns that an entry has seen, this one included."""


class Averages(th.nn.Module):
    """For each return G of an entry, in order: n ← n + 1 and V ← V + α(n) (G − V).

    Weighted, with importance weights W, it is M ← M + α(n) (W − M) and V ← V + α(n) (W / M) (G − V). At α = 1/n, nM is
    the book's cumulative weight C, and the step is its W / C. M is stored as its logarithm. A table that is not
    weighted averages W·G.

    Over episodes, `moments` holds Σx², Σxd and Σd², where x is an episode's share of V and d its share of G − V,
    and `cubes` holds Σx³, Σx²d, Σxd² and Σd³. `start_share` is the share that V's initial value still has.
    In a weighted table, `extremes` holds the lowest and the highest return, however slight their weights were.
    `guarded` is 0 in a file of an earlier release, which keeps the standard errors that it had until it learns more.

    Args:
        size: The number of entries.
        weighted: Whether to divide by the sum of the weights, not by their number.
        with_errors: Whether to keep what standard errors and `tails` need.
    """

    def __init__(self, size: int, weighted: bool = False, with_errors: bool = False) -> None:
        super().__init__()
        self.weighted, self.with_errors = weighted, with_errors
        self.tails = Tails(size * with_errors)
        self.transitions = TransitionCounts(size)
        """Filled only in Q, by off-policy prediction."""
        self.n_changes = 0
        shapes = {
            "value": (size,),
            "count": (size,),
            "log_mass": (size * weighted,),
            "moments": (3, size * with_errors),
        }
        if with_errors:
            shapes |= {"cubes": (4, size), "start_share": (size,), "tally": (len(Censoring._fields),), "guarded": (1,)}
        for name, shape in shapes.items():
            self.register_buffer(name, th.from_numpy(np.zeros(shape)))
        if with_errors and weighted:
            self.register_buffer("extremes", th.zeros(2, size, dtype=th.float32))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Earlier releases did not save all of these. As zeros they leave their standard errors as they were."""
        if self.with_errors and f"{prefix}value" in state_dict:
            for name in ("cubes", "start_share", "tally", "guarded"):
                state_dict.setdefault(prefix + name, th.zeros_like(self.get_buffer(name)))
            if self.weighted:
                state_dict.setdefault(f"{prefix}extremes", state_dict[f"{prefix}value"].expand(2, -1))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getitem__(self, name: str) -> np.ndarray:
        """A NumPy view of a buffer."""
        return self._buffers[name].numpy()  # type: ignore[union-attr]

    def move_toward(
        self,
        visits: Visits,
        returns: np.ndarray,
        step_size: StepSize,
        log_weights: np.ndarray | None = None,
        tail: Tail | None = None,
    ) -> None:
        """Apply the rule at each visit, with the result of applying it one return at a time.

        `returns`, `log_weights` and `tail` have an entry for every step of the episodes.
        """
        factors: np.ndarray | float = 1.0
        if log_weights is not None and self.weighted:
            visits = Visits(*take(tuple(visits), log_weights[visits.steps] > -np.inf))
            log_weights = log_weights[visits.steps]
        elif log_weights is not None:
            factors, log_weights = np.exp(log_weights[visits.steps]), None
        (steps, entries, episodes), returns = visits, factors * returns[visits.steps]
        if not len(entries):
            return
        last = np.append(entries[1:] != entries[:-1], True)
        group, ends = np.cumsum(last) - last, np.flatnonzero(last)
        firsts, touched = np.append(0, ends[:-1] + 1), entries[ends]
        old_values, old_counts = self["value"][touched], self["count"][touched]

        # Applied in turn, the steps make a weighted mean. A return's share of it is its own α, times 1 − α for each
        # return that came later.
        alpha = step_size((old_counts - firsts)[group] + np.arange(1, len(entries) + 1))
        survival = discounted_sum(last, following(1 - alpha, last))
        shares, old_shares = alpha * survival, ((1 - alpha) * survival)[firsts]
        if log_weights is not None:
            with np.errstate(divide="ignore"):
                new = np.log(shares) + log_weights
                old = np.log(old_shares * (old_counts > 0)) + self["log_mass"][touched]
            log_mass = np.logaddexp(old, np.logaddexp.reduceat(new, firsts))
            shares, old_shares = np.exp(new - log_mass[group]), np.exp(old - log_mass)
            self["log_mass"][touched] = log_mass
        # Averaging the differences from one return gives exactly that return if all are equal, so ties stay ties.
        centre = returns[ends]
        values = (
            centre + old_shares * (old_values - centre) + np.add.reduceat(shares * (returns - centre[group]), firsts)
        )

        if self.with_errors:
            # The visits of one episode are correlated, so each run of them counts as one sample.
            runs = np.flatnonzero(np.append(True, last[:-1] | (episodes[1:] != episodes[:-1])))
            x, d = np.add.reduceat(shares, runs), np.add.reduceat(shares * (returns - values[group]), runs)
            xx, dd, shift, owners = x * x, d * d, values - old_values, group[runs]
            for name, products in ("moments", (xx, x * d, dd)), ("cubes", (xx * x, xx * d, x * dd, dd * d)):
                old = old_shares ** (len(products) - 1) * recentred(self[name][:, touched], shift)
                self[name][:, touched] = old + [np.bincount(owners, new) for new in products]
            self["start_share"][touched] = old_shares * np.where(old_counts > 0, self["start_share"][touched], 1)
            self["guarded"][:] = 1
            if self.weighted:
                for row, pick in zip(self["extremes"], (np.minimum, np.maximum), strict=True):
                    row[touched] = pick(pick.reduceat(returns, firsts), np.where(old_counts > 0, row[touched], centre))
            self.tails.fade(touched, old_shares)
            if tail is not None:
                r = np.add.reduceat(shares * returns, runs)
                p = np.add.reduceat(shares * factors * tail.discounts[steps], runs)
                self.tails.add(entries[runs], tail.states[steps[runs]], p, r, x)
        self["value"][touched], self["count"][touched] = values, old_counts + ends - firsts + 1
        self.n_changes += 1

    @property
    def censoring(self) -> Censoring:
        return Censoring(*self["tally"].tolist())

    def note(self, **changes: float) -> None:
        """Change these fields of `censoring`."""
        self["tally"][:] = self.censoring._replace(**changes)
        self.n_changes += 1

    def effective_sample_sizes(self) -> np.ndarray:
        """1 / Σx², which is (ΣW)² / ΣW² at α = 1/n: the number of equally weighted episodes that V is worth."""
        xx = self["moments"][0]
        return np.divide(1, xx, out=np.zeros(len(xx)), where=xx > 0)

    def cumulative_weights(self) -> np.ndarray:
        """C = nM. Unweighted returns weigh 1 each."""
        return self["count"] * (np.exp(self["log_mass"]) if self.weighted else 1.0)


def recentred(sums: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Given the rows Σxᵏ, Σxᵏ⁻¹d, …, Σdᵏ, the same for d − shift·x in place of d."""
    sums = sums.copy()
    for row in range(1, len(sums)):
        sums[row:] -= shift * sums[row - 1 : -1]
    return sums
