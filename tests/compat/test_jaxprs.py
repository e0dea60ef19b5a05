"""What the tester assumes about JAX's primitives and their parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_close, normal
from thunks import blas
from thunks._compat import interpreter, jaxprs, trace


def arithmetic(x, z):
    k = (10 * x).astype(int)
    y = jnp.concatenate([jnp.tril(x), jnp.pad(x[:1, ::-2], ((1, 0), (0, 1)))]).T.reshape(-1)
    real = [jnp.exp, jnp.sin, jnp.cos, jnp.sqrt, jnp.log, jnp.log1p, jnp.expm1, jnp.tanh, lax.rsqrt]
    return [
        *(f(abs(x)) for f in [*real, jnp.floor, jnp.ceil]),
        *(f(z) for f in (jnp.sign, jnp.square, jnp.conj, jnp.real, jnp.imag, jnp.copy, jnp.sqrt)),
        *(f(x, x.T) for f in (lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne, lax.max, lax.min)),
        *(f(x, axis=1) for f in (jnp.sum, jnp.max, jnp.min, jnp.all, jnp.any)),
        *(lax.div(k, 3), k & 5 | ~k, jnp.isfinite(x / 0), lax.complex(x, x.T), -z / x - z**-2),
        *(y, jnp.stack(jnp.split(y, 3), 1), x[0], lax.stop_gradient(x), jnp.sort(x)),
        lax.reshape(x, (9,), (1, 0)),
        lax.select_n(abs(k) % 3, x, 2 * x, 3 * x),
        lax.dot_general(z[:, None] * x[..., None], z[None] * z[:, None], ((0, 2), (2, 1))),
        jax.grad(lambda x: (x * x).sum())(x),
    ]


def control(x, z):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, dy: (dy,))
    carry, rows = lax.scan(lambda c, r: (c * x[0] + r, c.sum()), x[1], x, reverse=True)
    total = lax.while_loop(lambda c: c.sum() < x[0, 0] + 20, lambda c: c + x * x, x)
    return [
        *(carry, rows, total, lax.switch(1, [jnp.sin, jnp.cos], x)),
        jax.checkpoint(jax.nn.relu)(same(x)),
        jax.custom_batching.sequential_vmap(jnp.sin)(x),
        lax.custom_linear_solve(lambda y: x * y, z.real, lambda _, b: b / x),
        *jax.jvp(blas.dot, (x, x), (x, z.real)),
    ]


@pytest.mark.parametrize("program", [arithmetic, control])
def test_the_interpreter_gives_what_jit_gives(program, rng, monkeypatch):
    args = normal(rng, (3, 3)), normal(rng, (3, 3), complex)
    jaxpr, consts = trace(program, [*map(jax.typeof, args)])
    left_to_jax = set()

    def apply(eqn, operands):
        left_to_jax.add(eqn.primitive.name)
        return jaxprs.apply_equation(eqn, operands)

    monkeypatch.setattr(interpreter, "apply_equation", apply)
    assert interpreter.is_small(jaxpr)
    results = interpreter.Interpreter(jaxpr)(*consts, *args)
    for got, want in zip(results, jax.jit(program)(*args), strict=True):
        assert got.dtype == want.dtype
        assert_close(got + 0.0, np.asarray(want) + 0.0)
    if program is arithmetic:
        assert {eqn.primitive.name for eqn in jaxprs.equations(jaxpr)} >= set(interpreter.NUMPY)
        assert left_to_jax == {"convert_element_type", "div", "rem", "sort", "sqrt"}
    else:
        assert left_to_jax == {"clamp"}


def test_a_long_loop_is_left_to_the_compiler():
    jaxpr, _ = trace(lambda: [lax.fori_loop(0, 10**9, lambda _, x: x + 1, 0)], [])
    with pytest.raises(interpreter.TooLong):
        interpreter.Interpreter(jaxpr)()


def test_a_trace_runs_in_double_precision(rng):
    def program(x, z):
        more = x.at[jnp.array([0, 0])].add(x[1:]), x.astype("bfloat16") @ x
        return [*control(x, z), *more, lax.reduce_precision(x, 5, 3)]

    x, z = normal(rng, (3, 3)), normal(rng, (3, 3), complex)
    jaxpr = jax.make_jaxpr(program)(np.float32(x), np.complex64(z))
    got = jax.jit(lambda *args: jaxprs.in_double(jaxpr, *args))(x, z)
    added = x + np.outer([1, 0, 0], x[1] + x[2])
    for actual, expected in zip(got, [*jax.jit(control)(x, z), added, x @ x, x], strict=True):
        assert_close(actual, expected)


def test_foreign_code_and_random_draws_are_recognized():
    def names(test, f):
        return [e for e in jaxprs.equations(jax.make_jaxpr(f)(jnp.ones(2)).jaxpr) if test(e)]

    assert names(jaxprs.is_foreign, lambda x: jax.pure_callback(np.sin, x, x))
    assert names(jaxprs.is_foreign, lambda x: jax.ffi.ffi_call("kernel", x)(x))
    assert not names(jaxprs.is_foreign, lambda x: jax.debug.callback(print, x))
    assert names(jaxprs.is_random, lambda x: jax.random.normal(jax.random.key(0)))


def test_missing_derivatives_are_recognized():
    ruled = jax.custom_vjp(jnp.sin)
    ruled.defvjp(lambda x: (jnp.sin(x), None), lambda _, dy: (dy,))
    for derivative in (
        jax.jacfwd(ruled),
        jax.grad(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), float), x)),
        jax.grad(lambda x: lax.while_loop(lambda x: x < 2, lambda x: 2 * x, x)),
    ):
        with pytest.raises((TypeError, ValueError)) as caught:
            jax.jit(derivative).lower(1.0)
        assert jaxprs.lacks_derivative(caught.value)


def test_loops_checkpoints_and_callbacks_are_recognized():
    def f(x):
        x = jax.checkpoint(jnp.sin)(x)
        x = jax.lax.scan(lambda x, _: (x, None), x, length=3)[0]
        return jax.pure_callback(np.sin, x, x)

    eqns = jax.make_jaxpr(f)(jnp.ones(2)).eqns
    assert [*map(jaxprs.is_checkpoint, eqns)] == [True, False, False]
    assert [*map(jaxprs.repeats, eqns)] == [1, 3, 1]
    assert [*map(jaxprs.is_callback, eqns)] == [False, False, True]
