"""Roots, powers and inverses of nearly singular matrices: which eigenvalues count as zero."""

import os

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, normal
from tests.linalg.curves import assert_derivatives
from thunks import linalg

slow = pytest.mark.slow


def inverse_by_power(a):
    return linalg.powmh(a, -1)


def test_a_power_near_one_at_a_singular_matrix():
    gradient = jax.jit(jax.grad(lambda a: linalg.powmh(a, 1 + 1e-6)[0, 1]))(np.diag([0.0, 1]))
    assert_close(gradient, [[0, 0.5], [0.5, 0]])


@slow
@pytest.mark.parametrize(
    ("f", "p"), [(linalg.invsqrtmh, -0.5), (lambda a: linalg.powmh(a, 0.3, rtol=1e-10), 0.3)]
)
def test_singular_input_at_fixed_rank(f, p, rng):
    def reference(x):
        u, s, _ = sl.svd(x, full_matrices=False)
        return u * s ** (2 * p) @ u.T

    assert_derivatives(lambda x: f(x @ x.T), reference, normal(rng, (4, 2)), rng, modes="rr")


def test_rtol():
    a = np.diag([1, 1e-6, -1e-6])
    assert_close(linalg.sqrtmh(a, rtol=1e-5), np.diag([1, 0, 0]))
    assert np.isnan(linalg.sqrtmh(a)).any()
    assert not jax.jit(jax.grad(lambda a: linalg.sqrtmh(a).sum()))(np.zeros((2, 2))).any()


@pytest.mark.parametrize(
    ("n", "dtype", "count"),
    [
        (2, complex, 255),
        *(pytest.param(*case, marks=slow) for case in [(3, np.complex64, 5000), (5, float, 5000)]),
    ],
)
def test_the_default_rtol_covers_rounding(n, dtype, count, rng):
    x = normal(rng, (count, n, 1), dtype)
    if n == 2:
        x[0, :, 0] = 0.6 + 0.9j, 0.7 + 1j
    a, norm = x @ adjoint(x), np.linalg.norm(x, axis=1, keepdims=True)
    assert_close(linalg.sqrtmh(a), a / norm, 30 * np.finfo(dtype).eps)


@slow
def test_digits_covariances():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    roots = linalg.sqrtmh(np.stack([np.cov(images[labels == d].T) for d in range(10)]))
    gradient = jax.vmap(jax.grad(lambda x, r: linalg.sqrtmh(r @ x @ r).trace()), (None, 0))
    assert_close(jax.jit(gradient)(np.eye(64), roots), roots / 2, 1e-8)


@pytest.mark.parametrize(
    ("f", "p"),
    [(linalg.invsqrtmh, -0.5), (linalg.sqrtmh, 0.5), (lambda a: linalg.powmh(a, -1), -1)],
)
def test_a_small_eigenvalue_that_is_no_noise_is_kept(f, p):
    for small in 1e-7, 1e-20:
        w = np.float32([1, small])
        np.testing.assert_allclose(f(np.diag(w)), np.diag(w**p), 1e-6)
    # A negative one is noise, unless the power is whole.
    assert_close(f(np.diag(np.float32([1, -1e-7]))), np.diag([1, -1e7 * (p == -1)]), 1e-6)


@pytest.mark.parametrize(
    ("n", "rank"), [(3, 1), *(pytest.param(*case, marks=slow) for case in [(4, 1), (8, 1), (6, 2)])]
)
def test_a_matrix_made_singular_by_cancellation(n, rank, rng):
    q = np.float32(np.linalg.qr(normal(rng, (250, n, n - rank)))[0])
    a = np.eye(n, dtype=np.float32) - q @ adjoint(q)
    assert_close(linalg.invsqrtmh(a), a, 1e-5)


@pytest.mark.parametrize(
    "f",
    [linalg.invsqrtmh, *(pytest.param(f, marks=slow) for f in (linalg.pinv, inverse_by_power))],
)
def test_a_projector_whose_null_vector_is_nearly_an_axis(f, rng):
    x = np.float32(normal(rng, (2000, 2, 1)))
    x[:, 1, 0] *= np.geomspace(1e-5, 1, 2000)
    q = x / np.linalg.norm(x, axis=1, keepdims=True)
    a = np.eye(2, dtype=np.float32) - q @ q.mT
    assert_close(f(a), a, 1e-5)


@slow
@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize("f", [linalg.pinv, inverse_by_power])
def test_the_jacobian_of_softmax_loses_its_noise_wherever_jax_drops_it(f, n, rng):
    p = np.exp(2 * normal(rng, (200, 5, n)))
    p /= p.sum(-1, keepdims=True)
    a = p[..., None] * np.eye(n) - p[..., None] * p[..., None, :]
    exact = np.linalg.pinv(a, 1e-10)

    def is_right(got):
        return abs(got - exact).max((-2, -1)) < 1e-6 * abs(exact).max((-2, -1))

    by_jax = is_right(jnp.linalg.pinv(a))
    assert by_jax.mean() > 0.9 and is_right(f(a))[by_jax].all()


@slow
def test_pinv_of_a_markov_chain_with_a_sticky_state(rng):
    p = np.float32(rng.uniform(0.5, 1, (500, 3, 3)))
    p[:, 0, 0] *= np.geomspace(10, 1000, 500)
    a = np.eye(3, dtype=np.float32) - p / p.sum(-1, keepdims=True)
    assert_close(linalg.pinv(a), np.linalg.pinv(a.astype(float), 1e-5), 1e-3)


@slow
@pytest.mark.parametrize("f", [linalg.pinv, inverse_by_power])
def test_graded_correlations_are_no_remainder(f):
    d = np.array([[1, x] for x in (*2.0 ** np.arange(-16, 17), *np.geomspace(1e-6, 1e6, 25))])
    scales = d[:, :, None] * d[:, None]
    for rho in 0.1, 0.5, 0.9:
        c = np.array([[1, rho], [rho, 1]])
        for got, expected in zip(f(np.float32(scales * c)), np.linalg.inv(c) / scales):
            assert_close(got, expected, 1e-4)


def test_correlated_small_variances_are_kept():
    block = np.array([[1, 0.999], [0.999, 1]])
    a = np.float32(sl.block_diag(1e-8 * block, 1))
    expected = sl.block_diag(1e4 * sl.inv(sl.sqrtm(block)), 1)
    assert_close(linalg.invsqrtmh(np.stack([a] * 250))[0], expected, 1e-3)


@slow
@pytest.mark.parametrize(("f", "p"), [(linalg.sqrtmh, 0.5), (linalg.invsqrtmh, -0.5)])
def test_higher_derivatives_of_a_root_at_ties_and_zeros(f, p, rng):
    """Along any direction, the zeros are left out however they move."""
    a, e = np.diag([0.0, 0, 2, 2]), normal(rng, (4, 4))
    e += e.T

    def exact(t):
        w, v = mpmath.eigsy(mpmath.matrix(a.tolist()) + t * mpmath.matrix(e.tolist()))
        y = v * mpmath.diag([x**p if x > 1 else 0 for x in w]) * v.T
        return sum(y[i, j] * e[i, j] for i in range(4) for j in range(4))

    order = 3 if int(os.environ.get("THUNKS_SWEEP", "1")) > 1 else 2  # the third takes a minute
    derivative = jax.grad(jax.grad(lambda t: (f(a + t * e) * e).sum()))
    derivative = jax.grad(derivative) if order == 3 else derivative
    assert_close(jax.jit(derivative)(0.0), float(mpmath.diff(exact, 0, order)), 1e-12)


@slow
def test_the_cut_off_does_not_grow_with_the_size(rng):
    n = 512
    q = np.linalg.qr(normal(rng, (n, n)))[0]
    for w in np.geomspace(1, 1e-5, n), np.linspace(1, 1e-5, n):
        got = linalg.invsqrtmh(np.float32((q * w) @ q.T))
        assert_close(got, (q * w**-0.5) @ q.T, 0.02)
    for rank in 1, n // 2, n - 1:
        x = np.float32(q[:, :rank])
        assert_close(linalg.invsqrtmh(x @ x.T), x @ x.T, 1e-4)
    assert_close(linalg.invsqrtmh(np.ones((n, n), np.float32)), np.full((n, n), n**-1.5), 1e-4)
