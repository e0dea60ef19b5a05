"""The Sylvester equation and both Lyapunov equations.

Each is linear in X, so its derivatives solve the same equation, or the transposed one, for another
right side: A X + X B = Q gives A Ẋ + Ẋ B = Q̇ - Ȧ X - X Ḃ. They reuse the forward pass's factors.
See Kao and Hennequin, "Automatic differentiation of Sylvester, Lyapunov, and algebraic Riccati
equations" (2020).
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul
from thunks._ops.computed import computed_root
from thunks._ops.op import op
from thunks.linalg._common import matrices
from thunks.linalg._sylvester import Solver, solve_equation


def solve_again(_: object, c: Array, *, value: Array, solver: Solver, transpose: bool) -> Array:
    """The `linear_solve` of an equation whose Jacobian `solver` inverts."""
    return jnp.where(jnp.isnan(value), jnp.nan, solver.solve(c, transpose))


@computed_root(solve_again)
def _sylvester(x: Array, a: Array, b: Array, q: Array) -> Array:
    return matmul(a, x) + matmul(x, b) - q


@computed_root(solve_again)
def _continuous(x: Array, a: Array, q: Array) -> Array:
    return matmul(a, x) + matmul(x, adjoint(a)) - q


@computed_root(solve_again)
def _discrete(x: Array, a: Array, q: Array) -> Array:
    return matmul(matmul(a, x), adjoint(a)) - x + q


def _lyapunov(equation: Callable[..., Array], a: Array, q: Array, discrete: bool) -> Array:
    x, solver = solve_equation(*lax.stop_gradient((a, None, -q if discrete else q)), discrete)
    return equation(x, a, q, solver=solver)


@op
def solve_sylvester(a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Array:
    """Solves the Sylvester equation `a @ x + x @ b = q`.

    Args:
        a: Shape (..., m, m).
        b: Shape (..., n, n).
        q: Shape (..., m, n).

    Returns:
        `x`. It is NaN if an eigenvalue of `a` is the negative of one of `b`, to within rounding.

    >>> print(thunks.linalg.solve_sylvester([[1.0]], [[3.0]], [[8.0]]))
    [[2.]]
    """
    left, right, c = matrices("solve_sylvester", a=(a, "mm"), b=(b, "nn"), q=(q, "mn"))
    x, solver = solve_equation(*lax.stop_gradient((left, right, c)), discrete=False)
    return _sylvester(x, left, right, c, solver=solver)


@op
def solve_continuous_lyapunov(a: ArrayLike, q: ArrayLike) -> Array:
    """Solves the continuous Lyapunov equation `a @ x + x @ a^H = q`.

    Warning: the solution is a cost or a covariance only if every eigenvalue of `a` has a negative
    real part. An unstable system also has a finite solution, but it is neither.

    Args:
        a: Shape (..., n, n).
        q: Shape (..., n, n). It need not be Hermitian.

    Returns:
        `x`. It is NaN if `a` has eigenvalues λ and -conj(λ), to within rounding.

    >>> print(thunks.linalg.solve_continuous_lyapunov([[-1.0]], [[-4.0]]))
    [[2.]]
    """
    matrix, c = matrices("solve_continuous_lyapunov", a=(a, "nn"), q=(q, "nn"))
    return _lyapunov(_continuous, matrix, c, discrete=False)


@op
def solve_discrete_lyapunov(a: ArrayLike, q: ArrayLike, method: str | None = None) -> Array:
    """Solves the discrete Lyapunov equation `a @ x @ a^H - x + q = 0`.

    Warning: the solution is a cost or a covariance only if every eigenvalue of `a` lies inside
    the unit circle. An unstable system also has a finite solution, but it is neither.

    Args:
        a: Shape (..., n, n).
        q: Shape (..., n, n). It need not be Hermitian.
        method: SciPy's "direct" and "bilinear" are accepted, and change nothing.

    Returns:
        `x`. It is NaN if `a` has eigenvalues λ and 1 / conj(λ), to within rounding.

    >>> print(thunks.linalg.solve_discrete_lyapunov([[0.5]], [[3.0]]))
    [[4.]]
    """
    if method is not None and str(method).lower() not in ("direct", "bilinear"):
        raise ValueError(
            f"solve_discrete_lyapunov: method is {method!r}. Choose None, 'direct' or 'bilinear'."
        )
    matrix, c = matrices("solve_discrete_lyapunov", a=(a, "nn"), q=(q, "nn"))
    return _lyapunov(_discrete, matrix, c, discrete=True)
