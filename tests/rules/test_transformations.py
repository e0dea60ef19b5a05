"""A rule that differs from the true derivative, under every nesting: dropping it would show.

The function is `w * exp(x)`, but its rule claims that d/dx is 3 times that, and d/dw 5 exp(x).
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import thunks
from tests.helpers import mostly_slow
from thunks import CachedThunk, Thunk

X = np.array([0.1, -0.4, 0.7, 0.2])
W = 1.5


def make(style):
    @thunks.custom_vjp
    def f(x, w):
        return w * jnp.exp(x)

    def fwd(x, w):
        return f(x, w), (f(x, 1.0), w)

    def bwd(residuals, dy):
        e, w = residuals
        shared = CachedThunk(lambda: dy * e)
        return Thunk(lambda: 3 * w * shared()), Thunk(lambda: 5 * shared())

    def rule(x, w):
        y, residuals = fwd(x, w)
        return y, lambda dy: bwd(residuals, dy)

    def jvp(primals, tangents):
        (x, w), (dx, dw) = primals, tangents
        return f(x, w), f(x, 1.0) * (3 * w * dx + 5 * dw)

    if style.startswith("defrule"):
        f.defrule(rule)
    else:
        f.defvjp(fwd, bwd, optimize_remat=style == "optimize_remat")
    if style.endswith("defjvp"):
        f.defjvp(jvp)
    return f


def mesh(kind):
    return jax.make_mesh((2,), ("i",), (kind,))


def sharded(f):
    return jax.shard_map(f, mesh=mesh(AxisType.Auto), in_specs=(P("i"), P()), out_specs=P("i"))


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "scan": lambda f: lambda x, w: lax.scan(lambda w, x: (w, f(x[None], w)[0]), w, x)[1],
    "map": lambda f: lambda x, w: lax.map(lambda x: f(x[None], w)[0], x),
    "cond": lambda f: lambda x, w: lax.cond(w > 0, f, lambda x, w: x, x, w),
    "checkpoint": jax.checkpoint,
    "shard_map": lambda f: jax.jit(sharded(f)),
}


def linearized(f):
    return lambda x: jax.linearize(f, x)[1](jnp.ones_like(x))


def forward(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def reverse(f):
    return lambda x: jax.vjp(f, x)[1](jnp.ones_like(x))[0]


def check_modes(f, chains):
    for chain in chains:
        g = lambda x: f(x, jnp.asarray(W))  # noqa: E731
        for mode in chain:
            g = mode(g)
        expected = 3 ** len(chain) * W * np.exp(X)
        np.testing.assert_allclose(g(jnp.asarray(X)), expected, err_msg=str(chain))
    for jacobian in jax.jacrev, jax.jacfwd:
        np.testing.assert_allclose(jacobian(f, 1)(X, W), 5 * np.exp(X))


FIRST = [(forward,), (reverse,), (linearized,)]
SECOND = list(itertools.product([forward, reverse], repeat=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "style", mostly_slow(["defrule", "defvjp", "optimize_remat", "defrule+defjvp"], "defrule")
)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_mode(style, wrapper):
    check_modes(WRAPPERS[wrapper](make(style)), FIRST + SECOND)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        pair
        for pair in itertools.permutations(list(WRAPPERS)[1:], 2)
        if "map" not in pair and pair[1] != "shard_map" and pair != ("vmap", "scan")
    ],
)
@pytest.mark.slow
def test_nested(outer, inner):
    f = WRAPPERS[outer](WRAPPERS[inner](make("defrule")))
    check_modes(f, [(reverse, reverse), (reverse, forward)])


@pytest.mark.slow
@pytest.mark.parametrize("inner", mostly_slow(["scan", "shard_map"], "scan"))
@pytest.mark.parametrize("style", mostly_slow(["defrule", "defvjp"], "defvjp"))
def test_vmap_and_scan_of_whole_vectors(style, inner):
    f = WRAPPERS[inner](make(style))
    check_modes(lambda x, w: jax.vmap(f, (0, None))(x.reshape(2, 2), w).ravel(), SECOND)
    check_modes(lambda x, w: lax.map(lambda x: f(x, w), x.reshape(2, 2)).ravel(), SECOND[-1:])


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["plain", "scan"])
def test_third_order_and_hessian(wrapper):
    f = WRAPPERS[wrapper](make("defrule"))
    check_modes(f, [(reverse,) * 3, (forward,) * 3, (reverse, forward, reverse)])
    (xx, xw), _ = jax.hessian(lambda x, w: f(x, w).sum(), (0, 1))(X, W)
    np.testing.assert_allclose(xx, np.diag(9 * W * np.exp(X)))
    np.testing.assert_allclose(xw, 3 * np.exp(X))


@pytest.mark.parametrize("style", ["defrule", "defvjp"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("mode", [forward, reverse])
def test_derivative_inside(style, wrapper, mode):
    f = make(style)
    with jax.checking_leaks():
        g = WRAPPERS[wrapper](lambda x, w: mode(lambda x: f(x, w))(x))
        np.testing.assert_allclose(g(X, W), 3 * W * np.exp(X))


@pytest.mark.parametrize("style", ["defrule", "defvjp"])
@pytest.mark.parametrize("wrapper", ["plain", "jit", "vmap"])
def test_explicit_sharding(style, wrapper):
    f = WRAPPERS[wrapper](make(style))
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x = jax.device_put(X, P("i"))
        dx, dw = jax.grad(lambda x, w: f(x, w).sum(), (0, 1))(x, W)
        _, dy = jax.jvp(f, (x, W), (x, 1.0))
    assert dx.sharding == x.sharding
    np.testing.assert_allclose(dx, 3 * W * np.exp(X))
    np.testing.assert_allclose(dw, 5 * np.exp(X).sum())
    np.testing.assert_allclose(dy, (3 * W * X + 5) * np.exp(X))


def test_eager_shard_map():
    f = sharded(make("defrule"))
    np.testing.assert_allclose(jax.grad(lambda w: f(X, w).sum())(W), 5 * np.exp(X).sum())


@pytest.mark.parametrize("style", ["defrule", "defvjp"])
def test_export(style):
    f = make(style)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float64)
    for mode in forward, reverse:
        exported = jax.export.export(jax.jit(mode(lambda x: f(x, W))))(x)
        np.testing.assert_allclose(exported.call(X), 3 * W * np.exp(X))
    exported = jax.export.export(jax.jit(lambda x: f(x, W)))(x)
    np.testing.assert_allclose(reverse(exported.call)(X), 3 * W * np.exp(X))


def test_forward_mode_through_while_loop():
    f = make("defrule")

    def g(x):
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1], W)), (0, x))[1]

    np.testing.assert_allclose(forward(g)(X), 3 * W * np.exp(X))


def test_second_order_through_scan_with_io():
    @thunks.custom_vjp
    def f(x):
        jax.experimental.io_callback(lambda: None, None)
        return jnp.exp(x)

    f.defrule(lambda x: (y := f(x), lambda dy: (3 * y * dy,)))
    np.testing.assert_allclose(reverse(reverse(lambda x: lax.map(f, x)))(X), 9 * np.exp(X))
