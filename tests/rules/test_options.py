"""`strict` and `name`, errors that say the way out, and what an eager gradient leaves behind."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import thunks
from thunks import Thunk


def test_strict_catches_a_forgotten_sum():
    def gradient(**options):
        f = thunks.custom_vjp(**options)(lambda x, b: x + b)
        f.defrule(lambda x, b: (f(x, b), lambda dy: (dy, Thunk(lambda: dy))))
        return jax.grad(lambda b: f(np.ones(3), b).sum())(1.0)

    assert gradient(strict=False) == 3
    with pytest.raises(ValueError, match=r"shift: the cotangent of `b` has shape \(3,\).*strict"):
        gradient(strict=True, name="shift")


def in_pallas(dy):
    def kernel(dy_ref, out_ref):
        out_ref[...] = 2 * dy_ref[...]

    shape = jax.ShapeDtypeStruct(dy.shape, dy.dtype)
    return pallas.pallas_call(kernel, shape, interpret=True)(dy)


def in_a_loop(dy):
    return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, 2 * c[1]), (0, dy))[1]


def on_the_host(dy):
    return jax.pure_callback(lambda dy: 2 * np.asarray(dy), dy, dy)


@pytest.mark.parametrize("twice", [in_pallas, in_a_loop, on_the_host])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_pullback_that_cannot_be_transposed(twice, wrap):
    f = thunks.custom_vjp(lambda x, w: x + 2 * w, name="layer")
    f.defrule(lambda x, w: (f(x, w), lambda dy: (dy, Thunk(lambda: twice(dy)))))
    x = np.ones(2)
    assert (wrap(jax.grad(lambda w: f(x, w).sum()))(x) == 2).all()
    assert (wrap(lambda w: jax.jvp(lambda x: f(x, w), [x], [x]))(x)[1] == 1).all()
    with pytest.raises(TypeError, match=r"layer: .*cotangent of `w` is not linear.*layer.defjvp"):
        wrap(lambda x: jax.jvp(f, (x, x), (x, x)))(x)


@pytest.mark.parametrize("d", [jax.grad, jax.jacfwd])
def test_a_missing_cotangent_names_its_leaf(d):
    f = thunks.custom_vjp(lambda p: p["a"] * p["b"], name="product")
    todo = thunks.not_implemented("to do")
    f.defrule(lambda p: (f(p), lambda dy: ({"a": dy * p["b"], "b": todo},)))
    with pytest.raises(NotImplementedError, match=r"product: .*`p\['b'\]`.*to do.*stop_gradient"):
        d(f)({"a": 1.0, "b": 2.0})


@pytest.mark.parametrize("style", ["defrule", "defvjp"])
def test_eager_gradients_leave_nothing_behind(style):
    f = thunks.custom_vjp(jnp.square)
    if style == "defrule":
        f.defrule(lambda x: (f(x), lambda dy: (Thunk(lambda: 2 * x * dy),)))
    else:
        f.defvjp(lambda x: (f(x), x), lambda x, dy: (Thunk(lambda: 2 * x * dy),))
    gradient, x = jax.grad(lambda x: f(x).sum()), jnp.ones(3)

    def objects_after(calls):
        for _ in range(calls):
            gradient(x)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(20)
    assert objects_after(100) - before < 20
