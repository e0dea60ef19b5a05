"""Loops that fill an array, against the same loops in plain JAX."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import thunks
from tests.helpers import assert_close, mostly_slow
from thunks._jaxprs import apply, equations, interpret
from thunks._lazy._loops import filling

N, WIDTH = 48, 32
SWEEP = int(os.environ.get("THUNKS_SWEEP", "1"))


def rewritten(f, expected=True):
    """`f` with `filling` applied to its loops, which must all be taken, or all be left."""

    def step(eqn, operands):
        if eqn.primitive.name != "scan":
            with jax.ensure_compile_time_eval():  # so that constants and iotas stay known
                return apply(eqn, operands)
        new = filling(eqn, [None if isinstance(x, jax.core.Tracer) else x for x in operands])
        assert (new is not None) == expected
        results = new(*operands) if new else apply(eqn, operands)
        assert [*map(jax.typeof, results)] == [v.aval for v in eqn.outvars]
        return results

    return lambda *args: interpret(jax.make_jaxpr(f)(*args), args, step)


def with_gradient(f):
    def run(*args):
        ys, pullback = jax.vjp(lambda *args: jax.tree.leaves(f(*args)), *args)
        return ys, pullback([np.resize(np.arange(1, 8, dtype=y.dtype), y.shape) for y in ys])

    return run


def largest_in_a_loop(f, *args):
    loops = [e for e in equations(jax.make_jaxpr(f)(*args)) if e.primitive.name == "scan"]
    return max(v.aval.size for e in loops for q in equations(e.params["jaxpr"]) for v in q.outvars)


def assert_improved(f, *args):
    """The values are the same to the bit, and no step of the gradient's loops is large."""
    ours = with_gradient(rewritten(f))
    (ys, dxs), (plain_ys, plain_dxs) = jax.jit(ours)(*args), jax.jit(with_gradient(f))(*args)
    for y, plain in zip(ys, plain_ys, strict=True):
        np.testing.assert_array_equal(y, plain, strict=True)
    for dx, plain in zip(dxs, plain_dxs, strict=True):
        assert_close(dx, plain)
    assert largest_in_a_loop(ours, *args) <= args[0].size / 8


def mix(a, b):
    """It rounds alike whether or not the compiler fuses a product with a sum."""
    return jnp.sin(a / 2 + b)


def over(body, start=0, stop=N):
    return lambda y, x: lax.fori_loop(start, stop, lambda i, y: body(i, y, x), y)


def recurrence(i, y, x):
    return y.at[i].set(mix(y[i - 1], x[i]))


def scanned(steps, **options):
    def f(y, x):
        def step(y, xs):
            i, row = xs
            return y.at[i].set(mix(y[i + 1] + y[i - 1], row)), y[i].sum(keepdims=True) > 0

        y, signs = lax.scan(step, y, (steps(), x), **options)
        return jnp.where(signs, y, -y)

    return f


def two_arrays(y, x):
    def body(i, state):
        u, v, total = state
        u = u.at[i].set(mix(u[i - 1], v[i - 1]))
        return u, v.at[i].set(mix(u[i], v[i])), total + u[i, 0]

    return lax.fori_loop(1, N, body, (y, x, 0.0))


def read_before_a_write(i, y, x):
    new = y.at[i].set(x[i])
    return new.at[i - 1].set(mix(y[i], new[i]))


def window(i, y, x):
    last = lax.dynamic_slice_in_dim(y, i - 2, 3)
    return lax.dynamic_update_slice_in_dim(y, mix(last[:2], last[2:]), i, 0)


def by_columns(y, x):
    def body(i, y):
        return y.at[:, i].set(mix(y[:, i - 1], x[i]))

    return lax.fori_loop(1, N, body, y.T).T


def one_array_is_left(y, x):
    def body(i, state):
        return recurrence(i, state[0], x), state[1].at[i].set(state[1].max(0) / 2)

    return lax.fori_loop(1, N, body, (y, x))


def modes(read, write):
    def body(i, y, x):
        return y.at[i].set(mix(y.at[i - 1].get(mode=read, fill_value=3), x[i]), mode=write)

    return over(body, -N - 3, N + 3)


ORDER = np.arange(N).reshape(-1, 2)[:, ::-1].ravel()
LOOPS = {
    "a recurrence": over(recurrence, 1),
    "from the last row": over(recurrence),
    "negative indices": over(recurrence, -N, 0),
    "past both ends": over(recurrence, -N - 5, -1),
    "past the last row": over(recurrence, 5, N + 5),
    "clipped": modes("clip", "clip"),
    "filled and dropped": modes("fill", "drop"),
    "a read that breaks its promise": modes("promise_in_bounds", "drop"),
    "backwards": over(lambda i, y, x: y.at[N - 1 - i].set(mix(y[N - i], x[-i]))),
    "several lags": over(lambda i, y, x: y.at[i].set(mix(y[i - 1] + y[i - 12], y[i + 2]))),
    "the first row": over(lambda i, y, x: y.at[i].set(mix(y[i - 1], y[0])), 1),
    "no read": over(lambda i, y, x: y.at[i].set(jnp.sin(x[i]))),
    "a constant": over(lambda i, y, x: y.at[i].set(2.0)),
    "every other row": over(lambda i, y, x: y.at[2 * i].set(mix(y[2 * i - 2], x[i])), 0, N // 2),
    "each row twice": over(lambda i, y, x: y.at[i // 2].set(mix(y[i // 2], x[i % N])), 0, 2 * N),
    "twice in a step": over(lambda i, y, x: recurrence(i, recurrence(i, y, x), x).at[i].add(1)),
    "add": over(lambda i, y, x: y.at[i].add(mix(y[i - 1], x[i]))),
    "max": over(lambda i, y, x: y.at[i].max(mix(y[i - 1], x[i]))),
    "part of a row": over(lambda i, y, x: y.at[i, 3:9].set(mix(y[i - 1, :6], x[i, i]))),
    "a diagonal": over(lambda i, y, x: y.at[i, i].set(mix(y[i - 1, i - 1], x[i, 0]))),
    "take": over(lambda i, y, x: y.at[i].set(mix(jnp.take(y, i - 1, 0), jnp.take(x, i, 0)))),
    "a jitted body": over(jax.jit(recurrence), 1),
    "a table of indices": over(lambda i, y, x: recurrence(jnp.asarray(ORDER)[i], y, x)),
    "an old version": over(read_before_a_write, 1),
    "a window": over(window, 2),
    "an iota": scanned(lambda: jnp.arange(N)),
    "constant xs": scanned(lambda: ORDER, unroll=2),
    "reverse": scanned(lambda: jnp.arange(N), reverse=True),
    "two arrays": two_arrays,
    "columns": by_columns,
    "a weak type": lambda y, x: over(recurrence)(jnp.full(y.shape, 1.0), x),
}


@pytest.fixture
def arrays(rng):
    return jnp.asarray(rng.normal(size=(N, WIDTH))), jnp.asarray(rng.normal(size=(N, WIDTH)))


@pytest.mark.slow
@pytest.mark.parametrize("name", mostly_slow(LOOPS, "past the last row", "reverse"))
def test_loops(arrays, name):
    assert_improved(LOOPS[name], *arrays)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [0, (0, None), (None, 0)])
def test_a_batch(rng, axes):
    y, x = (
        rng.normal(size=(N, WIDTH) if a is None else (3, N, WIDTH))
        for a in np.broadcast_to(axes, 2)
    )
    assert_improved(jax.vmap(over(recurrence, 1), axes), jnp.asarray(y), jnp.asarray(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_vector_in_single_precision_or_complex(dtype):
    f = over(lambda i, y, x: y.at[i].set(x[i] - y[i - 1]), 1, 256)
    with jax.enable_x64(dtype != np.float32):
        assert_improved(f, jnp.ones(256, dtype), jnp.arange(256).astype(dtype))


@pytest.mark.slow
def test_one_array_may_stay_as_it_is(arrays):
    for ours, plain in zip(rewritten(one_array_is_left)(*arrays), one_array_is_left(*arrays)):
        np.testing.assert_array_equal(ours, plain)


@pytest.mark.slow
def test_rows_that_are_never_read_keep_their_nan_to_themselves(arrays):
    y, x = arrays
    f = with_gradient(rewritten(over(recurrence, 1)))
    results = jax.jit(f)(y.at[1:].set(jnp.nan), x.at[0].set(jnp.nan))
    assert all(np.isfinite(result).all() for result in jax.tree.leaves(results))


def test_a_cumulative_sum_and_its_gradient_at_any_length():
    """The program is the same size too, so tracing it does not grow with the loop."""

    def sums(x):
        return over(lambda i, y, x: y.at[i].set(y[i - 1] + x[i]), 0, len(x))(jnp.zeros_like(x), x)

    f, n = jax.value_and_grad(lambda x: rewritten(sums)(x)[0].sum()), 40_000
    value, gradient = jax.jit(f)(jnp.ones(n))
    assert value == n * (n + 1) / 2
    np.testing.assert_array_equal(gradient, np.arange(n, 0, -1))
    sizes = {len([*equations(jax.make_jaxpr(f)(jnp.ones(m)))]) for m in (1000, n)}
    assert len(sizes) == 1


@pytest.mark.parametrize("name", mostly_slow(["a recurrence", "reverse"], "a recurrence"))
def test_through_grad(arrays, name):
    def loss(y, x):
        return (jax.jit(LOOPS[name])(y, x) ** 2).sum()

    ours = thunks.grad(loss, (0, 1))
    assert largest_in_a_loop(ours, *arrays) == WIDTH
    for dx, plain in zip(jax.jit(ours)(*arrays), jax.jit(jax.grad(loss, (0, 1)))(*arrays)):
        assert_close(dx, plain)


def late_counter(y, x):
    def body(_, state):
        i, y = state
        return i + (y[i, 0] > 0), recurrence(i, y, x)

    return lax.fori_loop(0, N, body, (0, y))


LEFT = {
    "no write": lambda y, x: lax.fori_loop(0, N, lambda i, row: mix(row, x[i]), y[0]),
    "an index from the data": over(lambda i, y, x: y.at[x[i].argmax()].set(y[i])),
    "a counter from the data": late_counter,
    "the whole array": over(lambda i, y, x: y.at[i].set(y.sum(0))),
    "a scaled array": over(lambda i, y, x: y.at[i].set(x[i]) / 2),
    "many indices": over(lambda i, y, x: y.at[i + jnp.arange(2)].set(x[i])),
    "rows from ever further back": over(lambda i, y, x: y.at[i].set(y[i // 2])),
    "a write that breaks its promise": modes("clip", "promise_in_bounds"),
    "a ring": over(lambda i, y, x: y.at[i % 3].set(x[i])),
    "the array as a result": lambda y, x: lax.scan(lambda y, i: (y.at[i].set(0), y), y, ORDER),
    "integers": lambda y, x: over(lambda i, y, x: y.at[i].set(y[i - 1]))(y.astype(int), x),
    "no steps": lambda y, x: lax.scan(lambda y, i: (y.at[i].set(0), None), y, ORDER[:0]),
}


@pytest.mark.parametrize("name", LEFT)
def test_other_loops_are_left(arrays, name):
    jax.eval_shape(rewritten(LEFT[name], expected=False), *arrays)


def random_loop(rng):
    """Reads and writes of every kind, near a counter that runs off both ends of the array."""
    reverse, sign = bool(rng.integers(2)), rng.choice([-1, 1])

    def draw(*modes):
        mode = rng.choice(["clip", "fill", "slice", *modes]).item()
        return int(rng.integers(-2, 3)), mode, int(rng.integers(1, 3)), rng.integers(4)

    def read(y, i, shift, mode, size, _):
        if mode == "slice":
            return lax.dynamic_slice_in_dim(y, i + shift, size, allow_negative_indices=False)[-1]
        return y.at[i + shift].get(mode=mode, fill_value=2, wrap_negative_indices=False)

    def write(y, i, row, shift, mode, size, kind):
        if mode == "slice":
            rows = jnp.stack([row, -row][:size])
            return lax.dynamic_update_slice_in_dim(
                y, rows, i + shift, 0, allow_negative_indices=False
            )
        i = jnp.clip(i + shift, 0, N - 1) if kind == 3 else i + shift  # else JAX's slope is NaN
        at, row = (y.at[i, 5], row[0]) if size == 2 else (y.at[i], row)
        return [at.set, at.set, at.add, at.min][kind](row, mode=mode, wrap_negative_indices=False)

    lines = [
        (rng.integers(2, size=2), draw("promise_in_bounds"), draw("promise_in_bounds"), draw())
        for _ in range(rng.integers(1, 4))
    ]

    def f(y, z, x):
        def step(state, i):
            state = [*state]
            for (source, target), first, second, third in lines:
                row = mix(read(state[source], i, *first), read(x, i, *second))
                state[target] = write(state[target], i, row, *third)
            return state, row

        return lax.scan(step, [y, z], np.arange(-3, N + 3)[::sign], reverse=reverse)

    return f


@pytest.mark.slow
@pytest.mark.parametrize("seed", mostly_slow(range(16 * SWEEP), 0))
def test_random_loops(seed):
    rng = np.random.default_rng(seed)
    assert_improved(random_loop(rng), *jnp.asarray(rng.normal(size=(3, N, WIDTH))))
