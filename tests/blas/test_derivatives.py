import inspect
import itertools
import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.blas.test_values import all_flags, oriented
from tests.catalog import BLAS, arguments
from tests.helpers import assert_close, count_primitives, mostly_slow, normal
from thunks import blas, explain
from thunks._kernels import products
from thunks.testing import check_rule


def vjp(f, args, subset):
    def of_subset(*xs):
        given = dict(zip(subset, xs))
        return f(*(given.get(i, x) for i, x in enumerate(args)))

    return jax.vjp(of_subset, *(args[i] for i in subset))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", mostly_slow([name for name in BLAS if len(all_flags(name)) > 1], "her2k")
)
def test_every_flag(name, rng):
    """One function sums the op over all its flags, each with its own weight."""
    f = getattr(blas, name)

    def total(args):
        results = [f(*oriented(name, args, flags), **flags) for flags in all_flags(name)]
        return sum(jnp.sin(i + 1.0) * y.ravel() for i, y in enumerate(results))

    args = arguments(name, rng, complex, n=5)
    directions = [normal(rng, x.shape, x.dtype) for x in args]
    (y, dy), pullback = jax.jit(
        lambda: (jax.jvp(total, [args], [directions]), jax.vjp(total, args)[1])
    )()
    step = jax.jit(lambda t: total([x + t * v for x, v in zip(args, directions)]))
    assert_close(dy, (step(1e-5) - step(-1e-5)) / 2e-5, 1e-8)
    (dxs,) = jax.jit(lambda pullback: pullback(y))(pullback)
    assert_close(sum((dx * v).sum().real for dx, v in zip(dxs, directions)), (y * dy).sum().real)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemm", "syrk", "trsm"])
def test_at_zero_alpha_and_beta(name, rng):
    check_rule(
        getattr(blas, name), *(x if x.ndim else 0.0 for x in arguments(name, rng, n=2)), modes="rev"
    )


# The products and solves in the backward pass, as a function of which arguments are wanted.
COSTS = {
    "gemm": lambda alpha, a, b, beta, c: (a + b, 0),
    "hemm": lambda alpha, a, b, beta, c: (a + b, 0),
    "herk": lambda alpha, a, beta, c: (a, 0),
    "her2k": lambda alpha, a, b, beta, c: (a + b, 0),
    "trmm": lambda alpha, a, b: (a + b, 0),
    "trsm": lambda alpha, a, b: (a, a or b),
    "trsv": lambda a, x: (a, 1),
    "gemv": lambda alpha, a, x, beta, y: (a + x, 0),
}


@pytest.mark.parametrize("name", mostly_slow(COSTS, "trsm"))
def test_no_subset_pays_for_another(name, rng):
    args = arguments(name, rng)
    for wanted in list(itertools.product([0, 1], repeat=len(args)))[1:]:
        y, pullback = jax.eval_shape(
            lambda args, w=wanted: vjp(getattr(blas, name), args, np.flatnonzero(w).tolist()), args
        )
        counts = count_primitives(lambda pullback, dy: pullback(dy), pullback, y)
        products, solves = COSTS[name](*wanted)
        assert counts["thunks_trsm"] == solves
        # An outer product of vectors may be spelled without `dot_general`.
        assert (
            products - (name[-1] == "v" and wanted[name == "gemv"])
            <= counts["dot_general"]
            <= products
        )


def test_a_gradient_compiled_ahead_of_time_is_the_gradient():
    x = np.array([3.0, 4.0])
    assert_close(jax.jit(jax.grad(blas.nrm2)).lower(x).compile()(x), x / 5)
    assert_close(pickle.loads(pickle.dumps(blas.nrm2)).lower(x).compile()(x), 5)


def test_gemm_keeps_only_alpha_and_b_for_a(rng):
    _, pullback = vjp(blas.gemm, jax.device_put(arguments("gemm", rng)), [1])
    assert sorted(jnp.shape(x) for x in jax.tree.leaves(pullback)) == [(), (2, 3)]


@pytest.mark.parametrize("name", mostly_slow(BLAS, "symm", "ger"))
def test_explain_names_the_op_and_its_arguments(name, rng):
    f, args = getattr(blas, name), arguments(name, rng, n=2)
    flags = all_flags(name)[-1]  # from the right, where an op has a side
    args, names = oriented(name, args, flags), list(inspect.signature(f).parameters)[: len(args)]
    for i, wanted in enumerate(names):
        (rule,) = explain(partial(f, **flags), *args, argnums=i).rules
        assert (rule.name, list(rule.cotangents)) == (name, names)
        assert [key for key, x in rule.cotangents.items() if x != "skipped"] == [wanted]


@pytest.mark.parametrize("name", mostly_slow(BLAS, "herk", "nrm2"))
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_strict_promotion(name, dtype, rng):
    f, args = getattr(blas, name), arguments(name, rng, dtype)

    def second(*args):
        def first(*args):
            y, pullback = jax.vjp(f, *args)
            return y, pullback(y)

        return jax.jvp(first, args, args)

    with jax.numpy_dtype_promotion("strict"):
        (y, _), _ = jax.jit(second).lower(*args).out_info
        loose = jax.eval_shape(lambda: f(*(x if x.ndim else 2 for x in args)))
    assert y.dtype == loose.dtype and y.dtype in (dtype, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["symm", "hemm", "syrk", "herk", "syr2k", "her2k", "trmm", "trsm"])
def test_kernels_give_what_plain_products_give(name, rng, monkeypatch):
    """For every flag, with the first matrix shared by a batch and then the other operands."""
    f, args = getattr(blas, name), arguments(name, rng, complex, (2,), n=6, k=5, m=7)

    def run(args):
        results = []
        for i, flags in enumerate(all_flags(name)):
            given = [x[0] if (j == 1) == (i % 3 == 0) else x for j, x in enumerate(args)]
            y, pullback = jax.vjp(partial(f, **flags), *oriented(name, given, flags))
            results.append((y, pullback(y)))
        return results

    plain = jax.jit(lambda args: run(args))(args)
    monkeypatch.setattr(products, "is_large", lambda *sides: True)
    f.clear_cache()
    try:
        traced = jax.jit(lambda args: run(args)).trace(args)
        assert re.search("thunks_(gemm|sy)", str(traced.jaxpr))
        jax.tree.map(assert_close, traced.lower().compile()(args), plain)
    finally:
        f.clear_cache()


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("syrk", lambda k, a: k * a @ a.T),
        pytest.param("trmm", lambda k, a, b: k * jnp.tril(a) @ b, marks=pytest.mark.slow),
    ],
)
def test_both_modes_at_a_size_for_kernels(name, plain, rng):
    args = arguments(name, rng, n=160, k=48)[: plain.__code__.co_argcount]

    def run(f, args):
        y, pullback = jax.vjp(f, *args)
        return y, *pullback(jnp.triu(y)), jax.jvp(f, args, args)[1]

    results = jax.jit(lambda args: [run(f, args) for f in (getattr(blas, name), plain)])(args)
    jax.tree.map(assert_close, *results)


@pytest.mark.parametrize("norm", [blas.nrm2, blas.asum])
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (jax.jacfwd, jax.jacrev),
        pytest.param(jax.jacrev, jax.jacrev, marks=pytest.mark.slow),
        pytest.param(jax.jacfwd, jax.jacfwd, marks=pytest.mark.slow),
        pytest.param(jax.jacrev, jax.jacfwd, marks=pytest.mark.slow),
    ],
)
def test_a_squared_norm_has_no_false_hessian_at_zero(norm, outer, inner):
    hessian = jax.jit(outer(inner(lambda x: norm(x) ** 2)))
    assert np.isnan(hessian(np.zeros(2)).diagonal()).all()
    expected = 2 * np.eye(2) if norm is blas.nrm2 else [[2, -2], [-2, 2]]
    assert_close(hessian(np.array([3.0, -4])), expected)


def test_the_distance_from_a_point_to_itself_spoils_no_hessian():
    hessian = jax.jit(jax.hessian(lambda x: (blas.nrm2(x[:, None] - x[None]) ** 2).sum()))
    assert_close(hessian(np.array([[1.0], [3]])).squeeze(), [[4, -4], [-4, 4]])
