"""What the tester assumes about JAX's primitives and their parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_close, normal
from thunks import _jaxprs as jaxprs
from thunks import blas
from thunks._compat.errors import lacks_derivative
from thunks.testing._double import in_double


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


def test_a_trace_runs_in_double_precision(rng):
    def program(x, z):
        more = x.at[jnp.array([0, 0])].add(x[1:]), x.astype("bfloat16") @ x
        return [*control(x, z), *more, lax.reduce_precision(x, 5, 3)]

    x, z = normal(rng, (3, 3)), normal(rng, (3, 3), complex)
    jaxpr = jax.make_jaxpr(program)(np.float32(x), np.complex64(z))
    got = jax.jit(lambda *args: in_double(jaxpr, *args))(x, z)
    added = x + np.outer([1, 0, 0], x[1] + x[2])
    for actual, expected in zip(got, [*jax.jit(control)(x, z), added, x @ x, x], strict=True):
        assert_close(actual, expected)


def test_signs_and_exponents_are_read_in_double_precision(rng):
    def program(x):
        return [*jnp.frexp(x), jnp.ldexp(x, 3), jnp.copysign(x, -x), jnp.signbit(x) + 0.0]

    x = normal(rng, 5)
    got = in_double(jax.make_jaxpr(program)(np.float32(x)), x)
    for actual, expected in zip(got, program(x), strict=True):
        assert_close(actual, expected, 1e-15)


def test_foreign_code_is_recognized():
    def names(test, f):
        return [e for e in jaxprs.equations(jax.make_jaxpr(f)(jnp.ones(2)).jaxpr) if test(e)]

    assert names(jaxprs.is_foreign, lambda x: jax.pure_callback(np.sin, x, x))
    assert names(jaxprs.is_foreign, lambda x: jax.ffi.ffi_call("kernel", x)(x))
    assert not names(jaxprs.is_foreign, lambda x: jax.debug.callback(print, x))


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
        assert lacks_derivative(caught.value)


def test_loops_checkpoints_and_callbacks_are_recognized():
    def f(x):
        x = jax.checkpoint(jnp.sin)(x)
        x = jax.lax.scan(lambda x, _: (x, None), x, length=3)[0]
        return jax.pure_callback(np.sin, x, x)

    eqns = jax.make_jaxpr(f)(jnp.ones(2)).eqns
    assert [*map(jaxprs.is_checkpoint, eqns)] == [True, False, False]
    assert [*map(jaxprs.repeats, eqns)] == [1, 3, 1]
    assert [*map(jaxprs.is_callback, eqns)] == [False, False, True]
