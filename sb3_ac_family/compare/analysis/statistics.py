"""Estimates over seeds. Scores have one seed along their first axis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95
# With four seeds even the whole range holds the median only 87.5% of the time.
MIN_SEEDS = 5
RESAMPLES = 4_999


class Estimate(NamedTuple):
    """A statistic and its 95% interval, whose ends are NaN with too few seeds."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(scores: ArrayLike, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest quarter of the seeds, rounded down to whole seeds."""
    return stats.trim_mean(scores, 0.25, axis=axis)


def estimate(scores: ArrayLike, statistic: Callable[..., np.ndarray] = np.mean) -> Estimate:
    """`statistic` over seeds, with an expanded percentile bootstrap interval.

    The plain percentile interval is too narrow for few seeds. The expanded one reads the bootstrap distribution at
    wider quantiles, those at which a normal sample would give Student's t interval.
    """
    scores = np.asarray(scores, dtype=float)
    n, value = len(scores), statistic(scores, axis=0)
    if n < MIN_SEEDS:
        return Estimate(value, value * np.nan, value * np.nan)
    tail = stats.norm.sf(np.sqrt(n / (n - 1)) * stats.t.isf((1 - CONFIDENCE) / 2, n - 1))
    interval = stats.bootstrap(
        (scores,),
        statistic,
        n_resamples=RESAMPLES,
        batch=max(1, 2_000_000 // scores.size),
        confidence_level=1 - 2 * tail,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, interval.low, interval.high)


def probability_of_improvement(first: ArrayLike, second: ArrayLike) -> float:
    """The chance that a run of the first algorithm scores above a run of the second. A tie counts half."""
    return float(np.mean(np.sign(np.subtract.outer(first, second))) + 1) / 2


def p_value(first: ArrayLike, second: ArrayLike) -> float:
    """The two-sided Mann-Whitney test that neither algorithm tends to score higher. NaN with too few seeds."""
    n, m = np.size(first), np.size(second)
    if min(n, m) < MIN_SEEDS:
        return np.nan
    # By permutation, which stays exact under ties, as when several runs reach a task's highest return.
    ranks = stats.rankdata(np.concatenate([np.asarray(first), np.asarray(second)]))
    test = stats.permutation_test(
        (ranks[:n], ranks[n:]), lambda own, _, axis: own.sum(axis), vectorized=True, n_resamples=RESAMPLES, rng=0
    )
    return float(test.pvalue)
