"""Fits an autoregression to the sunspot numbers with a square-root filter, against statsmodels.

The data are the yearly numbers from 1700 to 2008, from the National Geophysical Data Center, as
shipped with statsmodels. The filter is plain JAX. It keeps an upper factor u of the covariance.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.scipy.linalg import solve_triangular
from statsmodels.datasets import sunspots
from statsmodels.tsa.statespace.sarimax import SARIMAX

from benchmarks.cases import normal
from benchmarks.harness import Case, require_agreement
from thunks import with_rules


def square_root_filter(model: tuple[Any, ...], start: tuple[Any, Any], ys: Any) -> Any:
    """The log likelihood of y = h x + v with x' = f x + w, given the noises' upper factors."""
    f, h, w, v = model
    p, n = h.shape

    def step(state: tuple[Any, Any], y: Any) -> tuple[tuple[Any, Any], Any]:
        x, u = state
        r = jnp.linalg.qr(jnp.block([[v, jnp.zeros((p, n))], [u @ h.T, u]]), mode="r")
        z = solve_triangular(r[:p, :p], y - h @ x, trans="T")
        density = -(z @ z + p * np.log(2 * np.pi)) / 2 - jnp.log(abs(r.diagonal()[:p])).sum()
        u = jnp.linalg.qr(jnp.concatenate([r[p:, p:] @ f.T, w]), mode="r")
        return (f @ (x + z @ r[:p, p:]), u), density

    return jax.lax.scan(step, start, ys)[1].sum()


def autoregression(theta: Any, ys: Any, spread: float = 0.0) -> Any:
    """`theta` is the coefficients and two variances. With no `spread`, the first state is known."""
    n = len(theta) - 2
    f = jnp.eye(n, k=1).at[:, 0].set(theta[:n])
    v, w = jnp.sqrt(theta[n:])
    model = f, np.eye(1, n), w * np.eye(1, n), v * np.eye(1)
    return square_root_filter(model, (jnp.zeros(n), spread * jnp.eye(n)), ys)


def _start(n: int) -> np.ndarray:
    return np.concatenate([[1.2, -0.5], np.full(n - 2, 0.01), [0.2, 1.0]])


def _both(name: str, f: Any, args: list[Any]) -> Case:
    plain = {"unwrapped": jax.value_and_grad(f)}
    return Case(name, jax.value_and_grad(with_rules(f)), plain, args, 1.5, tolerance=1e-7)


def run(quick: bool) -> Iterator[Case | str]:
    roots = np.sqrt(sunspots.load_pandas().data["SUNACTIVITY"].to_numpy())
    ys, n = (roots - roots.mean())[:, None], 9
    model = SARIMAX(
        ys, order=(n, 0, 0), measurement_error=True, enforce_stationarity=False, tolerance=0
    )
    model.ssm.initialize_known(np.zeros(n), np.zeros((n, n)))
    model.loglikelihood_burn = 0

    ours = jax.jit(jax.value_and_grad(with_rules(lambda theta: autoregression(theta, ys))))
    start = ours(_start(n))
    expected = model.loglike(_start(n)), model.score(_start(n))
    error = require_agreement("thunks and statsmodels", expected, start, 1e-8)
    plain = jax.jit(jax.grad(autoregression))(_start(n), ys)
    fit = scipy.optimize.minimize(
        lambda theta: [-np.asarray(y) for y in ours(theta)],
        _start(n),
        jac=True,
        bounds=[(None, None)] * n + [(1e-3, None)] * 2,
        tol=1e-12,
    )
    require_agreement("The fit's log likelihoods", model.loglike(fit.x), -fit.fun, 1e-9)
    yield (
        f"From a known first state, the log likelihood of {n} lags is {start[0]:.6f}. It and its "
        f"gradient match statsmodels to {error:.0e}, where plain JAX's gradient starts with "
        f"{plain[0]:.6g}. The fit reaches {-fit.fun:.3f}, where statsmodels' gradient is at most "
        f"{abs(model.score(fit.x)).max():.0e}."
    )

    for n in (4,) if quick else (4, 12, 30):  # plain JAX needs a first state of full rank
        yield _both(
            f"Square-root filter, {n} lags", lambda t, ys: autoregression(t, ys, 1), [_start(n), ys]
        )
        p = n // 2
        dense = normal(n, n) / np.sqrt(4 * n), normal(p, n), np.eye(n), np.eye(p)
        args = [dense, (np.zeros(n), np.eye(n)), normal(200, p)]
        yield _both(f"Square-root filter, {n} dense states, {p} outputs", square_root_filter, args)
