"""`with_rules` around unchanged libraries, and around programs that it cannot speed up."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import tinygp
from flowjax.distributions import MultivariateNormal
from jax import lax
from jax.scipy.stats import multivariate_normal
from numpyro.infer.util import log_density

from benchmarks.cases import gradient_case, normal, positive_definite
from benchmarks.harness import Case, Function
from benchmarks.suites import co2
from thunks import with_rules

# From 0.12.2, JAX's own LAPACK runs on one core, which leaves more to gain.
TARGET = 3.0 if jax.__version_info__ >= (0, 12, 2) else 2.0


def regression(n: int) -> list[np.ndarray]:
    """Logarithms of the variance, length and noise, then inputs and observations."""
    t = np.linspace(0, 10, n)
    return [np.log([1.0, 0.5, 0.1]), t, np.sin(t) + normal(n) / 3]


def _covariance(variance: Any, length: Any, noise: Any, t: Any) -> Any:
    distance = (t[:, None] - t[None]) / length
    return variance * jnp.exp(-(distance**2) / 2) + noise * jnp.eye(len(t))


def in_tinygp(theta: Any, t: Any, y: Any) -> Any:
    kernel = jnp.exp(theta[0]) * tinygp.kernels.ExpSquared(jnp.exp(theta[1]))
    return tinygp.GaussianProcess(kernel, t, diag=jnp.exp(theta[2])).log_probability(y)


def in_numpyro(theta: Any, t: Any, y: Any) -> Any:
    names = "variance", "length", "noise"

    def model() -> None:
        cov = _covariance(*(numpyro.sample(name, dist.LogNormal(0.0, 3.0)) for name in names), t)
        numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(len(t)), cov), obs=y)

    return log_density(model, (), {}, dict(zip(names, jnp.exp(theta))))[0]


def in_flowjax(theta: Any, t: Any, y: Any) -> Any:
    return MultivariateNormal(jnp.zeros(len(t)), _covariance(*jnp.exp(theta), t)).log_prob(y)


def _network(w: Any, x: Any) -> Any:
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0].sum()


def _row(name: str, f: Function, args: list[Any], target: float, **options: Any) -> Case:
    return gradient_case(
        name, with_rules(f), {"unwrapped": f}, args, target, tolerance=1e-6, **options
    )


def _trace_ratio(f: Function, args: list[Any]) -> float:
    def seconds(g: Function) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.make_jaxpr(jax.grad(lambda *xs: g(*xs).sum()))(*args)
        return time.perf_counter() - start

    return float(np.median([seconds(with_rules(f)) / seconds(f) for _ in range(5)]))


def run(quick: bool) -> Iterator[Case | str]:
    t, ppm = (column[:: 48 if quick else 1] for column in co2.load())
    args = [co2.START.theta, t, ppm - ppm.mean()]
    yield _row("tinygp on the CO₂ record", co2.with_tinygp, args, TARGET, argnums=[0])

    n = 32 if quick else 2048
    args = [normal(n), normal(n, seed=1), positive_definite(n)]
    yield _row(f"multivariate_normal.logpdf, n = {n}", multivariate_normal.logpdf, args, TARGET)

    n = 32 if quick else 1000
    for name, f in ("NumPyro", in_numpyro), ("FlowJAX", in_flowjax):
        yield _row(f"A Gaussian process in {name}, n = {n}", f, regression(n), 2.0, argnums=[0])

    count = 4 if quick else 1000
    small = {
        "logpdf, n = 8": (
            multivariate_normal.logpdf,
            [normal(8), normal(8, seed=1), positive_definite(8)],
        ),
        f"{count} solves, n = 4": (
            jnp.linalg.solve,
            [normal(count, 4, 4) + 5 * np.eye(4), normal(count, 4, 1)],
        ),
        f"{count} Cholesky factors, n = 32": (
            jnp.linalg.cholesky,
            [np.stack([positive_definite(32)] * count)],
        ),
        "A network with no linear algebra": (_network, [normal(8, 64, 64) / 8, normal(32, 64)]),
    }
    for name, (f, args) in small.items():
        yield _row(name, f, args, 0.95)
    if not quick:
        ratios = ", ".join(f"{name}: {_trace_ratio(*case):.2f}" for name, case in small.items())
        yield f"Time to trace the gradient, over that of the unwrapped function: {ratios}."
