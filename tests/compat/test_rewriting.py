"""What `with_rules` assumes about jaxprs and jitted functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from thunks._compat import Primitive, jaxprs, rewriting
from thunks._jaxprs._matching import same


@partial(jax.jit, static_argnames=("n", "m"))
def f(x, tree, n, m=1):
    return x**n + m * tree["w"]


def test_what_a_jitted_function_and_its_call_record():
    (eqn,) = jax.make_jaxpr(lambda x: f(x, {"w": x}, 2))(1.0).eqns
    body = rewriting.callee(eqn)
    assert rewriting.jit_facts(f) == (rewriting.source(body), False, ["n"])
    assert rewriting.source(body).startswith(f"f at {__file__}:")
    assert list(rewriting.argument_names(body)) == ["x", "tree['w']"]
    assert rewriting.jit_facts(jnp.matmul)[1]


def test_the_names_of_control_flow():
    def g(x):
        lax.scan(lambda c, _: (c, None), x, length=1)
        lax.while_loop(lambda c: c < 0, jnp.negative, x)
        lax.cond(x > 0, jnp.sin, jnp.cos, x)
        lax.custom_linear_solve(jnp.negative, x, lambda _, b: -b)
        return jax.checkpoint(jnp.sin)(x)

    names = [eqn.primitive.name for eqn in jax.make_jaxpr(g)(1.0).eqns if rewriting.programs(eqn)]
    assert len(names) == 5 and set(names) <= set(rewriting.TRANSPARENT)


def test_which_primitives_hide_their_code():
    foreign = Primitive("foreign")
    foreign.def_impl(lambda x: x), foreign.def_abstract_eval(lambda x: x)

    def g(x):
        return foreign.bind(x), jax.pure_callback(abs, x, x), lax.sin(x), jax.random.key(0)

    eqns = jax.make_jaxpr(g)(1.0).eqns
    hidden = [eqn for eqn in eqns if rewriting.hides_its_code(eqn)]
    assert [eqn.primitive.name for eqn in hidden] == ["foreign", "pure_callback"]
    assert jaxprs.called_back(hidden[1].params["callback"]) is abs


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
        with rewriting.afresh():
            jax.make_jaxpr(lambda x: [g(x), g(x)])(1.0)
    assert len(traces) == 2
