"""What `memoize` tells apart in memory: bits, types, static values, settings and tracers."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.caching.helpers import wraps
from thunks import memoize

slow = pytest.mark.slow


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=slow)])
def test_keys_are_bitwise(options, wrap):
    f = memoize(lambda x: jax.tree.map(lambda x: 1 / x, x), **options)
    for x in 0.0, -0.0, np.nan, np.nan, np.float32(0), np.zeros(1), np.zeros((1, 1)), 0:
        with np.errstate(divide="ignore"):
            expected = np.nan if x is np.nan else np.divide(1, x)
        np.testing.assert_array_equal(wrap(f)(x), expected)
    assert f.cache_info().misses == 7
    assert wrap(f)({"a": 2.0}) == {"a": 0.5} and wrap(f)({"b": 2.0}) == {"b": 0.5}


def numbers(x):
    return (x if isinstance(x.dtype, np.dtype) else jax.random.key_data(x)).tolist()


@wraps
def test_every_dtype_survives(lasting, wrap):
    f = memoize(lambda tree: tree, **lasting)
    tree = [
        jnp.array([True, False]),
        jnp.bfloat16(1.5),
        jnp.array([1 - 2j]),
        jnp.zeros((0, 2)),
        jnp.int8(-3),
        jax.random.key(1),
    ]
    for hits in 0, 1:
        for got, expected in zip(wrap(f)(tree), tree, strict=True):
            assert got.dtype == expected.dtype and numbers(got) == numbers(expected)
        assert f.cache_info().hits == hits
        if lasting["store"] != "device":
            f.clear_cache()
    assert wrap(memoize(lambda: 1.5, **lasting))() == 1.5


def test_a_python_scalar_stays_weak():
    f = memoize(lambda k, x: k * x)
    assert f(2.0, np.float32(1)).dtype == np.float32
    assert f(np.float64(2), np.float32(1)).dtype == np.float64


def test_static_arguments(options):
    f = memoize(
        lambda x, n, *, how: getattr(jnp, how)(x) * n, static_argnames=["n", "how"], **options
    )
    assert [f(2, 1, how="square"), f(2, n=1, how="square"), f(2, 3, how="negative")] == [4, 4, -6]
    assert f.cache_info().misses == 2 and f(2, 1.0, how="square").dtype == float


def test_a_closed_over_tracer_is_part_of_the_key(options):
    holder = {"w": 1.0}
    f = memoize(lambda x: holder["w"] * x, **options)
    assert f(5.0) == 5

    def outer(w):
        holder["w"] = w
        return f(5.0)

    assert [jax.jit(outer)(2.0), jax.jit(outer)(3.0), jax.grad(outer)(4.0)] == [10, 15, 5]
    np.testing.assert_array_equal(jax.vmap(outer)(jnp.array([2.0, 6.0])), [10, 30])


weight = 1.0


def weigh(x):
    return weight * x


@pytest.mark.parametrize(
    "fn", [lambda x: weigh(x), lambda x: (lambda: weight * x)(), functools.partial(weigh)]
)
def test_a_traced_global_is_part_of_the_key(fn, monkeypatch):
    f = memoize(fn)
    assert f(5.0) == 5

    def outer(w):
        monkeypatch.setitem(globals(), "weight", w)
        return f(5.0)

    assert jax.value_and_grad(outer)(4.0) == (20, 5)


table = []


def test_a_long_list_is_searched_once_and_a_tracer_in_it_is_still_found(monkeypatch):
    monkeypatch.setitem(globals(), "table", [float(i) for i in range(20_000)])
    traces, searched, referents = [], [], gc.get_referents
    f = memoize(lambda x: traces.append(1) or x * table[5])
    monkeypatch.setattr(gc, "get_referents", lambda x: searched.append(x is table) or referents(x))
    assert [jax.grad(f)(1.0) for _ in range(3)] == [5] * 3
    assert len(traces) == 1 and searched and not any(searched)

    def outer(w):
        table[5] = w
        return f(2.0)

    assert jax.grad(outer)(5.0) == 2


def test_a_function_is_traced_again_if_that_is_quicker_than_a_search(monkeypatch):
    monkeypatch.setitem(globals(), "table", dict.fromkeys(range(50000), 1.0))
    monkeypatch.setattr("thunks._caching._reach._OBJECTS_PER_SECOND", 1)
    traces = []
    f = memoize(lambda x: traces.append(1) or x * table[5])

    def outer(w):
        table[5] = w
        return f(2.0)

    assert [jax.grad(f)(1.0) for _ in range(2)] == [1, 1] and f.cache_info()[:2] == (2, 2)
    assert len(traces) == 2 and jax.grad(outer)(1.0) == 2


def test_settings_are_part_of_the_key():
    f = memoize(lambda x: x / jnp.array(3.0))
    assert f(np.int32(1)).dtype == np.float64
    with jax.enable_x64(False):
        assert f(np.int32(1)).dtype == np.float32
