import contextlib
import functools
import gc
import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import thunks
from tests.helpers import assert_close
from thunks import memoize
from thunks.testing import check_rule

SCALAR = jax.ShapeDtypeStruct((), np.float64)
wraps = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
slow = pytest.mark.slow


@pytest.fixture(params=["host", pytest.param("device", marks=pytest.mark.slow)])
def options(request):
    return {"store": request.param, "maxsize": 16}


@pytest.fixture(params=["folder", pytest.param("device", marks=pytest.mark.slow)])
def lasting(request, tmp_path):
    """A folder has a host store in front, so this tests both."""
    return {"store": tmp_path if request.param == "folder" else request.param, "maxsize": 16}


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
        self.f = memoize(lambda x: cube(x), **options)

    @property
    def runs(self):
        jax.effects_barrier()
        return len(self._log)


def test_eager_and_compiled_calls_share_entries(lasting):
    cube = Cube(**lasting)
    compiled = jax.jit(cube.f)
    assert [
        cube.f(2.0),
        compiled(2.0),
        compiled(3.0),
        cube.f(np.float64(3)),
        cube.f(x=jnp.array(2.0)),
    ] == [8, 8, 27, 27, 8]
    assert cube.runs == 2 and cube.f.cache_info() == (3, 2, 16, 2)
    cube.f.clear_cache(disk=True)
    assert cube.f.cache_info() == (0, 0, 16, 0)
    assert (compiled(2.0), cube.f(2.0), cube.runs) == (8, 8, 3)


@slow
def test_entries_outlive_jaxs_caches(options):
    cube = Cube(**options)
    cube.f(2.0)
    jax.clear_caches()
    assert (cube.f(2.0), cube.runs) == (8, 1)


def test_loops(options):
    cube = Cube(**options)
    np.testing.assert_array_equal(lax.map(cube.f, jnp.array([1.0, 2, 1, 2])), [1, 8, 1, 8])
    assert lax.while_loop(lambda x: x < 20, lambda x: x + cube.f(2.0), 0.0) == 24
    assert cube.runs == 2
    f = memoize(lambda i: jnp.asarray(np.arange(5))[i] + 1, **options)
    assert lax.while_loop(lambda i: i < 3, f, 0) == 3


@slow
@wraps
def test_inside_checkpoint_and_cond(options, wrap):
    f = jax.checkpoint(memoize(jnp.sin, **options))
    x = jnp.array([1.0, 2.0])
    assert_close(wrap(jax.vmap(jax.grad(f)))(x), np.cos(x))
    gradient = jax.grad(lambda x: lax.cond(x > 0, f, jnp.zeros_like, x))
    if options["store"] != "device" or jax.__version_info__ >= (0, 12):
        assert_close(wrap(gradient)(1.0), np.cos(1))
    if options["store"] != "device":  # JAX cannot batch a branch that holds references
        assert_close(wrap(jax.vmap(gradient))(x), np.cos(x))


@wraps
def test_each_row_hits_or_misses_alone(options, wrap):
    cube = Cube(**options)
    cube.f(1.0)
    x = jnp.array([[1.0, 2, 2], [3, 1, 3]])
    for _ in range(2):
        np.testing.assert_array_equal(wrap(jax.vmap(jax.vmap(wrap(cube.f)), 1))(x), x.T**3)
        assert cube.runs == 3


@wraps
@pytest.mark.parametrize(
    "inner", [lambda f: f, pytest.param(jax.jit, marks=slow)], ids=["plain", "of_jit"]
)
def test_gradients_are_right_on_a_hit_and_cached(options, wrap, inner):
    cube = Cube(**options)
    cube.f(3.0)
    step = wrap(jax.value_and_grad(inner(cube.f)))
    assert step(3.0) == (27, 27)
    runs = cube.runs
    assert step(3.0) == (27, 27) and cube.runs == runs
    assert jax.grad(lambda x: 2 * cube.f(x))(3.0) == 54


@slow
@wraps
def test_every_mode(options, wrap):
    f = memoize(lambda x, n: (jnp.sin(x) * n, n + 1), **options)
    x = jnp.array([0.5, 1.0])

    def total(x):
        return lax.map(lambda x: f(x, 2)[0], x).sum()

    for _ in range(2):
        assert_close(wrap(jax.jacfwd(total))(x), 2 * np.cos(x))
        for outer in jax.jacfwd, jax.jacrev:
            assert_close(wrap(outer(jax.grad(total)))(x), np.diag(-2 * np.sin(x)))


@slow
def test_through_the_tester(rng):
    check_rule(memoize(lambda x, y: (jnp.sin(x) * y, x.sum())), rng.normal(size=2), 2.0, order=1)


def test_forward_mode_is_cached(options):
    f = memoize(jnp.sin, **options)
    push = jax.jit(lambda x: jax.jvp(f, (x,), (1.0,)))
    assert push(0.0) == push(0.0) == jax.jvp(f, (0.0,), (1.0,)) == (0, 1)
    assert f.cache_info().misses == 2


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
    for _ in range(2):
        for got, expected in zip(wrap(f)(tree), tree):
            assert got.dtype == expected.dtype and numbers(got) == numbers(expected)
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
    assert sizes[0] == sizes[1]


def test_a_check_fails_on_a_hit_too(options):
    def root(x):
        checkify.check(x > 0, "{} is negative", x)
        return jnp.sqrt(x)

    f = memoize(root, **options)
    checked = jax.jit(checkify.checkify(jax.grad(f)))
    for _ in range(2):
        assert f(4.0) == 2 and checked(4.0)[1] == 0.25 and checked(4.0)[0].get() is None
        assert "-1.0 is negative" in checked(-1.0)[0].get()
        with pytest.raises(checkify.JaxRuntimeError, match=r"-1\.0 is negative"):
            f(-1.0)


def test_a_local_reference(options):
    def accumulate(x):
        total = jax.new_ref(x)
        total[...] += x * x
        return total[...]

    f = memoize(accumulate, **options)
    assert f(2.0) == 6 and jax.jit(jax.value_and_grad(f))(3.0) == (12, 7)
    with pytest.raises(TypeError, match="mutable reference"):
        memoize(lambda ref: ref[...], **options)(jax.new_ref(1.0))


@slow
@pytest.mark.parametrize("residuals", [False, True])
def test_an_optimistix_solve(residuals):
    import optimistix as optx

    def solve(a):
        if residuals:
            fn, solver = (lambda x, a: x**4 / 4 - a * x), optx.BFGS(1e-9, 1e-9)
            return optx.minimise(fn, solver, jnp.array(1.0), a).value
        return optx.root_find(lambda x, a: x**3 - a, optx.Newton(1e-9, 1e-9), 1.0, a).value

    f = memoize(solve, residuals=residuals)
    assert_close(jax.value_and_grad(f)(np.float64(8)), [2, 1 / 12], 1e-7)


def test_cloudpickle_gives_an_empty_copy(lasting):
    f = memoize(lambda x, n: x * n, static_argnames="n", **lasting)
    f(1.0, 2)
    copy = pickle.loads(cloudpickle.dumps(f))
    assert copy.cache_info() == (0, 0, 16, 0) and copy(1.0, 2) == 2
    assert copy.cache_info().hits == (lasting["store"] != "device")
    thunks.clear_caches()
    assert copy.cache_info().currsize == 0


@wraps
def test_numpy_function_with_a_rule(options, wrap):
    calls = []
    sine = memoize(
        lambda x: calls.append(type(x)) or np.sin(x), result_shape=SCALAR, version=1, **options
    )
    f = thunks.custom_vjp(sine)
    f.defrule(lambda x: (f(x), lambda dy: (dy * jnp.cos(x),)))
    x = jnp.array([1.0, 2.0, 1.0])
    assert_close(wrap(jax.vmap(jax.value_and_grad(f)))(x), [np.sin(x), np.cos(x)])
    assert sine(2.0) == np.sin(2.0) and calls == [np.ndarray] * 2
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.grad(sine)(1.0)
    with pytest.raises(TypeError, match="closes over a traced value"):
        jax.jit(lambda w: memoize(lambda x: w * x, result_shape=SCALAR)(1.0))(1.0)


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


@wraps
def test_a_miss_that_raises_stores_nothing(wrap):
    divisors = [1, 0]
    f = memoize(lambda x: 1 / divisors.pop(), result_shape=SCALAR)
    with pytest.raises(Exception, match="division by zero"):
        wrap(f)(1.0).block_until_ready()
    assert f.cache_info().currsize == 0 and wrap(f)(1.0) == 1


def test_the_device_store_makes_no_callback():
    assert (
        "callback" not in jax.jit(memoize(jnp.sin, store="device", maxsize=4)).lower(1.0).as_text()
    )


def test_settings_are_part_of_the_key():
    f = memoize(lambda x: x / jnp.array(3.0))
    assert f(np.int32(1)).dtype == np.float64
    with jax.enable_x64(False):
        assert f(np.int32(1)).dtype == np.float32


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


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: memoize(store="cache"), r"Path\('cache'\)"),
        (lambda: memoize(store="device"), "maxsize"),
        (lambda: memoize(maxsize=-1), "maxsize is -1"),
        (lambda: memoize("host"), "by keyword"),
        (lambda: memoize(lambda x: x, static_argnames="n"), "'n', which is no argument"),
        (lambda: memoize(lambda x: x)("text"), "`x` holds a str.*static_argnames"),
        (lambda: memoize(lambda x: x, static_argnames="x")([]), "not hashable"),
        (lambda: memoize(lambda x: np.sin(x))(1.0), "result_shape"),
        (lambda: memoize(np.sin, result_shape=SCALAR)(np.ones(2)), "returned shapes"),
        (lambda: memoize(np.sum, result_shape=SCALAR)(jax.random.key(0)), "key_data"),
        (
            lambda: jax.vmap(memoize(lambda x: lax.psum(x, "i")), axis_name="i")(np.ones(2)),
            "collective",
        ),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
