"""Cholesky, LU and least squares: large, singular and rank-deficient input."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl

import thunks
from tests.catalog import arguments, function
from tests.catalog.factorizations import OPS as FAMILY
from tests.helpers import (
    adjoint,
    assert_close,
    normal,
    positive_definite,
    with_spectrum,
)
from tests.kernels.backends import needs_native
from thunks import linalg


@pytest.mark.slow
def test_blocked_sweeps_against_closed_forms(rng):
    n = 515
    a, dl, da = positive_definite(rng, (n, n), complex), *normal(rng, (2, n, n), complex)
    l, z = sl.cholesky(a, lower=True), sl.inv(a)
    assert_close(linalg.cholesky(a + da - adjoint(da)), l)
    value, pullback = jax.vjp(linalg.inv_pd, a)
    assert_close(value, z)
    assert_close(pullback(dl)[0], -z.T @ (dl + adjoint(dl)) / 2 @ z.T)
    w = sl.inv(l)
    phi = w @ (da + adjoint(da)) / 2 @ adjoint(w)
    tangent = l @ (np.tril(phi) - np.diag(phi.diagonal()) / 2)
    assert_close(jax.jvp(linalg.cholesky, (a,), (da,))[1], tangent)
    (cotangent,) = jax.vjp(linalg.cholesky, a)[1](dl)
    assert_close((cotangent * da).sum().real, (dl * tangent).sum().real)


@pytest.mark.slow
def test_second_derivatives_through_the_diagonal_of_a_large_inverse(rng):
    """The cotangent is diagonal, but its change is not."""
    a, v = positive_definite(rng, (2, 104, 104), complex)
    d, z = np.diag(normal(rng, 104)), sl.inv(a)

    def gradient(a, weights):
        return jax.grad(lambda a: (weights * linalg.inv_pd(a)).sum().real)(a).conj()

    @jax.jit
    def derivatives(a, d):
        return *jax.jvp(gradient, (a, d), (v, v.conj())), *jax.vjp(gradient, a, d)[1](v.conj())

    first, change, da, dd = derivatives(a, d + 0j)
    curvature = z @ v @ z @ d @ z + z @ d @ z @ v @ z
    assert_close(first, -z @ d @ z)
    assert_close(change, curvature - z @ v @ z)
    assert_close(da, curvature.conj())
    assert_close(dd, -z @ v @ z)
    assert_close(jax.jvp(linalg.inv_pd, (a,), (v,))[1], -z @ v @ z)


@pytest.mark.slow
def test_an_ill_conditioned_inverse_is_as_accurate_as_lapack(rng):
    w = np.logspace(0, -10, 600)
    a, inverse = (with_spectrum(np.random.default_rng(1), x) for x in (w, 1 / w))
    lapack = abs(sl.cho_solve(sl.cho_factor(a), np.eye(600)) - inverse).max()
    assert abs(jax.grad(linalg.logdet_pd)(a) - inverse).max() < 4 * lapack


@pytest.mark.parametrize("batch", [lambda f: f, lambda f: jax.vmap(f, (0, None, None))])
def test_a_shared_covariance_makes_no_batch_of_matrices(batch, rng):
    x, cov = normal(rng, (7, 6)), positive_definite(rng, (6, 6))
    gradient = jax.jit(jax.grad(lambda cov: batch(linalg.gaussian_logpdf)(x, 0.0, cov).sum()))
    z = sl.inv(cov)
    assert_close(gradient(cov), (z @ x.T @ x @ z - 7 * z) / 2)
    assert "7,6,6]" not in str(jax.make_jaxpr(gradient)(cov))


@needs_native
@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("solve", ["getrf", "getrs", "getrs"]),
        ("solve_pd", ["potrf", "potrs", "potrs"]),
        ("logdet_pd", ["potrf", "potri"]),
        ("gaussian_logpdf", ["potrf", "potri", "trsm", "trsm"]),
        ("slogdet", ["getrf", "getri"]),
        ("cholesky", ["potrf", "potrf_pullback"]),
    ],
)
def test_all_cotangents_share_one_factorization_and_one_adjoint_solve(name, calls, rng):
    def run(*args):
        y, pullback = jax.vjp(getattr(linalg, name), *args)
        return y, pullback(y)

    compiled = jax.jit(run).lower(*arguments(name, rng, n=100)).compile()
    assert sorted(re.findall(r'custom_call_target="thunks_(\w+)"', compiled.as_text())) == calls
    if name in ("logdet_pd", "gaussian_logpdf", "slogdet"):  # the gradient's memory is enough
        assert compiled.memory_analysis().temp_size_in_bytes < 8 * 100**2


@pytest.mark.parametrize(
    "name",
    [name for name in FAMILY if name.islower()],
)
def test_explain_names_the_op_and_its_arguments(name, rng):
    f, args = getattr(linalg, name), arguments(name, rng)
    if name == "solve_banded":
        f = functools.partial(f, (1, len(args[0]) - 2))
    (rule,) = thunks.explain(f, *args, argnums=range(len(args))).rules
    assert rule.name == name
    assert list(rule.cotangents) == list(inspect.signature(f).parameters)[: len(args)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n"), [(name, 20) for name in FAMILY] + [("LU", 3), ("det", 3)])
def test_strict_dtype_promotion(name, n, rng):
    def f(*args):
        return sum(y.real.sum() for y in jax.tree.leaves(function(name)(*args)))

    args = arguments(name, rng, np.complex64, n=n, k=n - 1)
    with jax.numpy_dtype_promotion("strict"):
        hessian = jax.jit(lambda *xs: jax.jvp(jax.grad(f), xs, xs)[1]).lower(*args)
    assert hessian.out_info.dtype == np.complex64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["least_squares", "pinv"])
@pytest.mark.parametrize("k", [3, 18])
def test_an_infinite_entry_gives_nan(name, k, rng):
    a, *rest = arguments(name, rng, n=21, k=k)
    a[1, 2] = np.inf
    assert np.isnan(function(name)(a, *rest)).all()


@pytest.mark.slow
def test_slogdet_of_singular_and_huge_matrices():
    a = np.stack([np.diag([1.0, 0, 2, 3, 4]), -1e300 * np.eye(5)])
    sign, logarithm = linalg.slogdet(a, method="QR")
    np.testing.assert_allclose([sign, logarithm], [[0, -1], [-np.inf, 1500 * np.log(10)]])


@pytest.mark.slow
def test_options_of_pinv(rng):
    a = np.stack([np.diag([1, 0.5, 0.25])] * 2)
    assert_close(linalg.pinv(a, np.array([0.5, 0.3])), [np.diag([1, 0, 0]), np.diag([1, 2, 0])])
    h = with_spectrum(rng, [2, -1, 0], complex)
    skew = np.tri(3) - np.tri(3).T
    assert_close(linalg.pinv(h + skew, hermitian=True, rcond=1e-9), sl.pinvh(h, rtol=1e-9))


def test_many_rows_drop_no_real_column():
    for top in 100, 1e9:
        a = np.stack([np.ones(100_000), np.linspace(0, top, 100_000)], 1).astype("f")
        x = np.array([5, 200 / top], "f")
        np.testing.assert_allclose(linalg.least_squares(a, a @ x), x, 1e-4)
    same = np.ones_like(a)  # here the factorization's own error is many eps
    assert_close(linalg.least_squares(same, 4 * same[:, 0]), [2, 2], 1e-3)


@pytest.mark.parametrize(
    ("m", "n"), [(6, 5), *(pytest.param(*s, marks=pytest.mark.slow) for s in [(3, 3), (30, 200)])]
)
def test_pinv_drops_rounding_errors_and_nothing_else(m, n, rng):
    k, rank = min(m, n), min(m, n) * 2 // 3
    u, v = (np.linalg.qr(normal(rng, (size, k)))[0] for size in (m, n))
    full, units = u @ v.T, np.logspace(0, 12, k)
    graded = full * units if m >= n else units[:, None] * full
    low = normal(rng, (m, rank), np.float32) @ normal(rng, (rank, n), np.float32)
    holed = full * (np.arange(m) != 1)[:, None] * (np.arange(n) != 2)
    values = np.logspace(0, -5, k)
    cases = [
        (low, sl.pinv(low.astype(float), rtol=1e-5)),
        (np.ones((m, n)), np.ones((n, m)) / m / n),
        (holed, sl.pinv(holed, rtol=1e-9)),
        (np.zeros((m, n)), np.zeros((n, m))),
        (u * values @ v.T, v / values @ u.T),
        (np.eye(m, n) * np.logspace(0, -20, n), np.eye(n, m) / np.logspace(0, -20, n)[:, None]),
    ]
    batch = np.stack([*(a for a, _ in cases), graded]).astype("f")
    *got, inverse = np.asarray(linalg.pinv(batch))
    for x, (_, expected) in zip(got, cases, strict=True):
        assert_close(x, expected, 2e-2)
    assert_close(inverse * units[:, None] if m >= n else inverse * units, full.T, 1e-5)


@pytest.mark.slow
def test_the_gradient_of_least_squares_in_graded_units(rng):
    a, b, units = normal(rng, (50, 3)), normal(rng, 50), np.array([1, 1e4, 1e8])
    x, w = sl.lstsq(a, b)[0], sl.solve(a.T @ a, np.ones(3))
    expected = np.outer(b - a @ x, w) - np.outer(a @ w, x)
    a, b, units = (y.astype("f") for y in (a, b, units))
    gradient = jax.grad(lambda a: linalg.least_squares(a * units[None], b) @ units)(a)
    assert_close(gradient, expected, 1e-4)


def test_least_squares_with_tied_singular_values():
    gradient = jax.grad(lambda a: linalg.least_squares(a, jnp.array([1.0, 2, 3])).sum())
    assert_close(jax.jit(gradient)(np.eye(3, 2)), [[-1, -2], [-1, -2], [3, 3]])


def assert_derivatives(f, t):
    """The gradient of a sum of `f`, and the derivative of that, against central differences."""
    first = jax.value_and_grad(lambda t: jnp.sin(f(t)).real.sum())
    both = jax.jit(lambda t: jax.jvp(first, (t,), (1.0,)))
    (_, gradient), (slope, curvature) = both(t)
    above, below = (np.array(both(t + h)[0]) for h in (1e-6, -1e-6))
    assert_close(slope, gradient)
    np.testing.assert_allclose([gradient, curvature], (above - below) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize(("m", "rank", "n"), [(3, 2, 4), (20, 18, 18), (19, 5, 22)])
@pytest.mark.slow
def test_least_squares_at_fixed_rank(m, rank, n, rng):
    left, right, b, dleft, dright = (
        normal(rng, shape, complex) for shape in [(m, rank), (rank, n), (m,), (m, rank), (rank, n)]
    )

    def f(t):
        return linalg.least_squares(
            (left + t * dleft) @ (right + t * dright), (1 + t) * b, rcond=1e-10
        )

    assert_close(f(0.0), sl.lstsq(left @ right, b, cond=1e-10)[0])
    assert_derivatives(f, 0.01)


@pytest.mark.slow
def test_least_squares_by_panels(rng):
    a, da = normal(rng, (2, 530, 515), complex)
    b = normal(rng, 530, complex)
    x = sl.lstsq(a, b)[0]
    slope = sl.solve(adjoint(a) @ a, adjoint(da) @ (b - a @ x) - adjoint(a) @ da @ x)
    value, pullback = jax.vjp(lambda a: linalg.least_squares(a, b), a)
    assert_close(value, x)
    assert_close((pullback(slope.conj())[0] * da).sum().real, (abs(slope) ** 2).sum())


def truncated(rng, m, n, dtype):
    """Singular values tied on each side of rcond = 0.5, and an independent solver."""
    k = min(m, n)
    u, v = (np.linalg.qr(normal(rng, (size, k), dtype))[0] for size in (m, n))
    a = u * np.resize([1, 0.4, 1, 0.4, 0.7, 0], k) @ adjoint(v)
    return a, normal(rng, m, dtype), lambda a, b: sl.lstsq(a, b, cond=0.5)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["least_squares", "pinv"])
@pytest.mark.parametrize(("m", "n", "dtype"), [(6, 4, float), (17, 19, complex)])
def test_a_cutoff_among_large_singular_values(name, m, n, dtype, rng):
    a, b, reference = truncated(rng, m, n, dtype)
    da, dx = normal(rng, a.shape, dtype), normal(rng, n, dtype)
    stencil = {-2e-4: 1, -1e-4: -8, 1e-4: 8, 2e-4: -1}
    slope = sum(k * reference(a + h * da, b) for h, k in stencil.items()) / 12e-4

    def f(a):
        return linalg.pinv(a, 0.5) @ b if name == "pinv" else linalg.least_squares(a, b, rcond=0.5)

    tangent, (cotangent,) = jax.jit(lambda a: (jax.jvp(f, (a,), (da,))[1], jax.vjp(f, a)[1](dx)))(a)
    assert_close(tangent, slope, 1e-8)
    assert_close((cotangent * da).sum().real, (dx * slope).sum().real, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "n"), [(4, 6), (6, 6), (19, 17)])
def test_second_derivatives_of_least_squares_with_a_cutoff(m, n, rng):
    a, b, _ = truncated(rng, m, n, complex)
    batch = np.stack([a, np.eye(m, n)])  # of which only one is cut
    da, db = normal(rng, batch.shape, complex), normal(rng, m, complex)
    assert_derivatives(lambda t: linalg.least_squares(batch + t * da, b + t * db, rcond=0.5), 0.0)


@pytest.mark.slow
def test_least_squares_is_backward_stable(rng):
    u, v = (np.linalg.qr(normal(rng, (m, 20)))[0] for m in (40, 20))
    a, x = u * np.logspace(0, -10, 20) @ v, normal(rng, 20)
    assert_close(linalg.least_squares(a, a @ x), x, 1e-5)
    assert_close(
        linalg.least_squares(a, a @ x, rcond=1e-4), sl.lstsq(a, a @ x, cond=1e-4)[0], 1e-10
    )
