"""What `memoize` keeps, what it drops, and what it frees."""

import gc
import pickle
import tracemalloc
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import thunks
from tests.caching.helpers import Cube
from thunks import memoize

slow = pytest.mark.slow


@slow
def test_entries_outlive_jaxs_caches(options):
    cube = Cube(**options)
    cube.f(2.0)
    jax.clear_caches()
    assert (cube.f(2.0), cube.runs) == (8, 1)


@pytest.mark.parametrize(
    "limit",
    [
        {"maxsize": 2},
        pytest.param({"max_bytes": 16}, marks=slow),
        pytest.param({"maxsize": 2, "store": "device"}, marks=slow),
    ],
)
def test_ever_new_static_values_take_bounded_memory(limit):
    class Static:
        pass

    def live():
        gc.collect()
        return sum(ref() is not None for ref in statics), len(jax.live_arrays())

    f = memoize(lambda x, n, _: x + n, static_argnames=["n", "_"], **limit)
    statics, sizes = [], []
    for n in range(50):
        statics.append(weakref.ref(static := Static()))
        jax.eval_shape(lambda n=n, static=static: f(1.0, n, static))
        sizes += [live()] if n in (39, 49) else []
    assert sizes[0] == sizes[1] and 0 < sizes[0][0] < 40


def test_cloudpickle_gives_an_empty_copy(lasting):
    f = memoize(lambda x, n: x * n, static_argnames="n", **lasting)
    f(1.0, 2)
    copy = pickle.loads(cloudpickle.dumps(f))
    assert copy.cache_info() == (0, 0, 16, 0) and copy(1.0, 2) == 2
    assert copy.cache_info().hits == (lasting["store"] != "device")
    thunks.clear_caches()
    assert copy.cache_info().currsize == 0


@pytest.mark.parametrize(
    "limit", [{"maxsize": 2}, {"max_bytes": 16}, {"maxsize": 2, "store": "DEVICE"}]
)
def test_least_recently_used_goes_first(limit):
    cube = Cube(**limit)
    for x, runs in [(1.0, 1), (2.0, 2), (1.0, 2), (3.0, 3), (1.0, 3), (2.0, 4)]:
        assert (cube.f(x), cube.runs) == (x**3, runs)
    assert cube.f.cache_info().currsize == 2


def test_max_bytes_counts_all_that_is_held():
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] + sum(x.nbytes for x in jax.live_arrays())

    limit = 4 * 2**20
    f = memoize(lambda x: jnp.full(2**17, x), max_bytes=limit)
    f(-1.0), f(-1.0), f.clear_cache()
    tracemalloc.start()
    try:
        before = held()
        for x in [0.0, 1.0, 2.0, 3.0, 4.0]:
            assert np.asarray(f(x))[0] == np.asarray(f(x))[-1] == x
        assert f.cache_info().currsize == 4 and held() - before < 1.2 * limit
    finally:
        tracemalloc.stop()


def test_an_oversized_result_evicts_nothing():
    f = memoize(jnp.negative, max_bytes=16)
    f(1.0), f(jnp.ones(3)), f(1.0)
    assert f.cache_info() == (1, 2, None, 1)


def test_donating_a_result_loses_nothing():
    cube = Cube()
    missed, first, second = (cube.f(np.full(2, 2.0)) for _ in range(3))
    for x in missed, first:
        jax.jit(jnp.negative, donate_argnums=0)(x)
        assert x.is_deleted()
    assert (second[0], cube.f(np.full(2, 2.0))[0], cube.runs) == (8, 8, 1)


def test_clearing_frees_this_function_alone():
    def live():
        gc.collect()
        return np.array([len(jax.devices()[0].client.live_executables()), len(jax.live_arrays())])

    x = jnp.ones(3)
    warm, f, g = (memoize(lambda x, k=k: lax.mul(x, x) + k) for k in range(3))
    warm(x)
    before = live()
    f(x), g(x)
    assert (live() - before == 2).all()
    f.cache_clear()
    assert (live() - before == 1).all() and g.cache_info().currsize == 1
