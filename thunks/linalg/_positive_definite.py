"""Solves, inverses and determinants of a positive definite matrix A = L Lᴴ.

The rules are those of `_solve.py`, for a Hermitian Ȧ.
"""

from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.cholesky import CholeskyFactors, inverse_pullback
from thunks._ops.computed import computed
from thunks._ops.op import Pullback, op
from thunks.linalg._common import hermitian_part, solve_for, square
from thunks.linalg._solve import solution


def factorize(a: Array) -> CholeskyFactors:
    return CholeskyFactors.of(lax.stop_gradient(a))


# Z = A⁻¹ has Ż = -Z Ȧ Z, so dA = -Zᵀ H Zᵀ with H the Hermitian part of dZ.
@computed
def inverse(z: Array, a: Array) -> Pullback:
    return lambda dz: (inverse_pullback(z, dz),)


# ẏ = tr(A⁻¹ Ȧ), so dA = dy A⁻ᵀ: one symmetric inverse, in place of the Cholesky pullback.
@computed
def log_determinant(
    y: Array, a: Array, *, factors: CholeskyFactors, z: Array | None = None
) -> Pullback:
    """`z` is A⁻¹, if the caller has it. Otherwise only the pullback pays for it."""

    def pullback(dy: Array) -> tuple[Array]:
        a_inverse = inverse(factors.inverse() if z is None else z, a)
        return (dy.astype(a.dtype)[..., None, None] * a_inverse.conj(),)

    return pullback


@op
def solve_pd(a: ArrayLike, b: ArrayLike) -> Array:
    """Solves `a @ x = b` for positive definite `a`.

    Args:
        a: Matrices of shape (..., n, n), read as `(a + a^H) / 2`. One that is not positive
            definite gives NaN.
        b: A vector of shape (n,), or matrices of shape (..., n, k).

    >>> print(thunks.linalg.solve_pd(4 * jnp.eye(2), jnp.array([4.0, 8.0])))
    [1. 2.]
    """

    def solve(a: Array, b: Array) -> Array:
        return solution(hermitian_part(a), b, factors=factorize(a))

    return solve_for("solve_pd", solve, a, "nn", b)


@op
def logdet_pd(a: ArrayLike) -> Array:
    """The logarithm of the determinant of a positive definite matrix.

    Args:
        a: Matrices of shape (..., n, n), read as `(a + a^H) / 2`. One that is not positive
            definite gives NaN.

    >>> print(jax.grad(thunks.linalg.logdet_pd)(jnp.array([[4.0]])))
    [[0.25]]
    """
    matrix = square("logdet_pd", a)
    factors = factorize(matrix)
    return log_determinant(factors.logdet(), matrix, factors=factors)


@op
def inv_pd(a: ArrayLike) -> Array:
    """The inverse of a positive definite matrix.

    Args:
        a: Matrices of shape (..., n, n), read as `(a + a^H) / 2`. One that is not positive
            definite gives NaN.

    >>> print(thunks.linalg.inv_pd(jnp.array([[4.0]])))
    [[0.25]]
    """
    matrix = square("inv_pd", a)
    return inverse(factorize(matrix).inverse(), matrix)
