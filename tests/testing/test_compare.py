"""`compare`. Where a test speaks of time, the functions move a clock of its own."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.sharding import PartitionSpec as P

import thunks
from tests.helpers import mostly_slow
from thunks.testing import _comparison, _timing, compare

X = np.array([0.3, -1.2, 2.0])
MODES = ["value_and_grad", "value", "jvp", "hvp"]


class Clock:
    def __init__(self):
        self.now, self.calls, self.spins_until = 0.0, [], 0.0
        self.spun = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.spun += np.clip(self.spins_until - self.now, 0, seconds)
        self.now += seconds

    def taking(self, *seconds, name=None):
        """A function whose calls take these times, in turn."""
        times = itertools.cycle(seconds)

        def f(x):
            self.now += next(times)
            self.calls.append(name)
            return x

        return f

    def compare(self, functions, **options):
        return compare(functions, X, mode="value", jit=False, **options)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(_timing, "perf_counter", clock)
    monkeypatch.setattr(_timing, "sleep", clock.sleep)
    monkeypatch.setattr(_timing, "process_time", lambda: clock.spun)
    monkeypatch.setattr(_comparison, "monotonic", clock)
    return clock


def briefly(first, second, *args, **options):
    return compare({"first": first, "second": second}, *args, rounds=6, progress=False, **options)


def sine_with(derivative):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(lambda xs, dxs: (f(*xs), derivative(*xs) * dxs[0]))
    return f


def test_the_table(clock):
    result = clock.compare(
        {
            "plain": clock.taking(0.02),
            "fast": clock.taking(0.001),
            "slow": clock.taking(0.05, 0.06, 0.07),
            "twin": clock.taking(0.0202, 0.0198, 0.02),
            "noisy": clock.taking(0.01, 0.03, 0.04),
        },
        rounds=9,
    )
    assert str(result).splitlines() == [
        "Value, without jit, 9 rounds",
        "",
        "function   time  ratio  95% interval",
        "plain     20 ms   1.00",
        "fast       1 ms   0.05  0.05 to 0.05",
        "slow      60 ms   3.00  2.50 to 3.50",
        "twin      20 ms   1.00  0.99 to 1.01",
        "noisy     30 ms   1.50  0.50 to 2.00",
        "",
        "fast is 20 times as fast as plain.",
        "slow takes 3.00 times as long as plain.",
        "twin is as fast as plain, to within 5%.",
        "The noise is too large to tell whether noisy is faster than plain. "
        "Close other programs, or raise rounds=.",
    ]
    slow = result["slow"]
    np.testing.assert_allclose([slow.seconds, slow.ratio, *slow.interval], [0.06, 3, 2.5, 3.5])
    assert slow.compile_seconds is None and slow.temp_bytes is None


def test_a_notebook_gets_html(clock):
    page = clock.compare({"a<b": clock.taking(1), "c": clock.taking(2)})._repr_html_()
    assert "<td>a&lt;b</td><td>1 s</td>" in page and "2.00 times as long as a&lt;b" in page
    assert page.count("<tr>") == 3


@pytest.mark.parametrize("times", [[0.12], [0.12, 0.12, 0.001, 0.9]], ids=["steady", "noisy"])
def test_the_rounds_are_fixed_by_the_warm_up_alone(clock, times):
    functions = {"a": clock.taking(0.12, name="a"), "b": clock.taking(*times, name="b")}
    first = functions["a"]
    result = clock.compare(functions)
    assert result.rounds == 8  # two seconds, at nearly a quarter of a second for each round
    rounds = list(zip(clock.calls[-16::2], clock.calls[-15::2]))
    assert set(rounds) == {("a", "b"), ("b", "a")}  # each once in a round, in either order
    assert clock.compare({"a": first, "b": clock.taking(9)}).rounds == 6


def test_slow_first_calls_are_not_counted(clock):
    result = clock.compare({"a": clock.taking(1), "b": clock.taking(50, 9, *[2] * 6)})
    np.testing.assert_allclose(result["b"].interval, 2)


def test_threads_that_one_function_leaves_spinning_do_not_slow_the_next(clock):
    def spinning(x):
        clock.now += 0.02
        clock.spins_until = clock.now + 0.105
        return x

    def disturbed(x):
        clock.now += 0.02 if clock.now < clock.spins_until else 0.01
        return x

    result = clock.compare({"a": spinning, "b": disturbed})
    np.testing.assert_allclose(result["b"].interval, 0.5)
    assert result.rounds == 13  # the rests count toward the two seconds


def test_a_drift_in_the_machines_speed_cancels(clock):
    def slowing(work):
        return lambda x: clock.taking(work * 1.01 ** len(clock.calls))(x)

    result = clock.compare({"a": slowing(1), "b": slowing(2)}, rounds=100)
    np.testing.assert_allclose(result["b"].interval, 2, rtol=0.011)


def test_only_a_long_run_shows_progress(clock, capsys):
    clock.compare({"a": clock.taking(0.1)})
    clock.compare({"a": clock.taking(5)}, progress=False)
    assert capsys.readouterr() == ("", "")
    clock.compare({"a": clock.taking(5), "b": clock.taking(5)})
    out, err = capsys.readouterr()
    assert not out and "running b" in err and "warming up a" in err and "round 6 of 6" in err
    assert err.endswith(" \r") and "\n" not in err


def test_the_interval_is_scipys(rng):
    for n in [6, 7, 8, 9, 20, 101, 1500]:
        ratios = rng.lognormal(size=n)
        expected = scipy.stats.quantile_test(ratios).confidence_interval(0.95)
        assert _timing.median_interval(ratios) == tuple(expected)
    assert _timing.median_interval([1, 2, 3, 4, 5]) == (0, math.inf)


def test_units():
    times = [2.5e-7, 9.996e-4, 0.0123, 0.9996, 1234]
    assert [*map(_timing.duration, times)] == ["0.25 µs", "1 ms", "12.3 ms", "1 s", "1230 s"]
    sizes = [0, 999, 999_900, 5.48e8, 2e12]
    assert [*map(_comparison._size, sizes)] == ["0 B", "999 B", "1 MB", "548 MB", "2000 GB"]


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


@pytest.mark.slow
def test_without_jit_a_function_need_not_be_traceable():
    def branching(x):
        return x**2 if x > 0 else -x

    with pytest.raises(jax.errors.TracerBoolConversionError) as info:
        briefly(jnp.square, branching, 2.0)
    assert "'second'. If it cannot be traced, pass jit=False" in info.value.__notes__[-1]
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
