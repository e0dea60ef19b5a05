"""Modules as arguments, and `tangent`."""

import collections
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.helpers import assert_close, normal
from thunks import Thunk, tangent


def assert_trees_close(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        assert_close(a, b)


def run(module, x):
    return module(x).sum()


def doubled(style, vjp):
    """`run`, with twice the true gradient, which shows that the rule has run."""
    f = thunks.custom_vjp(run)
    if style == "defrule":
        f.defrule(lambda m, x: (f(m, x), lambda dy: vjp(run, m, x)[1](2 * dy)))
    else:
        f.defvjp(lambda m, x: (f(m, x), (m, x)), lambda saved, dy: vjp(run, *saved)[1](2 * dy))
    return f


@pytest.mark.parametrize("style", ["defrule", "defvjp"])
@pytest.mark.parametrize("inside", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
def test_an_equinox_mlp(style, inside, rng):
    mlp = jax.tree.map(
        lambda x: normal(rng, x.shape) if isinstance(x, jax.ShapeDtypeStruct) else x,
        eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 2, 1, jnp.tanh, key=jax.random.key(0)),
    )
    x, f = normal(rng, 2), inside(doubled(style, eqx.filter_vjp))
    assert_trees_close(eqx.filter_grad(f)(mlp, x), eqx.filter_grad(lambda m: 2 * run(m, x))(mlp))


class LoRA(eqx.Module):
    w: jax.Array
    lora_a: jax.Array
    lora_b: jax.Array
    activation: object
    rank: int
    name: str


def test_a_few_fields(rng):
    def plain(m, x):
        assert type(m.rank) is int
        return m.activation(x @ m.w + x @ m.lora_a @ m.lora_b / m.rank).sum()

    f, ran = thunks.custom_vjp(plain), []

    @f.defrule
    def rule(m, x):
        y, pullback = eqx.filter_vjp(plain, m, x)

        def field(name, dy):
            return Thunk(lambda: ran.append(name) or getattr(pullback(dy)[0], name))

        return y, lambda dy: (tangent(m, **{k: field(k, dy) for k in ("lora_a", "lora_b")}), None)

    m, x = LoRA(*normal(rng, (3, 2, 2)), jnp.tanh, 2, "first"), normal(rng, 2)
    expected = eqx.filter_grad(plain)(m, x)
    da = jax.grad(lambda a: f(dataclasses.replace(m, lora_a=a), x))(m.lora_a)
    assert_close(da, expected.lora_a)
    assert ran == ["lora_a"]
    got = eqx.filter_jit(eqx.filter_grad(f))(m, x)
    assert_trees_close(got, dataclasses.replace(expected, w=np.zeros((2, 2))))


def test_named_tuples_dictionaries_and_nesting():
    Pair = collections.namedtuple("Pair", "left right")
    f = thunks.custom_vjp(lambda p: p.left["a"] + p.left["b"] + p.right)
    f.defrule(lambda p: (f(p), lambda dy: (tangent(p, left=tangent(p.left, b=5 * dy)),)))
    assert jax.grad(f)(Pair({"a": 1.0, "b": 2.0}, 3.0)) == Pair({"a": 0, "b": 5}, 0)
    with pytest.raises(ValueError, match=r"tangent: 'lefty' is no field of the Pair.*left, right"):
        tangent(Pair(1.0, 2.0), lefty=1.0)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["defrule", "defvjp"])
def test_a_flax_module(style, rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it may lag behind JAX

    class Layer(nnx.Module):
        def __init__(self):
            self.linear, self.activation = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.tanh
            self.scale = nnx.Param(jnp.float64(3))

        def __call__(self, x):
            return self.scale * self.activation(self.linear(x))

    layer, x = Layer(), normal(rng, 2)
    expected = jax.grad(lambda m: 2 * run(m, x))(layer)
    assert_trees_close(jax.jit(jax.grad(doubled(style, jax.vjp)))(layer, x), expected)
    f = thunks.custom_vjp(run)
    f.defrule(lambda m, x: (f(m, x), lambda dy: (tangent(m, scale=Thunk(lambda: 7 * dy)), None)))
    got = nnx.grad(f)(layer, x)
    assert got["scale"][...] == 7 and not got["linear"]["kernel"][...].any()
