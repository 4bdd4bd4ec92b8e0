"""How often the 95% intervals of `sb3-ac compare` hold the true value, beside SciPy's plain percentile interval."""

import argparse

import numpy as np
from scipy import stats

from sb3_ac_family.compare.analysis.statistics import estimate, interquartile_mean


def distributions(rng):
    return {
        "normal": lambda size: rng.normal(size=size),
        "exponential": lambda size: rng.exponential(size=size),
        "one run in five fails": lambda size: rng.normal(size=size) - 10 * (rng.random(size) < 0.2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trials = parser.parse_args().trials
    print(f"{'scores':<24}{'seeds':>6}{'mean':>8}{'IQM':>8}{'mean, plain percentile':>25}")
    for name, draw in distributions(np.random.default_rng(100)).items():
        population = draw(2_000_000)
        for seeds in (5, 10, 20):
            scores = draw((seeds, trials))
            plain = stats.bootstrap((scores,), np.mean, n_resamples=999, batch=20, method="percentile", rng=0)
            intervals = [
                (population.mean(), *estimate(scores)[1:]),
                (interquartile_mean(population), *estimate(scores, interquartile_mean)[1:]),
                (population.mean(), *plain.confidence_interval),
            ]
            mean, iqm, percentile = (np.mean((low <= truth) & (truth <= high)) for truth, low, high in intervals)
            print(f"{name:<24}{seeds:>6}{mean:>8.1%}{iqm:>8.1%}{percentile:>25.1%}", flush=True)


if __name__ == "__main__":
    main()
