"""Several threads that share a memoized function."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

from tests.caching.helpers import SCALAR
from thunks import memoize

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("store", ["host", "device"])
def test_threads_share_a_compiled_function(store):
    """As the manual says: with a lock for the device store, and without for the host's."""
    lock = threading.Lock() if store == "device" else contextlib.nullcontext()
    f = memoize(jnp.square, store=store, maxsize=8)
    compiled = jax.jit(f)

    def call(i):
        with lock:
            return float(compiled(float(i % 5)))

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(call, range(200))] == [(i % 5) ** 2 for i in range(200)]
    assert sum(f.cache_info()[:2]) == 200


@pytest.mark.parametrize("store", ["host", "device"])
def test_threads_that_miss_together_compute_once(store):
    calls, start = [], threading.Barrier(8)
    f = memoize(
        lambda x: calls.append(1) or threading.Event().wait(0.1) or x,
        result_shape=SCALAR,
        store=store,
        maxsize=4,
    )
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: (start.wait(), f(1.0))[1], range(8))) == [1] * 8
    assert len(calls) == 1 and f.cache_info()[:2] == (7, 1)


def test_different_keys_compute_in_parallel():
    both = threading.Barrier(2, timeout=20)
    f = memoize(lambda x: both.wait(), result_shape=SCALAR)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(f, [1.0, 2.0])) == [0, 1]
