"""Thunk, CachedThunk, an eager rule and plain autodiff side by side, eager and jitted."""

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


def lazy(shared: type[Thunk[Any]]) -> Function:
    f = thunks.custom_vjp(layer)

    @f.defrule
    def rule(a: Any, b: Any, w: Any) -> Any:
        def pullback(dy: Any) -> Any:
            dab = shared(lambda: dy @ w.T)
            return Thunk(lambda: dab() * b), Thunk(lambda: dab() * a), Thunk(lambda: (a * b).T @ dy)

        return layer(a, b, w), pullback

    return f


def _everything(args: Any, dy: Any) -> Any:
    a, b, w = args
    dab = jnp.matmul(dy, w.T)
    return dab * b, dab * a, (a * b).T @ dy


eager_rule = jax.custom_vjp(layer)
eager_rule.defvjp(lambda *args: (layer(*args), args), _everything)


def run(quick: bool) -> Iterator[Case | str]:
    yield "`(a * b) @ w`, where `a` and `b` share one product. thunks uses a CachedThunk for it."
    for n in [16] if quick else [16, 1024]:
        args = [normal(n, n, seed=i) for i in range(3)]
        others = {"Thunk": lazy(Thunk), "eager rule": eager_rule, "autodiff": layer}
        for jit in False, True:
            for wanted, argnums in {"w": [2], "a b": [0, 1], "a b w": [0, 1, 2]}.items():
                name = f"n = {n}, {'jit' if jit else 'eager'}, for {wanted}"
                yield gradient_case(
                    name, lazy(CachedThunk), others, args, None, argnums=argnums, jit=jit
                )
