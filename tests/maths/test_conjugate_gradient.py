import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_ac_family.maths.conjugate_gradient import conjugate_gradient


def system(seed, size=8):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(size, size))
    return factor @ factor.T + 0.1 * np.eye(size), rng.normal(size=size)


@given(st.integers(0, 1000))
def test_agrees_with_a_direct_solve(seed):
    matrix, b = system(seed)
    solution = conjugate_gradient(matrix.dot, b, 30, tolerance=1e-12)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, b), atol=1e-8)


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e6])
def test_the_direction_does_not_depend_on_the_size_of_b(scale):
    matrix, b = system(0)
    solution = conjugate_gradient(matrix.dot, b * scale, 4)
    np.testing.assert_allclose(solution / scale, conjugate_gradient(matrix.dot, b, 4))


def test_an_exact_preconditioner_needs_one_step():
    matrix, b = system(1)
    solution = conjugate_gradient(matrix.dot, b, 1, np.linalg.inv(matrix).dot)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, b))


def test_no_gradient_or_no_curvature_gives_no_step():
    matrix, b = system(2)
    assert not conjugate_gradient(matrix.dot, np.zeros(8), 5).any()
    assert not conjugate_gradient(np.zeros_like, b, 5).any()


def test_a_singular_system_gets_its_shortest_solution():
    matrix = np.diag([2.0, 1.0, 0.0])
    np.testing.assert_allclose(conjugate_gradient(matrix.dot, np.array([2.0, 3.0, 0.0]), 10), [1, 3, 0])


@pytest.mark.parametrize("preconditioned", [False, True])
def test_tensors_give_what_arrays_do(preconditioned):
    def solve(matrix, b):
        return conjugate_gradient(
            lambda v: matrix @ v, b, 4, (lambda v: v / matrix.diagonal()) if preconditioned else None
        )

    solution = solve(*map(th.tensor, system(3)))
    assert isinstance(solution, th.Tensor)
    np.testing.assert_allclose(solution, solve(*system(3)))


def test_slack_ends_it_early_within_the_error_that_it_promises():
    curvatures, b, products = np.linspace(0.1, 2, 50), np.ones(50), []
    x = conjugate_gradient(lambda v: products.append(v) or curvatures * v, b, 50, slack=0.1 * 0.1)
    assert len(products) < 10
    assert np.linalg.norm(x - b / curvatures) <= 0.1 * np.linalg.norm(x)
