"""`lazy`, `grad` and `value_and_grad` as functions, and what `explain` says of them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.helpers import count_primitives
from tests.lazy.helpers import assert_same, weights

X = jax.ShapeDtypeStruct((64, 256), np.float32)


def squared_norms(x, dy, after=lambda g: g):
    g = x[:, :, None] * dy[:, None, :]
    return (after(g) ** 2).sum((1, 2))


def test_explain_lists_what_is_never_formed():
    report = thunks.explain(jax.jit(thunks.lazy(squared_norms)), X, X)
    (array,) = report.arrays
    assert array.shape == (64, 256, 256) and array.forced_by is None
    assert report.saved_bytes == 64 * 256 * 256 * 4
    assert "never formed" in str(report) and "mul at test_interface.py" in str(report)


def test_explain_names_the_line_that_forces_an_array():
    line = inspect.currentframe().f_lineno + 1
    report = thunks.explain(thunks.lazy(squared_norms), X, X, after=lambda g: jnp.sin(2 * g))
    assert [x.forced_by for x in report.arrays] == [f"sin at test_interface.py:{line}"]
    assert report.saved_bytes == 0


def test_explain_of_a_gradient_lists_arrays_replacements_and_rules():
    def loss(k, v):
        return (jnp.linalg.inv(k) @ v).sum() + jnp.linalg.det(k)

    k = jax.ShapeDtypeStruct((256, 256), np.float32)
    for f in thunks.grad(loss), thunks.with_rules(loss):
        report = thunks.explain(f, k, np.ones(256, np.float32))
        assert report.saved_bytes == 256 * 256 * 4 and report.rules
        assert "det" in [x.name for x in report.replacements if x.replaced]


def test_the_arguments_are_those_of_jax(rng):
    def f(scale, params, label):
        return scale * (params["w"] ** 2).sum(), {"label": label, "total": params["w"].sum()}

    args = 2.0, {"w": np.asarray(weights(rng, 3))}, "text"
    (value, aux), ours = thunks.value_and_grad(f, (0, 1), has_aux=True)(*args)
    (expected, _), theirs = jax.value_and_grad(lambda *a: f(*a, 0), (0, 1), True)(*args[:2])
    assert_same((value, ours), (expected, theirs))
    assert aux["label"] == "text"
    assert thunks.grad(lambda z: z**2, holomorphic=True)(1j) == 2j
    assert thunks.grad(thunks.grad(lambda x: x**3))(2.0) == 12


def test_with_rules_still_replaces_a_call_that_ends_in_a_product(rng):
    def f(a, b):
        return (jnp.linalg.pinv(a) @ b).sum()

    report = thunks.explain(thunks.with_rules(f), weights(rng, 600, 300), weights(rng, 600))
    assert "pinv" in [x.name for x in report.replacements if x.replaced]


@pytest.mark.parametrize("name", ["lazy", "grad", "value_and_grad"])
def test_what_is_no_function(name):
    with pytest.raises(TypeError, match=f"{name}: f.* is a float. Pass a function"):
        getattr(thunks, name)(1.0)


def test_a_function_that_cannot_be_traced_runs_unchanged():
    with pytest.warns(UserWarning, match="lazy: .* ran unchanged"):
        assert thunks.lazy(lambda x: x if x.sum() > 0 else -x)(-jnp.ones(1)) == 1


def test_a_long_program_with_nothing_to_gain_is_not_traced_twice(rng):
    def layers(w, x):
        for _ in range(40):
            x = jnp.tanh(x @ w)
        return x, w, 2.0 * jnp.asarray(1.0)

    args = weights(rng, 128, 128), weights(rng, 128, 128)
    ours, plain = (jax.make_jaxpr(f)(*args) for f in (thunks.lazy(layers), layers))
    assert len(ours.eqns) == 1 and ours.out_avals == plain.out_avals
    with jax.disable_jit():
        assert jax.make_jaxpr(thunks.lazy(layers))(*args).out_avals == plain.out_avals
    for transform in lambda f: f, lambda f: jax.grad(lambda *xs: f(*xs)[0].sum()):
        assert_same(jax.jit(transform(thunks.lazy(layers)))(*args), transform(layers)(*args))


def test_distances_between_points_stay_as_written(rng):
    def f(x):
        return ((x[:, None] - x[None]) ** 2).sum(-1)

    x = weights(rng, 500, 32)
    assert count_primitives(thunks.lazy(f), x) == count_primitives(f, x)


@pytest.mark.slow
def test_explain_of_a_gradient_lists_nothing_that_lazy_wrote():
    report = thunks.explain(thunks.grad(lambda x, dy: squared_norms(x, dy).sum()), X, X)
    assert len(report.arrays) == 1 and not report.replacements
