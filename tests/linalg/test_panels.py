"""Factorizations and solves in panels, which run on every JAX here, and from n = 16."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg as sl
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.catalog import arguments, function
from tests.helpers import (
    adjoint,
    assert_close,
    count_primitives,
    normal,
    positive_definite,
    with_spectrum,
)
from thunks import blas, linalg
from thunks._kernels import products as _products
from thunks.testing import check_rule

SIZES = {"n": 21, "k": 5}
OPS = ["trsm", "gaussian_logpdf", "cholesky", "solve_pd", "solve", "det"]


@pytest.fixture(autouse=True, scope="module")
def _small_panels():
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_products, "LAPACK_IS_SERIAL", True)
        patch.setattr(_products, "SMALLEST_PANEL", 2)
        yield


def test_these_sizes_are_split(rng):
    counts = count_primitives(linalg.solve_pd, *arguments("solve_pd", rng, **SIZES))
    assert counts["cholesky"] == 4
    assert counts["triangular_solve"] >= 8


@pytest.mark.parametrize(
    ("lower", "unit", "trans"), list(itertools.product([True, False], [True, False], "NC"))
)
def test_a_solve_reads_only_its_triangle(lower, unit, trans, rng):
    _, a, b = arguments("trsm", rng, complex, **SIZES)
    expected = sl.solve_triangular(a, b, trans, lower, unit)
    is_read = np.tri(len(a), k=-unit, dtype=bool)
    a = np.where(is_read if lower else is_read.T, a, np.nan)
    assert_close(blas.trsm(1, a, b, lower=lower, trans=trans, unit_diagonal=unit), expected)


def test_solves_against_closed_forms(rng):
    a, (b, dx) = positive_definite(rng, (21, 21), complex), normal(rng, (2, 3, 21, 5), complex)
    for f, matrix in (linalg.solve_pd, a), (linalg.solve, a[::-1]):
        x, db = np.linalg.solve(matrix, b), np.linalg.solve(matrix.T, dx)
        da = -(db @ x.mT).sum(0)
        value, pullback = jax.vjp(f, matrix, b)
        assert_close([value, pullback(dx)[1]], [x, db])
        assert_close(pullback(dx)[0], da if f is linalg.solve else (da + adjoint(da)) / 2)


def test_an_ill_conditioned_factor_is_backward_stable(rng):
    a = with_spectrum(rng, np.logspace(0, -14, 21), complex)
    l = np.asarray(linalg.cholesky(a))
    assert not np.triu(l, 1).any()
    assert_close(l @ adjoint(l), a, 1e-15)


@pytest.mark.parametrize("pivot", [0, 10, 20])
def test_one_bad_pivot_spoils_its_whole_factor_and_no_other(pivot):
    a = np.stack([4 * np.eye(21)] * 2)
    a[0, pivot, pivot] = -1
    expected = [np.tril(np.full((21, 21), np.nan)), 2 * np.eye(21)]
    for f in linalg.cholesky, jax.vmap(linalg.cholesky):
        np.testing.assert_array_equal(f(a), expected)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.slow
def test_derivatives(name, rng):
    check_rule(function(name), *arguments(name, rng, complex, **SIZES))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.slow
def test_a_sharded_batch_is_never_gathered(name, rng):
    def run(*args):
        y, pullback = jax.vjp(function(name), *args)
        return y, *pullback(y)

    args = arguments(name, rng, batch=(4,), **SIZES)
    expected = jax.jit(run)(*args)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,))):
        args = jax.device_put(args, P("i"))
        for f in run, jax.shard_map(run, out_specs=P("i")):
            compiled = jax.jit(f).lower(*args).compile()
            assert "all-gather" not in compiled.as_text()
            jax.tree.map(assert_close, compiled(*args), expected)
