"""`compare`: its check that the functions agree, and what it takes as input."""

import dataclasses
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import thunks
from tests.helpers import mostly_slow
from thunks.testing import compare

X = np.array([0.3, -1.2, 2.0])

MODES = ["value_and_grad", "value", "jvp", "hvp"]


def briefly(first, second, *args, **options):
    return compare({"first": first, "second": second}, *args, rounds=6, progress=False, **options)


def sine_with(derivative):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(lambda xs, dxs: (f(*xs), derivative(*xs) * dxs[0]))
    return f


def test_compile_time_and_memory_are_the_compiled_gradients():
    def outer(x, y):
        return jnp.tanh(jnp.outer(x, y) @ jnp.outer(y, x)).sum()

    def inner(x, y):
        return jnp.tanh((y @ y) * jnp.outer(x, x)).sum()

    result = briefly(outer, inner, X, np.full(1000, 0.01))
    assert result["first"].temp_bytes >= 3000 * 8 > result["second"].temp_bytes
    assert result["first"].compile_seconds > 0 and "temporary memory" in str(result)


@pytest.mark.parametrize("jit", mostly_slow([True, False], True))
@pytest.mark.parametrize("mode", mostly_slow(MODES, "hvp"))
def test_each_mode_sees_the_faults_of_its_order(mode, jit):
    faults = {
        "the value": lambda x: 1.001 * jnp.sin(x),
        "the (gradient for `x`|Jacobian-vector product)": sine_with(lambda x: -jnp.cos(x)),
        "the Hessian-vector product for `x`": sine_with(
            lambda x: jnp.cos(jax.lax.stop_gradient(x))
        ),
    }
    seen = {"value": 1, "hvp": 3}.get(mode, 2)
    for order, (where, wrong) in enumerate(faults.items()):
        if order < seen:
            with pytest.raises(AssertionError, match=f"'second' and 'first' disagree in {where}"):
                briefly(lambda x: jnp.sin(x), wrong, X, mode=mode, jit=jit)
        else:
            assert len(briefly(jnp.sin, wrong, X, mode=mode.upper(), jit=jit)) == 2


def test_the_message_has_the_entry_and_the_likely_cause():
    with pytest.raises(AssertionError) as info:
        briefly(lambda x: jnp.sin(x), sine_with(lambda x: -jnp.cos(x)), 0.0)
    assert str(info.value).splitlines()[1:] == [
        "  worst entry (): -1 against 1",
        "  that is 2 of the largest entry, and rtol is 1e-06",
        "  likely cause: the sign is flipped",
    ]


@pytest.mark.slow
def test_the_message_names_the_part_of_the_result():
    def both(sine):
        return lambda x: {"best": x.argmax(), "loss": sine(x), "x": x}

    with pytest.raises(AssertionError, match=r"the value of `result\['loss'\]`"):
        briefly(both(jnp.sin), both(jnp.cos), X)
    with pytest.raises(AssertionError, match=r"vector product of `result\['loss'\]`"):
        briefly(both(jnp.sin), both(sine_with(jnp.sin)), X, mode="jvp")


@pytest.mark.slow
def test_functions_that_agree_only_on_symmetric_matrices():
    def solved(a):
        return jnp.linalg.solve(a, X)

    a = np.eye(3) + 0.1
    with pytest.raises(AssertionError, match="agree only on symmetric matrices"):
        briefly(solved, lambda a: solved((a + a.T) / 2), a)
    with pytest.raises(AssertionError) as info:
        briefly(solved, lambda a: solved(jax.lax.stop_gradient(a - a * a) + a * a), a)
    assert "gradient" in str(info.value) and "symmetric" not in str(info.value)


@pytest.mark.slow
def test_gradients_for_integers():
    gradient = jax.grad(lambda x, i: x[i], (0, 1), allow_int=True)
    for jit in True, False:
        assert len(briefly(gradient, gradient, X, np.array(1), mode="value", jit=jit)) == 2


@pytest.mark.slow
def test_an_array_result_gets_a_random_cotangent():
    """With a cotangent of ones, the softmax's gradient is zero, and no rule for it is wrong."""
    with pytest.raises(AssertionError, match="gradient"):
        briefly(jax.nn.softmax, lambda x: jax.lax.stop_gradient(jax.nn.softmax(x)), X)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["value_and_grad", "jvp"])
def test_complex_arguments(mode):
    z = X + 1j * X[::-1]
    briefly(jnp.sin, sine_with(jnp.cos), z, mode=mode)
    with pytest.raises(AssertionError, match="disagree"):
        briefly(jnp.sin, sine_with(lambda z: jnp.cos(z).conj()), z, mode=mode)


@pytest.mark.slow
@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_pytrees_of_every_kind_of_leaf(mode, jit):
    def model(sine, params, rows, key, axis, *, how, scale):
        w, b = params["w"], params["b"][0]
        y = getattr(jnp, how)(sine(w[rows] * params["count"]) + sine(b), axis)
        noise = jax.random.normal(key, dtype=y.dtype)
        return {"y": scale * y + noise, "best": y.argmax(), "key": key, "none": None, "one": 1.0}

    def with_(sine):
        return lambda params, *args, **kwargs: model(sine, params, *args, **kwargs)

    params = {"w": np.outer(X, X), "b": [2.0], "count": 3, "empty": np.zeros(0)}
    args = params, np.array([2, 0]), jax.random.key(0), 1
    options = {"mode": mode, "jit": jit, "kwargs": {"how": "sum", "scale": 2.0}}
    assert len(briefly(with_(jnp.sin), with_(sine_with(jnp.cos)), *args, **options)) == 2
    if mode == "value_and_grad":
        wrong = sine_with(lambda x: jnp.cos(x) * (1 if x.ndim else 2))
        with pytest.raises(AssertionError, match=r"gradient for `params\['b'\]\[0\]`"):
            briefly(with_(jnp.sin), with_(wrong), *args, **options)


@pytest.mark.slow
def test_argnums_chooses_what_is_differentiated():
    def frozen(x, y):
        return x * jax.lax.stop_gradient(y)

    briefly(lambda x, y: x * y, frozen, X, 2.0)
    for argnums in 1, -1, (0, 1), [1], range(2):
        with pytest.raises(AssertionError, match="gradient for `y`"):
            briefly(lambda x, y: x * y, frozen, X, 2.0, argnums=argnums)


@pytest.mark.slow
def test_numbers_are_not_folded_as_constants_unless_the_function_needs_their_values():
    seen = []

    def f(x, k, n):
        seen.append([isinstance(v, jax.core.Tracer) for v in (x, k, n)])
        return k * x**n

    briefly(f, f, X, 2.0, 3, mode="value")
    assert {*map(tuple, seen)} == {(True, True, False)}

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        w: np.ndarray
        rate: float

    def branching(m, k):
        return k * m.w if m.rate > 0 and k > 0 else m.w

    assert len(briefly(lambda m, k: k * m.w, branching, Layer(X, 0.1), 2.0)) == 2
    assert len(briefly(jnp.tile, jnp.tile, X, np.int64(2))) == 2


@pytest.mark.slow
def test_without_jit_a_function_need_not_be_traceable():
    def branching(x):
        return x**2 if x > 0 else -x

    with pytest.raises(jax.errors.TracerBoolConversionError) as info:
        briefly(jnp.square, branching, 2.0)
    assert "'second'. If it cannot be traced, pass jit=False" in info.value.__notes__[-1]
    with pytest.raises(jax.errors.TracerArrayConversionError) as info:
        briefly(jnp.square, np.square, 2.0, jit=False)
    assert (
        "'second'. If it cannot be differentiated, choose mode='value'" in info.value.__notes__[-1]
    )
    briefly(jnp.square, branching, 2.0, jit=False)
    briefly(lambda x: math.fsum(np.asarray(x)), jnp.sum, X, mode="value", jit=False)


@pytest.mark.slow
def test_a_custom_vjp_of_jax_has_no_forward_mode_but_ours_has():
    theirs, ours = jax.custom_vjp(lambda x: jnp.sin(x)), thunks.custom_vjp(lambda x: jnp.sin(x))
    for f in theirs, ours:
        f.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (dy * jnp.cos(x),))
    briefly(jnp.sin, ours, X, mode="jvp")
    briefly(jnp.sin, theirs, X, mode="hvp")
    with pytest.raises(TypeError) as info:
        briefly(jnp.sin, theirs, X, mode="jvp")
    assert "'second'. It has no forward mode" in info.value.__notes__[-1]


@pytest.mark.slow
def test_nan_never_agrees_and_infinity_only_with_itself():
    with pytest.raises(AssertionError, match="'first' gives NaN in the value"):
        briefly(jnp.log, jnp.log, X)
    with pytest.raises(AssertionError, match="'second' gives NaN in the gradient"):
        briefly(lambda x: abs(x).sum(), jnp.linalg.norm, np.zeros(3))
    x = np.array([0.0, 2.0])
    briefly(jnp.log, lambda x: jnp.log(x * x) / 2, x, mode="value")
    for wrong in lambda x: jnp.log(x + 1e-300), lambda x: abs(jnp.log(x)), jnp.log2:
        with pytest.raises(AssertionError, match="disagree"):
            briefly(jnp.log, wrong, x, mode="value")


@pytest.mark.slow
def test_the_tolerance_is_relative_and_follows_the_coarsest_type():
    for scale in 1e-200, 1e200:
        with pytest.raises(AssertionError, match="disagree"):
            briefly(lambda x: x, lambda x: 1.0001 * x, scale * X)
    briefly(lambda x: x, lambda x: 1.0001 * x, X, rtol=1e-3)
    briefly(lambda x: x, lambda x: 1.0001 * x, np.float32(X))
    briefly(jnp.sin, lambda x: jnp.sin(x.astype(jnp.bfloat16)), X)
    with pytest.raises(AssertionError, match="disagree"):
        briefly(jnp.sin, jnp.cos, X.astype(jnp.bfloat16))
    with pytest.raises(AssertionError, match="disagree"):
        briefly(lambda n: n, lambda n: n + 1, np.array(2**60), mode="value")
    with pytest.raises(AssertionError, match="disagree"):
        briefly(lambda x: x > 0, lambda x: x > 1, X, mode="value")


@pytest.mark.slow
def test_a_gradient_that_is_all_rounding_agrees_but_a_small_wrong_one_does_not():
    def shifted(x, shift):
        return jax.nn.log_softmax(x + shift)

    briefly(shifted, lambda x, shift: jax.nn.log_softmax(x), X, 0.7, argnums=(0, 1))
    with pytest.raises(AssertionError, match="gradient for `y`"):
        briefly(lambda x, y: x + 1e-12 * y, lambda x, y: x + 2e-12 * y, X, X, argnums=(0, 1))


@pytest.mark.slow
def test_results_of_other_shapes_or_types():
    with pytest.raises(AssertionError, match=r"shapes \[\(\)\], but 'first' returns \[\(3,\)\]"):
        briefly(jnp.sin, jnp.sum, X)
    for other in lambda x: x + 0j, lambda x: x.astype(int):
        with pytest.raises(AssertionError, match="same types"):
            briefly(lambda x: x, other, X)


@pytest.mark.slow
def test_sharded_arguments():
    with jax.set_mesh(jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(np.arange(8.0), P("i"))
        for jit in True, False:
            assert len(briefly(jnp.sin, sine_with(jnp.cos), x, mode="hvp", jit=jit)) == 2


@pytest.mark.parametrize(
    ("functions", "args", "options", "says"),
    [
        (jnp.sin, [X], {}, "Pass a dictionary"),
        ([jnp.sin], [X], {}, "of type list"),
        ({}, [X], {}, "is empty"),
        ({"f": 1.0}, [X], {}, r"functions\['f'\] is of type float"),
        ({"f": jnp.sin}, [X], {"mode": "grad"}, "Choose from 'value', 'value_and_grad'"),
        ({"f": jnp.sin}, [X], {"argnums": 1}, "given 1 positional"),
        ({"f": jnp.sin}, [X], {"argnums": "x"}, "argnums is 'x'"),
        ({"f": jnp.sin}, [], {}, "given 0 positional"),
        ({"f": jnp.sin}, [2], {}, "2.0 for 2"),
        ({"f": jnp.sin}, [X], {"rtol": np.nan}, "rtol is nan"),
        ({"f": jnp.sin}, [X], {"kwargs": 3}, "kwargs is 3"),
        ({"f": jnp.sin}, [X], {"rounds": 5}, "at least 6"),
        ({"f": jnp.sin}, [X], {"rounds": 7.5}, "an integer"),
        ({"f": jnp.sin}, [X], {"jit": "no"}, "jit is 'no'"),
        ({"f": jnp.sin}, [jax.ShapeDtypeStruct((3,), float)], {}, "has no values"),
        ({"f": lambda x: (x, SimpleNamespace(y=x))}, [X], {}, "SimpleNamespace holds arrays"),
        ({"f": jnp.argmax}, [X], {}, "no floating-point number"),
        ({"f": lambda x: None}, [X], {"mode": "value"}, "returns no array"),
    ],
)
def test_bad_input(functions, args, options, says):
    with pytest.raises((TypeError, ValueError), match=f"compare: .*{says}"):
        compare(functions, *args, **options)


def test_it_refuses_to_run_under_a_transformation():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: briefly(jnp.sin, jnp.sin, x))(X)
