import functools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.testing.wrong_rules import WRONG, jvp, vjp
from thunks.testing import CheckWarning, InconclusiveError, RuleError, check_rule

pytestmark = pytest.mark.filterwarnings("ignore:.*not every check could run")
SWEEP = int(os.environ.get("THUNKS_SWEEP", 1))
QUICK = ["flipped sign", "transposed cotangent", "wrong for one subset", "wrong only under vmap"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in WRONG]
)
def test_wrong_rules_fail(name):
    f, args, message = WRONG[name]
    with pytest.raises(RuleError, match=message):
        check_rule(f, *args)


RIGHT = [
    vjp(jnp.sin, lambda dy, x: (dy * jnp.cos(x),)),
    vjp(jnp.tanh, lambda dy, x: (dy * (1 - jnp.tanh(x) ** 2),)),
    vjp(lambda x: jnp.log(abs(x)), lambda dy, x: (dy / x,)),
    vjp(lambda x: jnp.cos(x) - 1, lambda dy, x: (-dy * jnp.sin(x),)),
    vjp(lambda x: jnp.linalg.norm(x), lambda dy, x: (dy * x / jnp.linalg.norm(x),)),
    vjp(jax.nn.relu, lambda dy, x: (dy * (x > 0),)),
    vjp(lambda x: jax.nn.logsumexp(x), lambda dy, x: (dy * jax.nn.softmax(x),)),
    jvp(lambda x: jnp.exp(-x * x), lambda dx, x: -2 * x * jnp.exp(-x * x) * dx),
]


@pytest.mark.parametrize("k", range(len(RIGHT)))
@pytest.mark.slow
def test_right_rules_pass_over_seeds_and_scales(k):
    for seed in range(25 * k, 25 * k + 13 * SWEEP, 2):
        x = 10.0 ** (seed % 13 - 6) * np.random.default_rng(seed).normal(size=3)
        dtype = np.float32 if seed % 3 == 0 else np.float64
        check_rule(RIGHT[k], x.astype(dtype), seed=seed, order=1 + (seed % 5 == 0), modes="rev")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.complex64])
@pytest.mark.slow
def test_low_precision_without_x64(dtype, rng):
    with jax.enable_x64(False):
        check_rule(RIGHT[0], jnp.asarray(rng.normal(size=20), dtype))
        assert jnp.zeros(1).dtype == jnp.float32


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.slow
def test_a_kernel_that_only_runs_in_float32(scale, rng):
    def on_host(fn, x):
        return jax.pure_callback(
            fn, jax.ShapeDtypeStruct(x.shape, np.float32), x, vmap_method="expand_dims"
        )

    def rule(factor):
        return vjp(
            functools.partial(on_host, np.sin), lambda dy, x: (factor * dy * on_host(np.cos, x),)
        )

    x = np.float32(scale * rng.normal(size=3))
    check_rule(rule(1), x)
    with pytest.raises(RuleError, match="cotangent"):
        check_rule(rule(1.05), x)


@pytest.mark.slow
def test_what_is_not_floating_point_is_held_fixed():
    def f(x, index, flag, key, text, *, power):
        return (x[index] * jax.random.normal(key)) ** power * flag * len(text), index

    check_rule(
        f, np.arange(3.0), np.array([2, 1]), True, jax.random.key(0), "ab", kwargs={"power": 2}
    )


def test_python_control_flow():
    check_rule(lambda x: x**2 if x > 0 else -x, 1.5)


def test_argnums_modes_and_order():
    f = vjp(lambda x, y: x * y, lambda dy, x, y: (dy * y, None))
    check_rule(f, 2.0, 3.0, argnums=0)
    with pytest.raises(RuleError, match="`y`"):
        check_rule(f, 2.0, 3.0, argnums=-1)
    with pytest.raises(RuleError, match="forward mode raised"):
        check_rule(f, 2.0, 3.0, argnums=0, modes=["FWD"])
    cube = vjp(lambda x: x**3, lambda dy, x: (dy * square(x),))
    square = vjp(lambda x: 3 * x**2, lambda dy, x: (dy * jax.lax.stop_gradient(6 * x),))
    check_rule(cube, 2.0)
    with pytest.raises(RuleError, match="order 3"):
        check_rule(cube, 2.0, order=3)


@pytest.mark.slow
def test_many_arguments_are_sampled():
    check_rule(
        lambda *xs: sum(k * x for k, x in enumerate(xs)), *np.arange(8.0), order=1, modes="rev"
    )


@pytest.mark.parametrize("decorator", [thunks.custom_vjp, jax.custom_vjp])
def test_nondiff_arguments_are_held_fixed(decorator):
    f = decorator(lambda k, x: k * x, nondiff_argnums=(0,))
    f.defvjp(lambda k, x: (k * x, None), lambda k, _, dy: (2 * dy,))
    check_rule(f, 2.0, 1.0, order=1)
    with pytest.raises(RuleError, match="cotangent of `x`"):
        check_rule(f, 3.0, 1.0, order=1)


@pytest.mark.parametrize(
    "structure", ["hermitian", {"a": "Positive Definite"}, ["hermitian"], {0: "symmetric"}]
)
@pytest.mark.slow
def test_hermitian_structure(structure):
    f = vjp(lambda a: a[1, 0], lambda dy, a: (dy * jnp.array([[0, 0.5], [0.5, 0]]),))
    a = np.array([[2.0, 1], [1, 2]])
    check_rule(f, a, structure=structure, order=1)
    with pytest.raises(RuleError):
        check_rule(f, a)


@pytest.mark.parametrize(("structure", "part"), [("lower", jnp.tril), ("triangular", jnp.triu)])
@pytest.mark.slow
def test_triangular_structure(structure, part):
    a = part(jnp.ones((4, 4)))
    check_rule(vjp(lambda a: a.sum(), lambda dy, _: (dy * a,)), a, structure=structure, order=1)
    with pytest.raises(RuleError):
        check_rule(vjp(lambda a: a.sum(), lambda dy, _: (dy * a.T,)), a, structure=structure)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([1], {}, "no floating-point argument"),
        ([1.0], {"argnums": 1}, "argnums is 1"),
        ([1.0], {"modes": "backward"}, "modes is"),
        ([1.0], {"max_step": 0}, "max_step is 0"),
        ([1.0], {"max_step": 1e-20}, "lost in the rounding of `x`"),
        ([1.0], {"order": 0}, "order is 0"),
        ([1.0], {"only": "y"}, "only is 'y'. Choose from x"),
        ([1.0], {"reference": lambda x: jnp.ones(2) * x}, "outputs of reference have shapes"),
        ([1.0], {"structure": "round"}, "Choose from hermitian"),
        ([1.0], {"structure": {"q": "lower"}}, "argument 'q'"),
        ([np.ones((2, 2))], {"structure": {0: "lower"}}, "but it is not"),
    ],
)
def test_bad_input(args, options, message):
    with pytest.raises(ValueError, match=f"check_rule: .*{message}"):
        check_rule(jnp.sin, *args, **options)


@pytest.mark.parametrize("options", [{}, {"modes": ("rev", "fwd")}, {"modes": ["FWD", "rev"]}])
def test_a_missing_mode_is_said_however_the_modes_are_spelled(options):
    with pytest.warns(CheckWarning, match="forward mode, which a jax.custom_vjp") as said:
        check_rule(RIGHT[0], 1.0, order=1, **options)
    assert [w.filename for w in said] == [__file__]


def on_host(fn, x, **options):
    return jax.pure_callback(fn, jax.ShapeDtypeStruct(x.shape, x.dtype), x, **options)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x**2 if x > 0 else -x, "jit, vmap and leaks"),
        (vjp(lambda x: on_host(np.sin, x), lambda dy, x: (dy * jnp.cos(x),)), "vmap, which"),
        (
            vjp(jnp.sin, lambda dy, x: (dy * on_host(np.cos, x, vmap_method="sequential"),)),
            "order 2",
        ),
    ],
)
def test_a_check_that_cannot_run_is_a_warning_like_any_other(f, message):
    with warnings.catch_warnings(), pytest.raises(CheckWarning, match=message):
        warnings.simplefilter("error")
        check_rule(f, 1.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("where", ["traced", "pullback", "probe", "numpy"])
def test_the_function_s_own_warnings_are_not_swallowed(where, dtype):
    def say(condition):
        if condition:
            warnings.warn("from the rule", RuntimeWarning, stacklevel=1)

    f = {
        "traced": lambda x: say(isinstance(x, jax.core.Tracer)) or x * x,
        "pullback": vjp(jnp.sin, lambda dy, x: (say(True) or dy * jnp.cos(x),)),
        "probe": vjp(lambda x: say(1 < x < 1.0001) or x * x, lambda dy, x: (2 * x * dy,)),
        "numpy": lambda x: x / np.exp(np.float64(1e3)),
    }[where]
    with pytest.raises(RuntimeWarning, match="overflow" if where == "numpy" else "from the rule"):
        check_rule(f, dtype(1), modes="rev", order=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_probes_of_a_loop_stay_where_it_converges(dtype):
    def series(a):
        """Sums 1 + a + a² + ..., and would never end at a = 1."""
        return jax.lax.while_loop(lambda x: abs(1 + a * x - x) > 1e-12, lambda x: 1 + a * x, a)

    def watched(a):
        jax.debug.callback(seen.append, a)
        return series(jnp.minimum(a, 0.995))  # so that a failure is not a hang

    seen = []
    check_rule(vjp(watched, lambda dy, a: (dy / (1 - a) ** 2,)), dtype(0.5), modes="rev")
    assert len(seen) > 20 and abs(np.array(seen) - 0.5).max() < 5e-4
    check_rule(vjp(series, lambda dy, a: (dy / (1 - a) ** 2,)), dtype(0.75), modes="rev", order=1)
    with pytest.raises(RuleError, match=r"factor of 1\.00[12]"):
        check_rule(vjp(series, lambda dy, a: (1.002 * dy / (1 - a) ** 2,)), dtype(0.75))


@pytest.mark.parametrize("max_step", [1e-6, 0.5])
def test_max_step_bounds_every_probe(max_step, rng):
    def f(x):
        jax.debug.callback(seen.append, x)
        return jnp.sin(x)

    x, seen = rng.normal(size=12), []
    check_rule(f, x, max_step=max_step)
    assert max_step / 10 < abs(np.array(seen) - x).max() <= max_step * (1 + 1e-8)


@pytest.mark.parametrize("mode", ["rev", "fwd"])
def test_constants_rounded_to_float32_are_not_held_against_a_rule(mode):
    """At the minimum, the rounding of 1/3 is all that there is of the derivative."""
    f = jvp(lambda x: x**3 * (1 / 3) - x, lambda dx, x: (x * x - 1) * dx)
    check_rule(f, np.float32(1), modes=mode)


@pytest.mark.parametrize("factor", [1, -1])
def test_a_derivative_below_the_rounding_of_the_value_is_inconclusive(factor):
    f = vjp(lambda x: 1e20 + jnp.sin(x), lambda dy, x: (factor * dy * jnp.cos(x),))
    with pytest.raises(InconclusiveError, match="cannot tell the cotangent of `x`"):
        check_rule(f, 1.0, modes="rev", order=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, unused: jnp.sin(x),
        lambda x, y: jax.nn.relu(-abs(x)) + jnp.cos(0 * y),
        lambda x, y: jax.nn.softmax(x * y).sum(),
    ],
)
@pytest.mark.slow
def test_a_derivative_that_is_zero_passes(f, dtype):
    check_rule(f, dtype([1, 2]), dtype([3, 4]))


def test_a_kink_is_not_held_against_a_rule():
    f = vjp(lambda x: jax.nn.relu(x).sum(), lambda dy, x: (dy * (x > 0),))
    with pytest.warns(CheckWarning, match="kink(.|\\n)*single entries"):
        check_rule(f, np.arange(-1.0, 2), modes="rev", order=1)


@pytest.mark.slow
def test_a_fault_in_the_code_for_one_dtype():
    def pull(dy, x):
        return ((1.3 if x.dtype == jnp.bfloat16 else 1) * 2 * dy * x,)

    with pytest.raises(RuleError, match=r"constant factor of 1\.(3|29)"):
        check_rule(vjp(lambda x: (x * x).sum(), pull), jnp.linspace(1, 2, 512, dtype=jnp.bfloat16))


@pytest.mark.slow
def test_loops_and_random_draws_in_mixed_precision():
    def f(x):
        noise = jax.random.normal(jax.random.key(0), x.shape, x.dtype)
        step = lambda c, x: (jnp.tanh(c + x.astype("float32")), c)  # noqa: E731
        return 1000 + jax.lax.scan(step, jnp.float32(0), x * noise)[1].sum()

    x = jnp.linspace(-1, 1, 40, dtype=jnp.bfloat16)
    with jax.enable_x64(False):
        check_rule(vjp(f, lambda dy, x: jax.vjp(f, x)[1](dy)), x, modes="rev", order=1)
        with pytest.raises(RuleError, match=r"entry \(7,\)"):
            wrong = vjp(f, lambda dy, x: (jax.vjp(f, x)[1](dy)[0].at[7].mul(2),))
            check_rule(wrong, x, modes="rev", order=1)


def test_few_programs_are_compiled():
    """Not one for each of the 14 subsets, nor for each transformation and nesting of modes."""
    compiles = []

    def listen(event, duration, **_):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        check_rule(jax.jit(lambda a, b, c, d: jnp.sin(a * b) / c + d), *np.arange(1.0, 5))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert 0 < len(compiles) <= 14
