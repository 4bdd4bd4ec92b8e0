"""How often the 95% intervals of the aggregate over tasks hold the true value, beside plain percentile intervals."""

import argparse

import numpy as np
from scipy import stats

from sb3_ac_family.compare.analysis import stratified
from sb3_ac_family.compare.analysis.stratified import Strata

LEAD, THRESHOLD = 0.1, 0.55


def draw(rng, kind, tasks, runs):
    """Scores of the shape (tasks, runs). The tasks' means run from 0.3 to 0.7, with a deviation of 0.15 in each."""
    scores = rng.normal(np.linspace(0.3, 0.7, tasks)[:, None], 0.15, (tasks, runs))
    return scores if kind == "normal" else np.where(rng.random((tasks, runs)) < 0.2, scores - 0.6, scores)


def coverage(kind, tasks, runs, trials, seed, resamples=1_999):
    """The share of trials in which each interval holds. The other algorithm's scores are lower by `LEAD`."""
    rng = np.random.default_rng(seed)
    many, others = draw(rng, kind, tasks, 100_000), draw(rng, kind, tasks, 100_000) - LEAD
    truths = [stats.trim_mean(many.ravel(), 0.25), np.mean(many > THRESHOLD), np.mean(many > others)]
    first, second = (draw(rng, kind, tasks, runs * trials).reshape(tasks * runs, trials) for _ in range(2))
    own, rival = Strata([runs] * tasks, 0, resamples), Strata([runs] * tasks, 1, resamples)
    pairs = zip(first.T, second.T - LEAD, strict=True)
    intervals = [
        stratified.interquartile_mean(first, own),
        stratified.profile(first, THRESHOLD, own),
        np.transpose([stratified.probability_of_improvement(*pair, own, rival) for pair in pairs]),
    ]
    return [np.mean((low <= truth) & (truth <= high)) for truth, (_, low, high) in zip(truths, intervals, strict=True)]


def plain_coverage(kind, tasks, runs, trials, seed):
    """The same for the IQM with SciPy's percentile interval, which resamples each task's runs as rliable does."""
    rng = np.random.default_rng(seed)
    truth = stats.trim_mean(draw(rng, kind, tasks, 100_000).ravel(), 0.25)
    scores = draw(rng, kind, tasks, runs * trials).reshape(tasks, trials, runs)

    def iqm(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    plain = stats.bootstrap(tuple(scores), iqm, n_resamples=499, batch=20, method="percentile", axis=-1, rng=0)
    return np.mean((plain.confidence_interval.low <= truth) & (truth <= plain.confidence_interval.high))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args()
    print(f"{'scores':<24}{'tasks':>6}{'runs':>6}{'IQM':>8}{'profile':>9}{'improvement':>13}{'IQM, plain':>12}")
    for kind in ("normal", "one run in five fails"):
        for tasks, runs in [(2, 3), (2, 5), (5, 3), (5, 5), (5, 10)]:
            case = (kind, tasks, runs, options.trials, options.seed)
            iqm, share, chance = coverage(*case, resamples=stratified.RESAMPLES)
            plain = plain_coverage(*case)
            print(f"{kind:<24}{tasks:>6}{runs:>6}{iqm:>8.1%}{share:>9.1%}{chance:>13.1%}{plain:>12.1%}", flush=True)


if __name__ == "__main__":
    main()
