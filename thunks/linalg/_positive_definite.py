"""Solves, inverses and determinants of a positive definite matrix A = L Lᴴ."""

import functools
from collections.abc import Callable

from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.cholesky import CholeskyFactors, inverse_pullback
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import hermitian_part, solve_for, square
from thunks.linalg._factorization import solver


def factorize(a: Array) -> CholeskyFactors:
    return CholeskyFactors.of(lax.stop_gradient(a))


@functools.cache
def inverse(name: str) -> Callable[..., Array]:
    """The inverse `z`, as a function of `a`."""

    @custom_vjp(name=name)
    def f(a: Array, *, z: Array) -> Array:
        return z

    # Ż = -Z Ȧ Z, so dA = -Zᵀ H Zᵀ with H the Hermitian part of dZ.
    @f.defrule
    def rule(a: Array, *, z: Array) -> tuple[Array, Pullback]:
        z = f(a, z=z)
        return z, lambda dz: (inverse_pullback(z, dz),)

    return f


@functools.cache
def log_determinant(name: str) -> Callable[..., Array]:
    @custom_vjp(name=name)
    def f(a: Array, *, factors: CholeskyFactors, z: Array | None) -> Array:
        return factors.logdet()

    # ẏ = tr(A⁻¹ Ȧ), so dA = dy A⁻ᵀ: one symmetric inverse, in place of the Cholesky pullback.
    @f.defrule
    def rule(a: Array, *, factors: CholeskyFactors, z: Array | None) -> tuple[Array, Pullback]:
        def pullback(dy: Array) -> tuple[Array]:
            a_inverse = inverse(name)(a, z=factors.inverse() if z is None else z)
            return (dy.astype(a.dtype)[..., None, None] * a_inverse.conj(),)

        return f(a, factors=factors, z=z), pullback

    return f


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
        return solver("solve_pd")(hermitian_part(a), b, factors=factorize(a), transposed=False)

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
    return log_determinant("logdet_pd")(matrix, factors=factorize(matrix), z=None)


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
    return inverse("inv_pd")(matrix, z=factorize(matrix).inverse())
