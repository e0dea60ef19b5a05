"""Products and solves with a triangular matrix. T is the triangle of A that is read."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._flags import boolean, letter
from thunks._kernels.matrices import orient, triangular
from thunks._kernels.products import HIGHEST, Precision, triangle_of_product, triangular_product
from thunks._kernels.substitution import solve_triangular
from thunks._op import Pullback, op, operands
from thunks._rules import custom_vjp
from thunks._thunk import CachedThunk, Thunk
from thunks.blas._general import matvec


@custom_vjp(name="trmm")
def _multiply(
    alpha: Array, a: Array, b: Array, *, lower: bool, unit: bool, precision: Precision
) -> Array:
    return alpha * triangular_product(a, b, lower, unit, precision)


# Y = α T B is gemm, where only a triangle of dA exists and half of T is zero:
#   dα = Σ dY ∘ TB    dA = triangle of (α dY) Bᵀ    dB = Tᵀ (α dY).
@_multiply.defrule
def _multiply_rule(
    alpha: Array, a: Array, b: Array, *, lower: bool, unit: bool, precision: Precision
) -> tuple[Array, Pullback]:
    tb = triangular_product(a, b, lower, unit, precision)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        scaled = CachedThunk(lambda: alpha * dy)
        return (
            Thunk(lambda: dy * tb),
            Thunk(lambda: triangle_of_product(scaled(), b.mT, lower, unit, precision, like=a)),
            Thunk(lambda: triangular_product(a.mT, scaled(), not lower, unit, precision, like=b)),
        )

    return alpha * tb, pullback


@custom_vjp(name="trsm")
def _solve(alpha: Array, a: Array, b: Array, *, lower: bool, unit: bool) -> Array:
    return alpha * solve_triangular(a, b, lower, unit_diagonal=unit)


# Y = α X with T X = B, so T Ẋ = Ḃ - Ṫ X. One adjoint solve, G = T⁻ᵀ (α dY), serves A and B:
#   dα = Σ dY ∘ X    dA = -triangle of G Xᵀ    dB = G.
@_solve.defrule
def _solve_rule(
    alpha: Array, a: Array, b: Array, *, lower: bool, unit: bool
) -> tuple[Array, Pullback]:
    x = solve_triangular(a, b, lower, unit_diagonal=unit)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        g = CachedThunk(
            lambda: solve_triangular(a, alpha * dy, lower, transpose=True, unit_diagonal=unit)
        )
        return (
            Thunk(lambda: dy * x),
            Thunk(lambda: triangle_of_product(-g(), x.mT, lower, unit, HIGHEST, like=a)),
            g,
        )

    return alpha * x, pullback


def _apply(
    name: str,
    rule: Callable[..., Array],
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    side: str,
    lower: bool,
    trans: str,
    unit_diagonal: bool,
    **options: Any,
) -> Array:
    """Reduces every flag to the left side and no transpose, by B T = (Tᵀ Bᵀ)ᵀ."""
    left, trans = letter(name, "side", side, "LR") == "L", letter(name, "trans", trans)
    lower = boolean(name, "lower", lower) == ((trans == "N") == left)
    options |= {"lower": lower, "unit": boolean(name, "unit_diagonal", unit_diagonal)}
    is_vector = name == "trsv"
    other = {"x": (b, "m")} if is_vector else {"b": (b, "mn")}
    k, t, x = operands(
        name, inexact=rule is _solve, alpha=(alpha, "11"), a=(a, "mm" if left else "nn"), **other
    )
    t = orient(t, trans)
    if is_vector:
        return rule(k, t, x[..., None], **options)[..., 0]
    return rule(k, t, x, **options) if left else rule(k, t.mT, x.mT, **options).mT


@op
def trmm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    side: str = "L",
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
    precision: Precision = None,
) -> Array:
    """`alpha * op(a) @ b` for triangular `a`, or with `b @ op(a)` if `side` is "R".

    >>> print(thunks.blas.trmm(2.0, jnp.ones((2, 2)), jnp.ones((1, 2)), side="R"))
    [[4. 2.]]
    """
    return _apply(
        "trmm", _multiply, alpha, a, b, side, lower, trans, unit_diagonal, precision=precision
    )


@op
def trsm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    side: str = "L",
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
) -> Array:
    """Solves `op(a) @ x = alpha * b` for triangular `a`, or `x @ op(a)` if `side` is "R".

    >>> print(thunks.blas.trsm(1.0, jnp.ones((2, 2)), jnp.array([[4.0, 1.0]]), side="R"))
    [[3. 1.]]
    """
    return _apply("trsm", _solve, alpha, a, b, side, lower, trans, unit_diagonal)


@op
def trmv(
    a: ArrayLike,
    x: ArrayLike,
    *,
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
    precision: Precision = None,
) -> Array:
    """`op(a) @ x` for triangular `a`.

    >>> print(thunks.blas.trmv(jnp.ones((2, 2)), jnp.array([1.0, 2.0])))
    [1. 3.]
    """
    half, vector = operands("trmv", a=(a, "nn"), x=(x, "n"))
    full = triangular(
        half, boolean("trmv", "lower", lower), boolean("trmv", "unit_diagonal", unit_diagonal)
    )
    return matvec(
        jnp.ones((), full.dtype),
        full,
        vector,
        None,
        None,
        letter("trmv", "trans", trans),
        precision,
    )


@op
def trsv(
    a: ArrayLike, x: ArrayLike, *, lower: bool = True, trans: str = "N", unit_diagonal: bool = False
) -> Array:
    """Solves `op(a) @ y = x` for triangular `a`.

    >>> print(thunks.blas.trsv(jnp.ones((2, 2)), jnp.array([1.0, 3.0])))
    [1. 2.]
    """
    return _apply("trsv", _solve, 1, a, x, "L", lower, trans, unit_diagonal)
