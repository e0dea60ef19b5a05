"""The native kernels for small matrices, at each width of vector, against NumPy and SciPy."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import normal, positive_definite
from tests.kernels.backends import each_width, native_calls, needs_native
from thunks._kernels import cholesky, lu, products, spectral, substitution

pytestmark = needs_native
slow = pytest.mark.slow


def check(f, *args, expected, error=100):
    """`f` gives `expected` at each width, to `error` roundings of each matrix's largest entry."""
    lowered = jax.jit(f).lower(*args)
    assert native_calls(lowered)
    compiled, eps = lowered.compile(), np.finfo(args[0].dtype).eps
    for bits in each_width():
        results = jax.tree.leaves(compiled(*args))
        for i, (x, y) in enumerate(zip(results, jax.tree.leaves(expected), strict=True)):
            size = abs(np.nan_to_num(y)).max(tuple(range(y.ndim))[-2:], keepdims=True)
            size, message = np.where(size, size, 1), f"result {i} with {bits} bits"
            np.testing.assert_allclose(
                np.asarray(x) / size,
                y / size,
                0,
                error * eps,
                equal_nan=np.isnan(y).any(),
                err_msg=message,
            )


def shuffled(rng, shape, dtype):
    """Well conditioned, and with other pivots in each matrix."""
    a = normal(rng, shape, dtype) / shape[-1] ** 0.5 / 4 + np.eye(shape[-1], dtype=dtype)
    order = rng.random(shape[:-1]).argsort(-1)
    return np.take_along_axis(a, order[..., None], -2)


def lu_factors(a):
    packed, pivots = map(np.array, zip(*map(sl.lu_factor, a)))
    return packed.mT, pivots.astype(np.int32)


# 29 leaves a last group that is over half full at each width but the narrowest, and 17 leaves one
# matrix. The sizes leave every kind of last tile.
every_shape = pytest.mark.parametrize(
    ("count", "n", "dtype"),
    [
        (29, 7, np.float64),
        (17, 13, np.float32),
        *(
            pytest.param(*shape, dtype, marks=slow)
            for shape in [
                (1, 5),
                (1029, 3),
                (67, 4),
                (17, 6),
                (29, 8),
                (2, 30),
                (29, 32),
                (3, 47),
                (17, 64),
                (999, 9),
            ]
            for dtype in (np.float32, np.float64)
        ),
    ],
)


@every_shape
def test_cholesky(count, n, dtype, rng):
    a, g = positive_definite(rng, (count, n, n), dtype), normal(rng, (count, n, n), dtype)
    l = np.linalg.cholesky(a.astype(float))
    w, half = np.linalg.inv(l), np.tril(l.mT @ np.tril(g)) * (1 - np.eye(n) / 2)
    unread = np.triu(np.full((n, n), np.nan, dtype), 1)

    def run(a, l, g):
        solves = [cholesky.potrs(l, g[..., :k]) for k in (1, 4, n)]
        inverse = cholesky.potri(l, np.zeros(1, bool))
        return (
            cholesky.potrf(a + (g - g.mT)),
            inverse,
            solves,
            cholesky.potrf_pullback(l, g + unread[None]),
        )

    z = w.mT @ w
    expected = (
        l,
        l.diagonal(0, 1, 2),
        z,
        [z @ g[..., :k] for k in (1, 4, n)],
        w.mT @ (half + half.mT) @ w / 2,
    )
    check(run, a, l.astype(dtype) + unread, g, expected=expected)


@every_shape
def test_lu(count, n, dtype, rng):
    a, b = shuffled(rng, (count, n, n), dtype), normal(rng, (count, n, 5), dtype)

    def run(a, b):
        f = lu.LUFactors.of(a)
        return f, [
            (f.inverse(transpose=t), f.solve(b, transpose=t), f.solve(b[..., :1], transpose=t))
            for t in (False, True)
        ]

    (columns, pivots), z = lu_factors(a), np.linalg.inv(a.astype(float))
    factors = columns, columns.diagonal(0, 1, 2), pivots, abs(a).argmax(-2)
    check(run, a, b, expected=(factors, [(x, x @ b, x @ b[..., :1]) for x in (z, z.mT)]))


@every_shape
def test_the_pullback_of_the_inverse(count, n, dtype, rng):
    n = max(n, 5)  # it has no native code for tiny matrices
    z, dz = normal(rng, (2, count, n, n), dtype)

    def run(z, dz):
        da, transposed = jax.vjp(lambda dz: lu.getri_pullback(z, dz), dz)
        return da, transposed(dz)

    check(run, z, dz, expected=(-z.mT @ dz @ z.mT, -z @ dz @ z))


@every_shape
def test_triangular_solves_and_products(count, n, dtype, rng):
    a = normal(rng, (count, n, n), dtype) / n + 2 * np.eye(n, dtype=dtype)
    b, cases = normal(rng, (count, n, n), dtype), [*itertools.product([False, True], repeat=3)]

    def run(a, b):
        solves = [
            substitution.trsm(a, x, lower=lower, transpose=transpose, unit_diagonal=unit)
            for (lower, transpose, unit), x in zip(cases, itertools.cycle([b, b.mT, b[..., :1]]))
        ]
        pairs = [(a, b[..., :3]), (a[..., :5].mT, b), (a, b.mT), (a.mT, b[:, :6].mT)]
        return (
            solves,
            [products.gemm(x, y, precision=None) for x, y in pairs],
            [products.gemmt(a, b, lower=x, strict=x, precision=None) for x in (False, True)],
            products.gemms(a, b, hermitian=True, precision=None),
        )

    def solve(lower, transpose, unit, x):
        t = (np.tril if lower else np.triu)(np.where(unit & np.eye(n, dtype=bool), 1, a))
        return np.linalg.solve((t.mT if transpose else t).astype(float), x)

    p = a @ b
    expected = (
        [solve(*case, x) for case, x in zip(cases, itertools.cycle([b, b.mT, b[..., :1]]))],
        [p[..., :3], a[..., :5].mT @ b, a @ b.mT, a.mT @ b[:, :6].mT],
        [np.triu(p), np.tril(p, -1)],
        np.triu(p) + np.triu(p, 1).mT,
    )
    check(run, a, b, expected=expected)


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        ((3, 1, 5), (1, 2, 5)),
        *(
            pytest.param(*x, marks=slow)
            for x in [((1,), (21,)), ((21,), (1,)), ((1,), (3000,)), ((2, 1), (2, 200))]
        ),
    ],
    ids=str,
)
def test_shared_operands(of_a, of_b, rng):
    a, b = positive_definite(rng, (*of_a, 6, 6)), normal(rng, (*of_b, 6, 6))

    def run(a, b):
        factors = cholesky.CholeskyFactors.of(a)
        solves = factors.solve(b), lu.LUFactors.of(a).solve(b), factors.divide(b)
        return solves, products.gemm(a, b, precision=None)

    x = np.linalg.solve(a, b)
    check(run, a, b, expected=(x, x, np.linalg.solve(np.linalg.cholesky(a), b), a @ b))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=slow)])
def test_a_failing_matrix_spoils_no_other(dtype, rng):
    n, bad = 6, [1, 6, 11, 16]
    a = positive_definite(rng, (17, n, n), dtype)
    l, z = np.linalg.cholesky(a), np.linalg.inv(a)
    a[1], a[6, 2], a[6, :, 2], a[11, 3, 0], a[16, 5], a[16, :, 5] = np.nan, 0, 0, np.nan, 0, 0
    l[bad], z[bad] = np.tril(np.full((n, n), np.nan)), np.nan

    def run(a):
        factors = cholesky.CholeskyFactors.of(a)
        return factors.l, factors.inverse(), lu.LUFactors.of(a).inverse()

    check(run, a, expected=(l, z, z))


def test_pivots_that_were_tampered_with_spoil_no_other_matrix(rng):
    a = shuffled(rng, (9, 5, 5), float)
    (columns, pivots), z = lu_factors(a), np.linalg.inv(a)
    pivots[2, 4], pivots[8, 0], z[[2, 8]] = 5, -1, np.nan

    def run(columns, pivots):
        factors = lu.LUFactors(columns, columns[:, 0], pivots, pivots)
        return factors.inverse(), factors.solve(np.eye(5))

    check(run, columns, pivots, expected=(z, z))


def test_ties_between_pivots_and_exact_singularity(rng):
    a = rng.integers(-9, 9, (17, 7, 7)).astype(float)
    a[:, :, 0], a[:, 5] = rng.choice([-49, 49], (17, 7)), 0
    a[3], a[:, 5] = 0, a[:, 2]
    for _ in each_width():
        factors = lu.LUFactors.of(a)
        assert not factors.pivots[:, 0].any() and np.isfinite(factors.columns).all()
        assert (factors.diagonal == 0).any(-1).all()


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=slow)])
def test_the_whole_range_of_numbers(dtype, rng):
    """Neither the sum of two such entries nor the reciprocal of one is in range."""
    a = (np.eye(6) + 0.6 + rng.random((17, 1, 1)) / 8).astype(dtype)
    x, info = rng.random((17, 6, 2)).astype(dtype) / 8, np.finfo(dtype)
    scale = np.resize(
        np.array([2.0 ** (info.maxexp - 1), 2.0 ** (info.minexp + 30)], dtype), (17, 1, 1)
    )

    def run(a, b):
        return [f.of(a).solve(b) for f in (cholesky.CholeskyFactors, lu.LUFactors)]

    check(run, a * scale, a @ x * scale, expected=[x, x])


def test_products_are_native_only_in_a_batch_and_keep_their_derivatives(rng):
    x, y, dz = normal(rng, (6, 7)), normal(rng, (20, 7, 8)), normal(rng, (20, 6, 8))
    assert not native_calls(jax.jit(products.matmul).lower(x, y[0]))

    def run(x, y, dz):
        z, pullback = jax.vjp(jax.vmap(products.matmul, (None, 0)), x, y)
        return z, pullback(dz)

    check(run, x, y, dz, expected=(x @ y, (dz @ y.mT).sum(0), x.T @ dz))


def spectra(rng, n, dtype):
    """Ordinary, graded, tied, sparse, huge and tiny matrices, in a batch of 67."""
    info, x = np.finfo(dtype), normal(rng, (8, n, n))
    a, q, grades = x + x.mT, np.linalg.qr(x)[0], np.geomspace(1, info.tiny**0.45, n)
    kinds = [
        a,
        a * grades * grades[:, None],
        (a * grades * grades[:, None])[:, ::-1, ::-1],
        q * np.round(x[:, :1]) @ q.mT,
        np.round(a / 3),
        a * (info.max / 8 / n),
        a * (info.tiny / info.eps * 64),
        a * np.where(np.arange(n) < 2, 1, 0)[:, None] * np.eye(n)
        + np.pad(a[:, 2:, 2:] * info.tiny**0.8, [(0, 0), (2, 0), (2, 0)]),
        [np.zeros((n, n)), np.ones((n, n)), np.eye(n, k=1) + np.eye(n, k=-1)],
    ]
    a = np.concatenate(kinds).astype(dtype)
    return np.tril(a) + np.tril(a, -1).mT


@pytest.mark.parametrize(
    ("n", "dtype"),
    [
        (6, np.float64),
        *(
            pytest.param(n, t, marks=slow)
            for n in (3, 4, 9, 16, 25, 41)
            for t in (np.float32, np.float64)
        ),
    ],
)
def test_eigh(n, dtype, rng):
    a, eps = spectra(rng, n, dtype), np.finfo(dtype).eps
    peak = abs(a).max((1, 2), keepdims=True, initial=np.finfo(dtype).tiny).astype(float)
    expected = np.linalg.eigvalsh(a / peak)
    for _ in each_width():
        w, v = map(np.asarray, spectral.eigh(a))
        for values in w, np.asarray(spectral.eigvalsh(a)):
            np.testing.assert_allclose(values / peak[:, 0], expected, 0, 10 * n * eps)
        assert abs(a / peak @ v - v * (w[:, None] / peak)).max() < 10 * n * eps
        assert abs(v.mT @ v - np.eye(n)).max() < 10 * n * eps


@pytest.mark.parametrize("n", [6, pytest.param(13, marks=slow)])
def test_eigh_has_lapacks_signs_and_fails_row_by_row(n, rng):
    a = normal(rng, (67, n, n))
    a[5], a[7, :2, 2:], a[7, 2:, :2] = np.diag(np.arange(n) % 2), 0, 0
    w, v = np.linalg.eigh((a + a.mT) / 2)
    a[1, 0, 1], a[66, 2, 2], w[[1, 66]], v[[1, 66]] = np.nan, np.inf, np.nan, np.nan
    check(spectral.eigh, a, expected=(w, v), error=1e4)


def test_eigh_keeps_the_small_values_of_a_graded_matrix(rng):
    grades = np.geomspace(1, 1e-10, 6)
    p = np.eye(6) + positive_definite(rng, (64, 6, 6)) / 10
    a = p * grades * grades[:, None]
    smallest = 1 / np.linalg.eigvalsh(np.linalg.inv(p) / grades / grades[:, None])[:, -1]
    for _ in each_width():
        np.testing.assert_allclose(spectral.eigh(a)[0][:, 0], smallest, 1e-10)
