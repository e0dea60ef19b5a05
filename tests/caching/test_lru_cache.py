import dataclasses
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from thunks import lru_cache


@pytest.fixture
def ramp():
    return lru_cache(2)(lambda n: jnp.arange(n) + 0.5)


def test_least_recently_used_goes_first(ramp):
    assert ramp(1) is ramp(1)
    ramp(2), ramp(1), ramp(3), ramp(1), ramp(2)
    assert ramp.cache_info() == (3, 4, 2, 2)


def test_equal_arguments_of_different_types():
    f = lru_cache(jnp.array)
    assert [f(x).dtype for x in (1, 1.0, True)] == [int, float, bool]
    assert [f(((x,),)).dtype for x in (1, 1.0, True)] == [int, float, bool]


@dataclasses.dataclass(frozen=True)
class Box:
    x: float


@pytest.mark.parametrize(
    "wrap",
    [float, np.float32, lambda x: complex(1, x), lambda x: (x,), lambda x: frozenset([x]), Box],
)
def test_the_sign_of_zero(wrap):
    f = lru_cache(repr)
    assert [f(wrap(x)) for x in (0.0, -0.0, 0.0)] == [repr(wrap(x)) for x in (0.0, -0.0, 0.0)]
    assert f.cache_info().hits == 1


@pytest.mark.parametrize("keyed", [False, True])
def test_cloudpickle_gives_an_empty_copy(keyed):
    @lru_cache(5, trace_context_in_key=keyed)
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    factorial(2)
    copy = pickle.loads(cloudpickle.dumps(factorial))
    assert (copy(3), copy.cache_info(), factorial.cache_info().misses) == (6, (0, 4, 5, 4), 3)
    thunks.clear_caches()
    assert copy.cache_info().currsize == 0


@pytest.mark.parametrize("check_leaks", [False, True])
def test_no_dead_tracer(ramp, check_leaks):
    inner = jax.jit(lambda x: x * ramp(2))
    with jax.check_tracer_leaks(check_leaks):
        jax.jit(lambda x: ramp(2) + inner(x))(1.0)
        np.testing.assert_array_equal([inner(1.0), ramp(2)], [[0.5, 1.5]] * 2)


def test_settings(ramp):
    assert ramp(2).dtype == np.float64
    with jax.enable_x64(False):
        assert ramp(2).dtype == np.float32
    with jax.default_device(jax.devices("cpu")[1]):
        assert ramp(2).device == jax.devices("cpu")[1]
    with jax.default_matmul_precision("highest"):
        ramp(2)
    assert ramp.cache_info().hits == 0


def test_a_mesh_of_other_devices(ramp):
    for devices in jax.devices("cpu")[:2], jax.devices("cpu")[2:]:
        with jax.set_mesh(jax.sharding.Mesh(devices, "i")):
            assert ramp(2).devices() == set(devices)


def test_donation(ramp):
    jax.jit(jnp.negative, donate_argnums=0)(ramp(2))
    np.testing.assert_array_equal(ramp(2), [0.5, 1.5])


def test_a_python_value_is_shared_between_traces():
    plan = lru_cache(lambda n: {"steps": [n]})
    for _ in range(2):
        jax.jit(lambda x: x * plan(3)["steps"][0])(1.0)
    assert plan.cache_info().hits == 1


def test_without_the_trace_context_it_always_caches():
    f = lru_cache(trace_context_in_key=False)(lambda n: object())
    with jax.checking_leaks(), jax.enable_x64(False):
        first = f(1)
    assert f(1) is first


def test_threads_compute_once():
    start = threading.Barrier(8)
    f = lru_cache(lambda: threading.Event().wait(0.05) or object())
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: (start.wait(), f())[1], range(8)))) == 1


def test_failures():
    f = lru_cache(lambda n: 1 / n)
    with pytest.raises(ZeroDivisionError):
        f(0)
    with pytest.raises(TypeError, match="memoize"):
        f(jnp.ones(2))
    assert f.cache_info().currsize == 0


@pytest.mark.parametrize("keyed", [False, True])
def test_clearing(keyed):
    f, other = (lru_cache(trace_context_in_key=keyed)(jnp.ones) for _ in range(2))
    other(2)
    for clear in f.clear_cache, f.cache_clear, jax.clear_caches, thunks.clear_caches:
        ref = weakref.ref(f(2))
        clear()
        assert ref() is None
        assert other.cache_info().currsize == (clear in (f.clear_cache, f.cache_clear))


@pytest.mark.slow
def test_clearing_an_op_frees_its_executables_alone():
    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    x = jnp.ones(3)
    jax.grad(thunks.blas.asum)(x)
    thunks.blas.nrm2.clear_cache()
    before = live()
    jax.grad(thunks.blas.nrm2)(x)
    assert live() > before
    thunks.blas.nrm2.clear_cache()
    assert live() == before
    thunks.clear_caches()
    assert live() < before


def test_a_key_that_was_edited_in_place_is_still_evicted():
    class Key:
        n = 0

        def __hash__(self):
            return self.n

    f = thunks.lru_cache(2)(lambda _: object())
    f(key := Key())
    key.n = 1
    kept = [f(1), f(2)]
    assert [f(1), f(2)] == kept and f.cache_info().currsize == 2
