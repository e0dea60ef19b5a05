"""Walking, evaluating and rebuilding each primitive that holds a program."""

import functools
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_close
from thunks import _jaxprs as jaxprs
from thunks import blas

X = np.array([0.3, 0.7])
MESH = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
OPEN = {
    "jit": lambda f, x: jax.jit(lambda x: f(x) * X)(x),
    "remat2": lambda f, x: jax.checkpoint(f)(x),
    "cond": lambda f, x: lax.cond(x[0] > 0, f, jnp.negative, x),
    "scan": lambda f, x: lax.scan(lambda c, r: (f(c) * x + r, c), x, x)[0],
    "while": lambda f, x: lax.while_loop(lambda c: c[0] < x[1] + 1, lambda c: c + f(x), x),
    "custom_linear_solve": lambda f, x: lax.custom_linear_solve(
        lambda y: f(x) * y, x, lambda _, b: b / f(x), symmetric=True
    ),
    "shard_map": lambda f, x: jax.shard_map(
        lambda x: lax.psum(f(x), "i"), mesh=MESH, in_specs=jax.P("i"), out_specs=jax.P()
    )(x),
}


def last(f, *args):
    return jax.make_jaxpr(f)(*args).eqns[-1]


def scaled_cos(x):
    return jnp.cos(x) * X  # it brings a constant with it


def edited(program, *args):
    def step(eqn, xs):
        if eqn.primitive is lax.sin_p:
            return [scaled_cos(*xs)]
        bodies = [functools.partial(edited, body) for body in jaxprs.bodies(eqn)]
        return jaxprs.apply(eqn, xs, bodies or None)

    return jaxprs.interpret(program, args, step)


@pytest.mark.parametrize("name", OPEN)
def test_a_pass_edits_the_bodies_of(name):
    program = jax.make_jaxpr(functools.partial(OPEN[name], lax.sin))(X)
    assert name in [eqn.primitive.name for eqn in program.eqns if jaxprs.bodies(eqn)]

    def both(x):
        fs = lambda x: edited(program, x)[0], functools.partial(OPEN[name], scaled_cos)
        return [jnp.stack(jax.jvp(f, (x,), (x,))) for f in fs]

    assert_close(*jax.jit(both)(X))


def test_a_checkpoint_may_get_other_results_but_no_tracer():
    eqn = last(jax.checkpoint(jnp.sin), X)
    ys = jaxprs.apply(eqn, [X], [lambda x: [x.sum(), 2 * x]])
    assert_close(jnp.hstack(ys), np.array([1, 0.6, 1.4]))
    with pytest.raises(jaxprs.ClosesOverTracer):
        jax.make_jaxpr(lambda y: jaxprs.apply(eqn, [X], [lambda x: [x * y]]))(X)


def test_a_function_with_its_own_rule_is_read_but_not_edited():
    eqn = last(jax.nn.relu, X)
    assert jaxprs.has_own_rule(eqn) and jaxprs.called(eqn) and not jaxprs.bodies(eqn)
    assert "max" in [e.primitive.name for e in jaxprs.equations(jaxprs.called(eqn))]


def test_what_can_be_inlined():
    assert jaxprs.inlined(last(jax.jit(lax.sin), X))[1] == 0
    placed = jax.jit(lax.sin, out_shardings=jax.NamedSharding(MESH, jax.P("i")))
    by_platform = functools.partial(lax.platform_dependent, cpu=lax.sin, default=lax.cos)
    for f in placed, jax.jit(lax.sin, donate_argnums=0), jax.checkpoint(lax.sin), by_platform:
        assert jaxprs.inlined(last(f, X)) is None
    a = np.outer(X, X)
    program, skipped = jaxprs.inlined(jaxprs.callee(last(jnp.diagonal, a)).eqns[-1])
    assert skipped == 1 and "gather" in [e.primitive.name for e in jaxprs.equations(program)]


def test_a_scan_counts_its_constants_and_carries():
    def f(a, b, xs):
        return lax.scan(lambda c, x: ((c[0] * a, c[1] * b, c[2] + x), x), (a, b, a), xs)

    assert jaxprs.scan_counts(last(f, 1.0, 2.0, X)) == (2, 3)


def test_facts_flow_around_loops():
    def f(a, b, c):
        return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[1], s[2], s[2]), (a, b, c))

    def step(eqn, xs):
        return [set().union(*xs)] * len(eqn.outvars)

    flow = jaxprs.Flow(lambda _: set(), step)
    facts = flow(jax.make_jaxpr(f)(1.0, 2.0, 3.0), [{"a"}, {"b"}, {"c"}])
    assert facts == [{"a", "b", "c"}, {"b", "c"}, {"c"}]


def test_values_are_dropped_after_their_last_use():
    alive = weakref.WeakSet()

    class Value:
        pass

    def step(eqn, xs):
        assert len(alive) <= 1
        alive.add(y := Value())
        return [y]

    jaxprs.interpret(jax.make_jaxpr(lambda x: lax.sin(lax.sin(lax.sin(x))))(X), [Value()], step)


def test_an_equation_keeps_its_source_line():
    eqn, line = last(lambda x: blas.dot(x, x), X), inspect.currentframe().f_lineno
    again = last(lambda x: jaxprs.apply(eqn, [x, x]), X)
    assert jaxprs.source_line(eqn) == jaxprs.source_line(again) == f"test_core.py:{line}"


def test_calls_are_recognized():
    eqn = last(jax.vmap(jnp.linalg.inv), np.ones((2, 4, 4)))
    assert jaxprs.is_call_of(eqn, jnp.linalg.inv) and not jaxprs.is_call_of(eqn, jnp.linalg.det)


def test_any_call_can_be_traced():
    call = jaxprs.trace_call(lambda x, *, f: {"y": jnp.sin(x), "f": f}, X, f="word")
    result = call.result(jaxprs.interpret(call.jaxpr, call.operands, jaxprs.apply))
    assert result["f"] == "word"
    assert_close(result["y"], np.sin(X))
