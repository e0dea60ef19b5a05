"""Gaussian processes: three uses of one Cholesky factor, and a CO₂ step against other libraries."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from benchmarks.cases import gradient_case, normal, symmetric
from benchmarks.harness import Case
from benchmarks.suites import co2
from benchmarks.suites.gaussian import SPELLINGS
from thunks.linalg import Cholesky


def from_one_object(cov: Any, cross: Any, y: Any) -> Any:
    """The likelihood, the predictions' means and variances, and the leave-one-out error.

    The last is equation 5.12 of Rasmussen and Williams (2006).
    """
    k = Cholesky(cov)
    alpha = k.solve(y)
    error = jnp.mean((alpha / k.inverse().diagonal()) ** 2)
    return k.gaussian_logpdf(y, 0.0), cross @ alpha, 1 - k.quad(cross), error


def _results(cross: Any, y: Any, alpha: Any, logdet: Any, explained: Any, diagonal: Any) -> Any:
    likelihood = -0.5 * (y @ alpha + logdet + len(y) * jnp.log(2 * jnp.pi))
    return likelihood, cross @ alpha, 1 - explained, jnp.mean((alpha / diagonal) ** 2)


def by_cholesky(cov: Any, cross: Any, y: Any) -> Any:
    l = jnp.linalg.cholesky(cov)
    w = solve_triangular(l, jnp.eye(len(y)), lower=True)
    logdet, explained = 2 * jnp.log(l.diagonal()).sum(), ((cross @ w.T) ** 2).sum(1)
    return _results(cross, y, (w @ y) @ w, logdet, explained, (w * w).sum(0))


def by_inverse(cov: Any, cross: Any, y: Any) -> Any:
    cov = symmetric(cov)
    z, logdet = jnp.linalg.inv(cov), jnp.linalg.slogdet(cov)[1]
    return _results(cross, y, z @ y, logdet, (cross @ z * cross).sum(1), z.diagonal())


def run(quick: bool) -> Iterator[Case]:
    n, count = (16, 5) if quick else (1024, 256)
    x, new = normal(n, 3), normal(count, 3)

    def kernel(s: np.ndarray) -> np.ndarray:
        return np.exp(-((s[:, None] - x) ** 2).sum(-1) / 2)

    yield gradient_case(
        f"Likelihood, {count} predictions and leave-one-out error, n = {n}",
        from_one_object,
        {"cholesky": by_cholesky, "inverse": by_inverse},
        [kernel(x) + 0.1 * np.eye(n), kernel(new), normal(n)],
        2,
    )

    t, ppm = (column[:: 32 if quick else 2] for column in co2.load())
    y = ppm - ppm.mean()
    name = f"One CO₂ step on every other week, n = {len(t)}"
    case = co2.step_case(name, t, y, {"custom_vjp": SPELLINGS["custom_vjp"]})
    tiny = jax.jit(jax.value_and_grad(co2.with_tinygp))
    case.peers["tinygp"] = lambda: jax.block_until_ready(tiny(co2.START.theta, t, y))
    case.peers["scikit-learn"] = co2.with_sklearn(t, y)
    yield case
