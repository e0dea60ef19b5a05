"""Solves, inverses and log-determinants of a general matrix, from its LU factors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.lu import LUFactors
from thunks._kernels.products import matmul
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import solve_for, square
from thunks.linalg._factorization import solver


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def factorize(a: Array) -> LUFactors:
    return LUFactors.of(lax.stop_gradient(a))


@functools.cache
def inverse(name: str) -> Callable[..., Array]:
    """The inverse `z`, as a function of `a`."""

    @custom_vjp(name=name)
    def f(a: Array, *, z: Array) -> Array:
        return z

    # Ż = -Z Ȧ Z, so dA = -Zᵀ dZ Zᵀ.
    @f.defrule
    def rule(a: Array, *, z: Array) -> tuple[Array, Pullback]:
        z = f(a, z=z)
        return z, lambda dz: (-matmul(matmul(z.mT, dz), z.mT),)

    return f


@functools.cache
def log_determinant(name: str) -> Callable[..., SlogdetResult]:
    @custom_vjp(name=name)
    def f(a: Array, *, factors: LUFactors, z: Array | None) -> SlogdetResult:
        return SlogdetResult(*factors.slogdet())

    # The complex logarithm moves by tr(A⁻¹ Ȧ). Its real part is log |det|, and its imaginary part
    # turns the sign:  dA = (dlog + i Im(dsign sign)) A⁻ᵀ.
    @f.defrule
    def rule(a: Array, *, factors: LUFactors, z: Array | None) -> tuple[SlogdetResult, Pullback]:
        y = f(a, factors=factors, z=z)

        def pullback(dy: SlogdetResult) -> tuple[Array]:
            weight = dy.logabsdet
            if jnp.iscomplexobj(a):
                weight = lax.complex(weight, (dy.sign * y.sign).imag)
            transposed = factors.inverse(transpose=True) if z is None else z.mT
            return (weight[..., None, None] * inverse(name)(a.mT, z=transposed),)

        return y, pullback

    return f


@op
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """Solves `a @ x = b`, by LU factors with partial pivoting.

    Args:
        a: Matrices of shape (..., n, n).
        b: A vector of shape (n,), or matrices of shape (..., n, k).

    >>> print(thunks.linalg.solve(jnp.array([[0.0, 2.0], [1.0, 0.0]]), jnp.array([4.0, 3.0])))
    [3. 2.]
    """

    def by_factors(a: Array, b: Array) -> Array:
        return solver("solve")(a, b, factors=factorize(a), transposed=False)

    return solve_for("solve", by_factors, a, "nn", b)


@op
def inv(a: ArrayLike) -> Array:
    """The inverse of `a`. That of a matrix with a zero pivot is not finite.

    Args:
        a: Matrices of shape (..., n, n).

    >>> print(thunks.linalg.inv(jnp.array([[1.0, 1.0], [1.0, 2.0]]))[0])
    [ 2. -1.]
    """
    matrix = square("inv", a)
    return inverse("inv")(matrix, z=factorize(matrix).inverse())


@op
def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The named pair `(sign, logabsdet)`, with `det(a) = sign * exp(logabsdet)`.

    Args:
        a: Matrices of shape (..., n, n). A singular one gives `(0, -inf)`.
        method: None, "lu" or "qr", as in JAX. It changes nothing.

    >>> print(*thunks.linalg.slogdet(jnp.array([[0.0, 1.0], [1.0, 0.0]])))
    -1.0 0.0
    """
    if method is not None and str(method).lower() not in ("lu", "qr"):
        raise ValueError(f"slogdet: method is {method!r}. Choose from None, 'lu', 'qr'.")
    matrix = square("slogdet", a)
    return log_determinant("slogdet")(matrix, factors=factorize(matrix), z=None)
