import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import thunks
from thunks import CachedThunk, Thunk


def define(style, fun, rule, **options):
    """`fun` with `rule`, given either directly or as a fwd and bwd that recompute."""
    f = thunks.custom_vjp(fun)
    if style == "defrule":
        f.defrule(rule, **options)
    else:
        f.defvjp(
            lambda *args: (fun(*args), args),
            lambda args, dy: rule(*args)[1](dy),
            optimize_remat=style == "optimize_remat",
        )
    return f


styles = pytest.mark.parametrize("style", ["defrule", "defvjp", "optimize_remat"])


@pytest.mark.slow
@styles
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_only_wanted_thunks_run(style, wrap):
    ran = []

    def logged(kind, name, fn):
        return kind(lambda: ran.append(name) or fn())

    def rule(a, b, c):
        def pullback(dy):
            shared = logged(CachedThunk, "shared", lambda: 1 * dy)
            return (
                logged(Thunk, 0, lambda: shared() * b),
                logged(Thunk, 1, lambda: shared() * a),
                logged(Thunk, 2, lambda: dy),
            )

        return a * b + c, pullback

    f = wrap(define(style, lambda a, b, c: a * b + c, rule))
    for subset in [s for k in (1, 2, 3) for s in itertools.combinations(range(3), k)]:
        ran.clear()
        assert jax.grad(f, subset)(2.0, 3.0, 4.0) == tuple([3, 2, 1][i] for i in subset)
        expected = [*subset, *(["shared"] if subset != (2,) else [])]
        assert sorted(ran, key=str) == expected


@styles
def test_laziness_is_leaf_by_leaf(style):
    def rule(p, n):
        missing = thunks.not_implemented("no rule for b")
        return p["a"] * p["b"], lambda dy: (
            Thunk(lambda: {"a": dy * p["b"], "b": missing}),
            missing,
        )

    f = define(style, lambda p, n: p["a"] * p["b"], rule)
    assert jax.grad(lambda a: f({"a": a, "b": 3.0}, 1.0))(2.0) == 3
    with pytest.raises(NotImplementedError, match="no rule for b"):
        jax.grad(f)({"a": 2.0, "b": 3.0}, 1.0)


@styles
def test_each_call_of_a_pullback_starts_afresh(style):
    f = define(style, lambda x: x, lambda x: (x, lambda dy: (CachedThunk(lambda: dy),)))
    _, pullback = jax.vjp(f, 1.0)
    assert (pullback(2.0), pullback(10.0)) == ((2,), (10,))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_only_residuals_that_are_read_are_kept(wrap):
    def rule(a, b):
        return a @ b, lambda dy: (Thunk(lambda: dy @ b.T), a.T @ dy)

    f = wrap(define("defrule", jnp.matmul, rule))
    a, b = jnp.ones((2, 3000)), jnp.ones((3000, 5))
    for pullback, kept in [
        (jax.vjp(lambda a: f(a, b), a)[1], b),
        (jax.vjp(lambda b: f(a, b), b)[1], a),
    ]:
        assert [x.shape for x in jax.tree.leaves(pullback)] == [kept.shape]


@pytest.mark.parametrize("style", ["defrule", "defvjp"])
def test_thunks_and_dropped_values_are_freed_without_the_collector(style):
    refs = []

    def rule(x):
        unread = jnp.exp(x)
        refs.append(weakref.ref(unread))

        def pullback(dy):
            shared = CachedThunk(lambda: 2 * dy)
            refs.append(weakref.ref(shared))
            if style == "defvjp":
                refs.append(weakref.ref(shared()))
            return (Thunk(lambda: shared() if True else unread),)

        return 2 * x, pullback

    f = define(style, lambda x: 2 * x, rule)
    gc.disable()
    try:
        _, pullback = jax.vjp(f, jnp.ones(3))
        pullback(jnp.ones(3))
        assert len(refs) >= 2 and not any(ref() is not None for ref in refs)
    finally:
        gc.enable()


def test_a_thunk_shared_with_the_forward_pass_runs_once():
    runs = []

    def rule(x):
        y = CachedThunk(lambda: runs.append(1) or jnp.exp(x))
        return y(), lambda dy: (dy * y(),)

    np.testing.assert_allclose(jax.grad(jax.jit(define("defrule", jnp.exp, rule)))(1.0), np.e)
    assert len(runs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("symbolic_zeros", [False, True])
@pytest.mark.parametrize("count", [3, 6])
def test_unused_outputs_bring_no_nan(wrap, symbolic_zeros, count):
    def fun(x):
        return (jnp.sqrt(x), *(k * x for k in range(1, count)))

    def rule(x):
        def pullback(dys):
            slopes = 0.5 / jnp.sqrt(x), *range(1, count)
            return (
                sum(jnp.where(True, dy, 0) * s for dy, s in zip(dys, slopes) if dy is not None),
            )

        return fun(x), pullback

    f = wrap(define("defrule", fun, rule, symbolic_zeros=symbolic_zeros))
    assert jax.grad(lambda x: f(x)[2])(0.0) == 2
    assert jax.grad(lambda x: sum(f(x)[1:3]))(0.0) == 3
    assert jax.grad(lambda x: f(x)[0])(4.0) == 0.25


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("count", [2, 6])
def test_symbolic_zeros_are_none(wrap, count):
    def rule(x):
        return [x] * count, lambda dys: (float(sum(dy is None for dy in dys)),)

    f = wrap(define("defrule", lambda x: [x] * count, rule, symbolic_zeros=True))
    for used in range(1, count + 1):
        assert jax.grad(lambda x, used=used: sum(f(x)[:used]))(1.0) == count - used


@styles
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_missing_cotangent_is_not_wanted_off_the_path_to_the_loss(style, wrap):
    f = wrap(
        define(style, jnp.sin, lambda x: (jnp.sin(x), lambda dy: (thunks.not_implemented("no"),)))
    )
    assert jax.grad(lambda x: (3 * x, f(x)), has_aux=True)(0.0) == (3, 0)
    assert jax.grad(lambda x: 3 * x + lax.stop_gradient(f(x)))(0.0) == 3


def test_a_pullback_may_refuse_some_outputs():
    def rule(x):
        def pullback(dys):
            return (dys[0] if dys[1] is None else thunks.not_implemented("second output"),)

        return (x, x), pullback

    f = jax.jit(define("defrule", lambda x: (x, x), rule, symbolic_zeros=True))
    assert jax.grad(lambda x: f(x)[0])(1.0) == 1
    with pytest.raises(NotImplementedError, match="second output"):
        jax.grad(lambda x: f(x)[1])(1.0)


@pytest.mark.parametrize("batch", [lambda f: f, jax.vmap])
def test_optimize_remat_runs_the_plain_function_when_residuals_are_dead(batch):
    f = thunks.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (2 * x, x), lambda x, dy: (x * dy,), optimize_remat=True)
    x = jnp.array([3.0])
    value, pullback = jax.jit(lambda x: jax.vjp(jax.checkpoint(batch(f)), x))(x)
    assert (value, pullback(jnp.ones(1))) == (3, (3,))
    assert jax.jit(lambda x: jax.vjp(batch(f), x))(x)[0] == 6


def test_optimize_remat_where_vmap_batches_only_the_value_of_fwd():
    f = thunks.custom_vjp(lambda w, x: 2 * w)
    f.defvjp(lambda w, x: (2 * w + 0 * x, x), lambda x, dy: (2 * dy, None), optimize_remat=True)
    rows = jax.jit(lambda w: jax.vjp(lambda w: jax.vmap(f, (None, 0))(w, jnp.ones(2)), w)[0])
    assert rows(2.0).tolist() == [4, 4]


def test_optimize_remat_with_an_unused_output():
    f = thunks.custom_vjp(lambda x: (x, 2 * x))
    f.defvjp(lambda x: ((x, 2 * x), jnp.exp(x)), lambda e, dy: (e * dy[1],), optimize_remat=True)
    assert jax.jit(lambda x: jax.vjp(jax.jit(lambda x: f(x)[1]), x)[0])(3.0) == 6


@pytest.mark.parametrize("kind", [Thunk, CachedThunk])
@pytest.mark.parametrize("inner", [jax.jit, lambda f: lambda dy: lax.map(f, dy)])
def test_a_thunk_of_a_trace_inside_a_pullback_is_not_kept(kind, inner):
    def pullback(dy):
        return (inner(lambda dy: kind(lambda: 2 * dy)())(dy),)

    f = define("defrule", lambda x: x, lambda x: (x, pullback))
    with jax.checking_leaks():
        assert thunks.explain(f, np.ones(2)).rules[0].thunks[0].runs == 1


def test_a_shared_matrix_is_summed_over_the_batch_in_one_product(rng):
    f = define(
        "defrule", jnp.matmul, lambda a, x: (a @ x, lambda dy: (dy[:, None] @ x[None], None))
    )
    a, xs = rng.normal(size=(3, 3)), rng.normal(size=(7, 3))
    grad = jax.grad(lambda a: jnp.sin(jax.vmap(f, (None, 0))(a, xs)).sum())
    np.testing.assert_allclose(grad(a), np.cos(xs @ a.T).T @ xs)
    assert "7,3,3" not in str(jax.make_jaxpr(grad)(a))


def test_a_pullback_that_rounds_is_not_summed_early():
    f = define("defrule", jnp.multiply, lambda w, x: (w * x, lambda dy: (dy.astype(int) * x, None)))
    assert jax.grad(lambda w: 1.5 * jax.vmap(f, (None, 0))(w, jnp.ones(2)).sum())(1.0) == 2


def test_clear_cache_frees_this_function_alone():
    f, g = (define("defrule", lambda x: lax.sin(x), lambda x: (x, lambda dy: (dy,))) for _ in "fg")
    jitted = [jax.jit(f), jax.jit(g)]
    x = jnp.ones(3)

    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    before = live()
    for function in jitted:
        function(x)
    assert live() == before + 2
    f.clear_cache()
    assert live() == before + 1
