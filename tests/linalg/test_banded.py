import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, count_primitives, normal
from thunks.linalg import BandedCholesky, solve_banded

SLOW = pytest.mark.slow


def is_inside(shape, upper):
    row, j = np.indices(shape)
    return (row + j - upper >= 0) & (row + j - upper < shape[1])


def dense(ab, upper):
    i, j = np.indices((ab.shape[1],) * 2)
    row = upper + i - j
    return jnp.where((row >= 0) & (row < len(ab)), ab[row.clip(0, len(ab) - 1), j], 0)


def banded(a, shape, upper):
    row, j = np.indices(shape)
    return jnp.where(is_inside(shape, upper), a[(row + j - upper).clip(0, len(a) - 1), j], 0)


def agree(ours, formula, ab, upper, b, rng):
    """In value and in both modes, with NaN in all the storage that lies outside the matrix."""
    inside = is_inside(ab.shape, upper)
    dab, db = (normal(rng, x.shape, x.dtype) for x in (ab, b))
    dys = jax.tree.map(lambda y: normal(rng, y.shape, y.dtype), jax.eval_shape(formula, ab, b))

    @partial(jax.jit, static_argnums=0)
    def run(f, ab, dab):
        ys, pullback = jax.vjp(f, ab, b)
        return jax.tree.leaves([pullback(dys), ys, jax.jvp(f, (ab, b), (dab, db))[1]])

    got = run(ours, np.where(inside, ab, np.nan), np.where(inside, dab, np.nan))
    for x, expected in zip(got, run(formula, ab, dab), strict=True):
        assert_close(x, expected, 1e-9)
    assert not np.asarray(got[0])[~inside].any()


@pytest.mark.parametrize(
    ("lower", "upper", "n", "columns", "dtype"),
    [(2, 1, 9, (), float)]
    + [
        pytest.param(*case, marks=SLOW)
        for case in [
            (1, 3, 11, (3,), complex), (0, 0, 4, (2,), float), (0, 2, 6, (), complex),
            (3, 0, 7, (1,), float), (7, 5, 4, (2,), float), (1, 1, 1, (), float),
            (20, 30, 90, (), complex),
        ]
    ],
)  # fmt: skip
def test_solve_banded_against_the_dense_solve(lower, upper, n, columns, dtype, rng):
    ab, b = normal(rng, (lower + upper + 1, n), dtype), normal(rng, (n, *columns), dtype)
    if lower and upper and n > 1:
        ab[upper, ::2] = 0  # so that it must pivot
    ours = partial(solve_banded, (lower, upper))
    agree(ours, lambda ab, b: jnp.linalg.solve(dense(ab, upper), b), ab, upper, b, rng)


def positive_band(rng, width, n, dtype, lower):
    ab = normal(rng, (width, n), dtype)
    ab[0 if lower else -1] += 4 * width
    return ab


@pytest.mark.parametrize(
    ("width", "n", "columns", "dtype", "lower"),
    [
        pytest.param(*case, marks=SLOW)
        for case in [
            (3, 8, (), float, False), (4, 9, (2,), complex, True), (2, 6, (), complex, False),
            (1, 3, (), float, True), (6, 3, (2,), float, False), (5, 1, (), float, True),
            (70, 100, (), complex, False),
        ]
    ],
)  # fmt: skip
def test_every_method_against_the_dense_formula(width, n, columns, dtype, lower, rng):
    ab, upper = positive_band(rng, width, n, dtype, lower), 0 if lower else width - 1

    def ours(ab, b):
        k = BandedCholesky(ab, lower)
        return k.factor, k.solve(b), k.logdet(), k.quad(b.T), k.inverse_band()

    def formula(ab, b):
        a = dense(ab, upper)
        a = a + adjoint(a) - jnp.diag(a.diagonal().real)
        z, factor = jnp.linalg.inv(a), jnp.linalg.cholesky(a, upper=not lower)
        like_ab = partial(banded, shape=ab.shape, upper=upper)
        form = (b.conj() * (z @ b)).real.sum(0)
        return like_ab(factor), z @ b, jnp.linalg.slogdet(a)[1], form, like_ab(z)

    agree(ours, formula, ab, upper, normal(rng, (n, *columns), dtype), rng)


@pytest.mark.parametrize("lower", [False, True])
def test_the_storage_is_that_of_scipy(lower, rng):
    ab = positive_band(rng, 3, 7, complex, lower) * is_inside((3, 7), 0 if lower else 2)
    assert_close(BandedCholesky(ab, lower).factor, sl.cholesky_banded(ab, lower=lower))


def test_l_and_u_as_users_pass_it(rng):
    ab, b = rng.integers(1, 9, (4, 6)), [1, 2, 3, 4, 5, 6]
    for l_and_u in (2, 1), [2, 1], np.array([2, 1]):
        assert_close(solve_banded(l_and_u, ab, b), sl.solve_banded((2, 1), ab, b))


@SLOW
def test_a_long_chain_against_closed_forms():
    """The second difference has det = n + 1, and (i + 1) (n - j) / (n + 1) above its inverse."""
    n = 5000
    ab, j = np.stack([np.full(n, -1.0), np.full(n, 2.0)]), np.arange(n)
    z = np.stack([j * (n - j), (j + 1) * (n - j)]) / (n + 1)
    value, gradient = jax.value_and_grad(lambda ab: BandedCholesky(ab).logdet())(ab)
    np.testing.assert_allclose(value, np.log(n + 1), rtol=1e-9)
    assert_close(gradient, z * np.array([[2], [1]]), 1e-9)
    assert_close(solve_banded((1, 1), ab[[0, 1, 0]], np.ones(n)), (j + 1) * (n - j) / 2, 1e-9)


def test_a_matrix_outside_the_domain_spoils_only_itself():
    ab = np.array([[[0, 1.0, 1], [2, 2, d]] for d in (2, 0.5, np.nan)])
    k = BandedCholesky(ab)
    gradient = jax.grad(lambda ab: BandedCholesky(ab).logdet().sum())(ab)
    for y in k.logdet(), k.solve(np.ones(3)), k.factor[..., 1:], gradient[..., 1:]:
        assert np.isfinite(y[0]).all() and np.isnan(y[1:]).all()
    assert not gradient[:, 0, 0].any()
    assert not np.isfinite(solve_banded((1, 1), np.ones((3, 2)), np.arange(2))).any()


def likelihood(ab, b):
    k = BandedCholesky(ab)
    return k.logdet() + jnp.sin(k.solve(b)).sum()


def test_the_methods_share_one_factorization_and_one_sweep():
    names = count_primitives(jax.grad(likelihood), np.ones((3, 50)), np.ones(50))
    assert names["thunks_pbtrf"] == names["thunks_pbtrf_pullback"] == 1


@SLOW
@pytest.mark.parametrize("width", [3, 17])
def test_temporaries_are_a_few_bands(width):
    def temporaries(f, *args):
        return (
            jax.jit(jax.grad(f, (0, 1))).lower(*args).compile().memory_analysis().temp_size_in_bytes
        )

    ab, many = np.ones((width, 20_000)), np.ones((64, 20_000))
    solve = partial(solve_banded, (width // 2, width // 2))
    assert temporaries(likelihood, ab, many[0]) <= 5 * ab.nbytes
    assert temporaries(lambda ab, b: jnp.sin(solve(ab, b)).sum(), ab, many[0]) <= 5 * ab.nbytes
    for f in (
        lambda ab, xs: BandedCholesky(ab).quad(xs).sum(),
        lambda ab, xs: jnp.sin(jax.vmap(solve, (None, 0))(ab, xs)).sum(),
    ):  # a batch that shares the matrix makes one band
        assert temporaries(f, ab, many) <= 5 * (ab.nbytes + many.nbytes)


@SLOW
def test_the_object_passes_through_jit_scan_vmap_and_pickle(rng):
    ab, bs = positive_band(rng, 3, 6, float, True), normal(rng, (4, 6))
    make = partial(BandedCholesky, lower=True)

    def looped(ab):
        return jax.lax.scan(lambda k, b: (k, k.quad(b)), jax.jit(make)(ab), bs)[1].sum()

    assert_close(jax.grad(looped)(ab), jax.grad(lambda ab: make(ab).quad(bs).sum())(ab))
    stacked = jax.vmap(make)(np.stack([ab, 2 * ab]))
    assert repr(stacked) == "<thunks.linalg.BandedCholesky of float64[2, 3, 6]>"
    assert_close(np.diff(pickle.loads(pickle.dumps(stacked)).logdet()), [6 * np.log(2)])


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: solve_banded((1, 1), np.ones((2, 4)), np.ones(4)), r"2 rows.*u \+ 1 = 3"),
        (lambda: solve_banded((1, 1), np.ones((3, 4)), np.ones(3)), r"b has shape \(3,\)"),
        (lambda: solve_banded(1, np.ones((3, 4)), np.ones(4)), "l_and_u is 1. Pass"),
        (lambda: solve_banded((3, -1), np.ones((3, 4)), np.ones(4)), r"l_and_u is \(3, -1\)"),
        (lambda: BandedCholesky(np.ones(4)), r"BandedCholesky: ab has shape \(4,\)"),
        (lambda: BandedCholesky(np.ones((0, 4))), "no rows"),
        (lambda: BandedCholesky(np.ones((1, 4)), "U"), "lower is 'U'"),
        (lambda: BandedCholesky(np.ones((1, 4))).solve(np.ones(3)), r"solve: .*b has shape \(3,"),
    ],
)
def test_bad_arguments(call, says):
    with pytest.raises(ValueError, match=says):
        call()
