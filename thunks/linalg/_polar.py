"""The polar decomposition A = Q H."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._flags import boolean
from thunks._kernels import spectral
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul
from thunks._op import Pullback, op
from thunks._rules import custom_vjp, implicit
from thunks.linalg import _ties
from thunks.linalg._common import hermitian_part, matrices
from thunks.linalg._svd import Factors, singular_value_errors, transposed


def _lyapunov(k: Array, b: Array, h: Array) -> Array:
    return matmul(h, k) + matmul(k, h) - b


def _by_division(residual: object) -> "custom_vjp[..., Array]":
    return implicit(
        lambda b, h, *, inverse: b * inverse.astype(b.dtype),
        residual,
        linear_solve=lambda _, b, *, inverse: b * inverse.astype(b.dtype),
        name="polar",
    )


_divide_by_sums = _by_division(_lyapunov)
_divide_by_values = _by_division(lambda x, b, h: matmul(x, h) - b)


@custom_vjp(name="polar")
def _turned(a: Array, *, svd: Factors, errors: Array, proper: bool) -> Array:
    """Q V, for the V that is held constant. In that basis H is diagonal here, but not nearby."""
    return svd[0]


# For a tall A, Q̇ = Q Ω + (I - Q Qᴴ) Ȧ H⁻¹, where H Ω + Ω H = Qᴴ Ȧ - Ȧᴴ Q. So
#   G = Q K + (I - Q Qᴴ) G_Q H⁻¹,  where  H K + K H = Qᴴ G_Q - G_Qᴴ Q.
# That divides by sᵢ + sⱼ, never by a gap, so ties do no harm.
@_turned.defrule
def _turned_rule(a: Array, *, svd: Factors, errors: Array, proper: bool) -> tuple[Array, Pullback]:
    q = _turned(a, svd=svd, errors=errors, proper=proper)
    _, s, vh = svd

    def pullback(dq: Array) -> tuple[Array]:
        h = matmul(adjoint(q), matmul(a, adjoint(vh)))  # only higher derivatives compute it
        b = matmul(adjoint(q), dq.conj())
        is_noise = abs(_ties.sums(s)) <= _ties.ZERO * _ties.sums(errors)
        inverse = _ties.reciprocal(_ties.sums(s), is_noise)
        if proper:  # where two rotations are equally near
            inverse = jnp.where(is_noise & (identity_like(b) == 0), jnp.nan, inverse)
        g = matmul(q, _divide_by_sums(b - adjoint(b), h, inverse=inverse))
        if a.shape[-2] > a.shape[-1]:
            inverse = _ties.reciprocal(s, _ties.is_zero(s, errors))[..., None, :]
            g += _divide_by_values(dq.conj() - matmul(q, b), h, inverse=inverse)
        return (matmul(g, vh).conj(),)

    return q, pullback


def _unitary(a: Array, svd: Factors, proper: bool) -> Array:
    if a.shape[-2] < a.shape[-1]:
        return _unitary(a.mT, transposed(svd), proper).mT
    (u, s, vh), errors = svd, singular_value_errors(a, svd)
    if proper and a.shape[-1]:  # a reflection is cheapest to undo along the least singular value
        is_reflection = jnp.linalg.det(u) * jnp.linalg.det(vh) < 0
        signs = jnp.ones_like(s).at[..., -1].set(jnp.where(is_reflection, -1.0, 1.0))
        u, s = _ties.weighted(u, signs), s * signs
    return matmul(_turned(a, svd=(u, s, vh), errors=errors, proper=proper), vh)


@op
def polar(a: ArrayLike, side: str = "right", *, proper: bool = False) -> tuple[Array, Array]:
    """`(u, p)` with `a = u @ p`, as `scipy.linalg.polar`.

    `u` has orthonormal columns or rows, and `p` is positive semi-definite. Derivatives exist
    wherever `a` has full rank, tied singular values included.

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
    u = _unitary(matrix, spectral.svd(lax.stop_gradient(matrix)), proper)
    p = matmul(adjoint(u), matrix) if side.lower() == "right" else matmul(matrix, adjoint(u))
    return u, hermitian_part(p)
