"""The eigh and SVD kernels: both back ends, and Jacobi's method against LAPACK."""

import jax
import numpy as np
import pytest

from tests.helpers import adjoint, assert_close, normal
from tests.kernels.backends import DTYPES, both, native_calls, needs_native
from thunks._kernels import spectral
from thunks._kernels.portable.jacobi import CHUNK


def with_bad_matrices(rng, shape, dtype):
    a = normal(rng, (3, *shape), dtype)
    a[1, 0, 1], a[2, -1, 0] = np.inf, np.nan
    return a


def assert_agree(native, portable):
    for x, y in zip(native, portable, strict=True):
        assert x.dtype == y.dtype
        assert_close(np.asarray(x)[0], np.asarray(y)[0], 300 * np.finfo(x.dtype).eps)
        assert np.isnan(np.asarray(x)[1:]).all() and np.isnan(np.asarray(y)[1:]).all()


@needs_native
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vectors", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_heevd(vectors, dtype, rng):
    assert_agree(*both(spectral.heevd, with_bad_matrices(rng, (6, 6), dtype), vectors=vectors))


@needs_native
@pytest.mark.parametrize(
    ("job", "shape", "dtype"),
    [
        ("S", (19, 5), np.float32),
        ("S", (3, 7), np.complex128),
        ("A", (7, 5), np.complex64),
        ("A", (2, 6), np.float64),
        ("N", (5, 6), np.complex64),
    ],
)
def test_gesdd(job, shape, dtype, rng):
    assert_agree(*both(spectral.gesdd, with_bad_matrices(rng, shape, dtype), job=job))


@needs_native
@pytest.mark.parametrize(("dtype", "transposed"), [(np.float32, True), (np.complex128, False)])
@pytest.mark.parametrize("rows", [6, 9])
def test_value_errors(dtype, transposed, rows, rng):
    a = normal(rng, (2, rows, 5), dtype)
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    v, is_needed = adjoint(vh), np.array([True, False])
    sensitivity = np.finfo(dtype).eps * (abs(u) * (abs(a) @ abs(v))).sum(-2)

    @jax.jit
    def run(v, s):
        operands = a, u, s, v.mT if transposed else v, is_needed
        return spectral.value_errors(*operands), spectral.value_errors.portable(*operands)

    assert native_calls(run.lower(v, s)) == ["value_errors"]
    stored = v.mT if transposed else v
    shift = np.where(np.arange(5) < 2, 1, 100 * s).astype(s.dtype)  # the others are mostly error
    expected = np.where(np.arange(5) < 2, 1 / 12, shift) * is_needed[:, None]
    for exact, wrong in zip(*map(np.asarray, (run(stored, s), run(stored, s + shift)))):
        assert (0.99 * sensitivity[0] < exact[0]).all() and (exact[0] < 6 * sensitivity[0]).all()
        assert_close(wrong, expected, 1e-5)


def hard_matrices(rng, n, dtype, count, hermitian):
    """Random, tied, nearly tied, singular, graded, extremely scaled and made of -1, 0 and 1."""
    info, k = np.finfo(dtype), count // 8
    wide = np.promote_types(dtype, float)
    u = np.linalg.qr(normal(rng, (k, n, n), wide))[0]
    v = u if hermitian else np.linalg.qr(normal(rng, (k, n, n), wide))[0]
    grades = 10.0 ** rng.uniform(-8, 0, (k, n, 1))
    spectra = [
        rng.integers(-1, 2, (k, 1, n)),
        1 + 10.0 ** rng.uniform(-17, 0, (k, 1, n)),
        10.0 ** rng.uniform(-20, 0, (k, 1, n)),
    ]
    parts = [
        *(u * w @ adjoint(v) for w in spectra),
        grades * normal(rng, (k, n, n), wide) * grades.mT,
        normal(rng, (k, n, n), wide) * float(info.max / 64),
        normal(rng, (k, n, n), wide) * float(info.tiny) * 1e6,
        rng.integers(-1, 2, (k, n, n)),
        normal(rng, (count - 7 * k, n, n), wide),
    ]
    a = np.concatenate(parts)
    return ((a + adjoint(a)) / 2 if hermitian else a).astype(dtype)


@pytest.mark.parametrize("hermitian", [True, False])
@pytest.mark.parametrize(
    ("n", "dtype", "native"),
    [
        (3, np.float32, False),
        *(pytest.param(n, t, True, marks=needs_native) for n in (2, 3) for t in DTYPES[:2]),
        *(
            pytest.param(n, dtype, False, marks=pytest.mark.slow)
            for n, dtype in [(2, np.float32), (2, np.complex128), (3, float), (3, np.complex64)]
        ),
    ],
)
def test_jacobi_is_as_accurate_as_lapack(n, dtype, native, hermitian, rng):
    a = hard_matrices(rng, n, dtype, 2 * CHUNK + 5, hermitian)
    a[-1, 0, 0] = np.inf
    f = jax.jit(jax.vmap(spectral.eigh if hermitian else spectral.svd))
    if native:
        assert native_calls(f.lower(a)) == ["jacobi"]
    else:
        f = jax.jit(jax.export.export(f)(a).call)
        assert "custom_call" not in f.lower(a).as_text()
    results = [np.asarray(x) for x in f(a)]
    assert all(np.isnan(x[-1]).all() for x in results)

    a, *results = (x[:-1].astype(np.promote_types(x.dtype, float)) for x in (a, *results))
    u, s, vh = (results[1], results[0], adjoint(results[1])) if hermitian else results
    peak = np.maximum(abs(a).max((1, 2), keepdims=True), np.finfo(dtype).tiny)
    a, s = a / peak, s / peak[:, 0]
    # These bound the values' errors too. LAPACK's own are up to 50 eps, near a tie.
    errors = (
        u * s[:, None] @ vh - a,
        adjoint(u) @ u - np.eye(n),
        vh @ adjoint(vh) - np.eye(n),
    )
    assert max(abs(x).max() for x in errors) < 16 * np.finfo(dtype).eps
    assert (np.diff(s) * (1 if hermitian else -1) >= 0).all()
    assert hermitian or (s >= 0).all()


@needs_native
def test_the_small_singular_triples_are_accurate_in_single_precision(rng):
    """Some releases of OpenBLAS leave an error of 40 eps among them, which spoils gradients."""
    q = np.linalg.qr(normal(rng, (100, 100)))[0]
    a = ((q * np.geomspace(1e-5, 1, 100)) @ q.T).astype(np.float32)
    u, s, vh = (np.asarray(x, float) for x in spectral.svd(a))
    assert abs(q[:, :10].T @ ((u * s) @ vh - a) @ q[:, :10]).max() < np.finfo(np.float32).eps
