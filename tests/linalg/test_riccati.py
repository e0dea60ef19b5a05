"""The Riccati equations, against closed forms and SciPy."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, normal, positive_definite, with_eigenvalues
from tests.linalg.curves import assert_derivatives
from thunks import linalg
from thunks.linalg._stabilizing import System, riccati_by_doubling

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@both
@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.slow)])
def test_a_cross_term_that_cancels_the_cost_leaves_zero(name, dtype, rng):
    """With Q = S R⁻¹ Sᵀ the cost is a square, which the feedback R⁻¹ Sᵀ makes zero."""
    b, s, r = normal(rng, (20, N, M)), normal(rng, (20, N, M)), positive_definite(rng, (M, M))
    gain = np.linalg.solve(r, s.mT)
    a = with_eigenvalues(rng, [-0.9, -0.5, -0.3, -0.1]) + b @ gain
    a, b, q, r, s = (x.astype(dtype) for x in (a, b, s @ gain, r, s))
    assert abs(getattr(linalg, name)(a, b, q, r, s=s)).max() < 1e4 * np.finfo(dtype).eps


@pytest.mark.slow
def test_the_scalar_cross_term_that_cancels_the_cost():
    """Its slope in q is that of the cost of the closed loop a - b s."""
    for name, a, slope in (CONTINUOUS, -1.0, 1 / 2.6), (DISCRETE, 0.5, 1 / 0.96):
        solve = partial(getattr(linalg, name), a, 1, r=1, s=0.3)
        assert_close(np.ravel(jax.jvp(solve, [0.3 * 0.3], [1.0])), [0, slope], 1e-15)


@pytest.mark.slow
@pytest.mark.parametrize("name", [CONTINUOUS, DISCRETE])
def test_single_precision_loses_nothing_to_a_sensitive_closed_loop(name, rng):
    a, b, da = (normal(rng, (120, 6, k), np.float32) for k in (6, 1, 6))
    q, r = np.eye(6, dtype="f"), np.full((1, 1), 1e-3, "f")

    def reference(t):
        systems = zip(a + t * da.astype(float), b.astype(float))
        return np.stack([getattr(sl, name)(a, b, np.eye(6), r.astype(float)) for a, b in systems])

    @jax.jit
    def run(a):
        x, pullback = jax.vjp(lambda a: getattr(linalg, name)(a, b, q, r), a)
        return x, pullback(np.broadcast_to(q, x.shape))[0]

    with jax.enable_x64(False):
        x, gradient = map(np.asarray, run(a))
    for got, expected in zip(x, reference(0), strict=True):
        assert_close(got, expected, 1e-6)
    slopes = (reference(1e-5) - reference(-1e-5)).trace(0, 1, 2) / 2e-5
    assert (abs((gradient * da).sum((1, 2)) - slopes) < 1e-3 * abs(gradient * da).sum((1, 2))).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [CONTINUOUS, DISCRETE])
def test_a_solution_that_only_rounding_to_single_precision_made_is_nan(name, rng):
    turn = np.linalg.qr(normal(rng, (20, N, N)))[0]

    def solve(a, b, q, r):
        turned = turn @ a @ turn.mT, turn @ b, turn @ q @ turn.mT, r
        return getattr(linalg, name)(*(x.astype("f") for x in turned))

    assert np.isnan(solve(*decoupled(2, 0))).all()
    assert np.isnan(solve(*decoupled(0 if name == CONTINUOUS else 1, 0))).all()
    assert np.isfinite(solve(*decoupled(2, 1e-4))).all()


@pytest.mark.slow
def test_second_derivatives_in_single_precision(rng):
    e, s = np.eye(N) + normal(rng, (N, N), complex) / 8, normal(rng, (3, N, M), complex) / 8
    args = *system(rng, complex), e, s

    @jax.jit
    def derivatives(*args):
        gradient = jax.grad(lambda xs: abs(linalg.solve_discrete_are(*xs)).sum())
        return jax.jvp(linalg.solve_discrete_are, args, args), jax.jvp(gradient, [args], [args])

    expected = derivatives(*args)
    with jax.enable_x64(False):
        got = derivatives(*args)
    assert got[0][0].dtype == np.complex64
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), got, expected)


@pytest.mark.slow
def test_a_gradient_that_cancels_to_noise_is_nan(rng):
    """Turning the system must turn the gradient, and changes every rounding error."""
    scales = np.linspace(1, 3, 60)[:, None, None]
    a, b = scales * normal(rng, (60, 10, 10)), normal(rng, (60, 10, 1))
    turn = np.linalg.qr(normal(rng, (10, 10)))[0]

    def cost(a, b):
        return linalg.solve_discrete_are(a, b, np.eye(10), np.eye(1)).trace(0, 1, 2).sum()

    gradient = jax.jit(jax.grad(cost))
    da, turned = gradient(a, b), turn.T @ np.asarray(gradient(turn @ a @ turn.T, turn @ b)) @ turn
    errors = np.abs(da - turned).max((1, 2)) / np.abs(da).max((1, 2))
    assert np.isfinite(errors[:15]).all() and np.nanmax(errors) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", [CONTINUOUS, DISCRETE])
def test_doubling_solves_an_ordinary_system_and_refuses_a_doubtful_one(name, rng):
    marginal, flags = float(name == DISCRETE), {"has_e": False, "has_s": False, "eps": None}

    def by_doubling(*args):
        filled = System(*(x.astype(float) for x in args), None, None).filled()
        return riccati_by_doubling(*filled, discrete=name == DISCRETE, **flags)[0]

    args = system(rng)
    assert_close(by_doubling(*args), getattr(sl, name)(*args), 1e-13)
    for doubtful in decoupled(2, 0), decoupled(marginal, 0), decoupled(marginal, 1, q=0):
        assert np.isnan(by_doubling(*doubtful)).all()
    # Without a cost on the unstable mode, X = 0 there solves the equation but does not stabilize.
    free = decoupled(2, 1, q=0)
    assert np.isnan(by_doubling(*free)).all()
    assert_close(getattr(linalg, name)(*free)[0, 0], 3 if name == DISCRETE else 4)
