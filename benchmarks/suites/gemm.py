"""What laziness saves in gemm: eagerly, and for each subset of its arguments under jit."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.cases import gradient_case, normal
from benchmarks.harness import Case
from thunks import blas

NAMES = "alpha", "a", "b", "beta", "c"


def plain(alpha: Any, a: Any, b: Any, beta: Any, c: Any) -> Any:
    return alpha * (a @ b) + beta * c


def _all_five(args: Any, dy: Any) -> Any:
    alpha, a, b, beta, c = args
    dy_bt = dy @ b.T
    return jnp.vdot(dy_bt, a), alpha * dy_bt, alpha * (a.T @ dy), jnp.vdot(dy, c), beta * dy


eager_rule = jax.custom_vjp(plain)
eager_rule.defvjp(lambda *args: (plain(*args), args), _all_five)


def run(quick: bool) -> Iterator[Case | str]:
    n = 16 if quick else 1024
    alpha, a, b, beta, c = args = [
        1.5,
        normal(n, n),
        normal(n, n, seed=1),
        0.5,
        normal(n, n, seed=2),
    ]
    _, pullback = jax.vjp(lambda a: blas.gemm(alpha, a, b, beta, c), a)
    yield f"Residuals for `a` alone: {[jnp.shape(x) for x in jax.tree.leaves(pullback)]}"
    baselines = {"jax.custom_vjp": eager_rule}
    yield gradient_case(
        f"gemm, n = {n}, eager, for a", blas.gemm, baselines, args, 1.5, argnums=[1], jit=False
    )
    for size in [1, 5] if quick else range(1, 6):
        for subset in itertools.combinations(range(5), size):
            name = f"gemm, n = {n}, for " + " ".join(NAMES[i] for i in subset)
            yield gradient_case(name, blas.gemm, {"plain": plain}, args, argnums=subset)
