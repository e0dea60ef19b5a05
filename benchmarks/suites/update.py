"""cholesky_update, value and gradient, against factorizing again with our own cholesky."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.cases import gradient_case, normal, positive_definite
from benchmarks.harness import Case
from thunks import blas, linalg


def _again(l: Any, x: Any) -> Any:
    return linalg.cholesky(blas.syrk(1, jnp.concatenate([jnp.tril(l), x], -1)))


def run(quick: bool) -> Iterator[Case]:
    n = 8 if quick else 1024
    a = positive_definite(n)
    l = np.linalg.cholesky(a)
    for k, target in (1, 5), (16, None):
        args = [l, normal(n, k)]
        name = f"cholesky_update, n = {n}, k = {k}"
        yield gradient_case(name, linalg.cholesky_update, {"cholesky": _again}, args, target)

    # With the matrix at hand, and only x differentiated, the other side need not multiply out l.
    yield gradient_case(
        f"cholesky_update, n = {n}, k = 1, the matrix known",
        lambda x, l, a: linalg.cholesky_update(l, x),
        {"cholesky": lambda x, l, a: linalg.cholesky(a + x[:, None] * x[None])},
        [normal(n), l, a],
        5,
        argnums=[0],
    )
