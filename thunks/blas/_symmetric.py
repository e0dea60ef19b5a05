"""Products with a symmetric or Hermitian matrix S, of which A holds one triangle."""

from jax import Array
from jax.typing import ArrayLike

from thunks._base.flags import boolean, letter
from thunks._kernels.matrices import fold, mirror
from thunks._kernels.products import Precision, mirrored_product, symmetrized_product
from thunks._ops.op import op, operands
from thunks._thunk import CachedThunk, Thunk
from thunks.blas._general import matvec
from thunks.blas._shared import Ruled, accumulate, from_rule, optional


# Y = α S B is gemm, where each entry of A off the diagonal stands for two of S:
#   dα = Σ dY ∘ SB    dS = (α dY) Bᵀ    dA = dS + dS*, folded into a triangle    dB = Sᵀ (α dY).
# From the right, B S = (Sᵀ Bᵀ)ᵀ.
@from_rule
def _symm(
    alpha: Array,
    a: Array,
    b: Array,
    beta: Array | None,
    c: Array | None,
    *,
    left: bool,
    lower: bool,
    hermitian: bool,
    precision: Precision,
) -> Ruled:
    def times(s: Array, lower: bool, x: Array, like: Array | None = None) -> Array:
        if left:
            return mirrored_product(s, x, lower, hermitian, precision, like=like)
        return mirrored_product(s.mT, x.mT, not lower, hermitian, precision, like=like).mT

    sb = times(a, lower, b)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        scaled = CachedThunk(lambda: alpha * dy)

        @Thunk
        def da() -> Array:
            x, y = (scaled(), b.mT) if left else (b.mT, scaled())
            return fold(symmetrized_product(x, y, hermitian, precision, like=a), lower)

        return Thunk(lambda: dy * sb), da, Thunk(lambda: times(a.mT, not lower, scaled(), b))

    return accumulate(alpha * sb, pullback, beta, c)


def _times_matrix(
    name: str,
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike,
    c: ArrayLike | None,
    side: str,
    lower: bool,
    precision: Precision,
) -> Array:
    left = letter(name, "side", side, "LR") == "L"
    k, half, other, scale, start = operands(
        name,
        alpha=(alpha, "11"),
        a=(a, "mm" if left else "nn"),
        b=(b, "mn"),
        beta=optional(beta, c),
        c=(c, "mn"),
    )
    flags = {"left": left, "lower": boolean(name, "lower", lower), "hermitian": name == "hemm"}
    return _symm(k, half, other, scale, start, precision=precision, **flags)


def _times_vector(
    name: str,
    alpha: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    beta: ArrayLike,
    y: ArrayLike | None,
    lower: bool,
    precision: Precision,
) -> Array:
    k, half, vector, scale, start = operands(
        name, alpha=(alpha, "11"), a=(a, "nn"), x=(x, "n"), beta=optional(beta, y), y=(y, "n")
    )
    full = mirror(half, boolean(name, "lower", lower), hermitian=name == "hemv")
    return matvec(k, full, vector, scale, start, "N", precision)


@op
def symm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    side: str = "L",
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """Multiplies a symmetric matrix by another matrix: `alpha * a @ b + beta * c`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: The symmetric matrix, of shape (..., m, m), or (..., n, n) if `side` is "R".
        b: A matrix of shape (..., m, n).
        beta: The factor of `c`: a scalar, or one for each element of the batch.
        c: The matrix to add, of shape (..., m, n), or None for zero.
        side: "L" for the product `a @ b`, or "R" for `b @ a`.
        lower: Whether the lower triangle of `a` is read, or the upper.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.symm(1.0, jnp.array([[1.0, 0.0], [2.0, 3.0]]), jnp.eye(2))[0])
    [1. 2.]
    """
    return _times_matrix("symm", alpha, a, b, beta, c, side, lower, precision)


@op
def hemm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    side: str = "L",
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """Multiplies a Hermitian matrix by another matrix: `alpha * a @ b + beta * c`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: The Hermitian matrix, of shape (..., m, m), or (..., n, n) if `side` is "R".
        b: A matrix of shape (..., m, n).
        beta: The factor of `c`: a scalar, or one for each element of the batch.
        c: The matrix to add, of shape (..., m, n), or None for zero.
        side: "L" for the product `a @ b`, or "R" for `b @ a`.
        lower: Whether the lower triangle of `a` is read, or the upper.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.hemm(1.0, jnp.array([[1, 0], [2 + 1j, 3]]), jnp.eye(2))[0])
    [1.+0.j 2.-1.j]
    """
    return _times_matrix("hemm", alpha, a, b, beta, c, side, lower, precision)


@op
def symv(
    alpha: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    beta: ArrayLike = 0,
    y: ArrayLike | None = None,
    *,
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """Multiplies a symmetric matrix by a vector: `alpha * a @ x + beta * y`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: The symmetric matrix, of shape (..., n, n).
        x: A vector of shape (..., n).
        beta: The factor of `y`: a scalar, or one for each element of the batch.
        y: The vector to add, of shape (..., n), or None for zero.
        lower: Whether the lower triangle of `a` is read, or the upper.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.symv(1.0, jnp.array([[1.0, 0.0], [2.0, 3.0]]), jnp.ones(2)))
    [3. 5.]
    """
    return _times_vector("symv", alpha, a, x, beta, y, lower, precision)


@op
def hemv(
    alpha: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    beta: ArrayLike = 0,
    y: ArrayLike | None = None,
    *,
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """Multiplies a Hermitian matrix by a vector: `alpha * a @ x + beta * y`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: The Hermitian matrix, of shape (..., n, n).
        x: A vector of shape (..., n).
        beta: The factor of `y`: a scalar, or one for each element of the batch.
        y: The vector to add, of shape (..., n), or None for zero.
        lower: Whether the lower triangle of `a` is read, or the upper.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.hemv(1.0, jnp.array([[1, 0], [2 + 1j, 3]]), jnp.ones(2)))
    [3.-1.j 5.+1.j]
    """
    return _times_vector("hemv", alpha, a, x, beta, y, lower, precision)
