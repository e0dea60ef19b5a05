"""Corners in which `jax.custom_vjp` is right, and closures, in which it is not."""

import copy
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero

import thunks
from thunks import Thunk

nestings = pytest.mark.parametrize(
    "grad",
    [jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: jax.grad(jax.jit(f))],
    ids=["eager", "jit_of_grad", "grad_of_jit"],
)
styles = pytest.mark.parametrize("style", ["defrule", "defvjp"])


def define(style, fun, pull, **options):
    """`pull(dy, *args)` is the pullback."""
    f = thunks.custom_vjp(fun, **options)
    if style == "defrule":
        f.defrule(lambda *args: (f(*args), lambda dy: pull(dy, *args)))
    else:
        f.defvjp(lambda *args: (f(*args), args), lambda args, dy: pull(dy, *args))
    return f


@nestings
@styles
def test_a_pullback_runs_although_its_cotangent_is_zero(grad, style):
    use = define(style, lambda x, s: x * s, lambda dy, x, s: (dy * s, None))

    def gradient(pull):
        return grad(lambda s: use(2.0, define(style, lambda s: s, pull)(s)))(0.0)

    assert gradient(lambda dy, s: (7.0,)) == gradient(lambda dy, s: (dy + 7,)) == 7
    assert gradient(lambda dy, s: (thunks.not_implemented("never needed"),)) == 0
    if style == "defrule":
        assert gradient(lambda dy, s: (use(dy, jnp.reciprocal(s)),)) == 0  # and not 0 * inf


@styles
def test_so_does_a_batched_one(style):
    use = define(style, lambda x, s: x * s, lambda dy, x, s: (dy * s, None))
    tag = define(style, lambda s, k: s * k, lambda dy, s, k: (k, None))
    k = np.array([1.0, 2.0])
    assert jax.grad(lambda s: use(2.0, jax.vmap(tag, (None, 0))(s, k)).sum())(1.0) == 3


def test_one_call_with_a_ref_differentiated_for_two_sets_of_arguments():
    ref, ran = jax.new_ref(0.0), []
    f = thunks.custom_vjp(lambda ref, x, y, z: x * y)

    def bwd(saved, dy):
        x, y = saved
        return None, Thunk(lambda: dy * y), dy * x, Thunk(lambda: ran.append("z"))

    f.defvjp(lambda ref, x, y, z: (x * y, (x, y)), bwd)
    j = jax.jit(lambda x, y: f(ref, x, y, 1.0))
    assert jax.grad(lambda w: j(w, 3.0) + j(5.0, w))(1.0) == 8
    assert not ran


@nestings
def test_a_ref_as_a_residual(grad):
    def bwd(ref, dy):
        ref[...] += dy
        return None, 2 * dy

    f, ref = thunks.custom_vjp(lambda ref, x: 2 * x), jax.new_ref(1.0)
    f.defvjp(lambda ref, x: (2 * x, ref), bwd)
    assert grad(lambda x: 3 * f(ref, x))(1.0) == 6
    assert ref[...] == 4
    with pytest.raises(TypeError, match=r"assign to a reference.*defjvp"):
        jax.jvp(lambda x: f(ref, x), [1.0], [1.0])
    f.defjvp(lambda xs, dxs: (2 * xs[1], 5 * dxs[1]))
    assert jax.jvp(jax.jit(lambda x: f(ref, x)), [1.0], [1.0]) == (2, 5)
    assert grad(lambda x: 3 * f(ref, x))(1.0) == 6
    assert ref[...] == 7


@pytest.mark.slow
@styles
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        lambda f: lambda x: lax.map(f, x[None])[0],
        lambda f: lambda x: lax.cond(x > 0, f, jnp.sin, x),
    ],
    ids=["jit", "scan", "cond"],
)
def test_a_function_that_assigns_to_a_ref(style, own, around):
    calls = jax.new_ref(0.0)

    def fun(x):
        (jax.new_ref(x) if own else calls)[...] += 1
        return 2 * x

    f, x = around(define(style, fun, lambda dy, x: (3 * dy,))), jnp.array(1.0)
    assert f(x) == 2 and calls[...] == (not own)
    if own or around is jax.jit:  # JAX cannot give a loop's or branch's rule a ref that is global
        assert jax.grad(f)(x) == jax.jvp(f, [x], [x])[1] == 3
        assert calls[...] == 3 * (not own)


@styles
@pytest.mark.parametrize("grad", [lambda f: jax.jit(jax.grad(f)), lambda f: jax.grad(jax.jit(f))])
def test_an_extended_dtype_carries_a_cotangent(grad, style):
    dtype = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.float32)

    def convert(x, *dtypes):
        return functools.reduce(lax.convert_element_type, dtypes, x)

    quantize = define(style, lambda x: convert(x, jnp.int8, dtype), lambda dy, x: (dy,))
    restore = define(style, lambda q: convert(q, jnp.int8, jnp.float32), lambda dy, q: (dy,))
    if style == "defvjp":  # without a residual, which no compiled function could return
        restore.defvjp(lambda q: (restore(q), None), lambda _, dy: (dy,))
    assert grad(lambda x: 3 * restore(quantize(x)))(np.float32(2)) == 3


@styles
def test_one_cotangent_for_all_the_leaves_below_it(style):
    p = {"a": 1.0, "b": (2.0, 3.0)}
    for pull in lambda dy, p: (5 * dy,), lambda dy, p: ({"a": 5 * dy, "b": Thunk(lambda: 5 * dy)},):
        f = define(style, lambda p: sum(jax.tree.leaves(p)), pull)
        assert jax.grad(f)(p) == {"a": 5, "b": (5, 5)}


def test_a_symbolic_zero_has_its_arguments_shape():
    def gradient(pull):
        f = thunks.custom_vjp(lambda x, y: (x + y, y))
        f.defvjp(lambda x, y: (f(x.value, y.value), None), lambda _, dy: pull(*dy), True)
        return jax.grad(lambda x: f(x, np.ones(2))[1].sum())(1.0)

    assert gradient(lambda zero, dy: (zero, dy)) == 0  # as `x` was broadcast
    for pull, name in [
        (lambda zero, dy: (SymbolicZero(zero.aval), dy), "x"),
        (lambda zero, dy: (None, SymbolicZero(jax.typeof(1.0))), "y"),
    ]:
        with pytest.raises(ValueError, match=f"`{name}` has shape.*returning a None"):
            gradient(pull)


def test_a_rule_must_give_the_functions_types():
    f = thunks.custom_vjp(lambda x: x, name="model")
    f.defvjp(lambda x: (x[None], None), lambda _, dy: (dy,))
    with pytest.raises(TypeError, match=r"model: the rule's value .*float64\[1\].*float64\[\]"):
        jax.grad(jax.jit(f))(1.0)


def test_every_attribute_of_jaxs_class():
    def fun(x):
        return x

    def fwd(x):
        return x, None

    fun.units = "metres"
    ours, theirs = thunks.custom_vjp(fun), jax.custom_vjp(fun)
    for f in ours, theirs:
        f.defvjp(fwd, print)
    for key in dir(theirs):
        if key.startswith("def"):
            assert callable(getattr(ours, key))
        elif not key.startswith("_"):
            assert getattr(ours, key) == getattr(theirs, key)
    ours.bwd = lambda _, dy: (2 * dy,)
    assert jax.grad(ours)(1.0) == jax.grad(copy.deepcopy(ours))(1.0) == 2
    assert not hasattr(ours, "defnothing") and not hasattr(ours, "nothing")


@pytest.mark.skipif(not hasattr(jax.custom_vjp, "defvjp_with_accums"), reason="JAX lacks these")
@nestings
@pytest.mark.parametrize("kind", ["logs", "accums", "remat", "generic_batching"])
def test_newer_kinds_of_rule(grad, kind):
    def fwd(x):
        return x, None

    def bwd(_, dy):
        return (Thunk(lambda: 2 * dy),)

    f = thunks.custom_vjp(lambda x: x)
    if kind == "logs":
        f.defvjp_with_logs(fwd, lambda _, dy: (bwd(_, dy), None))
    elif kind == "accums":
        f.defvjp_with_accums(fwd, lambda _, dy, dx: dx.accum(2 * dy))
    elif kind == "remat":
        f.defvjp(fwd, bwd)
        f.defremat(fwd, lambda _, x: fwd(x), bwd=bwd)
    else:
        f.defvjp(fwd, bwd, generic_batching=True)
    assert grad(lambda x: f(x))(1.0) == 2
    f.defjvp(lambda xs, dxs: (xs[0], dxs[0]))
    with pytest.raises(TypeError, match="no place for defjvp"):
        f(1.0)


def test_the_class_shows_its_parameters():
    names = ["fun", "nondiff_argnums", "nondiff_argnames", "name", "strict"]
    assert list(inspect.signature(thunks.custom_vjp).parameters) == names
    with pytest.raises(TypeError, match="strikt"):
        thunks.custom_vjp(strikt=True)


@styles
def test_a_loop_in_the_forward_pass_needs_no_more_memory(style):
    def fun(h, w):
        return lax.map(lambda c: jnp.tanh(c @ w) @ w.T, h)

    def temporaries(f):
        args = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(8, 128, 256), (256, 8192)])
        gradient = jax.jit(jax.grad(lambda h, w: (f(h, w) ** 2).sum()))
        return gradient.lower(*args).compile().memory_analysis().temp_size_in_bytes

    ours, theirs = thunks.custom_vjp(fun), jax.custom_vjp(fun)
    for f in ours, theirs:
        f.defvjp(lambda h, w: (fun(h, w), None), lambda _, dy: (dy, None))
    if style == "defrule":
        ours.defrule(lambda h, w: (fun(h, w), lambda dy: (dy, None)))
    for around in lambda f: f, jax.jit:
        assert temporaries(around(ours)) <= temporaries(around(theirs))


def closing_over(style, c):
    return define(style, lambda x: c * x, lambda dy, x: (c * dy,))


def passing_a_closure(style, c):
    f = thunks.custom_vjp(lambda g, x: g(x), nondiff_argnums=(0,))
    if style == "defrule":
        f.defrule(lambda g, x: (f(g, x), lambda dy: (g(dy),)))
    else:
        f.defvjp(lambda g, x: (f(g, x), None), lambda g, _, dy: (g(dy),))
    return functools.partial(f, lambda x: c * x)


def in_an_attribute(style, c):
    class Layer:
        def scale(self, x):
            return self.c * x

    (layer := Layer()).c = c
    return define(style, layer.scale, lambda dy, x: (layer.scale(dy),))


closures = pytest.mark.parametrize("make", [closing_over, passing_a_closure, in_an_attribute])


@pytest.mark.slow
@styles
@closures
def test_a_closure_over_a_traced_value(style, make):
    def f(x, c):
        return make(style, c)(x)

    def squared(x, c):
        return lax.map(lambda c: f(x, c) ** 2, c).sum()

    c = np.array([3.0, 4.0])
    assert jax.grad(jax.jit(f))(2.0, 5.0) == jax.jacfwd(jax.jit(f))(2.0, 5.0) == 5
    assert jax.jit(jax.grad(jax.grad(squared)))(2.0, c) == 50
    if make is not in_an_attribute:  # where only a trace finds it
        assert jax.grad(lambda x: jax.vmap(f, (None, 0))(x, c).sum())(2.0) == 7
        assert jax.jit(jax.jacfwd(f))(2.0, 5.0) == 5


@styles
@nestings
@pytest.mark.parametrize("make", [closing_over, passing_a_closure])
@pytest.mark.parametrize("both", [False, True])
def test_a_closure_over_a_differentiated_value(style, grad, make, both):
    with pytest.raises(TypeError, match=r"closes over `c`.*Pass it as an argument"):
        grad(lambda c: make(style, c)(c if both else 2.0))(5.0)


@styles
def test_a_value_that_only_the_rule_closes_over(style):
    @jax.jit
    def f(x, c):
        return define(style, lambda x: x, lambda dy, x: (c**2 * dy,))(x)

    assert jax.grad(f, (0, 1))(2.0, 5.0) == (25, 0)
    assert jax.grad(f, 1)(2.0, 5.0) == 0
    assert jax.grad(jax.grad(f), 1)(2.0, 5.0) == 10


def test_an_eager_pullback_sees_variables_as_they_were_in_the_forward_pass():
    def model(x):
        for k, g in (2.0, lambda dy: 5 * dy), (3.0, lambda dy: 7 * dy):
            for pullback in lambda dy: (k * dy,), lambda dy: (g(dy),):  # noqa: B023
                f = thunks.custom_vjp(lambda x: x)
                f.defrule(lambda x: (x, pullback))  # noqa: B023
                x = f(x)
        return x

    assert jax.grad(model)(1.0) == 2 * 3 * 5 * 7


@pytest.mark.parametrize("size", [1, 16_385])
def test_an_eager_pullback_sees_attributes_as_they_were_at_every_size(size):
    class Settings:
        k = 2.0

    f, x = define("defrule", lambda x: x, lambda dy, x: (Settings.k * dy * x,)), np.ones(size, "f")
    _, pullback = jax.vjp(f, x)
    Settings.k = 3.0
    assert (pullback(x)[0] == 2).all()


def test_a_typo_surfaces_where_it_matters_and_costs_no_memory():
    f = thunks.custom_vjp(lambda a, b: (2 * a, a * b))

    @f.defrule(symbolic_zeros=True)
    def rule(a, b):
        def pullback(dys):
            return 2 * dys[0] if dys[1] is None else undefined * a * b, None  # noqa: F821

        return f(a, b), pullback

    a = np.ones(10_000)
    for output in 0, 1:
        _, pullback = jax.vjp(lambda a, i=output: f(a, a + 1)[i], a)
        assert not jax.tree.leaves(pullback)
    with pytest.raises(NameError, match="undefined"):
        pullback(a)
