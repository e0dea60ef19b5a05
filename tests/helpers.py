from collections import Counter

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


def normal(rng, shape, dtype=float):
    x = rng.normal(size=shape)
    if np.issubdtype(dtype, np.complexfloating):
        x = x + 1j * rng.normal(size=shape)
    return np.asarray(x, dtype)


def adjoint(a):
    return a.mT.conj()


def with_spectrum(rng, w, dtype=float):
    q = np.linalg.qr(normal(rng, (len(w), len(w)), dtype))[0]
    return ((q * np.asarray(w)[None]) @ adjoint(q)).astype(dtype)


def with_eigenvalues(rng, w, dtype=float):
    """Not normal."""
    v = np.eye(len(w)) + normal(rng, (len(w), len(w)), dtype) / len(w)
    return v @ np.diag(w) @ np.linalg.inv(v)


def positive_definite(rng, shape, dtype=float):
    x = normal(rng, shape, dtype)
    return (x @ adjoint(x) / shape[-1] + np.eye(shape[-1])).astype(dtype)


def assert_close(actual, expected, tolerance=1e-11):
    """Relative to the largest finite expected entry. NaN is never close."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    atol = tolerance * abs(expected).max(initial=0, where=np.isfinite(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def count_primitives(f, *args):
    """What is left of `f` after dead-code elimination."""

    def names(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            for inner in jaxprs_in_params(eqn.params):
                yield from names(inner)

    jaxpr = jax.make_jaxpr(f)(*args).jaxpr
    return Counter(names(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))


def mostly_slow(values, *quick):
    """Parameters, of which the quick suite runs only those named."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in values]
