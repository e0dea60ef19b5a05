"""`defrule(wanted=True)`: a rule knows which cotangents are wanted before its forward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import thunks
from tests.helpers import assert_close
from thunks import Thunk


def plain(p, x):
    return jnp.sin(p["w"] * x) + p["b"] ** 2


def fused(seen):
    """Like a kernel that leaves out a frozen weight, it has NaN for whatever is not wanted."""
    f = thunks.custom_vjp(plain)

    @f.defrule(wanted=True)
    def rule(wanted, p, x):
        seen.append(wanted)
        slope = jnp.cos(p["w"] * x)
        slopes = {"w": slope * x, "b": 2 * p["b"]}, slope * p["w"]
        slopes = jax.tree.map(lambda s, flag: s if flag else jnp.nan, slopes, wanted)
        return f(p, x), lambda dy: jax.tree.map(lambda s: dy * s, slopes)

    return f


AROUND = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda p, x: lax.map(lambda x: f(p, x), jnp.stack([x, 2 * x])).sum(),
    "vmap": lambda f: lambda p, x: jax.vmap(f, (None, 0))(p, jnp.stack([x, 2 * x])).sum(),
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda p, x: lax.cond(x > 0, f, lambda p, x: x, p, x),
}


@pytest.mark.slow
@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_leaf_by_leaf(around):
    def loss(f, w, x):
        return around(f)({"w": w, "b": 0.5}, x)

    for argnum in 1, 2:
        f = fused(seen := [])
        got, expected = (jax.grad(loss, argnum)(g, 0.7, 0.3) for g in (f, plain))
        assert_close(got, expected)
        assert seen and all(s == ({"w": argnum == 1, "b": False}, argnum == 2) for s in seen)


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_each_order_has_its_own_wishes(around, outer):
    def mixed(f):
        return outer(jax.grad(lambda w, x: around(f)({"w": w, "b": 0.5}, x) ** 2, 0), 1)

    assert_close(*jax.jit(lambda *xs: [mixed(f)(*xs) for f in (fused([]), plain)])(0.7, 0.3))


def test_a_carry_that_starts_to_move_in_the_loop():
    def loss(f, w):
        return lax.fori_loop(0, 3, lambda _, x: f({"w": w, "b": 0.5}, x), 0.3)

    assert_close(*(jax.grad(loss, 1)(f, 0.7) for f in (fused([]), plain)))


def test_one_compiled_function_for_two_sets_of_arguments():
    def loss(f, t):
        return f({"w": t, "b": 0.5}, 0.3) + f({"w": 0.7, "b": 0.5}, t)

    assert_close(*(jax.grad(loss, 1)(jax.jit(f), 0.4) for f in (fused([]), plain)))


def test_an_opaque_forward_pass_skips_a_frozen_weight():
    ran = []

    def kernel(h, w, with_dw):
        def host(h, w):
            ran.append(with_dw)
            return np.asarray(h * w), np.asarray(w), np.asarray(h) if with_dw else None

        return jax.pure_callback(host, (h, h, h if with_dw else None), h, w)

    f = thunks.custom_vjp(lambda h, w: kernel(h, w, False)[0])

    @f.defrule(wanted=True)
    def rule(wanted, h, w):
        y, dh, dw = kernel(h, w, with_dw=wanted[1])
        return y, lambda dy: (Thunk(lambda: dy * dh), Thunk(lambda: dy * dw))

    assert jax.jit(jax.grad(f))(2.0, 3.0) == 3
    assert jax.jit(jax.grad(f, (0, 1)))(2.0, 3.0) == (3, 2)
    assert ran == [False, True]


def test_static_and_integer_arguments_are_never_wanted():
    f = thunks.custom_vjp(lambda how, x, n, *, scale=1.0: scale * x * n, nondiff_argnums=0)

    @f.defrule(wanted=True)
    def rule(wanted, how, x, n, *, scale):
        assert wanted == ((False, False), True, False)
        return f(how, x, n, scale=scale), lambda dy: (dy * n * scale, None)

    assert jax.grad(lambda x: f(("a", 1.0), x, 3, scale=2.0))(1.0) == 6


def test_options_go_by_keyword():
    with pytest.raises(TypeError, match=r"plain.defrule: `rule` must be a function.*by keyword"):
        thunks.custom_vjp(plain).defrule(True)
