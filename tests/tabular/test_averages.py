"""The batched update against the textbook's loop and the direct formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_ac_family.experience.episodes import Visits
from sb3_ac_family.tables.averages import Averages
from tests.mdp.random_mdps import seeds

STEP_SIZES = [lambda n: 1 / n, lambda n: n**-0.7, lambda n: 0 * n + 0.3, lambda n: 0 * n + 1.0]


def averaged(seed, step_size, weighted, log_scale=0.0):
    """Feeds 20 episodes of three returns to a table of two entries, in three batches."""
    rng = np.random.default_rng(seed)
    entries, returns, episodes = rng.integers(2, size=60), rng.normal(5, 1, 60), np.arange(60) // 3
    weights = rng.choice([0, 0.3, 1, 4], 60) if weighted else np.ones(60)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + log_scale if weighted else None
    table = Averages(2, weighted, with_errors=True)
    for batch in np.split(np.arange(60), [3, 33]):
        batch = batch[np.argsort(entries[batch], kind="stable")]
        table.move_toward(Visits(batch, entries[batch], episodes[batch]), returns, step_size, log_weights)
    used = (entries == 0) & (weights > 0)
    return table, returns[used], weights[used], episodes[used]


@given(seeds, st.sampled_from(STEP_SIZES), st.booleans())
def test_a_batch_equals_one_return_at_a_time(seed, step_size, weighted):
    table, returns, weights, _ = averaged(seed, step_size, weighted)
    value, mass = 0.0, 0.0 if weighted else 1.0
    for n, (target, weight) in enumerate(zip(returns, weights, strict=True), start=1):
        mass += step_size(n) * (weight - mass)
        value += step_size(n) * weight / mass * (target - value)
    assert table["value"][0] == pytest.approx(value)
    assert table["count"][0] == len(returns)
    start_share = 0 if weighted else np.prod(1 - step_size(np.arange(1, len(returns) + 1)))
    assert table["start_share"][0] == pytest.approx(start_share)


@given(seeds, st.booleans(), st.sampled_from([0, -5000, 5000]))
def test_moments_and_sample_sizes_are_over_episodes_at_any_scale_of_weights(seed, weighted, log_scale):
    table, returns, weights, episodes = averaged(seed, STEP_SIZES[0], weighted, log_scale)
    mean = np.average(returns, weights=weights)
    shares = np.bincount(episodes, weights) / weights.sum()
    deviations = np.bincount(episodes, weights * (returns - mean)) / weights.sum()
    assert table["value"][0] == pytest.approx(mean)
    for name, degree in ("moments", 2), ("cubes", 3):
        sums = [shares ** (degree - k) @ deviations**k for k in range(degree + 1)]
        assert table[name][:, 0] == pytest.approx(sums)
    assert table.effective_sample_sizes()[0] == pytest.approx(1 / (shares @ shares))
    if log_scale == 0:
        assert table.cumulative_weights()[0] == pytest.approx(weights.sum())
