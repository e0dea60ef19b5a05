"""Subtly wrong rules. Run this file for the table that sets `check_rule` beside `check_grads`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.test_util import check_grads

import thunks
from thunks.testing import check_rule

rng = np.random.default_rng(0)
x, y = rng.normal(size=(2, 4))
a, b = rng.normal(size=(2, 3, 3))
z = x + 1j * y
many = rng.normal(size=4000)
single = np.float32


def vjp(fun, pull):
    f = jax.custom_vjp(fun)
    f.defvjp(lambda *args: (fun(*args), args), lambda args, dy: pull(dy, *args))
    return f


def jvp(fun, push):
    f = jax.custom_jvp(fun)
    f.defjvp(lambda xs, dxs: (f(*xs), push(*dxs, *xs)))
    return f


def sine(pull):
    return vjp(jnp.sin, lambda dy, x: (pull(dy * jnp.cos(x), x),))


def rule(fun, rule, **options):
    f = thunks.custom_vjp(fun)
    f.defrule(rule, **options)
    return f


def wrong_for_one_subset():
    f = jax.custom_vjp(lambda x, y, w: x * y * w)

    def fwd(*args):
        x, y, w = (p.value for p in args)
        return x * y * w, (
            x,
            y,
            w,
            1.01 if [p.perturbed for p in args] == [True, False, True] else 1.0,
        )

    def bwd(residuals, dy):
        x, y, w, k = residuals
        return dy * y * w * k, dy * x * w, dy * x * y

    f.defvjp(fwd, bwd, symbolic_zeros=True)
    return f


def depends_on_order(x, y):
    def pullback(dy):
        seen = []
        first = thunks.Thunk(lambda: seen.append(dy) or dy * y)
        return first, thunks.Thunk(lambda: sum(seen) * x)

    return x * y, pullback


def wrong_for_one_output(x):
    def pullback(dys):
        if dys[0] is None:
            return (dys[1] * jnp.sin(x),)
        return (dys[0] * jnp.cos(x) - (0 if dys[1] is None else dys[1] * jnp.sin(x)),)

    return (jnp.sin(x), jnp.cos(x)), pullback


@jax.custom_batching.custom_vmap
def identity(x):
    return x


identity.def_vmap(lambda size, batched, x: (x[::-1], True))


def remembers():
    calls = []
    return sine(lambda dx, x: calls.append(1) or dx * (1 + 1e-3 * len(calls)))


def leaks():
    kept = []
    return sine(lambda dx, x: kept.append(x) or dx)


def wrong_forward_rule():
    f = rule(jnp.sin, lambda x: (jnp.sin(x), lambda dy: (dy * jnp.cos(x),)))
    f.defjvp(lambda xs, dxs: (jnp.sin(xs[0]), 1.001 * dxs[0] * jnp.cos(xs[0])))
    return f


def scaled_sum(x, y):
    return 1e4 * jnp.sin(x) + 1e-4 * jnp.sin(y)


weights = np.array([1e6, 1, 1e-6, 1] * 5)

# name: (function, arguments, what the message must say)
WRONG = {
    "0.1% too large": (sine(lambda dx, x: 1.001 * dx), [x], "constant factor of 1.001"),
    "0.001% too large": (sine(lambda dx, x: 1.00001 * dx), [x], "constant factor of 1.00001"),
    "0.2% too large, float32": (sine(lambda dx, x: 1.002 * dx), [single(x)], "constant factor"),
    "30% too large, bfloat16": (sine(lambda dx, x: 1.3 * dx), [x.astype(jnp.bfloat16)], "factor"),
    "flipped sign": (sine(lambda dx, x: -dx), [x], "sign is flipped"),
    "one entry of 4,000 off by 1%": (
        sine(lambda dx, x: dx.at[1234].mul(1.01)),
        [many],
        r"entry \(1234,\)",
    ),
    "one entry of 4,000 zero, float32": (
        sine(lambda dx, x: dx.at[77].set(0)),
        [single(many)],
        r"entry \(77,\)",
    ),
    "zero for a small function": (
        vjp(lambda x: 1e-4 * jnp.sin(x), lambda dy, x: (0 * dy,)),
        [single(x)],
        "zero everywhere",
    ),
    "zero JVP, 2,000 float32 outputs": (
        jvp(jnp.sin, lambda dx, x: 0 * dx),
        [single(many[:2000])],
        "zero everywhere",
    ),
    "NaN against NaN": (jvp(jnp.sqrt, lambda dx, x: dx * jnp.nan), [np.zeros(2)], "NaN"),
    "NaN in one entry": (sine(lambda dx, x: dx.at[2].set(jnp.nan)), [x], r"entry \(2,\)(.|\n)*NaN"),
    "tiny cotangent beside a huge one": (
        vjp(scaled_sum, lambda dy, x, y: (1e4 * dy * jnp.cos(x), 2e-4 * dy * jnp.cos(y))),
        [x, y],
        "`y`",
    ),
    "the same in float32": (
        vjp(scaled_sum, lambda dy, x, y: (1e4 * dy * jnp.cos(x), 2e-4 * dy * jnp.cos(y))),
        [single(x), single(y)],
        "`y`",
    ),
    "tiny entry beside huge ones": (
        vjp(
            lambda x: weights * jnp.sin(x),
            lambda dy, x: ((dy * weights * jnp.cos(x)).at[6].mul(2),),
        ),
        [many[:20]],
        r"entry \(6,\)",
    ),
    "wrong at scale 1e-6": (
        vjp(lambda x: x**3, lambda dy, x: (2 * dy * x**2,)),
        [1e-6 * x],
        "factor of 0.666",
    ),
    "wrong at scale 1e6": (
        vjp(jnp.log, lambda dy, x: (1.01 * dy / x,)),
        [1e6 * abs(x)],
        "factor of 1.01",
    ),
    "an epsilon in a denominator": (
        vjp(jnp.log, lambda dy, x: (dy / (x + 1e-5),)),
        [abs(x)],
        "`x`",
    ),
    "transposed cotangent": (
        vjp(lambda a, b: a @ b, lambda dy, a, b: (b @ dy.T, a.T @ dy)),
        [a, b],
        r"`a`(.|\n)*transpose",
    ),
    "swapped cotangents": (
        vjp(lambda x, y: x * y, lambda dy, x, y: (dy * x, dy * y)),
        [x, y],
        "`x`",
    ),
    "conjugated cotangent": (sine(lambda dx, x: dx.conj()), [z], "conjugate"),
    "imaginary part dropped": (sine(lambda dx, x: dx.real + 0j), [z], "`x`"),
    "complex cotangent for a real input": (sine(lambda dx, x: dx + 0j), [x], "dtype"),
    "cotangent in float32": (sine(lambda dx, x: dx.astype(single)), [x], "dtype"),
    "one leaf of a pytree": (
        vjp(
            lambda p: p["u"] * p["v"], lambda dy, p: ({"u": dy * p["v"], "v": 1.001 * dy * p["u"]},)
        ),
        [{"u": x, "v": y}],
        r"`p\['v'\]`",
    ),
    "wrong where the function is flat": (
        vjp(jax.nn.relu, lambda dy, x: (jnp.where(x > 0, dy, 1e-5 * dy),)),
        [x],
        "`x`",
    ),
    "value differs under differentiation": (
        rule(jnp.sin, lambda x: (jnp.sin(x) + 5e-6, lambda dy: (dy * jnp.cos(x),))),
        [x],
        "value of output 0",
    ),
    "clips large cotangents": (sine(lambda dx, x: jnp.clip(dx, -100, 100)), [x], "not linear"),
    "drops small cotangents": (
        sine(lambda dx, x: jnp.where(abs(dx) < 1e-4, 0, dx)),
        [x],
        "not linear",
    ),
    "changes with each call": (remembers(), [x], "called twice"),
    "leaks a tracer": (leaks(), [x], "[Ll]eak"),
    "wrong for one subset": (wrong_for_one_subset(), [x, y, x], r"subset \(x, w\)"),
    "one thunk relies on another": (
        rule(lambda x, y: x * y, depends_on_order),
        [x, y],
        r"subset \(y\)",
    ),
    "wrong for one output alone": (
        rule(lambda x: (jnp.sin(x), jnp.cos(x)), wrong_for_one_output, symbolic_zeros=True),
        [x],
        "output 1 is used alone",
    ),
    "wrong only under vmap": (
        sine(
            lambda dx, x: (
                dx * jnp.cos(identity(lax.stop_gradient(x))) / jnp.cos(lax.stop_gradient(x))
            )
        ),
        [x],
        "vmap",
    ),
    "wrong only under jit": (
        sine(lambda dx, x: 2 * dx if "Dynamic" in type(x).__name__ else dx),
        [x],
        "jit",
    ),
    "wrong only at second order": (
        vjp(jnp.sin, lambda dy, x: (dy * lax.stop_gradient(jnp.cos(x)),)),
        [x],
        "order 2",
    ),
    "wrong only in forward mode": (wrong_forward_rule(), [x], "forward mode"),
}


def catches(tester, *args, **kwargs):
    try:
        tester(*args, **kwargs)
    except (AssertionError, TypeError, ValueError):
        return "caught"
    return "**passes**"


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print("| Fault | `check_grads` | `check_rule` |\n|---|---|---|")
    for name, (f, args, _) in WRONG.items():
        modes = ["rev"] if isinstance(f, jax.custom_vjp) else ["fwd", "rev"]
        theirs = catches(check_grads, f, jax.tree.map(jnp.asarray, tuple(args)), 2, modes)
        print(f"| {name} | {theirs} | {catches(check_rule, f, *args)} |")
