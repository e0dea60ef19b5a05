"""gaussian_logpdf against plain JAX, a hand-written jax.custom_vjp, and LAPACK's calls alone."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from benchmarks.cases import gradient_case, normal, positive_definite, symmetric
from benchmarks.floors import with_floor
from benchmarks.harness import Case
from thunks.linalg import gaussian_logpdf


def _whitened(r: Array, cov: Array) -> tuple[Array, tuple[Array, Array]]:
    """The log density of the residuals `r`, with the factor L and L⁻¹ rᵀ."""
    l = jnp.linalg.cholesky(cov)
    z = solve_triangular(l, r.T, lower=True)
    distance, half_logdet = (z * z).sum(0), jnp.log(l.diagonal()).sum()
    return -0.5 * (distance + len(cov) * jnp.log(2 * jnp.pi)) - half_logdet, (l, z)


def by_cholesky(x: Any, mean: Any, cov: Any) -> Any:
    return _whitened(x - mean, cov)[0]


def _pullback(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """With α = K⁻¹ r, the gradients are -α and (α αᵀ - K⁻¹) / 2: Rasmussen and Williams, (5.9)."""
    l, z = saved
    alpha = solve_triangular(l, z, lower=True, trans="T").T
    weighted, inverse = dy[..., None] * alpha, cho_solve((l, True), jnp.eye(len(l), dtype=l.dtype))
    outer = jnp.atleast_2d(weighted).T @ jnp.atleast_2d(alpha)
    return -weighted, (outer - dy.sum() * inverse) / 2


_with_rule = jax.custom_vjp(lambda r, cov: _whitened(r, cov)[0])
_with_rule.defvjp(_whitened, _pullback)


def by_hand(x: Any, mean: Any, cov: Any) -> Any:
    """What an expert writes: one factorization, and no derivative of it."""
    return _with_rule(x - mean, cov)


def by_lu(x: Any, mean: Any, cov: Any) -> Any:
    """Slower for the value alone, but `slogdet` has a far cheaper gradient than `cholesky`."""
    cov, r = symmetric(cov), (x - mean).T
    distance = (r * jnp.linalg.solve(cov, r)).sum(0)
    return -0.5 * (distance + jnp.linalg.slogdet(cov)[1] + len(cov) * jnp.log(2 * jnp.pi))


def in_torch(t: Any, x: Any, mean: Any, cov: Any) -> Any:
    cov, r = symmetric(cov), x - mean
    distance = r @ t.linalg.solve(cov, r)
    return -0.5 * (distance + t.linalg.slogdet(cov)[1] + len(cov) * np.log(2 * np.pi))


SPELLINGS = {"cholesky": by_cholesky, "slogdet": by_lu, "custom_vjp": by_hand}


def run(quick: bool) -> Iterator[Case]:
    n = 32 if quick else 2048
    args = [normal(n), normal(n, seed=1), cov := positive_definite(n)]
    case = gradient_case(
        f"gaussian_logpdf, n = {n}", gaussian_logpdf, SPELLINGS, args, 2, torch=in_torch
    )
    yield with_floor(case, "gaussian_logpdf", cov)

    n, count = (8, 5) if quick else (200, 1000)
    args = [normal(count, n), normal(n), positive_definite(n)]
    name = f"gaussian_logpdf, n = {n}, {count} vectors"
    yield gradient_case(name, gaussian_logpdf, SPELLINGS, args, 1.0)
    yield gradient_case(
        f"{name}, vmap", jax.vmap(gaussian_logpdf, (0, None, None)), SPELLINGS, args, 1.2
    )
