"""Solves, inverses and log-determinants of a general matrix, from its LU factors.

Each op factorizes a constant copy of its matrix, computes its value from the factors, and then
gives that value a rule. A rule multiplies and solves only with functions that have rules of their
own, so it holds at every order, and nothing is factorized twice.

Ẋ is a change in X, and dX is its cotangent. The formulas are in Giles, "An extended collection of
matrix derivative results for forward and reverse mode algorithmic differentiation" (2008).
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.cholesky import CholeskyFactors
from thunks._kernels.lu import LUFactors, inverse_pullback
from thunks._kernels.products import matmul
from thunks._ops.computed import computed
from thunks._ops.op import Pullback, op
from thunks._rules import implicit
from thunks.linalg._common import linear_solve, solve_for, square

Factors = LUFactors | CholeskyFactors


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def factorize(a: Array) -> LUFactors:
    return LUFactors.of(lax.stop_gradient(a))


def _solve(a: Array, b: Array, *, factors: Factors, transposed: bool = False) -> Array:
    """A⁻¹ B, from the factors of A, or from those of Aᵀ if `transposed`."""
    return linear_solve(matmul, partial(substitute, transposed=transposed), a, b, factors)


def residual(x: Array, a: Array, b: Array) -> Array:
    return matmul(a, x) - b


def substitute(
    _: object, b: Array, *, factors: Factors, transpose: bool, transposed: bool = False
) -> Array:
    """The residual's Jacobian is A itself, so the same factors solve with it and its transpose."""
    return factors.solve(b, transpose=transpose != transposed)


# A X = B, so A Ẋ = Ḃ - Ȧ X. From the equation, `implicit` finds dB = A⁻ᵀ dX and dA = -dB Xᵀ.
solution = implicit(_solve, residual, linear_solve=substitute, check=False)


# Z = A⁻¹ has Ż = -Z Ȧ Z, so dA = -Zᵀ dZ Zᵀ.
@computed
def inverse(z: Array, a: Array) -> Pullback:
    return lambda dz: (inverse_pullback(z, dz),)


# The complex logarithm of det A moves by tr(A⁻¹ Ȧ). Its real part is log |det A|, and its
# imaginary part turns the sign. So dA = (dlog + i Im(dsign sign)) A⁻ᵀ.
@computed
def log_determinant(
    y: SlogdetResult, a: Array, *, factors: LUFactors, z: Array | None = None
) -> Pullback:
    """`z` is A⁻¹, if the caller has it. Otherwise only the pullback pays for it."""

    def pullback(dy: SlogdetResult) -> tuple[Array]:
        weight = dy.logabsdet
        if jnp.iscomplexobj(a):
            weight = lax.complex(weight, (dy.sign * y.sign).imag)
        transposed = factors.inverse(transpose=True) if z is None else z.mT
        return (weight[..., None, None] * inverse(transposed, a.mT),)

    return pullback


@op
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """Solves `a @ x = b`, by LU factors with partial pivoting.

    Args:
        a: Matrices of shape (..., n, n).
        b: A vector of shape (n,), or matrices of shape (..., n, k).

    >>> print(thunks.linalg.solve(jnp.array([[0.0, 2.0], [1.0, 0.0]]), jnp.array([4.0, 3.0])))
    [3. 2.]
    """
    return solve_for("solve", lambda a, b: solution(a, b, factors=factorize(a)), a, "nn", b)


@op
def inv(a: ArrayLike) -> Array:
    """The inverse of `a`. If `a` is singular so that a pivot is zero, the result is not finite.

    Args:
        a: Matrices of shape (..., n, n).

    >>> print(thunks.linalg.inv(jnp.array([[1.0, 1.0], [1.0, 2.0]]))[0])
    [ 2. -1.]
    """
    matrix = square("inv", a)
    return inverse(factorize(matrix).inverse(), matrix)


@op
def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The sign of the determinant of `a`, and the logarithm of its absolute value.

    It returns the named pair `(sign, logabsdet)`, with `det(a) = sign * exp(logabsdet)`.

    Args:
        a: Matrices of shape (..., n, n). A singular one gives `(0, -inf)`.
        method: None, "lu" or "qr". It is accepted because JAX accepts it, and changes nothing.

    >>> print(*thunks.linalg.slogdet(jnp.array([[0.0, 1.0], [1.0, 0.0]])))
    -1.0 0.0
    """
    if method is not None and str(method).lower() not in ("lu", "qr"):
        raise ValueError(f"slogdet: method is {method!r}. Choose from None, 'lu', 'qr'.")
    matrix = square("slogdet", a)
    factors = factorize(matrix)
    return log_determinant(SlogdetResult(*factors.slogdet()), matrix, factors=factors)
