"""gaussian_logpdf against plain JAX and against its floor, LAPACK's potrf and potri.

The aim is 0.85 of the floor's speed.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from benchmarks.cases import gradient_case, normal, positive_definite, symmetric
from benchmarks.harness import Case
from benchmarks.suites.linalg import potrf_potri
from thunks.linalg import gaussian_logpdf


def by_cholesky(x: Any, mean: Any, cov: Any) -> Any:
    l = jnp.linalg.cholesky(cov)
    z = solve_triangular(l, (x - mean).T, lower=True)
    return -0.5 * ((z * z).sum(0) + len(cov) * jnp.log(2 * jnp.pi)) - jnp.log(l.diagonal()).sum()


def by_lu(x: Any, mean: Any, cov: Any) -> Any:
    """Slower for the value alone, but `slogdet` has a far cheaper gradient than `cholesky`."""
    cov, r = symmetric(cov), (x - mean).T
    distance = (r * jnp.linalg.solve(cov, r)).sum(0)
    return -0.5 * (distance + jnp.linalg.slogdet(cov)[1] + len(cov) * jnp.log(2 * jnp.pi))


def in_torch(t: Any, x: Any, mean: Any, cov: Any) -> Any:
    cov, r = symmetric(cov), x - mean
    distance = r @ t.linalg.solve(cov, r)
    return -0.5 * (distance + t.linalg.slogdet(cov)[1] + len(cov) * np.log(2 * np.pi))


SPELLINGS = {"cholesky": by_cholesky, "slogdet": by_lu}


def run(quick: bool) -> Iterator[Case]:
    n = 32 if quick else 2048
    args = [normal(n), normal(n, seed=1), cov := positive_definite(n)]
    case = gradient_case(
        f"gaussian_logpdf, n = {n}", gaussian_logpdf, SPELLINGS, args, 2, torch=in_torch
    )
    columns = np.asfortranarray(cov)
    case.floors["potrf + potri"] = lambda: potrf_potri(columns)
    yield case

    n, count = (8, 5) if quick else (200, 1000)
    args = [normal(count, n), normal(n), positive_definite(n)]
    name = f"gaussian_logpdf, n = {n}, {count} vectors"
    yield gradient_case(name, gaussian_logpdf, SPELLINGS, args, 1.0)
    yield gradient_case(
        f"{name}, vmap", jax.vmap(gaussian_logpdf, (0, None, None)), SPELLINGS, args, 1.2
    )
