import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.typing import ArrayLike

import thunks
from thunks import CachedThunk, Thunk
from thunks._ops.op import op

X = jnp.ones((4, 8))


def make(style, share=CachedThunk):
    @thunks.custom_vjp
    def model(a, b, p):
        return a * b + p["c"]

    def bwd(residuals, dy):
        a, b = residuals
        shared = share(lambda: 1 * dy)
        return Thunk(lambda: shared() * b), Thunk(lambda: shared() * a), {"c": 1 * dy, "d": None}

    if style == "defrule":
        model.defrule(lambda a, b, p: (model(a, b, p), lambda dy: bwd((a, b), dy)))
    else:
        model.defvjp(lambda a, b, p: (model(a, b, p), (a, b)), bwd)
    return model


ARGS = X, X, {"c": X, "d": X}
styles = pytest.mark.parametrize("style", ["defrule", "defvjp"])


@styles
def test_report_after_the_function_was_jitted_and_called(style):
    model = jax.jit(make(style))
    jax.grad(lambda *args: model(*args).sum())(*ARGS)
    report = thunks.explain(lambda a, b, p: model(model(a, b, p), b, p).sum(), *ARGS)
    first, second = report.rules
    assert first == second and first.name == "model"
    assert first.cotangents == {
        "a": "forced",
        "b": "skipped",
        "p['c']": "wasted",
        "p['d']": "skipped",
    }
    assert [r.shape for r in first.residuals] == [(4, 8)] * (1 if style == "defrule" else 2)
    assert first.residuals[0].nbytes == 256
    assert report.advice == (
        "model: the cotangent of p['c'] was computed but not wanted: make this a thunk",
    )
    assert "256 bytes" in str(report) and report.advice[0] in str(report)


@styles
def test_sharing(style):
    (rule,) = thunks.explain(make(style), *ARGS, argnums=(0, 1, 2)).rules
    assert [(t.runs, t.reuses) for t in rule.thunks if t.cached] == [(1, 1)]
    assert (rule.cotangents["p['c']"], rule.cotangents["p['d']"]) == ("eager", "zero")
    assert not rule.advice
    (advice,) = thunks.explain(make(style, Thunk), *ARGS, argnums=(0, 1, 2)).advice
    assert "test_explain.py" in advice and "forced 2 times: cache this" in advice


def test_nothing_runs_and_shapes_suffice():
    ran = []
    model = make("defrule")

    def f(a, *, scale):
        jax.debug.callback(lambda: ran.append(1))
        return model(a, a, {"c": scale, "d": 0.0})

    report = thunks.explain(f, jax.ShapeDtypeStruct((10**6, 10**6), jnp.float32), scale=2.0)
    assert not ran and report.rules[0].residual_bytes >= 4 * 10**12


def test_loops_batches_and_checkpoints():
    model = make("defrule")

    def step(a, _):
        return jax.vmap(lambda a, b: model(a, b, {"c": 0.0, "d": 0.0}))(a, X), None

    (rule,) = thunks.explain(lambda a: lax.scan(jax.checkpoint(step), a, length=5)[0], X).rules
    assert (rule.repeats, rule.recomputed, rule.residuals[0].shape) == (5, True, (4, 8))


def test_no_rules_and_bad_input():
    assert "No thunks rule" in str(thunks.explain(jax.nn.relu, 1.0))
    with pytest.raises(ValueError, match="explain: argnums is 1"):
        thunks.explain(jnp.sin, 1.0, argnums=1)
    with pytest.raises(TypeError, match=r"explain: .*no floating-point"):
        thunks.explain(jnp.sin, 1)


def test_a_rule_takes_the_name_of_the_outermost_public_op():
    model = make("defrule")

    @op
    def inner(a: ArrayLike):
        return model(a, a, {"c": a, "d": a})

    @op
    def outer(a: ArrayLike):
        return inner(a)

    @op
    def _private(a: ArrayLike):
        return jax.vmap(outer)(a) + model(a, a, {"c": a, "d": a})

    report = thunks.explain(lambda a: jax.checkpoint(inner)(_private(a)).sum(), X)
    assert [rule.name.rpartition(".")[2] for rule in report.rules] == ["outer", "model", "inner"]
