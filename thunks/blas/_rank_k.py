"""Symmetric and Hermitian updates of rank k and 2k.

A* is the transpose for the symmetric ops, and the conjugate transpose for the Hermitian ones.
"""

import contextlib

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._base.flags import axes, boolean, letter
from thunks._kernels.matrices import adjoint, mirror, orient
from thunks._kernels.products import Precision, gram, matmul, plus_adjoint, symmetrized_product
from thunks._ops.op import op, operands
from thunks._thunk import CachedThunk, Thunk
from thunks.blas._shared import Ruled, accumulate, from_rule, optional


def _times_conjugate(
    s: Array, a: Array, trans: str, hermitian: bool, precision: Precision, like: Array
) -> Array:
    """S op(A)*ᵀ, as the cotangent of `like` rather than of op(`like`)."""
    other = adjoint(orient(a, trans), hermitian).mT
    if trans == "N":
        return matmul(s, other, precision, like=like)
    product = matmul(other.mT, s.mT, precision, like=like)
    return product.conj() if trans == "C" else product


# Y = α A A*, so Ẏ = α̇ A A* + α (Ȧ A* + A Ȧ*). The last two terms mirror each other, so one
# product serves both:
#   dα = Σ dY ∘ A A*    dA = α (dY + dY*) A*ᵀ.
@from_rule
def _rank_k(
    alpha: Array,
    a: Array,
    beta: Array | None,
    c: Array | None,
    *,
    trans: str,
    hermitian: bool,
    precision: Precision,
) -> Ruled:
    aa = gram(orient(a, trans), hermitian, precision)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        @Thunk
        def da() -> Array:
            dp = alpha * plus_adjoint(dy, hermitian)
            return _times_conjugate(dp, a, trans, hermitian, precision, a)

        return Thunk(lambda: dy * aa), da

    return accumulate(alpha * aa, pullback, beta, c)


# Y = P + P* with P = α A B*, so dP = dY + dY*, which all three share:
#   dα = Σ dP ∘ A B*    dA = (α dP) B*ᵀ    dB = (α dP)* A*ᵀ.
# Unless α* differs from α, Y = α S with S = A B* + B A*, and dα = Σ dY ∘ S needs S alone.
@from_rule
def _rank_2k(
    alpha: Array,
    a: Array,
    b: Array,
    beta: Array | None,
    c: Array | None,
    *,
    trans: str,
    hermitian: bool,
    precision: Precision,
) -> Ruled:
    x, y = orient(a, trans), adjoint(orient(b, trans), hermitian)
    is_real = not (hermitian and jnp.iscomplexobj(alpha))
    p = symmetrized_product(x, y, hermitian, precision) if is_real else matmul(x, y, precision)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        dp = CachedThunk(lambda: plus_adjoint(dy, hermitian))
        scaled = CachedThunk(lambda: alpha * dp())

        def times(s: Array, other: Array, like: Array) -> Array:
            return _times_conjugate(s, other, trans, hermitian, precision, like)

        return (
            Thunk(lambda: (dy if is_real else dp()) * p),
            Thunk(lambda: times(scaled(), b, a)),
            Thunk(lambda: times(scaled() if is_real else alpha.conj() * dp(), a, b)),
        )

    value = alpha * p if is_real else plus_adjoint(alpha * p, hermitian)
    return accumulate(value, pullback, beta, c)


def _update(
    name: str,
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike | None,
    beta: ArrayLike,
    c: ArrayLike | None,
    trans: str,
    lower: bool,
    precision: Precision,
) -> Array:
    trans, lower = letter(name, "trans", trans), boolean(name, "lower", lower)
    hermitian, nk = name.startswith("he"), axes("nk", trans)
    scalars = {"alpha": alpha, "beta": beta}
    for key in {"herk": ["alpha", "beta"], "her2k": ["beta"]}.get(name, []):
        if jnp.iscomplexobj(scalars[key]):
            raise TypeError(
                f"{name}: {key} is complex, so the result would not be Hermitian. "
                f"Pass a real {key}."
            )
    with jax.numpy_dtype_promotion("standard") if hermitian else contextlib.nullcontext():
        k, x, y, scale, start = operands(  # real scalars go with complex matrices
            name, alpha=(alpha, "11"), a=(a, nk), b=(b, nk), beta=optional(beta, c), c=(c, "nn")
        )
    start = None if start is None else mirror(start, lower, hermitian)
    update = _rank_k if y is None else _rank_2k
    matrices = [x] if y is None else [x, y]
    return update(k, *matrices, scale, start, trans=trans, hermitian=hermitian, precision=precision)


@op
def syrk(
    alpha: ArrayLike,
    a: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    trans: str = "N",
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """Multiplies a matrix by its transpose: `alpha * op(a) @ op(a).T + beta * c`.

    The result is symmetric, and both its triangles are filled.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: A matrix for which op(a) has shape (..., n, k).
        beta: The factor of `c`: a scalar, or one for each element of the batch.
        c: The symmetric matrix to add, of shape (..., n, n), or None for zero.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
        lower: Whether the lower triangle of `c` is read, or the upper.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.syrk(1.0, jnp.array([[3.0, 4.0]])))
    [[25.]]
    """
    return _update("syrk", alpha, a, None, beta, c, trans, lower, precision)


@op
def herk(
    alpha: ArrayLike,
    a: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    trans: str = "N",
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """Multiplies a matrix by its conjugate transpose: `alpha * op(a) @ op(a)^H + beta * c`.

    The result is Hermitian, and both its triangles are filled. `alpha` and `beta` must be real.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: A matrix for which op(a) has shape (..., n, k).
        beta: The factor of `c`: a scalar, or one for each element of the batch.
        c: The Hermitian matrix to add, of shape (..., n, n), or None for zero.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
        lower: Whether the lower triangle of `c` is read, or the upper.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.herk(1.0, jnp.array([[3, 4j]])))
    [[25.+0.j]]
    """
    return _update("herk", alpha, a, None, beta, c, trans, lower, precision)


@op
def syr2k(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    trans: str = "N",
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """Adds a product `p` of two matrices to its own transpose: `p + p.T + beta * c`.

    The product is `p = alpha * op(a) @ op(b).T`. The result is symmetric, and both its triangles
    are filled.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: A matrix for which op(a) has shape (..., n, k).
        b: A matrix shaped like `a`.
        beta: The factor of `c`: a scalar, or one for each element of the batch.
        c: The symmetric matrix to add, of shape (..., n, n), or None for zero.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
            It applies to `b` too.
        lower: Whether the lower triangle of `c` is read, or the upper.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.syr2k(1.0, jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]])))
    [[22.]]
    """
    return _update("syr2k", alpha, a, b, beta, c, trans, lower, precision)


@op
def her2k(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    trans: str = "N",
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """Adds a product `p` of two matrices to its own conjugate transpose: `p + p^H + beta * c`.

    The product is `p = alpha * op(a) @ op(b)^H`. The result is Hermitian, and both its triangles
    are filled. `beta` must be real.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: A matrix for which op(a) has shape (..., n, k).
        b: A matrix shaped like `a`.
        beta: The factor of `c`: a scalar, or one for each element of the batch.
        c: The Hermitian matrix to add, of shape (..., n, n), or None for zero.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
            It applies to `b` too.
        lower: Whether the lower triangle of `c` is read, or the upper.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.her2k(1j, jnp.array([[1.0]]), jnp.array([[3j]])))
    [[6.+0.j]]
    """
    return _update("her2k", alpha, a, b, beta, c, trans, lower, precision)
