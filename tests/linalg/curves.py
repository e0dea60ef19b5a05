"""Derivatives along a random line, against differences of a reference in NumPy."""

import jax
import numpy as np

from tests.helpers import assert_close, normal

POINTS = np.arange(-4, 5)


def assert_derivatives(f, reference, x, rng, order=2, *, modes="rfr", step=3e-3):
    """`modes` has "r" for reverse or "f" for forward, from the innermost derivative outwards."""
    direction = jax.tree.map(lambda x: normal(rng, np.shape(x), np.result_type(x)), x)
    weights = jax.tree.map(
        lambda y: normal(rng, np.shape(y), y.dtype), jax.tree.leaves(reference(x))
    )

    def along(g):
        def loss(t):
            ys = jax.tree.leaves(g(jax.tree.map(lambda x, dx: x + t * dx, x, direction)))
            return sum((y * weight).real.sum() for y, weight in zip(ys, weights, strict=True))

        return loss

    def extend(g, mode):
        def with_next(t):
            if mode == "f":
                values, slopes = jax.jvp(g, (t,), (1.0,))
                return [*values, slopes[-1]]
            slope, values = jax.grad(lambda t: ((ys := g(t))[-1], ys), has_aux=True)(t)
            return [*values, slope]

        return with_next

    ours = lambda t: [along(f)(t)]  # noqa: E731
    for mode in modes[:order]:
        ours = extend(ours, mode)
    series = np.polynomial.polynomial.polyfit(
        POINTS, [along(reference)(step * i) for i in POINTS], 8
    )
    for k, got in enumerate(jax.jit(ours)(0.0)):
        assert_close(got, series[k] * [1, 1, 2, 6][k] / step**k, [1e-11, 1e-9, 1e-7, 1e-5][k])
