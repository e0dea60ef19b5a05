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


@pytest.mark.slow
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


def tangent(pull, wrap, x=(1.0, 2.0)):
    """From the pullback `pull(dy, x)`."""
    f = thunks.custom_vjp(lambda x: x, name="layer")
    f.defrule(lambda x: (x, lambda dy: (pull(dy, x),)))
    return wrap(lambda x: jax.jvp(f, [x], [jnp.ones(2)])[1])(jnp.array(x))


wraps = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@wraps
@pytest.mark.parametrize(
    "pull",
    [
        lambda dy, x: dy + 1,
        lambda dy, x: (1 - dy) * jnp.cos(x),
        lambda dy, x: jnp.ones(2),
        lambda dy, x: jnp.where(x > 1, dy, 1),
        lambda dy, x: dy.at[0].set(1),
        lambda dy, x: jnp.pad(dy[:1], (0, 1), constant_values=1),
        lambda dy, x: lax.cond(x[0] > 0, lambda: dy + 1, lambda: dy),
        lambda dy, x: lax.fori_loop(0, 2, lambda _, c: (c[1], c[1] + 1), (dy, dy))[0],
        lambda dy, x: jax.checkpoint(lambda dy: dy + 1)(dy),
    ],
)
def test_a_pullback_that_adds_a_number_has_no_forward_mode(pull, wrap):
    with pytest.raises(TypeError, match=r"layer: .*cotangent of `x` is not linear.*layer.defjvp"):
        tangent(pull, wrap)


@pytest.mark.parametrize("pull", [lambda dy, x: dy + x / 2, lambda dy, x: x.at[0].add(dy[0])])
def test_nor_has_one_that_adds_an_array_unless_that_is_zero(pull):
    with pytest.raises(TypeError, match="cotangent of `x` is not linear"):
        tangent(pull, lambda f: f)
    assert np.isnan(tangent(pull, jax.jit)).all()
    assert tangent(pull, jax.jit, (0.0, 0.0))[0] == 1


@wraps
def test_a_linear_pullback_may_add_zeros_and_scale_by_sums(wrap):
    def pull(dy, x):
        total = lax.fori_loop(0, 2, lambda i, c: c + dy * (1 + x + i), jnp.zeros(2))
        return jnp.where(x > 0, total, jnp.nan) + np.zeros(2)

    assert tangent(pull, wrap).tolist() == [5, 7]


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
