"""What we assume about JAX's rules and primitives."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import primitives

from tests.compat.test_traces import seen_under
from thunks import _compat
from thunks._compat import rules
from thunks._jaxprs import linearity
from thunks._rules._loops import _has_loop

X = np.ones(2)


def jaxpr(f, *args):
    return jax.make_jaxpr(f)(*args or [X]).jaxpr


def test_partial_evaluation_drops_rules_on_just_the_versions_that_we_guard():
    f = jax.custom_jvp(lambda x: 1.0 * x)
    f.defjvp(lambda xs, dxs: (f(*xs), 5 * dxs[0]))
    second = jax.grad(jax.grad(lambda x: lax.fori_loop(0, 1, lambda _, c: f(c) ** 2, x)))
    assert (second(1.0) != 50) == rules.PARTIAL_EVAL_DROPS_RULES


@pytest.mark.parametrize(
    ("transform", "is_direct"),
    [
        (jax.grad, True),
        (lambda f: jax.jit(jax.grad(f)), True),
        (lambda f: jax.grad(jax.jit(f)), False),
        (lambda f: lambda x: jax.linearize(f, x), False),  # whose result may run forward
        (jax.jacfwd, False),
    ],
)
def test_a_call_directly_under_vjp_is_recognized(transform, is_direct):
    assert seen_under(transform, lambda x: rules.tangents_under_vjp([x, X])) == [is_direct, False]


def test_a_vmap_tells_what_it_batches_and_sums_what_has_no_axis():
    axis = types.SimpleNamespace(name="i", size=2, spmd_name=None)
    dims, avals = [0, None], [jax.typeof(X)] * 2
    assert rules.batched_results(axis, lambda x, w: [x * w, w], dims, avals) == [True, False]
    total, shared = rules.vmap_along(axis, lambda x, w: [x * w, w], dims, [None, None])(X, 3.0)
    assert (total, shared) == (6, 3)


def test_a_stray_tracer_of_a_differentiation_is_recognized():
    for transform, moves in (jax.grad, True), (jax.jacfwd, True), (jax.vmap, False):
        assert seen_under(transform, _compat.traces.carries_tangent) is moves


def test_loops_and_effects_are_recognized():
    def printing(x):
        jax.debug.print("{}", x)

    looping = jaxpr(jax.jit(lambda x: lax.map(jnp.sin, x)))
    assert _has_loop(*looping.eqns) and not _has_loop(*jaxpr(jax.jit(jnp.sin)).eqns)
    for ordered in False, True:
        assert _compat.has_io(jaxpr(lambda x, o=ordered: io_callback(print, None, x, ordered=o)))
    assert not _compat.has_io(jaxpr(printing))
    summed = jax.make_jaxpr(lambda x: lax.psum(x, "i"), axis_env=[("i", 2)])(X)
    assert _compat.communicates(summed, "i") and not _compat.communicates(summed, "j")
    assert not _compat.communicates(jaxpr(printing))


@pytest.mark.parametrize(
    ("f", "count"),
    [
        (lambda x, a, b: x * a * b, 2),
        (lambda x, a, b: [x * a, x * b][0], 1),
        (lambda x, a, b: jax.jit(lambda x, a, b: x * a)(x, a, b), 1),
    ],
)
def test_pruning_drops_just_the_constants_that_dead_code_reads(f, count):
    a, b = jnp.ones(2), jnp.zeros(2)
    lean, consts = _compat.trace(lambda x: [f(x, a, b)], [jax.typeof(a)])
    assert len(consts) == len(lean.invars) - 1 == count and consts[0] is a


def test_references_are_recognized():
    ref = jax.new_ref(X)
    for f, writes, uses in [
        (lambda x: jax.ref.set(ref, ..., x), True, True),
        (lambda x: jax.ref.addupdate(ref, ..., x), True, True),
        (lambda x: ref[...], False, True),
        (lambda x: jax.new_ref(x)[...], False, True),
        (lambda x: jax.debug.print("{}", x), False, False),
    ]:
        assert (_compat.writes_refs(jaxpr(f)), _compat.uses_refs(jaxpr(f))) == (writes, uses)


def test_the_linear_primitives_have_these_names():
    exported = {p.name for p in [*vars(primitives).values(), *vars(lax).values()] if _is_one(p)}
    used = jaxpr(lambda x: (jnp.unstack(jnp.stack([x, x])), jnp.tile(x, 2)))
    found = exported | {"reshard"} | set(str(used).replace("[", " ").split())
    assert set(linearity.LINEAR_IN) <= found


def _is_one(x):
    return isinstance(x, _compat.Primitive)


@pytest.mark.parametrize(
    ("f", "is_zero"),
    [
        (lambda z, x: jnp.where(x > 0, z, 0) @ x + jnp.cumsum(z)[0], True),
        (lambda z, x: z.at[np.array([0, 1])].add(z / x), True),
        (lambda z, x: jnp.linalg.solve(jnp.diag(x), z), True),
        (lambda z, x: x / z, False),
        (lambda z, x: lax.dynamic_update_slice(z, x, [0]), False),
        (lambda z, x: z.astype(int), False),
    ],
)
def test_what_a_zero_makes_zero(f, is_zero):
    assert linearity.zero_results(jax.make_jaxpr(f)(X, X), [True, False]) == [is_zero]


@pytest.mark.parametrize("call", [jax.jit, jax.checkpoint, jax.custom_jvp, jax.custom_vjp])
def test_calls_are_recognized_by_name(call):
    f = call(lambda x: 2 * x)
    for method in "defjvp", "defvjp":
        if hasattr(f, method):
            getattr(f, method)(*[print] * (1 + (method == "defvjp")))
    assert linearity.zero_results(jaxpr(f), [True], in_any_call=True) == [True]
