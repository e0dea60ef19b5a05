"""The Cholesky, LU and QR kernels: both back ends against each other, and against SciPy."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import (
    adjoint,
    assert_close,
    normal,
    positive_definite,
    with_eigenvalues,
    with_spectrum,
)
from tests.kernels.backends import DTYPES, both, native_calls, needs_native
from thunks._kernels import cholesky, kronecker, lu, qr, substitution
from thunks._kernels.portable import products
from thunks.linalg._sylvester import Kronecker

N = 70  # more than one of each native kernel's panels
every_dtype = pytest.mark.parametrize(
    "dtype",
    [d if d == np.complex128 else pytest.param(d, marks=pytest.mark.slow) for d in DTYPES],
)


def agree(kernel, *operands, expected=None, **parameters):
    """The native result, once the portable one matches it."""
    native, portable = both(kernel, *operands, **parameters)
    tolerance = 2000 * np.finfo(operands[0].dtype).eps
    jax.tree.map(lambda x, y: assert_close(x, y, tolerance), native, portable)
    if expected is not None:
        assert_close(native, expected, tolerance)
    return jax.tree.map(np.asarray, native)


def shuffled(rng, shape, dtype):
    """A well-conditioned matrix that needs pivots."""
    a = normal(rng, shape, dtype) / shape[-1] + np.eye(shape[-1], dtype=dtype)
    return rng.permutation(a, axis=-2)


@needs_native
@every_dtype
def test_cholesky(dtype, rng):
    a, g = positive_definite(rng, (2, N, N), dtype), normal(rng, (2, N, N), dtype)
    l, diagonal = agree(cholesky.potrf, a + g - adjoint(g))
    assert_close(l, np.linalg.cholesky(a), 1e-5)
    assert (diagonal == l.diagonal(0, 1, 2)).all()
    agree(cholesky.potri, l, np.array([[False]]), expected=np.linalg.inv(a))
    w, half = np.linalg.inv(l), np.tril(adjoint(l) @ np.tril(g))
    half -= half * np.eye(N, dtype=dtype) / 2
    expected = adjoint(w) @ (half + adjoint(half)) @ w / 2
    agree(cholesky.potrf_pullback, l, g, expected=expected)
    g[1] *= np.eye(N, dtype=dtype)  # one is diagonal, and one is not for its last row alone
    g[0] *= np.eye(N, dtype=dtype) + np.eye(N, k=1 - N, dtype=dtype)
    for h in g, np.tril(w) + adjoint(a):
        agree(cholesky.potri_pullback, a, h, expected=-a @ (h + adjoint(h)) / 2)


@needs_native
@every_dtype
def test_lu(dtype, rng):
    a = shuffled(rng, (2, N, N), dtype)
    columns, diagonal, pivots, permutation = agree(lu.getrf, a)
    packed, scipy_pivots = sl.lu_factor(a[1])
    assert_close(columns[1].T, packed, 1e-5)
    assert (pivots[1] == scipy_pivots).all() and (diagonal[1] == columns[1].diagonal()).all()
    for transpose in False, True:
        z = np.linalg.inv(a.mT if transpose else a)
        agree(lu.getri, columns, pivots, permutation, transpose=transpose, expected=z)
    agree(lu.getri_pullback, a, columns, expected=-a.mT @ columns @ a.mT)


@needs_native
@every_dtype
def test_qr(dtype, rng):
    a = normal(rng, (2, N, 40), dtype)
    columns, tau = agree(qr.geqrf, a)
    reduced = agree(qr.ormqr, columns, tau, a, adjoint=True, expected=np.triu(columns.mT))
    agree(qr.ormqr, columns, tau, reduced, adjoint=False, expected=a)


@needs_native
@pytest.mark.parametrize(
    ("matrices", "k", "dtype"),
    [
        (2, 3, np.complex128),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(2, 1, np.complex64), (1, 3, np.complex128), (1, 1, np.float32)]
        ),
    ],
)
def test_solves_in_each_layout(matrices, k, dtype, rng):
    p, a = positive_definite(rng, (matrices, 6, 6), dtype), shuffled(rng, (matrices, 6, 6), dtype)
    b = normal(rng, (2, 6, k), dtype)
    agree(cholesky.potrs, np.linalg.cholesky(p), b, expected=np.linalg.solve(p, b))
    columns, _, *order = lu.getrf(a)
    for transpose in False, True:
        x = np.linalg.solve(a.mT if transpose else a, b)
        agree(lu.getrs, columns, *order, b, transpose=transpose, expected=x)
    y = adjoint(np.linalg.qr(a)[0]) @ b
    agree(qr.ormqr, *np.linalg.qr(a, "raw"), b, adjoint=True, expected=y)


@pytest.mark.slow
@needs_native
@pytest.mark.parametrize("discrete", [False, True])
def test_both_back_ends_find_the_same_equations_singular(discrete, rng):
    gaps = np.array([0, 1e-17, 1e-11, 1])
    a = np.stack([with_eigenvalues(rng, [2, 3, 4], complex) for _ in gaps])
    b = np.stack([with_eigenvalues(rng, [(0.5 if discrete else -2) + gap, 5]) for gap in gaps]) + 0j
    factors = Kronecker.of(a, b, discrete).lu
    c = normal(rng, (4, 3, 2), complex)
    native, portable = both(kronecker.kronecker_solve, a, b, c, *factors, discrete=discrete)
    assert np.isnan(native[:2]).all() and np.isnan(portable[:2]).all()
    assert_close(native[2], portable[2], 1e-10)
    assert_close(native[3], portable[3])


@needs_native
def test_a_broken_native_triangular_solve_does_not_agree(monkeypatch, rng):
    """A native Cholesky solve made of two such solves would match a portable one that used them."""
    l, b = np.linalg.cholesky(positive_definite(rng, (7, 7))), normal(rng, (7, 2))
    solve, expected = substitution.trsm._native, sl.cho_solve((l, True), b)

    def by_substitution(l, b):
        factors = cholesky.CholeskyFactors(l, l.diagonal())
        return factors.divide(factors.divide(b), by_adjoint=True)

    monkeypatch.setattr(cholesky.potrs, "_native", by_substitution)
    agree(cholesky.potrs, l, b, expected=expected)
    monkeypatch.setattr(substitution.trsm, "_native", lambda *xs, **flags: 2 * solve(*xs, **flags))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        agree(cholesky.potrs, l, b)
    assert_close(jax.jit(cholesky.potrs.portable)(l, b), expected)


def test_the_portable_back_end_imports_no_kernel():
    sources = [path.read_text("utf-8") for path in Path(products.__file__).parent.glob("*.py")]
    used = set(re.findall(r"thunks\._kernels(?:\.| import )(\w+)", "".join(sources)))
    assert "matrices" in used and used <= {"portable", "matrices", "branches", "target"}


@needs_native
def test_many_right_hand_sides_under_vmap_are_one_solve(rng):
    a, b = positive_definite(rng, (6, 6)), normal(rng, (9, 6, 1))
    for factors in cholesky.CholeskyFactors.of(a), lu.LUFactors.of(a):
        lowered = jax.jit(jax.vmap(factors.solve)).lower(b)
        assert len(native_calls(lowered)) == 1
        (call,) = (line for line in lowered.as_text().splitlines() if "@thunks_" in line)
        assert call.endswith("-> tensor<1x9x6xf64>")


@pytest.mark.slow
def test_unrolled_lu_has_lapacks_pivots(rng):
    n = 4
    a = normal(rng, (30, n, n), complex)
    a[0], a[1, :, 0], a[2] = 0, 0, np.eye(n)[::-1]
    b = normal(rng, (30, n, 2), complex)

    @jax.jit
    def run(a, b):
        f = lu.LUFactors.of(a)
        return (f.packed, f.pivots, f.permutation), f.solve(b), f.solve(b, transpose=True)

    factors, x, y = map(jax.device_get, run(a, b))
    jax.tree.map(assert_close, factors, tuple(jax.lax.linalg.lu(a)))
    assert_close([x[2:], y[2:]], [np.linalg.solve(m[2:], b[2:]) for m in (a, a.mT)])


@pytest.mark.slow
def test_complete_pivoting_reveals_the_rank(rng):
    a = np.stack([normal(rng, (6, 4), complex) @ normal(rng, (4, 6), complex), np.eye(6, k=1)])
    packed, rows, columns, sign = map(np.asarray, lu.getc2(a))
    for i, rank in enumerate([4, 5]):
        d, l, u = packed[i].diagonal(), np.tril(packed[i], -1), np.triu(packed[i], 1)
        assert_close((l + np.eye(6)) @ np.diag(d) @ (u + np.eye(6)), a[i][rows[i]][:, columns[i]])
        assert abs(l + u).max() <= 1 and abs(d[rank:]).max() < 1e-14 < abs(d[:rank]).min()
        assert sign[i] == np.linalg.det(np.eye(6)[rows[i]][:, columns[i]])


@needs_native
def test_pivots_that_were_tampered_with_give_nan(rng):
    factors = lu.LUFactors.of(shuffled(rng, (6, 6), float))
    factors = factors._replace(pivots=np.full(6, 6, np.int32))
    assert np.isnan(factors.inverse()).all() and np.isnan(factors.solve(np.eye(6))).all()


@needs_native
@pytest.mark.parametrize("pivot", [0, -1, np.nan])
def test_one_bad_pivot_spoils_its_whole_factor_and_no_other(pivot):
    a = np.stack([4 * np.eye(N)] * 4)
    for i, place in enumerate([0, N // 2, N - 1]):
        a[i, place, place] = pivot
    expected = [*[np.tril(np.full((N, N), np.nan))] * 3, 2 * np.eye(N)]
    assert np.array_equal(cholesky.potrf(a)[0], expected, equal_nan=True)


@pytest.mark.slow
def test_portable_panels_are_as_accurate_as_lapack(monkeypatch, rng):
    monkeypatch.setattr(products, "SMALLEST_PANEL", 4)
    assert len(products.panels(21)) == 4
    w = np.logspace(0, -10, 21)
    a, z = (with_spectrum(np.random.default_rng(1), x, complex) for x in (w, 1 / w))
    l, g = np.linalg.cholesky(a), normal(rng, (21, 21), complex)
    lapack = abs(sl.cho_solve((l, True), np.eye(21)) - z).max()
    assert abs(jax.jit(cholesky.portable.inverse)(l) - z).max() < 4 * lapack

    half = np.tril(adjoint(l) @ np.tril(g)) * (1 - np.eye(21) / 2)
    left = sl.solve_triangular(l, (half + adjoint(half)) / 2, "C", lower=True)
    expected = sl.solve_triangular(l, adjoint(left), "C", lower=True)
    assert_close(jax.jit(cholesky.portable.pullback)(l, g), expected)

    columns, tau = np.linalg.qr(g, "raw")
    multiply = jax.jit(qr.portable.multiply, static_argnames="adjoint")
    assert_close(multiply(columns, tau, g, adjoint=True), np.triu(columns.T))
    assert_close(multiply(columns, tau, np.triu(columns.T), adjoint=False), g)


THREADS = """
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np
from thunks._kernels.lu import LUFactors
a = np.random.default_rng(0).normal(size=(2048, 2048)).astype("float32") / 128 + np.eye(2048)
invert = jax.jit(lambda a: [LUFactors.of(x).inverse() for x in (a, a.T)])
for z, transposed in ThreadPoolExecutor(2).map(invert, [a] * 2):
    assert max(abs(np.asarray(x) @ a.sum(1) - 1).max() for x in (z, transposed.T)) < 1e-3
"""


@needs_native
@pytest.mark.slow
def test_large_factors_from_several_threads():
    """In a process of its own, since an overflowing stack would end this one."""
    env = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", THREADS], cwd=root, env=env, check=True, timeout=300)
