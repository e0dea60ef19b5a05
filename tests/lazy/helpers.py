import jax
import jax.numpy as jnp
import numpy as np

import thunks
from tests.helpers import assert_close
from thunks._jaxprs import equations


def weights(rng, *shape):
    return jnp.asarray(rng.normal(size=shape) / np.sqrt(shape[-1]), jnp.float32)


def largest_array(f, *args):
    """The most entries of any array in the program, at any depth."""
    jaxpr = jax.make_jaxpr(f)(*args).jaxpr
    return max(getattr(v.aval, "size", 0) for eqn in equations(jaxpr) for v in eqn.outvars)


def assert_same(actual, expected, tolerance=1e-5):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        assert_close(x.astype(float), y.astype(float), tolerance)


def assert_spares(f, *args, tolerance=1e-5):
    """`lazy(f)` gives what `f` does, and never has its largest array."""
    assert 2 * largest_array(thunks.lazy(f), *args) <= largest_array(f, *args)
    assert_same(jax.jit(thunks.lazy(f))(*args), jax.jit(f)(*args), tolerance)


def in_double(f, *args):
    widen = lambda x: x.astype(float) if x.dtype == np.float32 else x  # noqa: E731
    return jax.jit(f)(*jax.tree.map(widen, args))


def assert_as_accurate(f, *args):
    """NaN and infinity are where `f` has them, and elsewhere the error is within ten times its."""
    results = jax.jit(thunks.lazy(f))(*args), jax.jit(f)(*args), in_double(f, *args)
    for ours, plain, exact in zip(*(map(np.asarray, jax.tree.leaves(y)) for y in results)):
        is_finite = np.isfinite(plain)
        assert np.array_equal(ours[~is_finite], plain[~is_finite], equal_nan=True)
        ours, plain, exact = (x[is_finite].astype(float) for x in (ours, plain, exact))
        floor = np.finfo(np.float32).eps * np.linalg.norm(exact)
        assert np.linalg.norm(ours - exact) <= 10 * max(np.linalg.norm(plain - exact), floor)
