"""Symmetric and Hermitian updates of rank k and 2k.

A* is the transpose for the symmetric ops, and the conjugate transpose for the Hermitian ones.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._flags import axes, boolean, letter
from thunks._kernels.matrices import adjoint, mirror, orient
from thunks._kernels.products import Precision, matmul, plus_adjoint, symmetric_product
from thunks._op import Pullback, op, operands
from thunks._rules import custom_vjp
from thunks._thunk import CachedThunk, Thunk
from thunks.blas._general import accumulate, optional


@custom_vjp(name="syrk")
def _rank_k(alpha: Array, a: Array, *, hermitian: bool, precision: Precision) -> Array:
    return alpha * symmetric_product(a, adjoint(a, hermitian), precision, hermitian)


# Y = α A A*, so Ẏ = α̇ A A* + α (Ȧ A* + A Ȧ*). The last two terms mirror each other, so one
# product serves both:
#   dα = Σ dY ∘ A A*    dA = α (dY + dY*) A*ᵀ.
@_rank_k.defrule
def _rank_k_rule(
    alpha: Array, a: Array, *, hermitian: bool, precision: Precision
) -> tuple[Array, Pullback]:
    a_star = adjoint(a, hermitian)
    gram = symmetric_product(a, a_star, precision, hermitian)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        return (
            Thunk(lambda: dy * gram),
            Thunk(
                lambda: matmul(alpha * plus_adjoint(dy, hermitian), a_star.mT, precision, like=a)
            ),
        )

    return alpha * gram, pullback


@custom_vjp(name="syr2k")
def _rank_2k(alpha: Array, a: Array, b: Array, *, hermitian: bool, precision: Precision) -> Array:
    return plus_adjoint(alpha * matmul(a, adjoint(b, hermitian), precision), hermitian)


# Y = P + P* with P = α A B*, so dP = dY + dY*, which all three share:
#   dα = Σ dP ∘ A B*    dA = (α dP) B*ᵀ    dB = (α dP)* A*ᵀ.
@_rank_2k.defrule
def _rank_2k_rule(
    alpha: Array, a: Array, b: Array, *, hermitian: bool, precision: Precision
) -> tuple[Array, Pullback]:
    def star(x: Array) -> Array:
        return adjoint(x, hermitian)

    ab = matmul(a, star(b), precision)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        dp = CachedThunk(lambda: plus_adjoint(dy, hermitian))
        scaled = CachedThunk(lambda: alpha * dp())
        return (
            Thunk(lambda: dp() * ab),
            Thunk(lambda: matmul(scaled(), star(b).mT, precision, like=a)),
            Thunk(lambda: matmul(star(scaled()), star(a).mT, precision, like=b)),
        )

    return plus_adjoint(alpha * ab, hermitian), pullback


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
    hermitian, trans, lower = (
        name.startswith("he"),
        letter(name, "trans", trans),
        boolean(name, "lower", lower),
    )
    for key, scalar in {"herk": [("alpha", alpha), ("beta", beta)], "her2k": [("beta", beta)]}.get(
        name, []
    ):
        if jnp.iscomplexobj(scalar):
            raise TypeError(
                f"{name}: {key} is complex, so the result would not be Hermitian. "
                f"Pass a real {key}."
            )
    nk = axes("nk", trans)
    k, x, y, scale, start = operands(
        name, alpha=(alpha, "11"), a=(a, nk), b=(b, nk), beta=optional(beta, c), c=(c, "nn")
    )
    if y is None:
        update = _rank_k(k, orient(x, trans), hermitian=hermitian, precision=precision)
    else:
        update = _rank_2k(
            k, orient(x, trans), orient(y, trans), hermitian=hermitian, precision=precision
        )
    return accumulate(update, scale, None if start is None else mirror(start, lower, hermitian))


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
    """`alpha * op(a) @ op(a).T + beta * c` for symmetric `c`, as a full matrix.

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
    """`alpha * op(a) @ op(a)^H + beta * c` for Hermitian `c` and real scalars, as a full matrix.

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
    """`p + p.T + beta * c` with `p = alpha * op(a) @ op(b).T`, as a full matrix.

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
    """`p + p^H + beta * c` with `p = alpha * op(a) @ op(b)^H` and real `beta`, as a full matrix.

    >>> print(thunks.blas.her2k(1j, jnp.array([[1.0]]), jnp.array([[3j]])))
    [[6.+0.j]]
    """
    return _update("her2k", alpha, a, b, beta, c, trans, lower, precision)
