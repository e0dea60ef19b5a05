"""Solves, inverses and determinants of a positive definite matrix A = L Lᴴ."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul, panels, symmetric_product
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks._thunk import CachedThunk, Thunk
from thunks.linalg._cholesky import divide, factor, inverse, log_determinant
from thunks.linalg._common import hermitian_part, solve_for, square


def _cho_solve(l: Array, b: Array) -> Array:
    return divide(l, divide(l, b), by_adjoint=True)


@custom_vjp(name="solve_pd")
def _solve_pd(a: Array, b: Array) -> Array:
    return _cho_solve(factor(a), b)


# A X = B, so A Ẋ = Ḃ - Ȧ X:  dB = A⁻ᵀ dX,  and dA is the Hermitian part of -dB Xᵀ.
@_solve_pd.defrule
def _solve_pd_rule(a: Array, b: Array) -> tuple[Array, Pullback]:
    l = factor(a)
    x = _cho_solve(l, b)

    def pullback(dx: Array) -> tuple[Thunk[Array], ...]:
        db = CachedThunk(lambda: _cho_solve(l.conj(), dx))
        return Thunk(lambda: hermitian_part(matmul(-db(), x.mT, like=a))), db

    return x, pullback


@custom_vjp(name="logdet_pd")
def _logdet_pd(a: Array) -> Array:
    return log_determinant(factor(a))


# ẏ = tr(A⁻¹ Ȧ), so dA = dy A⁻ᵀ: one symmetric inverse, in place of the Cholesky pullback.
@_logdet_pd.defrule
def _logdet_pd_rule(a: Array) -> tuple[Array, Pullback]:
    l = factor(a)
    return log_determinant(l), lambda dy: (dy[..., None, None] * inverse(l).conj(),)


@custom_vjp(name="inv_pd")
def _inv_pd(a: Array) -> Array:
    return inverse(factor(a))


# Ż = -Z Ȧ Z, so dA = -Zᵀ H Zᵀ with H the Hermitian part of dZ. Only half of it is computed.
@_inv_pd.defrule
def _inv_pd_rule(a: Array) -> tuple[Array, Pullback]:
    z = _inv_pd(a)

    def pullback(dz: Array) -> tuple[Array]:
        h = -hermitian_part(dz)  # multiplied by panels, which the second product needs anyway
        rows = [matmul(z[..., p, :].conj(), adjoint(h)) for p in panels(z.shape[-1])]
        return (symmetric_product(jnp.concatenate(rows, -2), z.mT),)

    return z, pullback


@op
def solve_pd(a: ArrayLike, b: ArrayLike) -> Array:
    """Solves `a @ x = b` for positive definite `a`. A `b` with one axis is a vector.

    >>> print(thunks.linalg.solve_pd(4 * jnp.eye(2), jnp.array([4.0, 8.0])))
    [1. 2.]
    """
    return solve_for("solve_pd", _solve_pd, a, "nn", b)


@op
def logdet_pd(a: ArrayLike) -> Array:
    """The logarithm of the determinant of a positive definite matrix.

    >>> print(jax.grad(thunks.linalg.logdet_pd)(jnp.array([[4.0]])))
    [[0.25]]
    """
    return _logdet_pd(square("logdet_pd", a))


@op
def inv_pd(a: ArrayLike) -> Array:
    """The inverse of a positive definite matrix.

    >>> print(thunks.linalg.inv_pd(jnp.array([[4.0]])))
    [[0.25]]
    """
    return _inv_pd(square("inv_pd", a))
