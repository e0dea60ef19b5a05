import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg as sl
import scipy.stats

from tests.helpers import assert_close, mostly_slow, normal
from tests.kernels.backends import needs_native
from thunks import linalg
from thunks.linalg._pade import SMALLEST_ADAPTIVE
from thunks.testing import check_rule


@pytest.mark.slow
def test_expm_closed_forms():
    assert_close(linalg.expm(np.float32([[7.8]])), [[2440.602]], 1e-6)
    assert_close(linalg.expm(np.float32([[0, 7.8], [7.8, 0]])).sum(0), [2440.602] * 2, 1e-5)
    assert_close(linalg.expm(1e6 * np.array([[-1, 1], [2, -2]])), [[2 / 3, 1 / 3]] * 2, 1e-9)
    assert_close(linalg.expm(np.diag([-1e20, 1])), np.diag([0, np.e]), 1e-15)
    assert_close(jax.grad(lambda a: linalg.expm(a)[0, 1])(np.zeros((2, 2))), [[0, 1], [0, 0]])


def hard_matrices(rng):
    x = normal(rng, (4, 4))
    yield from (k * x for k in [1e-20, *np.logspace(-4, 2, 19)])
    yield from (k * np.triu(x, 1) + 0.1 * np.diag(x[0]) for k in (1, 1e3))
    yield from (k * (x - x.T) for k in (1e2, 1e4, 1e6))
    yield from (k * np.triu(x, 1) + np.diag([1.0, -1, -30, 2]) for k in (1, 1e4, 1e8))
    yield from (sl.block_diag([[1, k], [1 / k, -1]], x[:2, :2]) for k in (1e4, 1e8))
    yield sl.block_diag([[-49, 24], [-64, 31]], [[101, -100], [100, -99]])


@pytest.mark.slow
@pytest.mark.parametrize("how", mostly_slow(["batched", "padded", "padded and batched"], "batched"))
def test_expm_is_as_accurate_as_scipy(how, rng):
    """Padding makes a matrix large and dense, so that the degree is chosen by its norm."""
    matrices, e = np.stack(list(hard_matrices(rng))), normal(rng, (4, 4))

    padding, fill = (SMALLEST_ADAPTIVE, 1e-100) if "padded" in how else (0, 0)

    def one(a):
        return jax.jvp(lambda a: linalg.expm(jnp.pad(a, (0, padding)) + fill)[:4, :4], (a,), (e,))

    results = jax.vmap(one)(matrices) if "batched" in how else jax.lax.map(one, matrices)
    for a, *ours in zip(matrices, *results):
        with mpmath.workdps(80):
            block = np.array(
                mpmath.expm(mpmath.matrix(np.block([[a, e], [0 * a, a]]).tolist())).tolist(), float
            )
        for got, theirs, exact in zip(
            ours, (sl.expm(a + fill), sl.expm_frechet(a, e)[1]), (block[:4, :4], block[:4, 4:])
        ):
            assert_close(got, exact, max(1e-14, 10 * abs(theirs - exact).max() / abs(exact).max()))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.complex64, np.float64])
def test_expm_at_the_limit_of_each_degree(dtype, rng):
    """The powers of a multiple of the identity grow as fast as its norm allows."""
    eye, e = np.eye(SMALLEST_ADAPTIVE, dtype=dtype), normal(rng, (SMALLEST_ADAPTIVE,) * 2, dtype)
    value_and_vjp = jax.jit(lambda a: (linalg.expm(a), *jax.vjp(linalg.expm, a)[1](e)))
    for k in np.geomspace(0.005, 3.5, 60).tolist():
        tolerance = 4 * np.finfo(dtype).eps * np.exp(k)  # the denominator cancels by eᵏ
        assert_close(value_and_vjp(k * eye + 1e-25), [np.exp(k) * eye, np.exp(k) * e], tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_expm_keeps_small_transition_probabilities(dtype):
    rates = (np.eye(SMALLEST_ADAPTIVE, k=1) - np.eye(SMALLEST_ADAPTIVE)).astype(dtype)
    for t in 0.004, 0.1:
        expected = scipy.stats.poisson(t).pmf(range(11))
        np.testing.assert_allclose(
            linalg.expm(t * rates)[0, :11], expected, 1e3 * np.finfo(dtype).eps
        )


@pytest.mark.slow
def test_expm_with_many_squarings(rng):
    x = normal(rng, (3, 3))
    check_rule(linalg.expm, 20 * (x - x.T) + x, modes="rev")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_expm_is_nan_rather_than_wrong_at_a_huge_norm(dtype):
    both = jax.jit(lambda a: jax.jvp(linalg.expm, (a,), (np.eye(2, dtype=dtype),)))
    for k in 2.0 ** np.arange(6, 100):
        turn = [[np.cos(k), np.sin(k)], [-np.sin(k), np.cos(k)]]
        for a, expected in ([[-1, 1], [3, -3]], [[0.75, 0.25]] * 2), ([[0, 1], [-1, 0]], turn):
            for y in both(np.array(k * np.array(a), dtype)):
                if k < 1e5 or not np.isnan(y).all():
                    assert_close(y, expected, min(10 * k * np.finfo(dtype).eps, 0.05))
        assert_close(both(np.array([[-k, k], [0, 0]], dtype))[0], [[0, 1], [0, 1]], 1e-5)
        assert k < 1000 or not np.any(both(np.array([[-2 * k, k], [k, -2 * k]], dtype)))


@pytest.mark.slow
def test_far_from_normal_it_is_right_or_nan(rng):
    turn = np.linalg.qr(normal(rng, (2, 2)))[0]
    t = np.array([[[-1, b], [0, -1]] for b in (1e2, 1e7, 1e8)])
    y, pullback = jax.vjp(linalg.expm, turn @ t @ turn.T)
    assert_close(y[0], turn @ [[1, 1e2], [0, 1]] @ turn.T / np.e, 1e-9)
    (da,) = pullback(np.ones_like(t))
    assert np.isfinite(da[0]).all() and np.isnan(y[1:]).all() and np.isnan(da[1:]).all()


def turned_jordan_blocks(rng, sizes, dtype):
    """Matrices -I + N in a random basis, a direction, and the exact value and derivative."""
    turn = np.linalg.qr(normal(rng, (len(sizes), 2, 2)))[0]
    a = (turn @ (sizes[:, None, None] * np.eye(2, k=1) - np.eye(2)) @ turn.mT).astype(dtype)
    e = normal(rng, (2, 2), dtype)

    def exact(a):
        """A traceless N has N² = -det(N) I."""
        mean = (a[0, 0] + a[1, 1]) / 2
        n = a - mean * mpmath.eye(2)
        root = mpmath.sqrt(n[0, 0] ** 2 + n[0, 1] * n[1, 0])
        return mpmath.exp(mean) * (mpmath.cosh(root) * mpmath.eye(2) + mpmath.sinc(1j * root) * n)

    def with_slope(a):
        y, h = exact(a), mpmath.mpf(10) ** -50
        return y.tolist(), ((exact(a + h * mpmath.matrix(e.tolist())) - y) / h).tolist()

    with mpmath.workdps(90):
        results = [with_slope(mpmath.matrix(x.tolist())) for x in a]
    return a, e, np.array(results, complex).real.swapaxes(0, 1)


def relative_errors(got, exact):
    return abs(np.array(got) - exact).max((-2, -1)) / abs(exact).max((-2, -1))


@pytest.mark.slow
@pytest.mark.parametrize("how", [jax.vmap, lambda f: lambda a: jax.lax.map(f, a)])
@pytest.mark.parametrize(("dtype", "digits", "most"), [(float, 8, 3e-3), (np.float32, 4, 0.05)])
def test_no_wrong_result_passes_the_check_by_chance(dtype, digits, most, how, rng):
    a, e, exact = turned_jordan_blocks(rng, np.logspace(digits / 4, digits, 1000), dtype)
    errors = relative_errors(how(lambda a: jax.jvp(linalg.expm, (a,), (e,)))(a), exact)
    assert np.isfinite(errors[:, :250]).all() and np.nanmax(errors) < most


@needs_native
def test_single_precision_is_right_far_from_normal(rng):
    a, e, exact = turned_jordan_blocks(rng, np.geomspace(1e2, 1e4, 20), np.float32)
    got = jax.jvp(linalg.expm, (a,), (np.broadcast_to(e, a.shape),))
    assert relative_errors(got, exact).max() < 1e-3
