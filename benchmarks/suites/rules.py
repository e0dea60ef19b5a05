"""A lazy rule against autodiff and two kinds of jax.custom_vjp: eager, jitted, and to trace."""

import gc
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import thunks
from benchmarks.cases import gradient_case, normal
from benchmarks.harness import Case, Function
from thunks import CachedThunk, Thunk


def layer(a: Any, b: Any, w: Any) -> Any:
    return (a * b) @ w


lazy = thunks.custom_vjp(layer)


@lazy.defrule
def _rule(a: Any, b: Any, w: Any) -> Any:
    def pullback(dy: Any) -> Any:
        dab = CachedThunk(lambda: dy @ w.T)
        return Thunk(lambda: dab() * b), Thunk(lambda: dab() * a), Thunk(lambda: ab.T @ dy)

    ab = a * b
    return ab @ w, pullback


def _forward(a: Any, b: Any, w: Any) -> Any:
    ab = a * b
    return ab @ w, (a, b, w, ab)


def _everything(saved: Any, dy: Any) -> Any:
    a, b, w, ab = saved
    dab = dy @ w.T
    return dab * b, dab * a, ab.T @ dy


def _forward_perturbed(a: Any, b: Any, w: Any) -> Any:
    ab = a.value * b.value
    read = b.value, a.value, w.value, ab
    needed = a.perturbed, b.perturbed, a.perturbed or b.perturbed, w.perturbed
    return ab @ w.value, [x if flag else None for x, flag in zip(read, needed)]


def _only_perturbed(saved: Any, dy: Any) -> Any:
    b, a, w, ab = saved
    dab = None if w is None else dy @ w.T
    return *(None if x is None else dab * x for x in (b, a)), None if ab is None else ab.T @ dy


eager_rule, by_hand, swapped = (
    jax.custom_vjp(layer),
    jax.custom_vjp(layer),
    thunks.custom_vjp(layer),
)
eager_rule.defvjp(_forward, _everything)
swapped.defvjp(_forward, _everything)
by_hand.defvjp(_forward_perturbed, _only_perturbed, symbolic_zeros=True)

BASELINES = {"autodiff": layer, "eager rule": eager_rule, "perturbed": by_hand}
SUBSETS = {"w": [2], "a b w": [0, 1, 2]}


def _tracing(f: Function, calls: int, transform: Function) -> Function:
    def run(x: Any, w: Any) -> Any:
        def chain(x: Any, w: Any) -> Any:
            for _ in range(calls):
                x = f(x, x, w)
            return x.sum()

        jax.make_jaxpr(transform(chain))(x, w)
        return x

    return run


def _growth(n: int, calls: int) -> int:
    gradient, x = jax.grad(lambda w: lazy(x, x, w).sum()), jnp.ones((n, n))
    counts = []
    for repeats in 20, calls:
        for _ in range(repeats):
            gradient(x)
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts[1] - counts[0]


def run(quick: bool) -> Iterator[Case | str]:
    yield "`(a * b) @ w`, where `a` and `b` share one product."
    settings = [(16, False, 1.0), (512, False, 0.97), (512, True, 0.97)]
    for n, jit, target in settings[: 1 if quick else None]:
        args = [normal(n, n, seed=i) for i in range(3)]
        for wanted, argnums in SUBSETS.items():
            name = f"A rule, n = {n}, {'jit' if jit else 'eager'}, for {wanted}"
            yield gradient_case(name, lazy, BASELINES, args, target, argnums=argnums, jit=jit)
        if n > 16 and not jit:
            name, naive = "A rule for w, against the eager rule alone", {"eager rule": eager_rule}
            yield gradient_case(name, lazy, naive, args, 1.5, argnums=[2], jit=False)

    calls, args = 3 if quick else 100, [normal(4, 4)] * 2
    transforms = {
        "jit": lambda f: f,
        "jit(grad)": lambda f: jax.grad(f, (0, 1)),
        "grad(jit)": lambda f: jax.grad(jax.jit(f), (0, 1)),
    }
    for how, transform in transforms.items():
        theirs = {"jax.custom_vjp": _tracing(eager_rule, calls, transform)}
        for style, f in ("defrule", lazy), ("defvjp", swapped):
            name = f"Tracing {calls} {style} calls, {how}"
            yield Case(name, _tracing(f, calls, transform), theirs, args, 1 / 1.3, jit=False)
    yield f"{2 * calls} eager gradients leave {_growth(16, 2 * calls)} more objects."
