"""What `with_rules` assumes about jaxprs and jitted functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import thunks
from thunks import _jaxprs as jaxprs
from thunks._compat import Primitive
from thunks._compat.jitted import afresh, jit_facts
from thunks._compat.programs import called_back
from thunks._jaxprs._matching import same


@partial(jax.jit, static_argnames=("n", "m"))
def f(x, tree, n, m=1):
    return x**n + m * tree["w"]


def test_what_a_jitted_function_and_its_call_record():
    (eqn,) = jax.make_jaxpr(lambda x: f(x, {"w": x}, 2))(1.0).eqns
    body = jaxprs.callee(eqn)
    assert jit_facts(f) == (jaxprs.source(body), False, ["n"])
    assert jaxprs.source(body).startswith(f"f at {__file__}:")
    assert list(jaxprs.argument_names(body)) == ["x", "tree['w']"]
    assert jit_facts(jnp.matmul)[1]


def test_which_primitives_hide_their_code():
    foreign = Primitive("foreign")
    foreign.def_impl(lambda x: x), foreign.def_abstract_eval(lambda x: x)

    def g(x):
        return foreign.bind(x), jax.pure_callback(abs, x, x), lax.sin(x), jax.random.key(0)

    eqns = jax.make_jaxpr(g)(1.0).eqns
    hidden = [eqn for eqn in eqns if jaxprs.hides_its_code(eqn)]
    assert [eqn.primitive.name for eqn in hidden] == ["foreign", "pure_callback"]
    assert called_back(hidden[1].params["callback"]) is abs


def test_same_sees_literals_constants_parameters_and_wiring():
    def trace(k=2.0, c=1.0, n=2, swap=False):
        inner = jax.jit(lambda x, y: ((y - x) if swap else (x - y)) ** n * k + np.full(3, c))
        return jax.make_jaxpr(inner)(np.ones(3), np.ones(3))

    assert same(trace(), trace())
    for change in {"k": 3.0}, {"c": 2.0}, {"n": 3}, {"swap": True}:
        assert not same(trace(), trace(**change))


def test_jit_traces_again_in_each_fresh_context():
    traces = []
    g = jax.jit(lambda x: traces.append(x))
    for _ in range(2):
        with afresh():
            jax.make_jaxpr(lambda x: [g(x), g(x)])(1.0)
    assert len(traces) == 2


def test_whose_function_a_call_is():
    rule = thunks.custom_vjp(jnp.sin)
    rule.defrule(lambda x: (jnp.sin(x), lambda dy: (dy,)))

    def g(a):
        return jnp.linalg.inv(a), thunks.linalg.inv(a), rule(a), f(a, {"w": a}, 2)

    calls = [jaxprs.callee(eqn) for eqn in jax.make_jaxpr(g)(np.eye(2)).eqns]
    assert [*map(jaxprs.library_of, calls)] == ["jax", "thunks", "thunks", ""]


def test_differentiation_leaves_a_mark():
    for transform, is_marked in (jax.vmap, False), (jax.grad, True), (jax.jacfwd, True):
        eqns = jax.make_jaxpr(transform(lambda x: jnp.sin(x).sum()))(np.ones(2)).eqns
        assert any(map(jaxprs.is_differentiated, eqns)) == is_marked
