"""Values and standard errors of a given policy, from its tables of V and Q and their tails."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from sb3_ac_family.tables.averages import Averages, recentred

FEWEST_EPISODES = 14.5
"""A finite error needs more effective episodes than this. It is no whole number, so that rounding never decides."""
TOLERATED_BIAS = 0.5
"""In standard errors: how large a known source of bias may be before the error counts as infinite."""
LONGEST_HORIZON = 1e9
"""A return that needs more cuts than this to end is taken never to end."""
LARGEST_DIRECT_SOLVE = 500
UNSEEN_SPREADS = 3.75
"""An error is at least what one return would add that is this far off, in standard deviations of a typical entry.
With 15 episodes, that is just below the typical entry's own error."""


class Estimate(NamedTuple):
    values: np.ndarray
    standard_errors: np.ndarray


def estimate(v: Averages, q: Averages, widening: dict[str, np.ndarray]) -> dict[str, Estimate]:
    """Solve V = r + PV, and complete Q with that V. `widening` multiplies each entry's own error, or is infinite.

    An entry's error is that of its own episodes, plus P times the errors of the last states. They are added as if they
    all had one sign, because the same episodes are behind them, so with tails a standard error errs on the large side.
    """
    tables, n_states = {"v": v, "q": q}, len(v["value"])
    tails = {name: table.tails.merged() for name, table in tables.items()}
    P = {
        name: sparse.csr_array((sums[2], sums[:2].astype(np.int64)), (len(tables[name]["value"]), n_states))
        for name, sums in tails.items()
    }
    endless = endless_states(P["v"])  # These have no finite value, and keep the rewards that were seen.
    onward = sparse.diags_array(1.0 * ~endless) @ P["v"]
    values = {name: table["value"] for name, table in tables.items()}
    if any(sums.size for sums in tails.values()):
        V = solve_values(onward, v["value"].copy())
        values = {"v": _read_only(V), "q": _read_only(q["value"] + P["q"] @ V)}

    enough = {name: np.isfinite(widening[name]) for name in tables}
    own = {
        name: _own_errors(table, tails[name], values[name], values["v"]) * np.where(enough[name], widening[name], 1)
        for name, table in tables.items()
    }
    n_learned = v.effective_sample_sizes().max()  # At least. Files of the first release do not say.
    sound = {
        name: enough[name]
        & _is_unbiased(table, values[name], own[name], v.censoring.unfair_shares(table["count"], n_learned))
        for name, table in tables.items()
    }
    # A last state without an error of its own may be off by the whole range of the values, and may weigh only little.
    unknown, span = endless | ~sound["v"], np.ptp(np.append(values["v"], 0))
    state_errors = solve_values(onward, np.where(unknown, span, own["v"]))
    doubts = solve_values(onward, np.where(endless & enough["v"], LONGEST_HORIZON, unknown))
    estimates = {}
    for name, table in tables.items():
        # Returns that have all been equal say nothing about how rare another one is.
        known = sound[name] & (own[name] > 0) & (P[name] @ doubts <= TOLERATED_BIAS * np.sqrt(table["moments"][0]))
        errors = np.where(known, own[name] + P[name] @ state_errors, np.inf)
        estimates[name] = Estimate(values[name], _read_only(errors))
    return estimates


def _own_errors(table: Averages, tails: np.ndarray, values: np.ndarray, state_values: np.ndarray) -> np.ndarray:
    """√((Σe² + 2(Σe³/Σe²)²) / (1 − Σx²)), where x is an episode's share of the entry and e its share of G − V.

    Skewed returns, such as rare rewards, mostly show too small a spread. The second term makes up for that, as if two
    more of the rare ones had come. It fades as 1/n beside the first.
    """
    (entries, states), (pp, pr, px, ppp, ppr, ppx, prr, prx, pxx) = tails[:2].astype(np.int64), tails[3:]
    V, beyond, shift = values[entries], state_values[states], values - table["value"]
    # A cut episode has e = (r − Vx) + p·beyond. The table's own sums have the powers of the first part.
    (xx, _, squares), cubes = recentred(table["moments"], shift), recentred(table["cubes"], shift)[3]
    squares += np.bincount(entries, beyond * (2 * (pr - V * px) + beyond * pp), len(values))
    from_tails = 3 * (prr - 2 * V * prx + V**2 * pxx) + beyond * (3 * (ppr - V * ppx) + beyond * ppp)
    cubes += np.bincount(entries, beyond * from_tails, len(values))
    squares[squares <= xx * (1e-24 * values**2 + 1e-12 * shift**2)] = 0  # What rounding leaves of equal returns.
    skew = np.divide(cubes, squares, out=np.zeros(len(xx)), where=squares > 0)
    variances = squares + 2 * np.minimum(skew**2, squares)  # Only rounding can make it larger.
    if table["guarded"] and (varies := (squares > 0) & (xx * FEWEST_EPISODES < 1)).any():
        # Returns that have hardly varied say little about the next. One more may be as far off as those of other
        # entries, or as one that came with a slight weight.
        unseen = UNSEEN_SPREADS * np.sqrt(np.median(squares[varies] / xx[varies]))
        unseen = np.maximum(unseen, np.ptp(table["extremes"], axis=0)) if table.weighted else unseen
        variances = np.maximum(variances, (unseen * xx * varies) ** 2)
    return np.sqrt(np.divide(variances, 1 - xx, out=np.full(len(xx), np.inf), where=(xx > 0) & (xx < 1 - 1e-9)))


def _is_unbiased(table: Averages, values: np.ndarray, errors: np.ndarray, unfair_shares: np.ndarray) -> np.ndarray:
    """Where neither the initial 0, which a constant step size forgets slowly, nor an unfair sample matters."""
    start, bound = table["start_share"], TOLERATED_BIAS * np.nan_to_num(errors, posinf=0) + 1e-12 * np.abs(values)
    has_forgotten = start * np.abs(values) <= (1 - start) * bound
    return has_forgotten & (unfair_shares <= TOLERATED_BIAS * np.sqrt(table["moments"][0]))


def endless_states(P: sparse.csr_array) -> np.ndarray:
    """The groups of states that are cut at each other with no loss of weight, as at γ = 1 if no episode ends."""
    if not P.nnz:
        return np.zeros(P.shape[0], bool)
    P = P.copy()
    P.eliminate_zeros()
    _, groups = csgraph.connected_components(P, connection="strong")
    links = P.tocoo()
    inner = sparse.csr_array((links.data * (groups[links.row] == groups[links.col]), (links.row, links.col)), P.shape)
    horizons = solve_values(inner * (1 - 1e-12), np.ones(len(groups)))
    return np.isin(groups, groups[~((horizons > 0) & (horizons < LONGEST_HORIZON))])


def solve_values(matrix: sparse.csr_array, b: np.ndarray) -> np.ndarray:
    """x = b + matrix·x. Only the states at which returns were cut need solving for."""
    if not (matrix.nnz and b.any()):
        return b
    cut = np.unique(matrix.indices)
    system = sparse.csc_array(sparse.eye_array(len(cut)) - matrix[cut][:, cut])
    with warnings.catch_warnings(action="ignore"):  # A singular system gives NaN, which `endless_states` looks for.
        x, failed = None, True
        if len(cut) > LARGEST_DIRECT_SOLVE:
            x, failed = linalg.lgmres(system, b[cut], rtol=1e-12, maxiter=30)
        if failed:
            x = linalg.spsolve(system, b[cut])
    return b + matrix[:, cut] @ x


def _read_only(array: np.ndarray) -> np.ndarray:
    """Writing to what was computed would change nothing in the tables, so it raises."""
    array.flags.writeable = False
    return array
