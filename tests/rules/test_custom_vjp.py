"""What `jax.custom_vjp` accepts, what `thunks.custom_vjp` adds, and what it refuses."""

import functools
import inspect
import itertools
import traceback
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero

import thunks
from tests.helpers import mostly_slow
from thunks import Thunk

wraps = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def with_pullback(fun, pullback, **options):
    f = thunks.custom_vjp(fun)
    f.defrule(lambda *args: (fun(*args), pullback), **options)
    return f


@wraps
@pytest.mark.parametrize("how", [{"nondiff_argnums": (0,)}, {"nondiff_argnames": ("g",)}])
def test_nondiff_arguments(wrap, how):
    f = thunks.custom_vjp(lambda g, x, y=2.0: g(x) * y, **how)
    f.defvjp(lambda g, x, y: (f(g, x, y), x), lambda g, x, dy: (dy * g(x), None))
    np.testing.assert_allclose(jax.grad(wrap(lambda x: f(jnp.cos, x=x)))(1.0), np.cos(1))


@wraps
def test_traced_integers(wrap):
    @functools.partial(thunks.custom_vjp, nondiff_argnums=(1,))
    def take(x, i, mask):
        return x[i] * mask, i + 1

    take.defvjp(
        lambda x, i, mask: (take(x, i, mask), mask),
        lambda i, mask, dy: (jnp.zeros(3).at[i].add(dy[0] * mask), None),
    )
    dx = jax.grad(wrap(lambda x, i, m: take(x, i, m)[0]))(jnp.ones(3), 1, 5)
    np.testing.assert_array_equal(dx, [0, 5, 0])


@wraps
def test_integer_output_has_no_float0(wrap):
    f = wrap(with_pullback(lambda x: (x, jnp.int32(2)), lambda dy: (3 * dy[0] + dy[1],)))
    assert jax.grad(lambda x: f(x)[0] * f(x)[1])(1.0) == 6
    assert jax.jvp(f, (1.0,), (1.0,))[1][0] == 3


@wraps
def test_keyword_only_options(wrap):
    def power(x, *, n=3):
        return x**n

    f, g = thunks.custom_vjp(power), thunks.custom_vjp(power)
    f.defrule(lambda x, *, n: (f(x, n=n), lambda dy: (dy * n * x ** (n - 1),)))
    g.defvjp(lambda x, *, n: (g(x, n=n), x), lambda x, dy, *, n: (dy * n * x ** (n - 1),))
    for h in f, g:
        assert jax.grad(wrap(h))(2.0) == 12
        assert jax.grad(wrap(functools.partial(h, n=2)))(2.0) == 4
        assert jax.grad(wrap(lambda x, n, h=h: h(x, n=n)))(2.0, 4) == 32
        with pytest.raises(TypeError, match="`n` is being differentiated"):
            jax.grad(lambda n, h=h: h(2.0, n=n))(2.0)
    assert inspect.signature(f) == inspect.signature(power)


def test_methods_partials_and_varargs():
    class Scale:
        factor = 3.0

        @functools.partial(thunks.custom_vjp, nondiff_argnums=(0,))
        def apply(self, x):
            return x

        apply.defrule(lambda self, x: (x, lambda dy: (self.factor * dy,)))

    assert jax.grad(Scale().apply)(1.0) == 3
    f = thunks.custom_vjp(functools.partial(lambda k, *xs, shift: k * sum(xs), 2, shift=1))
    f.defvjp(lambda *xs: (f(*xs), None), lambda _, dy: (5 * dy, 7 * dy))
    assert jax.grad(f, (0, 1))(1.0, 1.0) == (5, 7)


@jax.tree_util.register_pytree_node_class
class Strict:
    def __init__(self, a, b):
        self.a, self.b = jnp.asarray(a), jnp.asarray(b)

    def tree_flatten(self):
        return (self.a, self.b), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


class Pair(NamedTuple):
    strict: Strict
    other: float


@wraps
@pytest.mark.parametrize("symbolic_zeros", [False, True])
def test_pytree_classes_never_see_placeholders(wrap, symbolic_zeros):
    def pullback(dy):
        return (Strict(2 * dy.strict.a, dy.strict.b),)

    f = with_pullback(lambda p: Pair(p, p.a), pullback, symbolic_zeros=symbolic_zeros)
    assert jax.grad(wrap(lambda a: f(Strict(a, 1.0)).strict.a))(1.0) == 2


def test_jax_symbolic_zeros():
    f = thunks.custom_vjp(lambda x, y: (x, y))

    def fwd(x, y):
        assert (x.perturbed, y.perturbed) == (True, False)
        return (x.value, y.value), None

    def bwd(_, dy):
        assert type(dy[1]) is SymbolicZero
        return 2 * dy[0], dy[1]

    f.defvjp(fwd, bwd, symbolic_zeros=True)
    assert jax.grad(lambda x: f(x, 1.0)[0])(1.0) == 2


@wraps
def test_a_ref_carries_a_gradient_out(wrap):
    stash = thunks.custom_vjp(lambda ref, x: x)
    stash.defvjp(lambda ref, x: (x, ref), lambda ref, dy: (jax.ref.set(ref, ..., dy), dy))
    ref = jax.new_ref(jnp.zeros(()))
    assert wrap(jax.grad(lambda x, ref: 3 * stash(ref, x)))(1.0, ref) == 3
    assert ref[...] == 3


def on_host(dy):
    shape = jax.ShapeDtypeStruct(dy.shape, dy.dtype)
    return jax.pure_callback(lambda x: np.minimum(x, 1), shape, dy, vmap_method="sequential")


@pytest.mark.slow
@wraps
@pytest.mark.parametrize(
    "clip",
    [
        lambda dy: jnp.clip(dy, -1, 1),
        lambda dy: dy / jnp.maximum(1, abs(dy)),
        lambda dy: lax.while_loop(lambda x: x > 1, lambda x: x - 1, dy),
        lambda dy: (dy > 0).astype(float),
        lambda dy: jax.jit(lambda x: (x / 1.5).astype(bool))(dy).astype(float),
        on_host,
    ],
)
def test_nonlinear_pullbacks(wrap, clip):
    f = with_pullback(lambda x: x, lambda dy: (clip(dy),))
    assert jax.grad(wrap(lambda x: 5 * f(x)))(1.0) == 1
    rows = jax.vmap(lambda x, k: k * f(x * k), (None, 0))
    assert jax.grad(wrap(lambda x: rows(x, jnp.array([2.0, 3.0])).sum()))(1.0) == 5
    with pytest.raises(TypeError, match=r"\.defjvp"):
        jax.jvp(wrap(f), (1.0,), (1.0,))
    f.defjvp(lambda xs, dxs: (xs[0], 7 * dxs[0]))
    assert jax.jvp(wrap(lambda x: f(x)), (1.0,), (1.0,))[1] == 7
    assert jax.grad(wrap(lambda x: 5 * f(x)))(1.0) == 1


@wraps
@pytest.mark.parametrize("around", [lambda f: f, jax.jit, lambda f: lambda x: lax.map(f, x)])
def test_a_pullback_that_rounds_has_no_forward_mode(wrap, around):
    quantize = around(lambda dy: (4 * dy).astype(jnp.int8) / np.float64(4))
    f = with_pullback(lambda x: x, lambda dy: (quantize(dy),))
    assert jax.grad(wrap(lambda x: 1.3 * f(x).sum()))(jnp.ones(1)) == 1.25
    with pytest.raises(TypeError, match=r"\.defjvp"):
        jax.jacfwd(wrap(f))(jnp.ones(1))


def test_an_eager_pullback_may_use_any_method_of_an_array():
    f = thunks.custom_vjp(lambda x: x)
    f.defrule(lambda x: (x, lambda dy: (2 * dy.block_until_ready().tolist(),)))
    assert jax.grad(f)(1.0) == 2


def test_numpy_and_control_flow_in_an_eager_backward_pass():
    def bwd(x, dy):
        return (np.asarray(dy) * np.cos(float(x)) if x > 0 else 0.0,)

    f, g = thunks.custom_vjp(jnp.sin), thunks.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (f(x) if x > 0 else 0.0, x), bwd)
    g.defrule(lambda x: (g(x), lambda dy: bwd(x, dy)))
    for h in f, g:
        np.testing.assert_allclose(jax.grad(h)(1.0), np.cos(1))
        with pytest.raises(TypeError, match=r"\.defjvp"):
            jax.jvp(h, (1.0,), (1.0,))


@wraps
def test_forward_rule_alone_or_beside_a_missing_cotangent(wrap):
    f = thunks.custom_vjp(lambda x: x)
    f.defjvp(lambda xs, dxs: (xs[0], 7 * dxs[0]))
    assert jax.grad(wrap(lambda x: f(x)))(1.0) == 7
    f.defrule(lambda x: (x, lambda dy: (thunks.not_implemented("reverse"),)))
    assert jax.jvp(wrap(lambda x: f(x)), (1.0,), (1.0,))[1] == 7
    with pytest.raises(NotImplementedError, match="reverse"):
        jax.grad(wrap(lambda x: f(x)))(1.0)


@pytest.mark.slow
@wraps
@pytest.mark.parametrize("order", mostly_slow([1, 2, 3], 1, 2))
def test_rules_called_by_a_pullback_are_kept(wrap, order):
    """An implicit solver: only its rule knows that the solution depends on `a`."""
    solve = thunks.custom_vjp(lambda a, b: b / lax.stop_gradient(a))

    @solve.defrule
    def rule(a, b):
        x = solve(a, b)
        return x, lambda dx: (-solve(a, dx) * x, solve(a, dx))

    for modes in itertools.product([jax.jacfwd, jax.jacrev], repeat=order):
        f = wrap(lambda a: solve(a, 3.0))
        for mode in modes:
            f = mode(f)
        assert f(2.0) == [-3 / 4, 6 / 8, -18 / 16][order - 1], modes


@wraps
def test_an_output_shared_by_all_rows_counts_once(wrap):
    f = thunks.custom_vjp(lambda w, x: (w * x, 2 * w))
    f.defvjp(lambda w, x: (f(w, x), (w, x)), lambda r, dy: (dy[0] * r[1] + 2 * dy[1], dy[0] * r[0]))
    for name in {}, {"axis_name": "i"}:
        rows = jax.vmap(f, (None, 0), (0, None), **name)
        total = wrap(lambda w, x, rows=rows: sum(y.sum() for y in rows(w, x)))
        dw, dx = jax.grad(total, (0, 1))(4.0, jnp.array([1.0, 2.0, 3.0]))
        assert dw == 8 and (dx == 4).all()


def test_rows_that_differ_only_in_their_derivative():
    f = thunks.custom_vjp(lambda x, k: x)
    f.defrule(lambda x, k: (x, lambda dy: (k * dy, None)))
    k = jnp.array([1.0, 2.0])
    np.testing.assert_array_equal(jax.vmap(lambda k: jax.jacfwd(f)(1.0, k))(k), k)
    assert jax.grad(lambda x: jax.vmap(f, (None, 0))(x, k) @ jnp.array([1.0, 10.0]))(1.0) == 21
    for rows in jax.vmap(jax.jit(f), (None, 0)), jax.jit(jax.vmap(f, (None, 0))):
        with pytest.raises(TypeError, match="Broadcast the shared arguments"):
            jax.grad(lambda x, rows=rows: rows(x, k).sum())(1.0)


@wraps
def test_collectives_under_vmap(wrap):
    x = jnp.array([1.0, 2.0, 3.0])
    centre = with_pullback(lambda x: x - lax.pmean(x, "i"), lambda dy: (dy - lax.pmean(dy, "i"),))
    total = with_pullback(lambda x: lax.psum(x, "i"), lambda dy: (dy,))
    for f, expected in (centre, [-1, 0, 1]), (total, [6, 6, 6]):
        rows = wrap(jax.vmap(f, axis_name="i"))
        np.testing.assert_allclose(jax.vjp(rows, x)[1](x)[0], expected)
        np.testing.assert_allclose(jax.jvp(rows, (x,), (x,))[1], expected)


def test_closures():
    def outer(k, x):
        return with_pullback(lambda x: k * x, lambda dy: (2 * k * dy,))(x)

    assert jax.jit(jax.grad(outer, 1))(3.0, 1.0) == 6
    np.testing.assert_array_equal(jax.vmap(jax.grad(outer, 1))(jnp.ones(2), jnp.ones(2)), [2, 2])


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("both", [False, True])
@wraps
def test_differentiating_a_closed_over_value_is_never_silent(wrap, inner, both):
    def outer(k):
        return inner(with_pullback(lambda x: k * x, lambda dy: (dy,)))(k if both else 1.0)

    with pytest.raises(TypeError, match=r"closes over|leaked|escaped|[Tt]racer"):
        wrap(jax.grad(outer))(3.0)


@pytest.mark.parametrize(
    ("x", "dx", "expected"),
    [
        (1.0, 1 + 2j, 1),
        (1j, 2.0, 2),
        (np.float32(1), np.ones((2, 3)), 6),
        (np.ones((2, 1)), np.ones((4, 2, 3), int), [[12], [12]]),
        (np.ones(2), None, [0, 0]),
    ],
)
def test_projection(x, dx, expected):
    got = jax.grad(with_pullback(lambda x: jnp.sum(x).real, lambda dy: (dx,)))(x)
    assert got.dtype == jnp.asarray(x).dtype
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("cotangents", "error", "message"),
    [
        (lambda dy: dy, TypeError, r"2 differentiable arguments \(p, x\).*an array.*\(dp, dx\)"),
        (lambda dy: (dy,), TypeError, "but returned 1"),
        (lambda dy: None, TypeError, "but returned None"),
        (lambda dy: ({"v": dy}, None), TypeError, "`p` must have its argument's tree structure"),
        (lambda dy: (dy, None), ValueError, r"`p\['w'\]` has shape \(\)"),
        (lambda dy: ({"w": jnp.ones(3)}, None), ValueError, r"`p\['w'\]` has shape \(3,\).*\(2,\)"),
        (lambda dy: (None, lambda: dy), TypeError, "`x`.*Wrap it in thunks.Thunk"),
    ],
)
def test_wrong_cotangents(cotangents, error, message):
    def model(p, x):
        return p["w"].sum() * x

    with pytest.raises(error, match="model: .*" + message):
        jax.grad(with_pullback(model, cotangents), (0, 1))({"w": jnp.ones(2)}, 1.0)


def test_wrong_rules_and_calls():
    @thunks.custom_vjp
    def model(x):
        return x

    with pytest.raises(AttributeError, match=r"model has no rule.*defrule"):
        model(1.0)
    for rule, message in [(lambda x: x, "must return a pair"), (lambda x: (x, x), "its pullback")]:
        model.defrule(rule)
        with pytest.raises(TypeError, match=f"model: .*{message}"):
            jax.grad(model)(1.0)
    model.defrule(lambda x: ([x], lambda dy: (dy[0],)))
    with pytest.raises(TypeError, match="model: the rule's value has structure"):
        jax.grad(jax.jit(model))(1.0)
    model.defvjp(lambda x: (x, lambda: x), lambda r, dy: (dy,))
    with pytest.raises(TypeError, match="use defrule"):
        jax.grad(model)(jnp.ones(()))
    with pytest.raises(TypeError, match="model: `x` is a str"):
        model("one")
    with pytest.raises(TypeError, match=r"model\(x\): too many"):
        model(1.0, 2.0)
    with pytest.raises(ValueError, match="nondiff_argnames has 'y'"):
        thunks.custom_vjp(model.fun, nondiff_argnames=["y"])


def test_an_exception_in_a_thunk_keeps_its_traceback():
    def faulty_body():
        raise KeyError("oops")

    with pytest.raises(KeyError) as caught:
        jax.grad(with_pullback(lambda x: x, lambda dy: (Thunk(faulty_body),)))(1.0)
    text = "".join(traceback.format_exception(caught.value))
    assert "in faulty_body" in text and "cotangent of `x`" in text
