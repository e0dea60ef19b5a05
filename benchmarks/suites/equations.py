"""General matrix functions and equations. Plain JAX differentiates most only through iterations.

A row's floor is SciPy's time for the value alone. The aim for value and gradient is twice that, or
three times for a Riccati equation.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import scipy.linalg
from jax import lax

from benchmarks.cases import Row, normal, symmetric
from benchmarks.harness import Case, Function
from thunks import linalg

# Each iteration takes the fewest steps that these inputs need, and never checks its result.


def denman_beavers(a: Any, steps: int = 3) -> Any:
    y, z = (a + jnp.eye(len(a))) / 2, (jnp.linalg.inv(a) + jnp.eye(len(a))) / 2
    for _ in range(steps):
        y, z = (y + jnp.linalg.inv(z)) / 2, (z + jnp.linalg.inv(y)) / 2
    return y


def sign_iteration(a: Any, b: Any | None, q: Any, steps: int = 4) -> Any:
    """For eigenvalues in the right half-plane. A `b` of None is the transpose of `a`."""
    for _ in range(steps):
        left = jnp.linalg.inv(a)
        right = left.T if b is None else jnp.linalg.inv(b)
        a, b, q = (a + left) / 2, None if b is None else (b + right) / 2, (q + left @ q @ right) / 2
    return q / 2


def doubling(a: Any, q: Any, steps: int = 5) -> Any:
    """For eigenvalues inside the unit circle."""
    for _ in range(steps):
        a, q = a @ a, q + a @ q @ a.T
    return q


def riccati_doubling(a: Any, g: Any, q: Any, steps: int) -> Any:
    """The doubling algorithm for the discrete equation, with G = B R⁻¹ Bᵀ."""

    def double(state: Any, _: None) -> Any:
        a, g, q = state
        w = jnp.linalg.inv(jnp.eye(len(a)) + g @ q)
        return (a @ w @ a, g + a @ w @ g @ a.T, q + a.T @ q @ w @ a), None

    return lax.scan(double, (a, g, symmetric(q)), length=steps)[0][2]


def discrete_are(a: Any, b: Any, q: Any, r: Any, steps: int = 5) -> Any:
    return riccati_doubling(a, b @ jnp.linalg.solve(symmetric(r), b.T), q, steps)


def continuous_are(a: Any, b: Any, q: Any, r: Any, shift: float = 2) -> Any:
    """A Cayley transform makes it discrete."""
    eye, g, q = jnp.eye(len(a)), b @ jnp.linalg.solve(symmetric(r), b.T), symmetric(q)
    z = jnp.linalg.inv(a - shift * eye)
    w = 2 * shift * jnp.linalg.inv((a - shift * eye).T + q @ z @ g)
    return riccati_doubling(eye + w.T, z @ g @ w, w @ q @ z, 5)


def by_eig(f: Function, a: Any) -> Any:
    """Only for a matrix that is far from defective."""
    w, v = lax.linalg.eig(a, compute_left_eigenvectors=False, enable_eigvec_derivs=True)
    return jnp.linalg.solve(v.T, (v * f(w)[None]).T).T.real


def kronecker(a: Any, b: Any, q: Any) -> Any:
    eye = jnp.eye(len(a))
    return jnp.linalg.solve(jnp.kron(a, eye) + jnp.kron(eye, b.T), q.ravel()).reshape(q.shape)


def discrete_kronecker(a: Any, q: Any) -> Any:
    return jnp.linalg.solve(jnp.eye(q.size) - jnp.kron(a, a), q.ravel()).reshape(q.shape)


def exponential(n: int, radius: float) -> Row:
    a = normal(n, n) * radius / np.sqrt(n)
    return Row(linalg.expm, [a], {"plain": jsl.expm}, lambda t, a: t.linalg.matrix_exp(a))


def rows(n: int) -> dict[str, Row]:
    a, b = (normal(n, n, seed=i) for i in (0, 1))
    a, b = (np.eye(n) + x / (4 * np.linalg.norm(x, 2)) for x in (a, b))
    q = normal(n, n, seed=2)

    def direct(f: Any) -> dict[str, Any]:
        return {"kron": f} if n <= 16 else {}

    return {
        "expm": exponential(n, 1),
        "logm": Row(linalg.logm, [a], {"eig": partial(by_eig, jnp.log)}),
        "eigvals": Row(
            lambda a: abs(linalg.eigvals(a)).sum(),
            [a],
            {"plain": lambda a: abs(jnp.linalg.eigvals(a)).sum()},
        ),
        "sqrtm": Row(linalg.sqrtm, [a], {"Denman-Beavers": denman_beavers}),
        "solve_sylvester": Row(
            linalg.solve_sylvester, [a, b, q], {"sign": sign_iteration} | direct(kronecker)
        ),
        "solve_continuous_lyapunov": Row(
            linalg.solve_continuous_lyapunov,
            [a, q],
            {"sign": lambda a, q: sign_iteration(a, None, q)}
            | direct(lambda a, q: kronecker(a, a.T, q)),
        ),
        "solve_discrete_lyapunov": Row(
            linalg.solve_discrete_lyapunov,
            [a / 2, q],
            {"doubling": doubling} | direct(discrete_kronecker),
        ),
    }


def stiff(n: int) -> dict[str, Row]:
    """Eigenvalues from 0.001 to 1000, or from 0 to 0.99999, and not normal."""

    def with_eigenvalues(w: np.ndarray, seed: int) -> np.ndarray:
        v = np.eye(n) + normal(n, n, seed=seed) / np.sqrt(16 * n)
        return v * w @ np.linalg.inv(v)

    a, b = (with_eigenvalues(np.logspace(-3, 3, n), seed) for seed in (0, 1))
    slow, q = with_eigenvalues(1 - np.logspace(-5, 0, n), 0), normal(n, n, seed=2)
    sign = partial(sign_iteration, steps=14)
    return {
        "sqrtm": Row(linalg.sqrtm, [a], {"Denman-Beavers": partial(denman_beavers, steps=9)}),
        "solve_sylvester": Row(linalg.solve_sylvester, [a, b, q], {"sign": sign}),
        "solve_continuous_lyapunov": Row(
            linalg.solve_continuous_lyapunov, [a, q], {"sign": lambda a, q: sign(a, None, q)}
        ),
        "solve_discrete_lyapunov": Row(
            linalg.solve_discrete_lyapunov, [slow, q], {"doubling": partial(doubling, steps=20)}
        ),
    }


def riccati(n: int) -> dict[str, Row]:
    m = max(1, n // 2)
    args = [1.1 * normal(n, n) / np.sqrt(n), normal(n, m) / np.sqrt(m), np.eye(n), np.eye(m)]
    return {
        "solve_continuous_are": Row(
            linalg.solve_continuous_are, args, {"doubling": continuous_are}
        ),
        "solve_discrete_are": Row(linalg.solve_discrete_are, args, {"doubling": discrete_are}),
    }


def _beside_scipy(rows: dict[str, Row], detail: str, times: int) -> Iterator[Case]:
    for name, row in rows.items():
        case = row.case(f"{name}, {detail}")
        case.floors["SciPy's value"] = partial(getattr(scipy.linalg, name), *row.args)
        case.target, case.floor_target = None, 1 / times
        yield case


def run(quick: bool) -> Iterator[Case]:
    for n in [9] if quick else [48, 512]:
        yield from (row.case(f"{name}, n = {n}") for name, row in rows(n).items())
    if not quick:
        yield exponential(512, 10).case("expm, n = 512, spectral radius 10")
    n = 9 if quick else 512
    yield from _beside_scipy(stiff(n), f"stiff, n = {n}", 2)
    for n in [4] if quick else [12, 100]:
        yield from _beside_scipy(riccati(n), f"n = {n}", 3)
