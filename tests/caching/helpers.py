import jax
import numpy as np
import pytest

import thunks
from tests.caching.released_writer import JAX_VERSIONS

SCALAR = jax.ShapeDtypeStruct((), np.float64)

wraps = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def assert_served(f, *, is_traced, versions=JAX_VERSIONS):
    """That every call was a hit. Another JAX may trace differently, which is a miss by design."""
    hits, misses, *_ = f.cache_info()
    if misses and is_traced and jax.__version__ not in versions:
        pytest.skip(f"no stored entry has the trace of JAX {jax.__version__}: run the writer")
    assert hits and not misses


class Cube:
    """x³, which logs each real run of its forward and its backward pass."""

    def __init__(self, **options):
        self._log = log = []

        @thunks.custom_vjp
        def cube(x):
            jax.debug.callback(lambda: log.append("forward"))
            return x**3

        def pullback(x, dy):
            jax.debug.callback(lambda: log.append("backward"))
            return (3 * x**2 * dy,)

        cube.defvjp(lambda x: (cube(x), x), pullback)
        self.f = thunks.memoize(lambda x: cube(x), **options)

    @property
    def runs(self):
        jax.effects_barrier()
        return len(self._log)
