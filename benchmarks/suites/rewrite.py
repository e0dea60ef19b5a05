"""`with_rules` around unchanged libraries, and around single calls of every size."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import lineax
import numpy as np
import numpyro
import numpyro.distributions as dist
import tinygp
from equinox.internal import while_loop
from flowjax.distributions import MultivariateNormal
from jax import lax
from jax.scipy.stats import multivariate_normal
from numpyro.infer.util import log_density

from benchmarks.cases import gradient_case, in_scan, normal, positive_definite, symmetric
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


def in_lineax(a: Any, b: Any) -> Any:
    operator = lineax.MatrixLinearOperator(symmetric(a), lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, b, lineax.Cholesky()).value


def in_equinox(a: Any, b: Any) -> Any:
    """Eight steps of inverse iteration, in a loop that has a `custom_vjp`."""

    def step(state: Any) -> Any:
        i, x = state
        return i + 1, jnp.linalg.solve(a + jnp.eye(len(a)) / (1 + x @ x), x)

    return while_loop(lambda s: s[0] < 8, step, (0, b), max_steps=8, kind="checkpointed")[1]


# Functions of a positive definite matrix and a vector.
CALLS: dict[str, Function] = {
    "logpdf": lambda a, b: multivariate_normal.logpdf(b, 0 * b, a),
    "cholesky": lambda a, b: jnp.linalg.cholesky(a),
    "cho_solve": lambda a, b: jsl.cho_solve(jsl.cho_factor(symmetric(a)), b),
    "solve_triangular": jsl.solve_triangular,
    "solve": jnp.linalg.solve,
    "lu_solve": lambda a, b: jsl.lu_solve(jsl.lu_factor(a), b),
    "inv": lambda a, b: jnp.linalg.inv(a),
    "slogdet": lambda a, b: jnp.linalg.slogdet(a)[1],
}


def _calls(quick: bool) -> Iterator[Case]:
    """A single call takes too little time to measure, so each row is a loop of them."""
    for n in [3] if quick else [2, 4, 8, 32, 128]:
        count = 2 if quick else 100 if n < 64 else 10
        args = [x[None].repeat(count, 0) for x in (positive_definite(n), normal(n))]
        for name, f in CALLS.items():
            plain = {"unwrapped": in_scan(f)}
            yield gradient_case(f"{name}, n = {n}", in_scan(with_rules(f)), plain, args, 0.97)
            yield _row(f"{name}, n = {n}, with its loop wrapped", in_scan(f), args, 0.97)


def run(quick: bool) -> Iterator[Case]:
    t, ppm = (column[:: 48 if quick else 1] for column in co2.load())
    args = [co2.START.theta, t, ppm - ppm.mean()]
    yield _row("tinygp on the CO₂ record", co2.with_tinygp, args, TARGET, argnums=[0])

    n = 32 if quick else 2048
    args = [normal(n), normal(n, seed=1), positive_definite(n)]
    yield _row(f"multivariate_normal.logpdf, n = {n}", multivariate_normal.logpdf, args, TARGET)

    n = 32 if quick else 1000
    for name, f in ("NumPyro", in_numpyro), ("FlowJAX", in_flowjax):
        yield _row(f"A Gaussian process in {name}, n = {n}", f, regression(n), 2.0, argnums=[0])

    for name, f in ("Lineax's Cholesky solve", in_lineax), ("Equinox's loop", in_equinox):
        for n in [8] if quick else [8, 64, 256, 1024]:
            yield _row(f"{name}, n = {n}", f, [positive_definite(n), normal(n)], 0.97)

    args = [normal(8, 64, 64) / 8, normal(32, 64)]
    yield _row("A network with no linear algebra", _network, args, 0.97)
    yield from _calls(quick)
