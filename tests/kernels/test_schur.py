"""The Schur kernels on both back ends, and the code that stands in for LAPACK off the CPU."""

import jax
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, normal
from tests.kernels.backends import both, needs_native
from thunks._kernels import schur
from thunks._kernels.matrices import largest
from thunks._kernels.portable.schur import by_qr_iteration

slow = pytest.mark.slow
dtypes = pytest.mark.parametrize(
    "dtype",
    [np.float64, *(pytest.param(d, marks=slow) for d in (np.float32, np.complex64, np.complex128))],
)
two_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.complex128])


def ulps(dtype, count=200):
    return count * np.finfo(dtype).eps


def form(rng, n, dtype, shift):
    """A Schur form, which has blocks of both sizes if it is real."""
    return sl.schur(normal(rng, (n, n), dtype) / n**0.5 + shift * np.eye(n, dtype=dtype))[0]


def assert_is_schur_form(t):
    below = np.diag(t, -1) != 0
    assert not np.tril(t, -2).any() and not (below[1:] & below[:-1]).any()
    assert not (np.iscomplexobj(t) and below.any())
    for k in np.flatnonzero(below):
        assert t[k, k] == t[k + 1, k + 1] and np.sign(t[k, k + 1]) == -np.sign(t[k + 1, k])


def spoiled(a):
    """A batch of `a`, and of copies with an infinite and a NaN entry."""
    batch = np.stack([a] * 3)
    batch[1:, 0, -1] = np.inf, np.nan
    return batch


@pytest.mark.slow
@needs_native
@dtypes
def test_gees(dtype, rng):
    x, d = normal(rng, (7, 7), dtype), np.geomspace(1e-6, 1e6, 7).astype(dtype)
    units = d[:, None] / d
    for t, v, w in both(schur.gees, spoiled(x * units)):
        assert np.isnan(t[1:]).all()
        t, v, w = (np.asarray(y)[0] for y in (t, v, w))
        assert_is_schur_form(t)
        assert_close(v @ t @ w / units, x, ulps(dtype, 2000))  # hopeless without balancing
        assert_close(w @ v, np.eye(7), ulps(dtype))


@needs_native
@slow
@two_dtypes
def test_gebal(dtype, rng):
    d = np.geomspace(1e-8, 1e8, 6)
    a = ((1 + rng.random((6, 6))) * d[:, None] / d).astype(dtype)
    for scales in map(np.asarray, both(schur.gebal, a)):
        assert (np.frexp(scales)[0] == 0.5).all()
        assert (scales / d).max() < 16 * (scales / d).min()


@pytest.mark.slow
@needs_native
@dtypes
@pytest.mark.parametrize("discrete", [pytest.param(False, marks=slow), True])
def test_trsyl(dtype, discrete, rng):
    s, t, c = form(rng, 37, dtype, 3), form(rng, 22, dtype, 3), normal(rng, (37, 22), dtype)
    for x in map(np.asarray, both(schur.trsyl, spoiled(s), t[None], c[None], discrete=discrete)):
        assert_close(s @ x[0] @ t - x[0] if discrete else s @ x[0] + x[0] @ t, c, ulps(dtype))
        assert np.isnan(x[1:]).all()


@needs_native
@dtypes
def test_trsqrt(dtype, rng):
    t, nilpotent = form(rng, 29, dtype, 3), np.eye(29, k=1, dtype=dtype)
    singular = np.diag(np.arange(29) // 20).astype(dtype)
    for r in map(np.asarray, both(schur.trsqrt, np.stack([t, singular, nilpotent, -singular]))):
        assert_close(r[0], sl.sqrtm(t), ulps(dtype))
        assert_close(r[1], singular, 0)
        assert np.isnan(r[2]).all()
        if np.iscomplexobj(t):
            assert_close(r[3], 1j * singular, 0)
        else:
            assert np.isnan(r[3]).all()


@needs_native
@slow
@two_dtypes
@pytest.mark.parametrize("discrete", [False, True])
def test_gges(dtype, discrete, rng):
    x, y = (np.eye(6, dtype=dtype) + normal(rng, (6, 6), dtype) / 8 for _ in range(2))
    half, more = np.array([[-0.5, -0.99, -0.01, 1.01, 3, 9], [-0.5, -0.9, -0.1, -0.2, 3, 9]], dtype)
    h = np.stack([(y * w) @ np.linalg.inv(x) for w in (half, more)])
    j, expected = y @ np.linalg.inv(x), np.linalg.qr(x[:, :3])[0]
    for z in map(np.asarray, both(schur.gges, h, j[None], discrete=discrete)):
        assert_close(z[0] @ adjoint(z[0]), expected @ adjoint(expected), ulps(dtype))
        assert np.isnan(z[1]).all()


def awkward_matrices(rng, n, dtype):
    x, tiny = normal(rng, (n, n), dtype), np.finfo(dtype).tiny ** 0.75
    cycle, jordan = np.roll(np.eye(n), 1, 0), np.eye(n, k=-1)
    others = x - adjoint(x), x + adjoint(x), np.ones((n, n)), 0 * x, tiny * x, x / tiny
    return np.stack([x, cycle, jordan, *others]).astype(dtype)


@slow
@pytest.mark.parametrize(("n", "dtype"), [(12, np.float64), (2, np.float32), (9, np.complex64)])
def test_schur_form_without_lapack(n, dtype, rng):
    decompose = jax.jit(by_qr_iteration)
    for a in awkward_matrices(rng, n, dtype):
        t, u = map(np.asarray, decompose(a))
        assert_is_schur_form(t)
        assert_close(u @ adjoint(u), np.eye(n), ulps(dtype))
        assert_close(u @ t @ adjoint(u), a, ulps(dtype))


@slow
@two_dtypes
def test_eigenvectors_without_lapack(dtype, rng):
    decompose = jax.jit(schur.eig_by_schur)
    for a in awkward_matrices(rng, 7, dtype):
        w, v = map(np.asarray, decompose(a))
        assert abs(a @ v - v * w).max() <= ulps(dtype) * abs(a).max()
        assert_close(np.linalg.norm(v, axis=0), np.ones(7), ulps(dtype))
        assert_close(np.where(v.imag == 0, abs(v), 0).max(0), abs(v).max(0), ulps(dtype))


def test_the_largest_entry_of_a_large_matrix_with_a_nan():
    a = np.ones((2, 64, 64))
    a[0, 3, 4] = np.nan
    np.testing.assert_array_equal(jax.jit(largest)(a).ravel(), [np.nan, 1])
