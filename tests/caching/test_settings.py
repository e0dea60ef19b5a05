"""A memoized function equals the same function under `jit`, whatever JAX's settings."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import thunks
from tests.caching.jax_settings import changed, trace_settings
from thunks import lru_cache, memoize

SCALAR = jax.ShapeDtypeStruct((), np.float32)
ONE = np.float32(1)
SWEEP = int(os.environ.get("THUNKS_SWEEP", "1"))


def test_every_setting_that_makes_jit_trace_again_counts():
    seen = []

    def look():
        seen.append(1)
        return ()

    class Holder:
        value = thunks.cached_property(lambda self: look())

    holder, traced = Holder(), memoize(look)
    caches = [lambda: jax.eval_shape(lambda: traced()), lru_cache(look), lambda: holder.value]
    for call in caches:
        call()
    assert {"jax_enable_x64", "jax_threefry_partitionable"} < set(trace_settings())
    for name, value in trace_settings().items():
        for call in caches:
            seen.clear()
            with changed(name, value):
                call(), call()
            call()
            assert len(seen) == 1, name


def arithmetic(x):
    """Its numbers depend on settings that act as JAX traces, lowers and compiles."""
    slopes = [jax.grad(lambda x, f=f: f(x).sum())(9 * x) for f in (jnp.tanh, lax.logistic)]
    return jnp.concatenate([*slopes, lax.erf_inv(x), lax.logistic(x), x * 1e-39, x / x[:1]])


def draw(seed):
    return jax.random.normal(jax.random.key(seed), (2,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "x"), [(arithmetic, np.linspace(0.1, 0.9999, 8, dtype=np.float32)), (draw, np.int32(1))]
)
def test_results_equal_jits_under_every_setting(fn, x, tmp_path):
    """A wrong key, in memory or on disk, would serve the first result."""
    f, plain = memoize(fn, store=tmp_path), jax.jit(fn)
    usual, differ = f(x), set()
    for name, value in trace_settings().items():
        if name == "jax_disable_jit":  # which rounds as unfused operations do
            continue
        if fn is draw and SWEEP == 1 and not re.search("random|threefry|erf|x64", name):
            continue  # it is slow to compile
        with changed(name, value):
            try:
                expected = plain(x)
            except Exception:  # the setting forbids something that the function does
                continue
            got = f(x)
        assert got.dtype == expected.dtype and got.tobytes() == expected.tobytes(), name
        differ |= {name} if expected.tobytes() != usual.tobytes() else set()
    assert fn is not draw or {"jax_threefry_partitionable", "jax_random_seed_offset"} <= differ


def test_a_function_is_not_cached_while_it_records_errors():
    f = memoize(jnp.log)
    with changed("jax_error_checking_behavior_nan", "raise"):
        assert f(ONE) == 0 and f.cache_info().currsize == 0


def bits(key):
    return jax.random.bits(key)


@pytest.mark.parametrize("store", ["host", pytest.param("device", marks=pytest.mark.slow)])
def test_a_setting_that_the_jaxpr_does_not_show(store):
    f, key = memoize(bits, store=store, maxsize=4), jax.random.key(0)
    usual = f(key)
    with jax.threefry_partitionable(False):
        assert f(key) == jax.jit(f)(key) == bits(key) != usual
    assert f(key) == usual and f.cache_info()[:2] == (2, 2)


def test_a_setting_changed_inside_the_function(tmp_path):
    key = jax.random.key(0)
    for setting in True, False:
        draw = jax.threefry_partitionable(setting)(bits)
        assert memoize(draw, store=tmp_path)(key) == draw(key)


@pytest.mark.skipif("jax_cpu_flush_subnormals" not in jax.config.values, reason="no such setting")
def test_a_setting_that_ends_between_tracing_and_compiling():
    f = memoize(lambda x: x * np.float32(1e-20))

    def outer(x):
        with changed("jax_cpu_flush_subnormals", False):
            return f(x)

    assert jax.jit(outer)(np.float32(1e-20)).item() == 0  # as in plain JAX
    assert outer(np.float32(1e-20)).item() > 0


@pytest.mark.slow
def test_a_setting_from_another_processs_environment(tmp_path, monkeypatch):
    code = (
        "import jax, pathlib, sys, thunks; f = thunks.memoize(jax.random.bits, store="
        "pathlib.Path(sys.argv[1])); k = jax.random.key(0); assert f(k) == jax.random.bits(k)"
    )
    with jax.enable_x64(False):
        memoize(jax.random.bits, store=tmp_path)(jax.random.key(0))
    monkeypatch.setenv("JAX_THREEFRY_PARTITIONABLE", "0")
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=root, check=True, timeout=200)
    assert len([*tmp_path.rglob("*.npz")]) == 2


@pytest.mark.parametrize("in_callback", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_size_of_a_named_axis(in_callback):
    def share(x):
        n = lax.axis_size("i")
        return jax.pure_callback(lambda x: x / n, SCALAR, x) if in_callback else x / n

    f = memoize(share)
    for n in 2, 4:
        assert jax.vmap(lambda _: f(ONE), axis_name="i")(np.ones(n))[0] == 1 / n


def test_a_users_own_context():
    context = jax.make_user_context(1)
    traced = memoize(lambda x: x * context.value)
    untraced = memoize(lambda x: x * context.value, result_shape=SCALAR)
    helper = lru_cache(lambda x: x * context.value)
    for value in 1, 2, 1:
        with context(value):
            assert traced(ONE) == untraced(ONE) == helper(1) == value
    jax.make_user_context()  # as an import may
    assert untraced(ONE) == 1 and untraced.cache_info()[:2] == (2, 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_untraced_function_after_a_switch_of_64_bit_mode(wrap, tmp_path):
    def width(x):
        return jax.dtypes.canonicalize_dtype(float).itemsize

    f = memoize(width, result_shape=SCALAR, store=tmp_path, version=1)
    for _ in range(2):
        for x64 in True, False:
            with jax.enable_x64(x64):
                assert wrap(f)(ONE) == 4 + 4 * x64
        f.clear_cache()


def test_a_setting_belongs_to_its_thread():
    f, widths = lru_cache(lambda: jax.dtypes.canonicalize_dtype(float).itemsize), []
    with jax.enable_x64(False):
        thread = threading.Thread(target=lambda: widths.append(f()))
        widths.append(f())
        thread.start(), thread.join()
    assert widths == [4, 8]


@pytest.mark.parametrize("store", ["host", "device"])
def test_strict_promotion(store):
    with jax.numpy_dtype_promotion("strict"):
        f = memoize(lambda x: x * x, store=store, maxsize=2)
        assert jax.jit(f)(np.float32(3)) == 9
