import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_ac_family.maths.returns import discounted_sum, generalized_advantages, standardize, td_errors


@given(st.integers(1, 70), st.integers(0, 1000))
def test_discounted_sum_solves_its_recursion(length, seed):
    terms, discounts = np.random.default_rng(seed).random((2, length, 3))
    sums = discounted_sum(terms, discounts)
    np.testing.assert_allclose(sums[:-1], terms[:-1] + discounts[:-1] * sums[1:])
    np.testing.assert_allclose(sums[-1], terms[-1])


def test_lambda_runs_from_the_td_error_to_the_return():
    rewards, values, next_values = np.array([[1.0, 2, 4, 8], [3, 5, 7, 9], [5, 7, 100, 10]])
    dones = np.array([False, False, True, False])
    errors = td_errors(rewards, values, next_values, dones, 0.5)
    assert errors.tolist() == [0.5, 0.5, -3, 4]
    assert generalized_advantages(errors, dones, 0.5, 0).tolist() == errors.tolist()
    assert (generalized_advantages(errors, dones, 0.5, 1) + values).tolist() == [3, 4, 4, 13]
    assert generalized_advantages(errors, dones, 0.5, 0.5).tolist() == [0.4375, -0.25, -3, 4]


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_standardize_ignores_scale(scale):
    np.testing.assert_allclose(standardize(np.array([1.0, 3.0]) * scale), [-1, 1])
    assert not standardize(np.full(7, 0.1) * scale).any()
    assert standardize(np.array([-scale])) == -1


@pytest.mark.parametrize("values", [[1.0, 3.0, 8.0], [0.1] * 7, [-4.0]])
def test_standardize_keeps_a_tensor_a_tensor(values):
    assert standardize(th.tensor(values)).tolist() == pytest.approx(standardize(np.array(values)))
    assert isinstance(standardize(th.tensor(values)), th.Tensor)
