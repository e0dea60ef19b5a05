"""What every op must do."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.catalog import BLAS, LINALG, OPS, arguments, function
from tests.helpers import assert_close
from thunks import blas, linalg
from thunks.testing import check_rule
from thunks.testing._pose import pose, read

SWEEP = int(os.environ.get("THUNKS_SWEEP", 1))
UNROLLED = "trsm", "gaussian_logpdf", "logdet_pd", "inv_pd", "cholesky", "solve_pd", "solve"
QUICK = "nrm2", "trsv", "logdet_pd", "eigvalsh"
every_op = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in OPS]
)


def test_the_catalog_is_complete():
    assert (set(BLAS), set(LINALG)) == (set(blas.__all__), set(linalg.__all__))


def value_and_gradient(f):
    def loss(*args):
        return sum(jnp.sin(y.real + y.imag).sum() for y in jax.tree.leaves(f(*args)))

    return lambda *args: jax.value_and_grad(loss, range(len(args)))(*args)


@pytest.mark.slow
@every_op
def test_derivatives(name, rng):
    """Each nesting of the modes is a compile, so by default the next test stands for the others."""
    order = 1 if name.endswith("_are") else None  # test_riccati.py has the second, at far less cost
    modes = ("rev", "fwd") if SWEEP > 1 else "rev"
    check_rule(function(name), *arguments(name, rng, complex, n=5), order=order, modes=modes)


@every_op
def test_forward_mode_of_the_value_and_the_gradient(name, rng):
    f = function(name) if name.endswith("_are") else value_and_gradient(function(name))
    args, directions = (arguments(name, rng, complex, n=5) for _ in range(2))

    @jax.jit
    def at(t):
        moved = [x + t * v for x, v in zip(args, directions)]
        return [*map(jax.tree.leaves, jax.jvp(f, moved, directions))]

    h = 2.0**-17
    for dy, *ys in zip(at(0.0)[1], *(at(k * h)[0] for k in (-2, -1, 1, 2)), strict=True):
        assert_close(dy, np.tensordot([1, -8, 8, -1], ys, 1) / (12 * h), 1e-6)


@pytest.mark.parametrize("name", UNROLLED)
@pytest.mark.slow
def test_derivatives_of_unrolled_factorizations(name, rng):
    check_rule(function(name), *arguments(name, rng, complex, n=3), modes="rev")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trsm", "logdet_pd", "det", "eigvalsh", "sqrtm"])
def test_kernels_let_the_tester_use_double_precision(name, rng):
    def mixed(*args):
        return function(name)(*(x.astype("float32") for x in args))

    args = tuple(arguments(name, rng, np.float32, n=5))
    for f in function(name), mixed:
        problem, _ = pose(f, read(f, args, {}, None, None, None), None, 0, None)
        assert problem.in_double(["reverse"]).eps == np.finfo(float).eps


@pytest.mark.parametrize(
    ("name", "n"),
    [(name, 8) for name in OPS]
    + [(name, 2) for name in (OPS if SWEEP > 1 else [*UNROLLED, "det", "eigh", "svd", "sqrtmh"])],
)
@pytest.mark.slow
def test_batches_broadcast(name, n, rng):
    """In float32, with the first matrix shared where there are other arguments to batch."""
    f, args = function(name), arguments(name, rng, np.float32, (2,), n=n)
    shared = (
        max(range(len(args)), key=lambda i: args[i].ndim)
        if len(args) > 1 and not name.endswith("funmh")
        else None
    )
    axes = [None if i == shared else 0 for i in range(len(args))]
    args = [x if axis == 0 else x[0] for x, axis in zip(args, axes)]
    inputs = [[np.array(x[i] if a == 0 else x, float) for x, a in zip(args, axes)] for i in (0, 1)]
    one = jax.jit(value_and_gradient(f))
    rows = [one(*row) for row in inputs]
    ways = [value_and_gradient(batched) for batched in (f, jax.vmap(f, axes))]
    for value, gradients in jax.jit(lambda *args: [way(*args) for way in ways])(*args):
        assert value.dtype == np.float32
        np.testing.assert_allclose(value, rows[0][0] + rows[1][0], atol=1e-3)
        for got, axis, *expected in zip(gradients, axes, rows[0][1], rows[1][1]):
            assert_close(got, np.stack(expected) if axis == 0 else sum(expected), 1e-3)


@every_op
def test_empty_dimensions(name, rng):
    f = value_and_gradient(function(name))
    cases = [arguments(name, rng, batch=(0,))]
    if name not in ("eigh", "svd"):  # whose wrappers index the vectors
        cases.append(arguments(name, rng, n=0))
    values = [value for value, _ in jax.jit(lambda cases: [f(*args) for args in cases])(cases)]
    assert values[0] == 0 and np.isfinite(values).all()


@every_op
def test_lowers_for_cuda(name, rng):
    args = arguments(name, rng, np.float32, n=20, k=18)
    f = jax.jit(value_and_gradient(function(name)))
    text = jax.export.export(f, platforms=["cuda"])(*args).mlir_module()
    assert "lapack" not in text and "callback" not in text
    if name in LINALG:  # no product may round to TF32
        assert text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]")


def bare(name):
    """The op without the catalog's wrapper, whose own arithmetic may mix types."""
    op = getattr(blas if name in BLAS else linalg, name)
    if name.endswith("funmh"):
        return lambda a, t: op(lambda w, t: jnp.sin(t * w), a, t)
    if name in ("projector", "low_rank"):
        return lambda a: op(a, 1)
    if name == "solve_banded":
        return lambda ab, b: op((1, 1), ab, b)
    methods = {
        "BandedCholesky": lambda k, b, x: (
            (k.solve(b), k.logdet(), k.inverse_band(), k.quad(x), k.factor)
        ),
        "Cholesky": lambda k, b, x: (k.solve(b), k.logdet(), k.inverse(), k.quad(x), k.factor),
        "LU": lambda lu, b: (lu.solve(b, "C"), lu.slogdet(), lu.inverse()),
        "Spectral": lambda h: (h.apply(jnp.exp), h.trace(jnp.log), h.projector(1)),
    }
    return (lambda a, *rest: methods[name](op(a), *rest)) if name in methods else op


@pytest.mark.slow
@every_op
def test_strict_dtype_promotion(name, rng):
    """Lowered too, since that is when a kernel's implementation is traced."""

    def both_modes(*args):
        y, pullback = jax.vjp(bare(name), *args)
        return pullback(y), jax.jvp(bare(name), args, args)

    cases = arguments(name, rng, np.complex64, n=3), arguments(name, rng, np.float32, n=8)
    with jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(lambda cases: [both_modes(*args) for args in cases]).lower(cases)
    assert {np.finfo(y.dtype).bits for y in jax.tree.leaves(lowered.out_info)} == {32}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OPS if name.islower()])
def test_clear_cache(name, rng):
    """An op's trace is reused until its cache is cleared."""
    op, args = getattr(blas if name in BLAS else linalg, name), arguments(name, rng, n=5)
    f = (lambda a, _: op(jnp.sin, a)) if name.endswith("funmh") else bare(name)

    def trace():
        eqns = jax.make_jaxpr(lambda *args: f(*args))(*args).eqns
        return max(
            (e.params["jaxpr"] for e in eqns if "jaxpr" in e.params), key=lambda j: len(j.eqns)
        )

    first = trace()
    assert trace() is first
    op.clear_cache()
    assert trace() is not first
