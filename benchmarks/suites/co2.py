"""Fits a Gaussian process to the Mauna Loa CO₂ record, and saves co2.png.

The data are Keeling and Whorf's weekly measurements (Scripps Institution of Oceanography), as
shipped with statsmodels. The kernel is that of Rasmussen and Williams (2006), section 5.4.3.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import tinygp
from matplotlib.figure import Figure
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.datasets import co2
from tqdm import tqdm

from benchmarks.harness import Case, Function, require_agreement
from benchmarks.suites.gaussian import SPELLINGS
from thunks.linalg import Cholesky, gaussian_logpdf

FIRST_YEAR = 1958 + 87 / 365  # 29 March
START = (
    66**2 * kernels.RBF(67)
    + 2.4**2 * kernels.RBF(90) * kernels.ExpSineSquared(1.3, 1, periodicity_bounds="fixed")
    + 0.66**2 * kernels.RationalQuadratic(alpha=0.78, length_scale=1.2)
    + 0.18**2 * kernels.RBF(0.134)
    + kernels.WhiteKernel(0.19**2)
)


def load() -> tuple[np.ndarray, np.ndarray]:
    """Years since the first measurement, and parts per million."""
    series = co2.load_pandas().data["co2"].dropna()
    return (series.index - series.index[0]).days.to_numpy() / 365.25, series.to_numpy()


def signal(theta: Any, s: Any, t: Any) -> Any:
    """The kernel without its noise. `theta` holds the logarithms, in scikit-learn's order."""
    (
        trend,
        trend_length,
        season,
        decay,
        shape,
        medium,
        alpha,
        medium_length,
        short,
        short_length,
        _,
    ) = jnp.exp(theta)
    cos_t, sin_t = jnp.cos(jnp.pi * t), jnp.sin(jnp.pi * t)

    def row(s: Any) -> Any:
        squared = (s - t) ** 2
        sine = jnp.sin(jnp.pi * s) * cos_t - jnp.cos(jnp.pi * s) * sin_t  # sin π(s - t)
        return (
            trend * jnp.exp(-squared / (2 * trend_length**2))
            + season * jnp.exp(-squared / (2 * decay**2) - 2 * (sine / shape) ** 2)
            + medium * jnp.exp(-alpha * jnp.log1p(squared / (2 * alpha * medium_length**2)))
            + short * jnp.exp(-squared / (2 * short_length**2))
        )

    # Blocks of rows stay in the cache, which halves the time of a step. 89 divides 2225.
    return jax.lax.map(jax.checkpoint(row), s, batch_size=89)


def covariance(theta: Any, t: Any) -> Any:
    return signal(theta, t, t) + jnp.exp(theta[-1]) * jnp.eye(len(t))


def step(logpdf: Function) -> Function:
    return jax.value_and_grad(lambda theta, t, y: logpdf(y, 0.0, covariance(theta, t)))


def with_tinygp(theta: Any, t: Any, y: Any) -> Any:
    p, k = jnp.exp(theta), tinygp.kernels
    kernel = (
        p[0] * k.ExpSquared(p[1])
        + p[2] * k.ExpSquared(p[3]) * k.ExpSineSquared(scale=1.0, gamma=2 / p[4] ** 2)
        + p[5] * k.RationalQuadratic(p[7], alpha=p[6])
        + p[8] * k.ExpSquared(p[9])
    )
    return tinygp.GaussianProcess(kernel, t, diag=p[10]).log_probability(y)


def with_sklearn(t: Any, y: Any) -> Callable[[], Any]:
    model = GaussianProcessRegressor(START, alpha=0, optimizer=None).fit(t[:, None], y)
    return lambda: model.log_marginal_likelihood(START.theta, eval_gradient=True)


def step_case(name: str, t: Any, y: Any, spellings: dict[str, Function]) -> Case:
    """From 0.12.2 on, plain JAX's LAPACK runs on one core, which raises the target."""
    baselines = {key: step(logpdf) for key, logpdf in spellings.items()}
    target = 3.5 if jax.__version_info__ >= (0, 12, 2) else 2
    return Case(name, step(gaussian_logpdf), baselines, [START.theta, t, y], target, tolerance=1e-6)


def fit(ours: Function, t: Any, y: Any, iterations: int) -> Any:
    def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = ours(theta, t, y)
        return -float(value), -np.asarray(gradient)

    with tqdm(total=iterations, desc="Fitting", unit="step") as bar:

        def advance(intermediate_result: Any) -> None:
            bar.set_postfix_str(f"log likelihood {-intermediate_result.fun:.2f}", refresh=False)
            bar.update()

        bounds = np.stack([START.theta - 6, START.theta + 6], 1)
        options = {"maxiter": iterations}
        return scipy.optimize.minimize(
            loss, START.theta, jac=True, bounds=bounds, callback=advance, options=options
        )


def plot(theta: Any, t: Any, ppm: Any, path: str) -> None:
    grid = np.linspace(0, t[-1] + 15, 1200)

    @jax.jit
    def predict(t: Any, grid: Any) -> Any:
        k, cross = Cholesky(covariance(theta, t)), signal(theta, t, grid).T
        variance = covariance(theta, t[:1])[0, 0] - k.quad(cross)
        return ppm.mean() + cross @ k.solve(ppm - ppm.mean()), 1.96 * jnp.sqrt(variance)

    mean, margin = predict(t, grid)
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(FIRST_YEAR + t, ppm, ".", color="black", markersize=2, label="Measurements")
    axes.plot(FIRST_YEAR + grid, mean, linewidth=0.8, label="Posterior mean")
    axes.fill_between(
        FIRST_YEAR + grid, mean - margin, mean + margin, alpha=0.3, label="95% interval"
    )
    axes.set(xlabel="Year", ylabel="CO₂, ppm", title="Mauna Loa")
    axes.legend()
    figure.savefig(path, dpi=120)


def run(quick: bool) -> Iterator[Case | str]:
    t, ppm = (column[:: 16 if quick else 1] for column in load())
    y = ppm - ppm.mean()
    ours = jax.jit(step(gaussian_logpdf))

    start = ours(START.theta, t, y)
    error = require_agreement("thunks and scikit-learn", with_sklearn(t, y)(), start, 1e-7)
    yield (
        f"{len(t)} points. The starting log likelihood is {start[0]:.6f}; it and its gradient "
        f"match scikit-learn to {error:.0e}."
    )

    result = fit(ours, t, y, 3 if quick else 12)
    plot(result.x, t, ppm, "co2.png")
    yield f"After {result.nit} L-BFGS steps it is {-result.fun:.2f}. The fit is plotted in co2.png."

    # Only the fastest spelling, to keep this short. The suite `gp` times other libraries.
    yield step_case("One CO₂ step", t, y, {"custom_vjp": SPELLINGS["custom_vjp"]})
