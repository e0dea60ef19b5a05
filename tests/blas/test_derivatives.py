import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.blas.test_values import all_flags, oriented
from tests.catalog import BLAS, arguments
from tests.helpers import assert_close, count_primitives, normal
from thunks import blas
from thunks.testing import check_rule


def vjp(f, args, subset):
    def of_subset(*xs):
        given = dict(zip(subset, xs))
        return f(*(given.get(i, x) for i, x in enumerate(args)))

    return jax.vjp(of_subset, *(args[i] for i in subset))


@pytest.mark.parametrize("name", [name for name in BLAS if len(all_flags(name)) > 1])
def test_every_flag(name, rng):
    """One function sums the op over all its flags, each with its own weight."""
    f = getattr(blas, name)

    def total(args):
        results = [f(*oriented(name, args, flags), **flags) for flags in all_flags(name)]
        return sum(jnp.sin(i + 1.0) * y.ravel() for i, y in enumerate(results))

    args = arguments(name, rng, complex, n=3)
    directions = [normal(rng, x.shape, x.dtype) for x in args]
    (y, dy), pullback = jax.jit(
        lambda: (jax.jvp(total, [args], [directions]), jax.vjp(total, args)[1])
    )()
    step = jax.jit(lambda t: total([x + t * v for x, v in zip(args, directions)]))
    assert_close(dy, (step(1e-5) - step(-1e-5)) / 2e-5, 1e-8)
    (dxs,) = jax.jit(lambda pullback: pullback(y))(pullback)
    assert_close(sum((dx * v).sum().real for dx, v in zip(dxs, directions)), (y * dy).sum().real)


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


@pytest.mark.parametrize("name", COSTS)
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


def test_gemm_keeps_only_alpha_and_b_for_a(rng):
    _, pullback = vjp(blas.gemm, jax.device_put(arguments("gemm", rng)), [1])
    assert sorted(jnp.shape(x) for x in jax.tree.leaves(pullback)) == [(), (2, 3)]


@pytest.mark.parametrize(
    ("name", "flags", "plain"),
    [
        ("herk", {}, lambda k, a: k * a @ a.T.conj()),
        ("syr2k", {}, lambda k, a, b: k * (a @ b.T + b @ a.T)),
        ("trmm", {}, lambda k, a, b: k * jnp.tril(a) @ b),
        (
            "trmm",
            {"lower": False, "unit_diagonal": True},
            lambda k, a, b: k * (jnp.triu(a, 1) @ b + b),
        ),
        ("trsm", {"trans": "C"}, lambda k, a, b: k * jnp.linalg.solve(jnp.tril(a).T.conj(), b)),
    ],
)
def test_large_enough_for_panels(name, flags, plain, rng):
    args = arguments(name, rng, complex, n=515, k=70)[: plain.__code__.co_argcount]
    dy = normal(rng, jax.eval_shape(plain, *args).shape, complex)

    def run(f):
        y, pullback = jax.vjp(f, *args)
        return y, *pullback(dy)

    for got, expected in zip(
        jax.jit(lambda: run(lambda *args: getattr(blas, name)(*args, **flags)))(), run(plain)
    ):
        assert_close(got, expected)
