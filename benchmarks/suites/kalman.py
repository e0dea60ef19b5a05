"""Fits a local-level model to the Nile's flow with a Kalman filter, against statsmodels."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.scipy.stats import multivariate_normal
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.structural import UnobservedComponents

from benchmarks.harness import Case, Function, require_agreement
from thunks.linalg import gaussian_logpdf, solve_pd

START = np.log([15099.0, 1469.1])  # the variances of the observations and of the level
PRIOR = np.zeros(1), np.array([[1e7]])


def log_likelihood(
    theta: Any, ys: Any, logpdf: Function = gaussian_logpdf, solve: Function = solve_pd
) -> Any:
    r, q = jnp.exp(theta)[:, None, None]

    def step(state: Any, y: Any) -> Any:
        x, p = state
        s = p + r
        gain = solve(s, p).T
        return (x + gain @ (y - x), p - gain @ p + q), logpdf(y, x, s)

    return jax.lax.scan(step, PRIOR, ys)[1].sum()


def _plain(theta: Any, ys: Any) -> Any:
    return log_likelihood(theta, ys, multivariate_normal.logpdf, jnp.linalg.solve)


def _scalar(theta: Any, ys: Any) -> Any:
    """Only a model with one state can be written so."""

    def logpdf(y: Any, x: Any, s: Any) -> Any:
        return -0.5 * ((y - x) ** 2 / s[0] + jnp.log(2 * jnp.pi * s[0])).sum()

    return log_likelihood(theta, ys, logpdf, lambda s, p: p / s)


def run(quick: bool) -> Iterator[Case | str]:
    ys = nile.load_pandas().data["volume"].to_numpy()[:, None]
    model = UnobservedComponents(ys, "llevel", loglikelihood_burn=0)
    model.ssm.initialize_known(*PRIOR)
    start = log_likelihood(START, ys)
    require_agreement("thunks and statsmodels", model.loglike(np.exp(START)), start, 1e-9)

    loss = jax.jit(jax.value_and_grad(lambda theta: -log_likelihood(theta, ys)))
    result = scipy.optimize.minimize(loss, np.log([1e3, 1e3]), jac=True, tol=1e-8)
    theirs = model.fit(method="nm", maxiter=1000, xtol=1e-8, disp=False).params
    error = require_agreement("The two fits", theirs, np.exp(result.x), 1e-4)
    yield (
        f"The log likelihood at the textbook variances is {start:.6f}. The fitted variances, "
        f"{np.exp(result.x).round(1)}, match statsmodels to {error:.0e}."
    )
    baselines = {"matrices": jax.value_and_grad(_plain), "scalars": jax.value_and_grad(_scalar)}
    yield Case("Nile likelihood", jax.value_and_grad(log_likelihood), baselines, [START, ys], 0.95)
