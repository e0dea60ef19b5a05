"""The native kernels at sizes that they cut into tiles. The pool here has four threads or more."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg

from tests.helpers import adjoint, assert_close, mostly_slow, normal, positive_definite
from tests.kernels.backends import DTYPES, needs_native
from thunks import blas, linalg
from thunks._kernels.products import gemms, gemmt

pytestmark = [
    needs_native,
    pytest.mark.parametrize("dtype", mostly_slow(DTYPES, np.complex128)),
]
N = 437  # no multiple of a tile's side


def check(actual, expected):
    assert_close(actual, expected, 20 * N * np.finfo(actual.dtype).eps)


@pytest.mark.parametrize("lines", mostly_slow([40, 610], 40))
def test_triangular_products_and_solves(rng, dtype, lines):
    a, b = normal(rng, (N, N), dtype) / N + np.eye(N, dtype=dtype), normal(rng, (N, lines), dtype)
    cases = list(itertools.product("LR", [True, False], "NTC"))

    def run(a, left, right):
        return [
            op(1, a, left if side == "L" else right, side=side, lower=lower, trans=trans)
            for side, lower, trans in cases
            for op in (blas.trmm, blas.trsm)
        ]

    results = iter(jax.jit(run)(a, b, b.T.copy()))
    for side, lower, trans in cases:
        t = np.tril(a) if lower else np.triu(a)
        t = {"N": t, "T": t.T, "C": adjoint(t)}[trans]
        t, turn = (t, np.asarray) if side == "L" else (t.T, np.transpose)
        check(turn(next(results)), t @ b)
        check(t @ turn(next(results)), b)


@pytest.mark.parametrize(("side", "lower"), list(itertools.product("LR", [True, False])))
def test_products_with_one_triangle(rng, dtype, side, lower):
    a, b = normal(rng, (N, N), dtype), normal(rng, (N, 150) if side == "L" else (150, N), dtype)
    for op, whole in (blas.symm, a + a.T), (blas.hemm, a + adjoint(a)):
        half = np.tril(whole) if lower else np.triu(whole)
        check(op(1, half, b, side=side, lower=lower), whole @ b if side == "L" else b @ whole)


def test_products_that_fill_one_triangle(rng, dtype):
    a, b = normal(rng, (2, N, 300), dtype)
    p, h = a @ b.T, a @ adjoint(b)
    check(blas.syrk(1, a), a @ a.T)
    check(blas.herk(1, adjoint(a).copy(), trans="C"), a @ adjoint(a))
    check(blas.syr2k(1, a, b), p + p.T)
    check(blas.her2k(1, a, b), h + adjoint(h))
    check(gemmt(a, b.T.copy(), lower=True, strict=False, precision=None), np.tril(p))
    check(gemms(a, adjoint(a).copy(), hermitian=True, precision=None), a @ adjoint(a))


@pytest.mark.parametrize("batch", mostly_slow([(), (5,)], ()))
def test_factorizations(rng, dtype, batch):
    p, b = positive_definite(rng, (*batch, N, N), dtype), normal(rng, (N, 90), dtype)
    a = rng.permutation(p, axis=-2)  # so that LU exchanges rows between panels
    check(linalg.cholesky(p), np.linalg.cholesky(p))
    check(linalg.inv_pd(p), np.linalg.inv(p))
    check(linalg.solve_pd(p, b), np.linalg.solve(p, b))
    check(linalg.inv(a), np.linalg.inv(a))
    check(linalg.solve(a, b), np.linalg.solve(a, b))


def test_a_failure_in_a_late_tile_gives_nan(rng, dtype):
    p = positive_definite(rng, (N, N), dtype)
    p[-9, -9] = -1
    assert np.isnan(np.diagonal(linalg.cholesky(p))).all()
    p[:, -9] = 0
    assert linalg.slogdet(p).logabsdet == -np.inf


def test_the_pullback_of_cholesky(rng, dtype):
    p, dl = positive_definite(rng, (N, N), dtype), normal(rng, (N, N), dtype)
    ours, theirs = (jax.vjp(f, p)[1](dl)[0] for f in (linalg.cholesky, jax.numpy.linalg.cholesky))
    check(ours, theirs)


@pytest.mark.slow
def test_lapacks_drivers_on_our_blas(rng, dtype):
    n = 700
    a = normal(rng, (n, n), dtype)
    w, v = map(np.asarray, linalg.eigh(h := a + adjoint(a)))
    check((v * w) @ adjoint(v), h)
    u, s, vh = map(np.asarray, linalg.svd(a))
    check((u * s) @ vh, a)
    x = linalg.least_squares(a[:, :300], a[:, 300:])
    check(x, scipy.linalg.lstsq(a[:, :300], a[:, 300:])[0])
    root = np.asarray(linalg.sqrtm(m := a[:N, :N] / N + np.eye(N, dtype=dtype)))
    check(root @ root, m)
