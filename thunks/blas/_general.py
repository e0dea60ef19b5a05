"""Products of general matrices and vectors."""

from jax import Array
from jax.typing import ArrayLike

from thunks._base.flags import axes, letter
from thunks._kernels.matrices import orient
from thunks._kernels.products import Precision, lone_product, matmul
from thunks._ops.op import op, operands
from thunks._thunk import CachedThunk, Thunk
from thunks.blas._shared import Ruled, accumulate, from_rule, optional


# Y = α A B, so Ẏ = α̇ A B + α Ȧ B + α A Ḃ. Pairing each term with dY gives
#   dα = Σ dY ∘ AB    dA = (α dY) Bᵀ    dB = Aᵀ (α dY).
# The forward pass has AB already, so dα needs no product, and no division by α. The sums are
# left to the projection of each cotangent onto its argument's shape.
@from_rule
def _gemm(
    alpha: Array,
    a: Array,
    b: Array,
    beta: Array | None,
    c: Array | None,
    *,
    trans_a: str,
    trans_b: str,
    precision: Precision,
) -> Ruled:
    ab = lone_product(orient(a, trans_a), orient(b, trans_b), precision)

    def oriented_product(x: Array, y: Array, trans: str, like: Array) -> Array:
        x, y = (x, y) if trans == "N" else (y.mT, x.mT)
        product = lone_product(x, y, precision, like=like)
        return product.conj() if trans == "C" else product

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        scaled = CachedThunk(lambda: alpha * dy)
        return (
            Thunk(lambda: dy * ab),
            Thunk(lambda: oriented_product(scaled(), orient(b, trans_b).mT, trans_a, a)),
            Thunk(lambda: oriented_product(orient(a, trans_a).mT, scaled(), trans_b, b)),
        )

    return accumulate(alpha * ab, pullback, beta, c)


# As for gemm, with a column x:  dα = Σ dy ∘ Ax    dA = (α dy) xᵀ    dx = Aᵀ (α dy).
def gemv_rule(
    alpha: Array | int,
    a: Array,
    x: Array,
    beta: Array | None,
    y: Array | None,
    *,
    transpose: bool,
    precision: Precision,
) -> Ruled:
    def apply(v: Array, transpose: bool, like: Array | None = None) -> Array:
        if transpose:  # XLA would copy all of A to transpose it
            return matmul(v.mT, a, precision, like=like).mT
        return matmul(a, v, precision, like=like)

    ax = apply(x, transpose)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        scaled = CachedThunk(lambda: alpha * dy)

        @Thunk
        def da() -> Array:
            left, right = (x, scaled()) if transpose else (scaled(), x)
            return matmul(left, right.mT, precision, like=a)

        return Thunk(lambda: dy * ax), da, Thunk(lambda: apply(scaled(), not transpose, x))

    return accumulate(alpha * ax, pullback, beta, y)


_gemv = from_rule(gemv_rule)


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
    a, y = a.conj() if trans == "C" else a, None if y is None else y[..., None]
    column = _gemv(alpha, a, x[..., None], beta, y, transpose=trans != "N", precision=precision)
    return column[..., 0]


# Z = α x yᵀ + A for columns x and y. One product, g = dZ y, serves α and x:
#   dα = Σ g ∘ x    dx = α g    dy = dZᵀ (α x)    dA = dZ.
@from_rule
def _ger(alpha: Array, x: Array, y: Array, a: Array | None, *, precision: Precision) -> Ruled:
    def pullback(dz: Array) -> tuple[Thunk[Array] | None, ...]:
        g = CachedThunk(lambda: matmul(dz, y, precision))
        return (
            Thunk(lambda: g() * x),
            Thunk(lambda: alpha * g()),
            Thunk(lambda: matmul((alpha * x).mT, dz, precision, like=y).mT),
            None if a is None else Thunk(lambda: dz),
        )

    outer = matmul(alpha * x, y.mT, precision)
    return outer if a is None else outer + a, pullback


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
    """Multiplies two matrices: `alpha * op(a) @ op(b) + beta * c`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: A matrix for which op(a) has shape (..., m, k).
        b: A matrix for which op(b) has shape (..., k, n).
        beta: The factor of `c`: a scalar, or one for each element of the batch.
        c: The matrix to add, of shape (..., m, n), or None for zero.
        trans_a: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
        trans_b: The same for op(b).
        precision: As in `jax.numpy.matmul`.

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
    options = {"trans_a": trans_a, "trans_b": trans_b, "precision": precision}
    return _gemm(k, left, right, scale, start, **options)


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
    """Multiplies a matrix by a vector: `alpha * op(a) @ x + beta * y`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: A matrix for which op(a) has shape (..., m, n).
        x: A vector of shape (..., n).
        beta: The factor of `y`: a scalar, or one for each element of the batch.
        y: The vector to add, of shape (..., m), or None for zero.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
        precision: As in `jax.numpy.matmul`.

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
    alpha: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None,
    precision: Precision,
) -> Array:
    k, u, v, start = operands(name, alpha=(alpha, "11"), x=(x, "m"), y=(y, "n"), a=(a, "mn"))
    v = v.conj() if name == "gerc" else v
    return _ger(k, u[..., None], v[..., None], start, precision=precision)


@op
def ger(
    alpha: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    *,
    precision: Precision = None,
) -> Array:
    """Adds an outer product to a matrix: `alpha * outer(x, y) + a`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        x: A vector of shape (..., m).
        y: A vector of shape (..., n).
        a: The matrix to add, of shape (..., m, n), or None for zero.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.ger(2.0, jnp.array([1.0]), jnp.array([3.0, 4.0])))
    [[6. 8.]]
    """
    return _outer("ger", alpha, x, y, a, precision)


@op
def gerc(
    alpha: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    *,
    precision: Precision = None,
) -> Array:
    """Adds an outer product to a matrix, conjugating `y`: `alpha * outer(x, conj(y)) + a`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        x: A vector of shape (..., m).
        y: A vector of shape (..., n).
        a: The matrix to add, of shape (..., m, n), or None for zero.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.gerc(1.0, jnp.array([1.0]), jnp.array([2 + 1j])))
    [[2.-1.j]]
    """
    return _outer("gerc", alpha, x, y, a, precision)
