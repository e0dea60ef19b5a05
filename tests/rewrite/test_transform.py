"""`with_rules` as a function transform, and the rules that a caller passes."""

import pickle
from functools import partial
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import thunks
from tests.helpers import assert_close, normal
from tests.rewrite.helpers import decisions
from thunks import with_rules
from thunks._rules.linear._record import Replacement, collect_notes

x = np.linspace(0.1, 0.4, 4)
sine_as_cosine = partial(with_rules, rules={lax.sin_p: jnp.cos})


def in_shard_map(f):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))


CONTEXTS = {
    "jit": jax.jit,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), c), x, length=2)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda c: f(c)[0] > 0.5, lambda c: c + f(c), x),
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.negative, x),
    "checkpoint": jax.checkpoint,
    "shard_map": in_shard_map,
    "scan in shard_map": lambda f: in_shard_map(CONTEXTS["scan"](f)),
    "custom_linear_solve": lambda f: (
        lambda x: lax.custom_linear_solve(
            lambda y: f(x) * y, x, lambda _, b: b / f(x), symmetric=True
        )
    ),
}


@pytest.mark.parametrize("name", CONTEXTS)
def test_it_reaches_inside(name):
    def run(f, x):
        return jax.jvp(f, [x], [x]), None if name == "while" else jax.vjp(f, x)[1](x)

    functions = sine_as_cosine(CONTEXTS[name](lambda x: jnp.sin(x))), CONTEXTS[name](jnp.cos)
    jax.tree.map(assert_close, *jax.jit(lambda x: [run(f, x) for f in functions])(x))


def test_any_arguments_and_results():
    class Model:
        scale = 2

        @sine_as_cosine
        def apply(self, tree, count, *, activation, label="y"):
            """Documented."""
            return {label: activation(tree["x"][:count]) * self.scale, "count": count, "f": abs}

    result = Model().apply({"x": x, "name": "text"}, 2, activation=jnp.sin)
    assert_close(result.pop("y"), 2 * np.cos(x[:2]))
    assert result == {"count": 2, "f": abs} and Model.apply.__doc__ == "Documented."


def test_it_composes_with_vmap_and_itself():
    f = with_rules(sine_as_cosine(jax.jit(lambda x: jnp.sin(x))), {lax.cos_p: jnp.exp})
    assert_close(jax.jit(jax.vmap(jax.grad(f)))(x), np.exp(x))


def test_effects_names_and_policies_are_kept():
    seen, ref = [], jax.new_ref(jnp.zeros(4))

    policy = jax.checkpoint_policies.save_only_these_names("kept")

    @partial(jax.checkpoint, policy=policy)
    def inner(x):
        return jnp.tanh(checkpoint_name(jnp.exp(jnp.sin(x)), "kept")).sum()

    @jax.jit
    def outer(x):
        jax.debug.callback(seen.append, jnp.sin(x), ordered=True)
        ref[...] += jnp.sin(x)
        with jax.named_scope("scope"):
            return inner(x)

    sine_as_cosine(outer)(x)
    jax.effects_barrier()
    assert_close([*seen, ref[...]], [np.cos(x)] * 2)
    (call,) = jax.make_jaxpr(sine_as_cosine(outer))(x).eqns
    last = call.params["jaxpr"].eqns[-1]
    assert (call.params["name"], str(last.source_info.name_stack)) == ("outer", "scope")
    assert last.params["policy"] is policy
    assert "name=kept" in str(last.params["jaxpr"]) and " cos " in str(last.params["jaxpr"])


@pytest.mark.parametrize("how", ["explicit", pytest.param("shard_map", marks=pytest.mark.slow)])
def test_a_sharded_batch_stays_sharded(how, rng):
    a = normal(rng, (8, 128, 64))
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,))):
        f = jax.jit(lambda a: a @ a.mT)
        f = with_rules(jax.shard_map(f, out_specs=jax.P("i")) if how == "shard_map" else f)
        sharded = jax.device_put(a, jax.P("i"))
        with collect_notes() as notes:
            compiled = jax.jit(f).lower(sharded).compile()
        assert [note.replaced for note in notes if isinstance(note, Replacement)] == [True]
        assert "all-gather" not in compiled.as_text() and compiled.output_shardings.spec[0] == "i"
        assert_close(compiled(sharded), a @ a.mT)


def test_an_eager_call_reuses_its_traces():
    traces = []
    f = with_rules(jax.jit(lambda x: jnp.sin(x)), {lax.sin_p: lambda x: traces.append(x) or -x})
    assert_close([f(x), f(x)], [-x, -x])
    assert len(traces) == 1


def test_a_function_that_needs_values_runs_unchanged():
    def f(x):
        return x if jnp.sum(x) > 0 else -x

    with pytest.warns(UserWarning, match="f cannot be traced"):
        assert jax.grad(with_rules(f))(-2.0) == -1
    with pytest.raises(jax.errors.ConcretizationTypeError, match="Wrap only the part"):
        sine_as_cosine(f)(-2.0)


def test_a_slice_by_a_computed_bound_runs_unchanged_and_a_mistake_still_raises():
    with pytest.warns(UserWarning, match="It ran unchanged"):
        assert_close(with_rules(lambda k: jnp.asarray(x)[: k + 1])(jnp.asarray(1)), x[:2])
    with pytest.raises(KeyError, match="typo"):
        with_rules(lambda tree: tree["typo"])({})


def test_it_can_be_sent_to_another_process():
    f = pickle.loads(cloudpickle.dumps(with_rules(lambda a: jnp.linalg.inv(a))))
    assert decisions(f, np.eye(32))[0] == ["inv"]


def test_another_rule_is_kept():
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvps(lambda dx, y, x: 7 * dx)
    assert_close(jax.value_and_grad(sine_as_cosine(f))(0.5), [np.sin(0.5), 7])
    assert "your rules do not go in" in decisions(sine_as_cosine(f), 0.5)[1]["<lambda>"]


def test_explain_lists_both_outcomes():
    def f(a):
        return jnp.linalg.cholesky(a).sum() + lax.linalg.hessenberg(lax.stop_gradient(a))[0].sum()

    for g in with_rules(f), jax.jit(with_rules(f)):
        for _ in range(2):
            text = str(thunks.explain(g, jax.ShapeDtypeStruct((64, 64), float)))
            assert "derivative takes less work" in text and "no replacement for it" in text


class Pair(NamedTuple):
    u: jax.Array
    v: jax.Array


@jax.jit
def library(x, tree, *, shift=0.0):
    return x * tree["pair"].u + tree["rest"][0] + shift


def test_a_jitted_function_gets_a_rule():
    @thunks.custom_vjp
    def doubled(x, u):
        return x * u

    doubled.defrule(lambda x, u: (x * u, lambda dy: (2 * dy * u, None)))

    def ours(x, tree, *, shift=0.0):
        return doubled(x, tree["pair"].u) + tree["rest"][0] + shift

    def f(x):
        tree = {"pair": Pair(3.0, x[0]), "rest": (1.0,)}
        batched = jax.vmap(library, (0, None))(x, tree)
        return library(x[0], tree, shift=x[1]) + batched.sum()

    value, gradient = jax.jit(jax.value_and_grad(with_rules(f, {library: ours})))(x)
    assert_close([value, *gradient], [3 * x[0] + x[1] + 3 * x.sum() + 5, 12, 7, 6, 6])


def test_only_the_function_itself_is_replaced():
    def times(k):
        return jax.jit(lambda x: k * x)

    double, triple = times(2), times(3)
    f = with_rules(lambda x: (double(x), triple(x)), {double: jnp.negative})
    assert_close(f(x), [-x, 3 * x])


def test_a_primitive_gets_the_parameters_that_it_names():
    f = with_rules(lambda x: x**3, {lax.integer_pow_p: lambda x, *, y: x * y})
    assert_close(f(jnp.asarray(x)), 3 * x)


def test_a_given_rule_comes_before_the_shipped_ones():
    f = with_rules(jnp.linalg.eigvalsh, {lax.linalg.eigh_p: lambda a: (a, a[0])})
    assert decisions(f, np.eye(32))[0] == ["eigh"]


@partial(jax.jit, static_argnames="n")
def power(x, n=2):
    return x**n


def test_a_function_is_found_inside_a_jit_that_takes_its_name():
    for wrapper in jax.jit(power), jax.jit(jax.vmap(power)):
        assert decisions(with_rules(wrapper, {power: jnp.negative}), x) == (["power"], {})
    assert decisions(with_rules(jax.jit(jnp.linalg.inv)), np.eye(32)) == (["inv"], {})


def test_no_pattern_sees_through_a_given_rule():
    a = np.eye(32) + 1
    f = with_rules(jnp.linalg.cholesky, {lax.linalg.cholesky_p: lambda a: a})
    assert_close(jax.jit(f)(a), np.tril(a))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({np.sin: abs}, "sin cannot be recognized.*neither a primitive nor a jitted"),
        ({jnp.matmul: abs}, "matmul cannot be recognized.*inlines"),
        ({jax.jit(lambda x, n: x, static_argnums=1): abs}, "static argument n"),
        ({lax.scan_p: abs}, "scan cannot be recognized.*only runs other code"),
        ({lax.sin_p: 1}, "replacement for sin is a int"),
        ([lax.sin_p], "rules is a list"),
    ],
)
def test_a_bad_key_raises_at_once(rules, message):
    with pytest.raises(TypeError, match=message):
        with_rules(jnp.sin, rules)


@pytest.mark.parametrize(
    ("f", "replacement", "message"),
    [
        (power, jnp.sum, r"power returns \(float64\[\]\), but power returns \(float64\[4\]\)"),
        (power, lambda x: x.astype("float32"), r"returns \(float32\[4\]\)"),
        (partial(power, n=3), abs, "not the function itself"),
        (jax.grad(lambda x: power(x).sum()), abs, "Apply with_rules before grad"),
    ],
)
def test_a_rule_that_does_not_fit_raises(f, replacement, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(with_rules(f, {power: replacement}), x)


def test_a_replacement_cannot_carry_a_traced_value_into_a_loop():
    def f(k):
        return with_rules(CONTEXTS["scan"](jnp.sin), {lax.sin_p: lambda x: k * x})(x)

    with pytest.raises(TypeError, match="closes over a traced value"):
        jax.eval_shape(f, 2.0)
