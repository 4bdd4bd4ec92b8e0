"""The statistics of observations and of rewards, on data whose right summary is known."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ac_family.maths.robust import is_new_level, is_off_centre, recurred, reward_bounds, with_extremes
from sb3_ac_family.nets.columns import Columns
from sb3_ac_family.nets.units import BOUND, Standardize

either_library = pytest.mark.parametrize("own", [np.asarray, th.as_tensor], ids=["numpy", "torch"])


def fitted(batches, own=np.asarray, scaler=None):
    for batch in batches:
        scaler = scaler or Standardize(batch.shape[1:], wide=batch.dtype == np.float64)
        scaler.observe(own(batch))
    return scaler


def outputs(scaler, x):
    (columns := Columns(x.shape[1])).add(None, 0, spaces.Box(0, 1, x.shape[1:]), scaler)
    y = columns(x)
    np.testing.assert_allclose(scaler(th.as_tensor(x)), y, rtol=1e-5, atol=1e-6)
    assert y.dtype == np.float32
    return y


def normal(n_batches, centre=0.0, std=1.0, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(centre, std, (n_batches, 200, 1)).astype(dtype)


def assert_standard(scaler, batches):
    y = outputs(scaler, np.concatenate(batches))
    np.testing.assert_allclose([y.mean(), y.std()], [0, 1], atol=0.15)


@either_library
def test_clean_batches_give_the_statistics_of_them_all(own):
    rng = np.random.default_rng(0)
    batches = [rng.normal([1e3 * n, 0, 7.1], [1e2, 1e-6 * (n + 1), 0], (200, 3)).astype(np.float32) for n in range(4)]
    scaler = fitted(batches, own)
    y = outputs(scaler, np.concatenate(batches))
    np.testing.assert_allclose([y.mean(0), y.std(0)], [[0, 0, 0], [1, 1, 0]], atol=0.05)
    assert outputs(scaler, np.float32([[1e19, -1e9, 0]])).tolist() == [[BOUND, -BOUND, 0]]
    assert (np.diff(outputs(scaler, np.float32([[1e4, 0, 0], [1e5, 0, 0], [1e6, 0, 0]]))[:, 0]) > 1).all()


@either_library
@pytest.mark.parametrize("dirty", [np.s_[0, 7], np.s_[:, ::10], np.s_[1], np.s_[6:9]], ids=str)
def test_outliers_and_a_sensor_that_sticks_leave_no_trace(own, dirty):
    batches = normal(12)
    batches[dirty] = -9999
    assert_standard(fitted(batches, own), normal(4, seed=1))


@either_library
@pytest.mark.parametrize(("centre", "std", "n_batches"), [(100, 1, 6), (-8000, 500, 6), (0, 1e-3, 24)])
def test_the_statistics_start_again_when_the_task_changes(own, centre, std, n_batches):
    scaler = fitted([*normal(30), *normal(n_batches, centre, std)], own)
    assert_standard(scaler, normal(4, centre, std, seed=1))


def test_an_input_that_is_held_still_for_some_batches_keeps_its_scale():
    scaler = fitted([*normal(30), *normal(10, std=1e-4)])
    assert scaler.inverse_std.item() == pytest.approx((30 / 40) ** -0.5, rel=0.05)


def test_a_level_that_changes_with_each_batch_is_no_change_of_task():
    levels = np.random.default_rng(1).uniform(-1, 1, (40, 1, 1))
    batches = np.float32(levels + normal(40, std=1e-3))
    assert_standard(fitted(batches), batches)


def test_a_rare_input_still_counts():
    batches = np.float32(np.random.default_rng(0).random((20, 200, 1)) < 0.003)
    off, on = outputs(fitted(batches), np.float32([[0], [1]])).ravel()
    assert off == 0
    assert 4 < on < BOUND


@either_library
@pytest.mark.parametrize("centre", [5.4e6, 1.7e9 + 50])
def test_float64_is_centred_before_the_cast(own, centre):
    batches = normal(3, centre, 0.01, dtype=np.float64)
    assert_standard(fitted(batches, own), batches)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_statistics_of_format_2_compute_as_they_did(dtype):
    mean, inverse_std, scaler = np.float32([5.4e6]), np.float32([0.7]), Standardize((1,), wide=dtype == np.float64)
    scaler.load_state_dict(
        {"mean": th.tensor(mean), "inverse_std": th.tensor(inverse_std), "n_batches": th.tensor(9.0)}
    )
    x = normal(1, 5.4e6, 10, dtype=dtype)[0]
    np.testing.assert_array_equal(outputs(scaler, x), ((np.float32(x) - mean) * inverse_std).clip(-10, 10))


@either_library
def test_a_huge_reward_counts_in_full_once_it_recurs(own):
    extremes, lowest = with_extremes((), own([0.0, 1.0] * 8)), []
    for _ in range(3):
        extremes = with_extremes(extremes, own([1.0, -1e6]))
        lowest.append(max(reward_bounds(extremes)[0], -1e6))
    assert lowest == [-10, -10, -1e6]


def test_a_reward_counts_once_however_often_the_buffer_is_read():
    rewards, extremes = np.array([0.0, 1.0] * 8 + [-1e6]), ()
    for _ in range(5):
        extremes = with_extremes(recurred(extremes), rewards)
    assert reward_bounds(extremes) == (-10, 11)


def test_the_first_reward_after_zeros_is_not_clipped():
    assert reward_bounds(with_extremes((), np.array([0.0] * 20 + [1e6]))) == (-math.inf, math.inf)


def test_values_start_at_zero_unless_that_is_too_low_or_far_too_high():
    varied, equal = np.array([-1.0, 1.0] * 20), np.full(40, 0.1)
    assert [is_off_centre(varied + mean) for mean in (-100, -3, 0, 3)] == [True, False, False, True]
    assert [is_off_centre(equal * sign) for sign in (-1, 0, 1)] == [False, False, True]


def test_a_new_level_is_one_of_nearly_all_rewards():
    rewards = np.array([0.0, 1.0] * 20)
    extremes = with_extremes((), rewards)
    assert [is_new_level(extremes, rewards + change) for change in (-100, 0, 0.5, 100)] == [True, False, False, True]
