"""Derivatives along a random line, against those of a polynomial fitted to a reference."""

import jax
import numpy as np

from tests.helpers import normal


def assert_derivatives(ours, reference, args, modes, *, radius=1e-2, tolerance=1e-7):
    """Each mode has a letter for each order, "f" for forward and "r" for reverse, innermost first.

    All of it runs under strict dtype promotion.
    """
    rng, value = np.random.default_rng(1), reference(*args)
    directions = [normal(rng, x.shape, x.dtype) for x in args]
    weights = normal(rng, value.shape, value.dtype)

    def along(f, args):
        def moved(t):
            return (x + t.astype(x.dtype) * d for x, d in zip(args, directions))

        return lambda t: (weights * f(*moved(t))).sum().real

    def derivative(mode, args):
        f = along(ours, args)
        for letter in mode:
            f = jax.grad(f) if letter == "r" else lambda t, f=f: jax.jvp(f, (t,), (t * 0 + 1,))[1]
        return f(jax.numpy.zeros(()))

    with jax.numpy_dtype_promotion("strict"):
        results = jax.jit(lambda *args: [derivative(mode, args) for mode in modes])(*args)
    line = along(reference, args)
    fit = np.polynomial.Chebyshev.interpolate(lambda ts: [*map(line, ts)], 10, [-radius, radius])
    for mode, got in zip(modes, results):
        expected = fit.deriv(len(mode))(0)
        np.testing.assert_allclose(got, expected, tolerance * 30 ** (len(mode) - 1), err_msg=mode)


def with_eigenvalues(rng, w, dtype=float):
    """Not normal."""
    v = np.eye(len(w)) + normal(rng, (len(w), len(w)), dtype) / len(w)
    return v @ np.diag(w) @ np.linalg.inv(v)
