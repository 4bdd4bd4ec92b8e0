"""Estimates over several tasks (Agarwal et al., 2021), with intervals from a bootstrap that resamples within each.

A resample is a weight for each run, and every statistic is a function of those weights. So each task weighs the same
however many runs it has, and the scores are sorted only once.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from sb3_ac_family.compare.analysis.statistics import CONFIDENCE, RESAMPLES, Estimate

# The runs that every task needs for an interval.
MIN_RUNS = 3


class Strata:
    """The resamples of one algorithm's runs. Scores list the runs of the first task, then of the second, and so on.

    Attributes:
        weights: A column for each run. The first row is the sample itself, and each row adds up to 1.
    """

    def __init__(self, sizes: Sequence[int], seed: int = 0, resamples: int = RESAMPLES) -> None:
        self.sizes = np.array(sizes)
        self.tasks = np.repeat(np.arange(len(sizes)), sizes)
        rng, resamples = np.random.default_rng(seed), resamples if min(sizes) >= MIN_RUNS else 0
        counts = [np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), resamples)]) / n for n in sizes]
        self.weights = np.hstack(counts) / len(sizes)


def interquartile_mean(scores: ArrayLike, strata: Strata) -> Estimate:
    """For each column of `scores`, the mean without the lowest and the highest quarter of the runs' weight.

    The quarter is rounded down to whole runs, so that equal weights give `scipy.stats.trim_mean`.
    """
    scores = np.asarray(scores, dtype=float)
    cut, by_run = len(scores) // 4 / len(scores), np.ascontiguousarray(strata.weights.T)
    means = []
    for column in scores.T:
        order = np.argsort(column)
        kept = np.diff(by_run[order].cumsum(axis=0).clip(cut, 1 - cut), axis=0, prepend=cut)
        means.append(column[order] @ kept / (1 - 2 * cut))
    return _estimate(np.transpose(means), strata)


def profile(scores: ArrayLike, thresholds: ArrayLike, strata: Strata) -> Estimate:
    """For each threshold, the share of runs that score above it."""
    return _share(strata.weights @ np.greater.outer(scores, thresholds), strata)


def probability_of_improvement(first: ArrayLike, second: ArrayLike, of_first: Strata, of_second: Strata) -> Estimate:
    """The chance that a run of the first algorithm beats one of the second, on a task drawn at random.

    A tie counts half. The two strata need different seeds.
    """
    wins = (np.sign(np.subtract.outer(first, second)) + 1) / 2 * np.equal.outer(of_first.tasks, of_second.tasks)
    rows = min(len(of_first.weights), len(of_second.weights))
    chances = np.sum(of_first.weights[:rows] @ wins * of_second.weights[:rows], axis=1) * len(of_first.sizes)
    return _share(chances, of_first, of_second)


def _share(values: np.ndarray, *strata: Strata) -> Estimate:
    """An interval that reaches at least one run's weight to each side, since equal runs would give it no width."""
    value, low, high = _estimate(values, *strata)
    one_run = max(one.weights[0].max() for one in strata)
    return Estimate(value, np.minimum(low, value - one_run).clip(0, 1), np.maximum(high, value + one_run).clip(0, 1))


def _estimate(values: np.ndarray, *strata: Strata) -> Estimate:
    """The first row of `values`, with an expanded percentile interval from the others.

    Resampling n runs shrinks their variance by (n − 1) / n however many tasks there are, and that variance is itself an
    estimate. Only half of the degrees of freedom are counted, since some tasks add little to it: those in the quarters
    that are dropped, or far from a threshold.
    """
    values = values.round(12)  # Sums of weights are not exact, and a share must not be 1.0000000000000002.
    if len(values) == 1:
        return Estimate(values[0], values[0] * np.nan, values[0] * np.nan)
    n = min(one.sizes.min() for one in strata)
    freedom = min((one.sizes - 1).sum() for one in strata) / 2
    tail = stats.norm.sf(np.sqrt(n / (n - 1)) * stats.t.isf((1 - CONFIDENCE) / 2, freedom))
    return Estimate(values[0], *np.quantile(values[1:], [tail, 1 - tail], axis=0))
