import numpy as np
import pytest

from sb3_ac_family.compare.analysis.statistics import estimate, interquartile_mean, p_value, probability_of_improvement


def test_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([-1000, 0, 1, 2, 3, 6, 7, 1000]) == 3


def test_too_few_seeds_give_a_value_but_no_interval_and_no_test():
    value, low, high = estimate([1, 2, 3, 6])
    assert value == 3
    assert np.isnan([low, high, p_value([1, 2, 3, 4], [5, 6, 7, 8, 9])]).all()


def test_equal_scores_give_an_interval_of_no_width():
    assert estimate([500] * 5) == (500, 500, 500)


# The docs' figures, from benchmarks/compare_intervals.py on other samples. The standard error here is about 0.01.
@pytest.mark.parametrize(
    ("distribution", "truth", "statistic", "seeds", "documented"),
    [
        ("normal", 0, np.mean, 5, 0.92),
        ("normal", 0, np.mean, 10, 0.95),
        ("normal", 0, interquartile_mean, 5, 0.94),
        ("exponential", 1, np.mean, 5, 0.88),
    ],
)
def test_intervals_cover_as_often_as_documented(distribution, truth, statistic, seeds, documented):
    _, low, high = estimate(getattr(np.random.default_rng(0), distribution)(size=(seeds, 1000)), statistic)
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(documented, abs=0.03)


def test_probability_of_improvement_counts_ties_half():
    assert probability_of_improvement([1, 3], [1, 2]) == (0.5 + 0 + 1 + 1) / 4


def test_p_value_is_exact_with_and_without_ties():
    assert p_value([6, 7, 8, 9, 10], [1, 2, 3, 4, 5]) == pytest.approx(2 / 252)
    assert p_value([500] * 5, [500, 500, 1, 2, 3]) == pytest.approx(2 * 21 / 252)
    assert p_value([500] * 5, [500] * 5) == 1
