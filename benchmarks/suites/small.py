"""Small matrices: batches of 2²⁰ entries under `with_rules`, and every op in a scan of 100 steps.

A batch's row is the value and gradient of unchanged JAX code, against the same code unwrapped.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

import thunks
from benchmarks.cases import Row, gradient_case, in_scan, normal, positive_definite, symmetric
from benchmarks.harness import Case, Function
from benchmarks.suites import equations, linalg, spectral
from benchmarks.suites.gaussian import SPELLINGS
from thunks.linalg import gaussian_logpdf

ENTRIES = 2**20
SIZES = 3, 6, 10, 16, 23, 32, 45, 64

# The least ratio at some sizes. Between them it is interpolated, and beyond the last it is 0.97.
DENSITY = {6: 6, 16: 4, 32: 3, 64: 2}
FACTORS = {6: 4, 16: 3, 32: 2, 64: 1.5}
SPECTRA = {6: 2.5, 16: 1.3}


class Work(NamedTuple):
    plain: Function
    torch: Function
    operands: str  # a letter for each: positive definite, general, or a vector
    targets: dict[int, float]


def _density_in_torch(t: Any, x: Any, mean: Any, cov: Any) -> Any:
    law = t.distributions.MultivariateNormal(mean, symmetric(cov), validate_args=False)
    return law.log_prob(x)


def _squared_vectors(eigh: Callable[[Any], Any], a: Any) -> Any:
    """Libraries differ in the signs of the vectors."""
    w, v = eigh(a)
    return w, v * v


WORK = {
    "normal density": Work(jax.vmap(multivariate_normal.logpdf), _density_in_torch, "vvp", DENSITY),
    "cholesky": Work(
        jnp.linalg.cholesky, lambda t, a: t.linalg.cholesky(symmetric(a)), "p", FACTORS
    ),
    "solve": Work(jax.vmap(jnp.linalg.solve), lambda t, a, b: t.linalg.solve(a, b), "gv", FACTORS),
    "inv": Work(jnp.linalg.inv, lambda t, a: t.linalg.inv(a), "g", FACTORS),
    "slogdet": Work(
        lambda a: jnp.linalg.slogdet(a)[1], lambda t, a: t.linalg.slogdet(a)[1], "g", FACTORS
    ),
    "eigh": Work(
        lambda a: _squared_vectors(jnp.linalg.eigh, a),
        lambda t, a: _squared_vectors(t.linalg.eigh, symmetric(a)),
        "p",
        SPECTRA,
    ),
    "eigvalsh": Work(
        jnp.linalg.eigvalsh, lambda t, a: t.linalg.eigvalsh(symmetric(a)), "p", SPECTRA
    ),
}


def _operand(kind: str, count: int, n: int, seed: int) -> np.ndarray:
    if kind == "v":
        return normal(count, n, seed=seed)
    x = normal(count, n, n, seed=seed) / np.sqrt(n)
    if kind == "p":
        return x @ x.mT + np.eye(n)
    order = normal(count, n, 1).argsort(1)  # so that each matrix has other pivots
    return np.take_along_axis(x / 4 + np.eye(n), order, 1)


def _target(targets: dict[int, float], n: int) -> float:
    ratio = np.interp(np.log(n), np.log([*targets]), [*targets.values()], right=0.97)
    return round(float(ratio), 2)


@jax.custom_vjp
def _in_order(y: Any) -> Any:
    """Makes the cotangent wait for the value, as a loss's does. On two cores, JAX 0.10 hangs if two
    batches of LAPACK calls run at once."""
    return y


_in_order.defvjp(lambda y: (y, y.ravel()[0]), lambda first, dy: (dy + 0 * first,))


def batch(name: str, n: int, count: int) -> Case:
    work = WORK[name]
    last = _in_order if name in ("solve", "inv") else lambda y: y
    wrapped = thunks.with_rules(work.plain)
    return gradient_case(
        f"{name}, {count:,} of {n} x {n}",
        lambda *xs: last(wrapped(*xs)),
        {"plain": lambda *xs: last(work.plain(*xs))},
        [_operand(kind, count, n, seed) for seed, kind in enumerate(work.operands)],
        _target(work.targets, n),
        torch=work.torch,
    )


def _scans(n: int, quick: bool) -> Iterator[Case]:
    args = [normal(n), normal(n, seed=1), positive_definite(n)]
    rows = {"gaussian_logpdf": Row(gaussian_logpdf, args, SPELLINGS)}
    if not quick:
        rows |= linalg.rows(n) | spectral.rows(n) | equations.rows(n)
    for name, row in rows.items():
        yield gradient_case(
            f"{name}, n = {n}",
            in_scan(row.ours),
            {key: in_scan(f) for key, f in row.plain.items()},
            [x[None].repeat(100, 0) for x in row.args],
        )


def run(quick: bool) -> Iterator[Case]:
    for name in WORK:
        for n in [6] if quick else SIZES:
            yield batch(name, n, 9 if quick else ENTRIES // n**2)
    for n in [1] if quick else [2, 3, 8]:
        yield from _scans(n, quick)
