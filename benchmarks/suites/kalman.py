"""Kalman filters: dynamax's and cuthbert's under `with_rules`, and a fit to the Nile's flow.

A row is the likelihood with its gradient in all of the model's matrices. A model has half as many
observations as states, and at least two. The fit is checked against statsmodels.
"""

import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.scipy.stats import multivariate_normal
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.structural import UnobservedComponents

from benchmarks.cases import normal, positive_definite, symmetric
from benchmarks.harness import Case, Function, require_agreement
from thunks import with_rules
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


def model(n: int, steps: int, seed: int = 0) -> list[Any]:
    """The matrices of the dynamics and of the observations, each with its noise. Then the data."""
    m = max(2, n // 2)
    f, h = 0.9 * np.linalg.qr(normal(n, n, seed=seed))[0], normal(m, n, seed=seed) / np.sqrt(n)
    return [(f, positive_definite(n), h, positive_definite(m)), normal(steps, m, seed=seed)]


def in_dynamax(matrices: Any, ys: Any) -> Any:
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    n = len(matrices[0])
    return lgssm_filter(make_lgssm_params(jnp.zeros(n), jnp.eye(n), *matrices), ys).marginal_loglik


def in_cuthbert(matrices: Any, ys: Any) -> Any:
    import cuthbert
    from cuthbert.gaussian.kalman import build_filter

    f, q, h, r = matrices
    (m, n), root_q, root_r = h.shape, jnp.linalg.cholesky(q), jnp.linalg.cholesky(r)
    steps = build_filter(
        jnp.zeros(n),
        jnp.eye(n),
        lambda y: (f, jnp.zeros(n), root_q),
        lambda y: (h, jnp.zeros(m), root_r, y),
    )
    return cuthbert.filter(steps, ys, steps.init_prepare()).log_normalizing_constant[-1]


def by_hand(matrices: Any, ys: Any) -> Any:
    """As in a textbook, with a general solve for the gain."""
    f, q, h, r = matrices

    def step(state: Any, y: Any) -> Any:
        x, p = state
        s = h @ p @ h.T + r
        gain = jnp.linalg.solve(s, h @ p).T
        state = f @ (x + gain @ (y - h @ x)), f @ (p - gain @ s @ gain.T) @ f.T + q
        return state, multivariate_normal.logpdf(y, h @ x, s)

    return jax.lax.scan(step, (jnp.zeros(len(f)), jnp.eye(len(f))), ys)[1].sum()


def _row(name: str, ours: Function, plain: Function, args: list[Any], target: float) -> Case:
    """The covariances are made symmetric, since JAX 0.10 is wrong in the other directions."""

    def gradient(f: Function) -> Function:
        def of_symmetric(matrices: Any, ys: Any) -> Any:
            a, q, h, r = matrices
            return f((a, symmetric(q), h, symmetric(r)), ys).sum()

        return jax.value_and_grad(of_symmetric)

    return Case(name, gradient(ours), {"unwrapped": gradient(plain)}, args, target)


def _filters(quick: bool) -> Iterator[Case | str]:
    steps = 5 if quick else 1000
    filters = {"dynamax": in_dynamax, "cuthbert": in_cuthbert, "By hand": by_hand}
    for name in "dynamax", "cuthbert":
        if not importlib.util.find_spec(name):
            del filters[name]
            yield f"For the rows through {name}, install it with: pip install {name}"
    for name, f in filters.items():
        for n in [4] if quick else [4, 8, 16, 30]:
            target = 2.0 if n == 4 else 1.5
            yield _row(f"{name}, {n} states", with_rules(f), f, model(n, steps), target)

    if "dynamax" not in filters:
        return
    # JAX would keep 3 GB for the backward pass at 16 states, and 12 GB at 30.
    count, wrapped = 5 if quick else 256, with_rules(in_dynamax)
    for n, length in [(4, steps)] if quick else [(4, 1000), (8, 1000), (16, 100), (30, 30)]:
        if n == 30 and jax.__version_info__ < (0, 12):
            continue  # on two cores, JAX 0.10 hangs if two such batches of LAPACK calls run at once
        models = [model(n, length, seed) for seed in range(count)]
        matrices, ys = jax.tree.map(lambda *xs: np.stack(xs), *models)
        name, each = f"{count} filters, {n} states, {length} steps", jax.vmap(in_dynamax)
        yield _row(name, jax.vmap(wrapped), each, [matrices, ys], 3.0)
        yield _row(f"{name}, wrapped outside vmap", with_rules(each), each, [matrices, ys], 3.0)
        ours, plain = (jax.vmap(f, (None, 0)) for f in (wrapped, in_dynamax))
        yield _row(f"{name}, one model", ours, plain, [models[0][0], ys], 0.97)


def run(quick: bool) -> Iterator[Case | str]:
    yield from _nile()
    yield from _filters(quick)


def _nile() -> Iterator[Case | str]:
    ys = nile.load_pandas().data["volume"].to_numpy()[:, None]
    level = UnobservedComponents(ys, "llevel", loglikelihood_burn=0)
    level.ssm.initialize_known(*PRIOR)
    start = log_likelihood(START, ys)
    require_agreement("thunks and statsmodels", level.loglike(np.exp(START)), start, 1e-9)

    loss = jax.jit(jax.value_and_grad(lambda theta: -log_likelihood(theta, ys)))
    result = scipy.optimize.minimize(loss, np.log([1e3, 1e3]), jac=True, tol=1e-8)
    theirs = level.fit(method="nm", maxiter=1000, xtol=1e-8, disp=False).params
    error = require_agreement("The two fits", theirs, np.exp(result.x), 1e-4)
    yield (
        f"The log likelihood at the textbook variances is {start:.6f}. The fitted variances, "
        f"{np.exp(result.x).round(1)}, match statsmodels to {error:.0e}."
    )
    baselines = {"matrices": jax.value_and_grad(_plain), "scalars": jax.value_and_grad(_scalar)}
    yield Case("Nile likelihood", jax.value_and_grad(log_likelihood), baselines, [START, ys], 0.95)
