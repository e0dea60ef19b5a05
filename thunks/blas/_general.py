"""Products of general matrices: gemm, gemv, and ger and gerc as special cases of gemm."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._flags import axes, letter
from thunks._kernels.matrices import orient
from thunks._kernels.products import Precision, matmul
from thunks._op import Pullback, op, operands
from thunks._rules import custom_vjp
from thunks._thunk import CachedThunk, Thunk


@custom_vjp(name="beta_c")
def _beta_c(beta: Array, c: Array) -> Array:
    return jnp.where(beta == 0, 0, beta * c)  # BLAS does not read c then, so it may hold NaN


@_beta_c.defrule
def _beta_c_rule(beta: Array, c: Array) -> tuple[Array, Pullback]:
    return _beta_c(beta, c), lambda dy: (Thunk(lambda: dy * c), Thunk(lambda: beta * dy))


def accumulate(y: Array, beta: Array | None, c: Array | None) -> Array:
    """`y + beta * c`, where a missing `c` is zero."""
    return y if beta is None or c is None else y + _beta_c(beta, c)


@custom_vjp(name="gemm")
def product(
    alpha: Array, a: Array, b: Array, beta: Array | None, c: Array | None, *, precision: Precision
) -> Array:
    return accumulate(alpha * matmul(a, b, precision), beta, c)


# Y = α A B + β C, so Ẏ = α̇ A B + α Ȧ B + α A Ḃ + β̇ C + β Ċ. Pairing each term with dY gives
#   dα = Σ dY ∘ AB    dA = (α dY) Bᵀ    dB = Aᵀ (α dY)    dβ = Σ dY ∘ C    dC = β dY.
# The forward pass has AB already, so dα needs no product, and no division by α. The sums are
# left to the projection of each cotangent onto its argument's shape.
@product.defrule
def _product_rule(
    alpha: Array, a: Array, b: Array, beta: Array, c: Array, *, precision: Precision
) -> tuple[Array, Pullback]:
    ab = matmul(a, b, precision)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        scaled = CachedThunk(lambda: alpha * dy)
        return (
            Thunk(lambda: dy * ab),
            Thunk(lambda: matmul(scaled(), b.mT, precision, like=a)),
            Thunk(lambda: matmul(a.mT, scaled(), precision, like=b)),
            Thunk(lambda: dy * c),
            Thunk(lambda: beta * dy),
        )

    return accumulate(alpha * ab, beta, c), pullback


def _apply(
    a: Array, x: Array, transpose: bool, precision: Precision, like: Array | None = None
) -> Array:
    """A x or Aᵀ x, for a column x. XLA would copy all of A to transpose it."""
    return (
        matmul(x.mT, a, precision, like=like).mT
        if transpose
        else matmul(a, x, precision, like=like)
    )


@custom_vjp(name="gemv")
def _matvec(alpha: Array, a: Array, x: Array, *, transpose: bool, precision: Precision) -> Array:
    return alpha * _apply(a, x, transpose, precision)


# As for gemm, with a column x:  dα = Σ dy ∘ Ax    dA = (α dy) xᵀ    dx = Aᵀ (α dy).
@_matvec.defrule
def _matvec_rule(
    alpha: Array, a: Array, x: Array, *, transpose: bool, precision: Precision
) -> tuple[Array, Pullback]:
    ax = _apply(a, x, transpose, precision)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        scaled = CachedThunk(lambda: alpha * dy)

        @Thunk
        def da() -> Array:
            left, right = (x, scaled()) if transpose else (scaled(), x)
            return matmul(left, right.mT, precision, like=a)

        return (
            Thunk(lambda: dy * ax),
            da,
            Thunk(lambda: _apply(a, scaled(), not transpose, precision, x)),
        )

    return alpha * ax, pullback


def matvec(
    alpha: Array,
    a: Array,
    x: Array,
    beta: Array | None,
    y: Array | None,
    trans: str,
    precision: Precision,
) -> Array:
    """gemv on checked operands."""
    a = a.conj() if trans == "C" else a
    ax = _matvec(alpha, a, x[..., None], transpose=trans != "N", precision=precision)
    return accumulate(ax, beta, None if y is None else y[..., None])[..., 0]


def optional(beta: ArrayLike, c: ArrayLike | None) -> tuple[ArrayLike | None, str]:
    """`beta` as an operand. Without `c`, it affects neither the dtype nor the batch."""
    return None if c is None else beta, "11"


@op
def gemm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    trans_a: str = "N",
    trans_b: str = "N",
    precision: Precision = None,
) -> Array:
    """`alpha * op(a) @ op(b) + beta * c`, where op is chosen by "N", "T" or "C".

    >>> print(thunks.blas.gemm(2.0, jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]]), trans_b="T"))
    [[22.]]
    """
    trans_a, trans_b = letter("gemm", "trans_a", trans_a), letter("gemm", "trans_b", trans_b)
    k, left, right, scale, start = operands(
        "gemm",
        alpha=(alpha, "11"),
        a=(a, axes("mk", trans_a)),
        b=(b, axes("kn", trans_b)),
        beta=optional(beta, c),
        c=(c, "mn"),
    )
    return product(
        k, orient(left, trans_a), orient(right, trans_b), scale, start, precision=precision
    )


@op
def gemv(
    alpha: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    beta: ArrayLike = 0,
    y: ArrayLike | None = None,
    *,
    trans: str = "N",
    precision: Precision = None,
) -> Array:
    """`alpha * op(a) @ x + beta * y`.

    >>> print(thunks.blas.gemv(1.0, jnp.array([[1.0, 2.0]]), jnp.array([3.0, 4.0])))
    [11.]
    """
    trans = letter("gemv", "trans", trans)
    k, matrix, vector, scale, start = operands(
        "gemv",
        alpha=(alpha, "11"),
        a=(a, axes("mn", trans)),
        x=(x, "n"),
        beta=optional(beta, y),
        y=(y, "m"),
    )
    return matvec(k, matrix, vector, scale, start, trans, precision)


def _outer(
    name: str,
    trans: str,
    alpha: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None,
    precision: Precision,
) -> Array:
    k, u, v, start = operands(name, alpha=(alpha, "1"), x=(x, "m"), y=(y, "n"), a=(a, "mn"))
    outer = product(
        jnp.ones((), k.dtype),
        (k * u)[..., None],
        orient(v[..., None], trans),
        None,
        None,
        precision=precision,
    )
    return outer if start is None else outer + start


@op
def ger(
    alpha: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    *,
    precision: Precision = None,
) -> Array:
    """`alpha * outer(x, y) + a`.

    >>> print(thunks.blas.ger(2.0, jnp.array([1.0]), jnp.array([3.0, 4.0])))
    [[6. 8.]]
    """
    return _outer("ger", "T", alpha, x, y, a, precision)


@op
def gerc(
    alpha: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    *,
    precision: Precision = None,
) -> Array:
    """`alpha * outer(x, conj(y)) + a`.

    >>> print(thunks.blas.gerc(1.0, jnp.array([1.0]), jnp.array([2 + 1j])))
    [[2.-1.j]]
    """
    return _outer("gerc", "C", alpha, x, y, a, precision)
