"""The polar decomposition A = Q H."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels import spectral
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul, symmetric_product
from thunks._ops.flags import boolean
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp, implicit
from thunks.linalg import _ties
from thunks.linalg._common import hermitian_part, matrices
from thunks.linalg._svd import Factors, Triple, singular_value_errors, transposed


def _lyapunov(k: Array, b: Array, h: Array) -> Array:
    return matmul(h, k) + matmul(k, h) - b


def _by_division(residual: Callable[..., Array]) -> Callable[..., Array]:
    return implicit(
        lambda b, h, *, inverse: b * inverse.astype(b.dtype),
        residual,
        linear_solve=lambda _, b, *, inverse: b * inverse.astype(b.dtype),
        name="polar",
        check=False,
    )


_divide_by_sums = _by_division(_lyapunov)
_divide_by_values = _by_division(lambda x, b, h: matmul(x, h) - b)


@custom_vjp(name="polar")
def _polar(a: Array, *, svd: Factors, errors: Array, left: bool, proper: bool) -> Triple:
    """Q, H, and Q V for the V that is held constant. In that basis H is diagonal here."""
    u, s, vh = svd
    basis = u if left else adjoint(vh)
    return matmul(u, vh), symmetric_product(_ties.weighted(basis, s), adjoint(basis)), u


# For a tall A, Q̇ = Q Ω + (I - Q Qᴴ) Ȧ H⁻¹, where H Ω + Ω H = Qᴴ Ȧ - Ȧᴴ Q. So
#   G = Q K + (I - Q Qᴴ) G_Q H⁻¹,  where  H K + K H = Qᴴ G_Q - G_Qᴴ Q.
# That divides by sᵢ + sⱼ, never by a gap, so ties do no harm. The other factor is Qᴴ A or A Qᴴ.
def _rule(
    a: Array, *, svd: Factors, errors: Array, left: bool, proper: bool
) -> tuple[Triple, Pullback]:
    q, _, u = factors = _polar(a, svd=svd, errors=errors, left=left, proper=proper)
    _, s, vh = svd

    def from_u(gu: Array, undefined: float) -> Array:
        """`undefined` stands for a quotient by zero, where Q is not unique."""
        h = matmul(adjoint(u), matmul(a, adjoint(vh)))  # only higher derivatives compute it
        b = matmul(adjoint(u), gu)
        is_noise = abs(_ties.sums(s)) <= _ties.ZERO * _ties.sums(errors)
        inverse = _ties.reciprocal(_ties.sums(s), is_noise, undefined)
        if not jnp.iscomplexobj(b):  # K has no diagonal, and rounding must not give it one
            inverse = jnp.where(identity_like(b) == 0, inverse, 0)
        g = matmul(u, _divide_by_sums(b - adjoint(b), h, inverse=inverse))
        if a.shape[-2] > a.shape[-1]:
            inverse = _ties.reciprocal(s, _ties.is_zero(s, errors), undefined)[..., None, :]
            g += _divide_by_values(gu - matmul(u, b), h, inverse=inverse)
        return matmul(g, vh)

    def pullback(cotangents: tuple[Any, Any, Any]) -> tuple[Array]:
        gq, gh, gu = (None if d is None else d.conj() for d in cotangents)
        # H alone keeps its derivative at a fixed rank, unless two rotations are equally near.
        direct, undefined = None, 0.0 if gq is None and not proper else jnp.nan
        if gh is not None:
            gh = hermitian_part(gh)
            direct, turn = (matmul(gh, x) if left else matmul(x, gh) for x in (q, a))
            gq = _sum(gq, turn)
        gu = _sum(gu, None if gq is None else matmul(gq, adjoint(vh)))
        return (_sum(from_u(gu, undefined), direct).conj(),)

    return factors, pullback


_polar.defrule(_rule, symbolic_zeros=True)


def _sum(x: Any, y: Any) -> Array:
    return y if x is None else x if y is None else x + y


def _factors(a: Array, svd: Factors, left: bool, proper: bool) -> tuple[Array, Array]:
    if a.shape[-2] < a.shape[-1]:
        q, h = _factors(a.mT, transposed(svd), not left, proper)
        return q.mT, h.mT
    (u, s, vh), errors = svd, singular_value_errors(a, svd)
    if proper and a.shape[-1]:  # a reflection is cheapest to undo along the least singular value
        is_reflection = jnp.linalg.det(matmul(u, vh)) < 0
        signs = jnp.ones_like(s).at[..., -1].set(jnp.where(is_reflection, -1.0, 1.0))
        u, s = _ties.weighted(u, signs), s * signs
    return _polar(a, svd=(u, s, vh), errors=errors, left=left, proper=proper)[:2]


@op
def polar(a: ArrayLike, side: str = "right", *, proper: bool = False) -> tuple[Array, Array]:
    """`(u, p)` with `a = u @ p`, as `scipy.linalg.polar`.

    `u` has orthonormal columns or rows, and `p` is positive semi-definite. Derivatives exist
    wherever `a` has full rank, tied singular values included. Where a lower rank leaves `u` free by
    more than a sign, its derivatives are NaN.

    Args:
        a: Matrices of any shape.
        side: With "left", `a = p @ u` instead.
        proper: Makes `u` the rotation nearest to a real square `a`, with determinant 1. Then `p`
            has a negative eigenvalue if the determinant of `a` is negative. Derivatives exist
            wherever that rotation is unique, as for a planar point set, and are NaN elsewhere.

    >>> print(jax.grad(lambda a: thunks.linalg.polar(a)[0][0, 1])(2 * jnp.eye(2))[0, 1])
    0.25
    >>> print(thunks.linalg.polar(jnp.diag(jnp.array([2.0, -1.0])), proper=True)[0].diagonal())
    [1. 1.]
    """
    if str(side).lower() not in ("left", "right"):
        raise ValueError(f"polar: side is {side!r}. Choose 'left' or 'right'.")
    (matrix,) = matrices("polar", a=(a, "mn"))
    proper = boolean("polar", "proper", proper)
    if proper and (jnp.iscomplexobj(matrix) or matrix.shape[-2] != matrix.shape[-1]):
        raise ValueError(
            f"polar: proper=True asks for a rotation, but a is {matrix.dtype} with shape "
            f"{matrix.shape}. Pass real square matrices, or leave proper off."
        )
    return _factors(matrix, spectral.svd(lax.stop_gradient(matrix)), side.lower() == "left", proper)
