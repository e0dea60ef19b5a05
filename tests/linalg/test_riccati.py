"""The Riccati equations, against closed forms and SciPy."""

import jax
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, normal, positive_definite, with_eigenvalues
from tests.linalg.curves import assert_derivatives
from thunks import linalg

CONTINUOUS, DISCRETE = "solve_continuous_are", "solve_discrete_are"
both = pytest.mark.parametrize("name", [CONTINUOUS, pytest.param(DISCRETE, marks=pytest.mark.slow)])
N, M = 4, 2


def system(rng, dtype=float):
    """Unstable without feedback."""
    a, b = with_eigenvalues(rng, [-0.5, 0.3, 1.2, 2], dtype), normal(rng, (N, M), dtype)
    return a, b, positive_definite(rng, (N, N), dtype), positive_definite(rng, (M, M), dtype)


def decoupled(a, b, q=1.0):
    """One mode with these coefficients, beside stable ones."""
    inputs = np.zeros((N, M))
    inputs[0, 0], inputs[1:, 1] = b, 1
    return np.diag([a, -0.5, -0.3, -0.1]), inputs, np.diag([q, 1, 1, 1]), np.eye(M)


@both
def test_unstable_systems_in_any_units(name, rng):
    a, b, q, r = system(rng)
    expected = getattr(sl, name)(a, b, q, r)
    assert_close(getattr(linalg, name)(a, b, q, r), expected)
    d = np.array([[1e-8, 1, 1e3, 1e9]])
    x = getattr(linalg, name)(a * d / d.T, b / d.T * 1e5, q * d * d.T, r * 1e10)
    assert_close(x / d / d.T, expected)


@both
@pytest.mark.parametrize("b", [1, 1e-4, 1e-8])
def test_a_barely_stabilizable_mode_has_its_closed_form(name, b):
    """For a = 2, the roots of 4x - b²x² + 1, and of b²x² - (3 + b²) x - 1."""
    linear = 4 if name == CONTINUOUS else 3 + b**2
    expected = (linear + np.sqrt(linear**2 + 4 * b**2)) / (2 * b**2)
    assert_close(getattr(linalg, name)(*decoupled(2, b))[0, 0], expected, 1e-12)


@both
def test_without_a_stabilizing_solution_it_is_nan(name, rng):
    marginal, turn = 0 if name == CONTINUOUS else 1, np.linalg.qr(normal(rng, (N, N)))[0]
    solve = getattr(linalg, name)
    for a, b, q, r in decoupled(2, 0), decoupled(marginal, 0):
        assert np.isnan(solve(a, b, q, r)).all()
        assert np.isnan(solve(turn @ a @ turn.T, turn @ b, turn @ q @ turn.T, r)).all()
    # Not turned, since rounding could give this mode a cost, and with it a solution.
    assert np.isnan(solve(*decoupled(marginal, 1, q=0))).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [CONTINUOUS, DISCRETE])
def test_two_derivatives_with_a_descriptor_and_a_cross_term(name, rng):
    def reference(args):
        a, b, q, r, e, s = args
        return getattr(sl, name)(a, b, (q + adjoint(q)) / 2, (r + adjoint(r)) / 2, e, s)

    e, s = np.eye(N) + normal(rng, (N, N), complex) / 8, normal(rng, (N, M), complex) / 8
    args = *system(rng, complex), e, s
    assert_derivatives(lambda args: getattr(linalg, name)(*args), reference, args, rng, step=1e-3)


@pytest.mark.slow
def test_a_deadbeat_system_with_free_inputs():
    a, b, q = np.eye(N, k=1), np.eye(N)[:, -M:], np.eye(N)
    assert_close(linalg.solve_discrete_are(a, b, q, np.zeros((M, M))), np.diag([1, 2, 3, 1]))


@pytest.mark.slow
def test_one_failure_spares_the_rest_of_its_batch():
    batch = jax.tree.map(lambda *xs: np.stack(xs), decoupled(2, 0), decoupled(2, 1))
    da = jax.grad(lambda *args: linalg.solve_continuous_are(*args)[:, 0, 0].sum())(*batch)
    assert np.isnan(da[0]).all()
    assert_close(da[1, 0, 0], 1 + 2 / np.sqrt(5))  # x = a + √(a² + 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [CONTINUOUS, DISCRETE])
def test_a_large_system(name, rng):
    """From 4096 entries, XLA's `max` may skip NaN, which marks what is still unsolved."""
    args = normal(rng, (80, 80)) / 8, normal(rng, (80, 40)) / 6, np.eye(80), np.eye(40)
    assert_close(getattr(linalg, name)(*args), getattr(sl, name)(*args))
