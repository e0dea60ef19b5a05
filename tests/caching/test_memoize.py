"""`memoize` under JAX's transformations, and what it takes as input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import thunks
from tests.caching.helpers import SCALAR, Cube, wraps
from tests.helpers import assert_close
from thunks import memoize
from thunks.testing import check_rule

slow = pytest.mark.slow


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

    for _ in range(2):  # the second time, from the entries
        assert_close(wrap(jax.jacfwd(total))(x), 2 * np.cos(x))
        for outer in jax.jacfwd, jax.jacrev:
            assert_close(wrap(outer(jax.grad(total)))(x), np.diag(-2 * np.sin(x)))
    assert f.cache_info().hits


@slow
def test_through_the_tester(rng):
    check_rule(memoize(lambda x, y: (jnp.sin(x) * y, x.sum())), rng.normal(size=2), 2.0, order=1)


def test_forward_mode_is_cached(options):
    f = memoize(jnp.sin, **options)
    push = jax.jit(lambda x: jax.jvp(f, (x,), (1.0,)))
    assert push(0.0) == push(0.0) == jax.jvp(f, (0.0,), (1.0,)) == (0, 1)
    assert f.cache_info().misses == 2


def test_a_check_fails_on_a_hit_too(options):
    def root(x):
        checkify.check(x > 0, "{} is negative", x)
        return jnp.sqrt(x)

    f = memoize(root, **options)
    checked = jax.jit(checkify.checkify(jax.grad(f)))
    misses = []
    for _ in range(2):
        assert f(4.0) == 2 and checked(4.0)[1] == 0.25 and checked(4.0)[0].get() is None
        assert "-1.0 is negative" in checked(-1.0)[0].get()
        with pytest.raises(checkify.JaxRuntimeError, match=r"-1\.0 is negative"):
            f(-1.0)
        misses.append(f.cache_info().misses)
    assert misses[0] == misses[1]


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


@wraps
def test_a_miss_that_raises_stores_nothing(wrap):
    divisors = [1, 0]
    f = memoize(lambda x: 1 / divisors.pop(), result_shape=SCALAR)
    with pytest.raises(Exception, match="division by zero"):
        wrap(f)(1.0).block_until_ready()
    assert f.cache_info().currsize == 0 and wrap(f)(1.0) == 1


def test_the_device_store_makes_no_callback():
    for store in "host", "device":
        program = jax.jit(memoize(jnp.sin, store=store, maxsize=4)).lower(1.0).as_text()
        assert ("callback" in program) == (store == "host")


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
