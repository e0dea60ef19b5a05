"""Fits the smoothness of a cubic spline through the Mauna Loa CO₂ record, against SciPy.

The data are Keeling and Whorf's weekly measurements (Scripps Institution of Oceanography), as
shipped with statsmodels. The spline g minimizes |y - g|² + λ ∫ g''². In Reinsch's form, Qᵀ takes
second differences and R is tridiagonal, and with the pentadiagonal M = R + λ Qᵀ Q,

    g = y - λ Q M⁻¹ Qᵀ y.

If g is integrated Brownian motion, Qᵀ y is normal with a covariance proportional to M. That gives
the marginal likelihood of λ.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse
from scipy.interpolate import make_smoothing_spline
from statsmodels.datasets import co2

from benchmarks.harness import Case, require_agreement
from benchmarks.suites.banded import by_scalars
from thunks.linalg import BandedCholesky


class Bands(NamedTuple):
    r: Any  # lower bands
    qq: Any
    z: Any  # Qᵀ y


def _differences(t: np.ndarray) -> Any:
    """Qᵀ."""
    h, n = np.diff(t), len(t)
    weights = [1 / h[:-1], -1 / h[:-1] - 1 / h[1:], 1 / h[1:]]
    return scipy.sparse.diags_array(weights, offsets=[0, 1, 2], shape=(n - 2, n))


def _bands(t: np.ndarray, y: np.ndarray) -> Bands:
    h, qt = np.diff(t), _differences(t)
    r = np.stack([(h[:-1] + h[1:]) / 3, np.pad(h[1:-1] / 6, (0, 1)), 0 * h[1:]])
    qq = np.stack([np.pad((qt @ qt.T).diagonal(d), (0, d)) for d in range(3)])
    return Bands(r, qq, qt @ y)


def _deviance(logdet: Any, form: Any, n: int) -> Any:
    """-2 log likelihood, with the variance of the noise at its best."""
    return logdet + n * (jnp.log(2 * np.pi * form / n) + 1)


def deviance(log_lambda: Any, bands: Bands) -> Any:
    m = BandedCholesky(bands.r + jnp.exp(log_lambda) * bands.qq, lower=True)
    return _deviance(m.logdet(), m.quad(bands.z), len(bands.z))


def _by_scan(log_lambda: Any, bands: Bands) -> Any:
    logdet, x = by_scalars(bands.r + jnp.exp(log_lambda) * bands.qq, bands.z)
    return _deviance(logdet, bands.z @ x, len(x))


def _in_scipy(log_lambda: float, bands: Bands) -> float:
    l = scipy.linalg.cholesky_banded(bands.r + np.exp(log_lambda) * bands.qq, lower=True)
    form = bands.z @ scipy.linalg.cho_solve_banded((l, True), bands.z)
    return float(_deviance(2 * np.log(l[0]).sum(), form, len(bands.z)))


def run(quick: bool) -> Iterator[Case | str]:
    series = co2.load_pandas().data["co2"].dropna()
    t, y = (series.index - series.index[0]).days.to_numpy() / 7, series.to_numpy()
    bands = _bands(t, y)

    step, curvature = jax.jit(jax.value_and_grad(deviance)), jax.jit(jax.hessian(deviance))
    best = scipy.optimize.brentq(lambda x: step(x, bands)[1], -5, 10, xtol=1e-12)
    theirs = scipy.optimize.minimize_scalar(_in_scipy, (0, 5), args=(bands,))
    require_agreement("The least deviances", theirs.fun, step(best, bands)[0], 1e-10)
    require_agreement("The two fits of λ", np.exp(theirs.x), smoothness := np.exp(best), 1e-4)

    m = BandedCholesky(bands.r + smoothness * bands.qq, lower=True)
    g = y - smoothness * (_differences(t).T @ np.asarray(m.solve(bands.z)))
    expected = make_smoothing_spline(t, y, lam=smoothness)(t)
    error = require_agreement("The two splines", expected, g, 1e-10)
    freedom = 2 + (m.inverse_band() * (bands.r * np.array([[1], [2], [2]]))).sum()
    yield (
        f"{len(t)} points. The marginal likelihood is largest at λ = {smoothness:.3f} weeks³, "
        f"with a standard error of {np.sqrt(2 / curvature(best, bands)):.0%}. That spline has "
        f"{freedom:.1f} degrees of freedom, and matches SciPy's to {error:.0e}."
    )
    plain = {"scan": jax.value_and_grad(_by_scan)}
    yield Case("Spline likelihood", jax.value_and_grad(deviance), plain, [best + 1, bands], 0.95)
