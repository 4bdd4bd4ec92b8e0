"""Values and standard errors of a given policy, from its tables of V and Q and their tails."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from sb3_ac_family.tables.averages import Averages

LONGEST_HORIZON = 1e9
"""A return that needs more cuts than this to end is taken never to end."""
NEGLIGIBLE = 1e-9
LARGEST_DIRECT_SOLVE = 3000


class Estimate(NamedTuple):
    values: np.ndarray
    standard_errors: np.ndarray


def estimate(v: Averages, q: Averages, enough: dict[str, np.ndarray]) -> dict[str, Estimate]:
    """Solve V = r + PV, and complete Q with that V. `enough` marks the entries with enough episodes to judge by.

    An entry's error is that of its own episodes, plus P times the errors of the last states. They are added as if they
    all had one sign, because the same episodes are behind them, so with tails a standard error errs on the large side.
    """
    tables, n_states = {"v": v, "q": q}, len(v["value"])
    tails = {name: table.tails.merged() for name, table in tables.items()}
    matrices = {
        name: sparse.csr_array((sums[2], sums[:2].astype(np.int64)), (len(tables[name]["value"]), n_states))
        for name, sums in tails.items()
    }
    # At γ = 1, states whose episodes are always cut have no finite value. They keep the rewards that were seen.
    horizons = _solve(matrices["v"] * (1 - 1e-12), np.ones(n_states))
    endless = ~((horizons > 0) & (horizons < LONGEST_HORIZON))
    onward = sparse.diags_array(1.0 * ~endless) @ matrices["v"]
    state_values = _solve(onward, v["value"])

    values = {"v": state_values, "q": q["value"] + matrices["q"] @ state_values if tails["q"].size else q["value"]}
    own = {name: _own_errors(tables[name], tails[name], values[name], state_values) for name in tables}
    unknown = endless | np.isinf(own["v"]) | ~enough["v"]
    state_errors, doubt = _solve(onward, np.where(unknown, 0, own["v"])), _solve(onward, 1.0 * unknown)
    estimates = {}
    for name, matrix in matrices.items():
        # Returns that have all been equal say nothing about how rare another one is.
        known = enough[name] & (own[name] > 0) & (matrix @ doubt < NEGLIGIBLE)
        estimates[name] = Estimate(values[name], np.where(known, own[name] + matrix @ state_errors, np.inf))
    return estimates


def _own_errors(table: Averages, tails: np.ndarray, values: np.ndarray, state_values: np.ndarray) -> np.ndarray:
    """√(Σe² / (1 − Σx²)) over episodes, where x is an episode's share of the entry and e its share of G − V."""
    (xx, xd, dd), (entries, states) = table["moments"], tails[:2].astype(np.int64)
    (pp, pr, px), beyond, shift = tails[3:], state_values[states], values - table["value"]
    from_tails = beyond * (2 * (pr - values[entries] * px) + beyond * pp)
    squares = dd - 2 * shift * xd + shift**2 * xx + np.bincount(entries, from_tails, len(values))
    squares[squares < xx * (1e-24 * values**2 + 1e-12 * shift**2)] = 0  # What rounding leaves of equal returns.
    known = (table["count"] > 1) & (xx < 1 - 1e-9)
    return np.sqrt(np.divide(squares.clip(min=0), 1 - xx, out=np.full(len(xx), np.inf), where=known))


def _solve(matrix: sparse.csr_array, b: np.ndarray) -> np.ndarray:
    """x = b + matrix·x. Only the states at which returns were cut need solving for."""
    if not matrix.nnz:
        return b
    cut = np.unique(matrix.indices)
    system = sparse.csc_array(sparse.eye_array(len(cut)) - matrix[cut][:, cut])
    with warnings.catch_warnings(action="ignore"):  # A singular system gives NaN, which the caller looks for.
        x, failed = (None, True) if len(cut) <= LARGEST_DIRECT_SOLVE else linalg.lgmres(system, b[cut], rtol=1e-12)
        if failed:
            x = linalg.spsolve(system, b[cut])
    return b + matrix[:, cut] @ x
