"""What laziness saves in gemm: eagerly, and under jit for one argument and for all."""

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


def _fwd(*args: Any) -> Any:
    values = [x.value for x in args]
    return plain(*values), (values, [() if x.perturbed else None for x in args])


def _only_perturbed(saved: Any, dy: Any) -> Any:
    (alpha, a, b, beta, c), flags = saved
    for_alpha, for_a, for_b, for_beta, for_c = (flag is not None for flag in flags)
    dy_bt = dy @ b.T if for_alpha or for_a else None
    return (
        jnp.vdot(dy_bt, a) if for_alpha else None,
        alpha * dy_bt if for_a else None,
        alpha * (a.T @ dy) if for_b else None,
        jnp.vdot(dy, c) if for_beta else None,
        beta * dy if for_c else None,
    )


by_hand = jax.custom_vjp(plain)
by_hand.defvjp(_fwd, _only_perturbed, symbolic_zeros=True)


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
    baselines = {"autodiff": plain, "eager rule": eager_rule, "perturbed": by_hand}
    yield gradient_case(
        f"gemm, n = {n}, eager, for a", blas.gemm, baselines, args, 0.97, argnums=[1], jit=False
    )
    for subset in [0], [1], range(5):
        name = f"gemm, n = {n}, for " + " ".join(NAMES[i] for i in subset)
        yield gradient_case(name, blas.gemm, {"plain": plain}, args, argnums=subset)
