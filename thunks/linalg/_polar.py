"""The polar decomposition A = Q H."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._base.flags import boolean
from thunks._kernels import spectral
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul, symmetric_product
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp, implicit
from thunks.linalg import _ties
from thunks.linalg._common import add_to_diagonal, hermitian_part, matrices
from thunks.linalg._svd import Factors, singular_value_rounding, transposed

Outputs = tuple[Array, Array, Array, Array]


def _quotient(b: Array, d: Array, *, factors: Array) -> Array:
    return b * factors.astype(b.dtype)


_division = functools.partial(
    implicit, _quotient, linear_solve=_ties.by_factors, name="polar", check=False
)
_divide_by_sums = _division(lambda k, b, d: matmul(d, k) + matmul(k, d) - b)
_divide_by_values = _division(lambda x, b, d: matmul(x, d) - b)


@custom_vjp(name="polar")
def _polar(a: Array, *, svd: Factors, errors: Array, left: bool, proper: bool) -> Outputs:
    """Q and H, and for the rule U = Q V and D = Uᴴ A V, where V is held constant."""
    u, s, vh = svd
    basis = u if left else adjoint(vh)
    h = symmetric_product(_ties.weighted(basis, s), adjoint(basis))
    return matmul(u, vh), h, u, add_to_diagonal(jnp.zeros_like(vh), s.astype(vh.dtype))


# For a tall A, differentiate A V = U D with Uᴴ U = I and D = Dᴴ. That gives
#   G V = U (K + G_D) + (I - U Uᴴ) G_U D⁻¹,  where  D K + K D = B - Bᴴ  and  B = Uᴴ G_U + D G_D.
# D is diagonal here, so this divides by sᵢ + sⱼ, never by a gap, and ties do no harm. The factors
# are Q = U Vᴴ, and H = V D Vᴴ on the right or A V Uᴴ on the left.
@functools.partial(_polar.defrule, symbolic_zeros=True)
def _polar_rule(
    a: Array, *, svd: Factors, errors: Array, left: bool, proper: bool
) -> tuple[Outputs, Pullback]:
    _, _, u, d = outputs = _polar(a, svd=svd, errors=errors, left=left, proper=proper)
    _, s, vh = svd

    def turn(b: Array, undefined: float) -> Array:
        """K. `undefined` stands for a quotient by zero, where Q is not unique."""
        is_noise = abs(_ties.sums(s)) <= _ties.ZERO * _ties.sums(errors)
        factors = _ties.reciprocal(_ties.sums(s), is_noise, undefined)
        if not jnp.iscomplexobj(b):  # K has no diagonal, and rounding must not give it one
            factors = jnp.where(identity_like(b) == 0, factors, 0)
        return _divide_by_sums(b - adjoint(b), d, factors=factors)

    def pullback(cotangents: tuple[Array | None, ...]) -> tuple[Array]:
        gq, gh, gu, gd = (None if dy is None else dy.conj() for dy in cotangents)
        # H alone keeps its derivative at a fixed rank, unless two rotations are equally near.
        undefined, direct = 0.0 if gq is None and not proper else jnp.nan, None
        if gq is not None:
            gu = _sum(gu, matmul(gq, adjoint(vh)))
        if gh is not None and left:
            direct = matmul(hermitian_part(gh), u)
            gu = _sum(gu, matmul(direct, d))
        elif gh is not None:
            gd = _sum(gd, matmul(matmul(vh, gh), adjoint(vh)))
        gd = None if gd is None else hermitian_part(gd)
        inside = None if gu is None else matmul(adjoint(u), gu)
        b = _sum(inside, None if gd is None else matmul(d, gd))
        g = _sum(matmul(u, _sum(turn(b, undefined), gd)), direct)
        if gu is not None and inside is not None and a.shape[-2] > a.shape[-1]:
            factors = _ties.reciprocal(s, _ties.is_zero(s, errors), undefined)[..., None, :]
            g += _divide_by_values(gu - matmul(u, inside), d, factors=factors)
        return (matmul(g, vh).conj(),)

    return outputs, pullback


def _sum(*terms: Array | None) -> Array:
    return functools.reduce(jnp.add, [x for x in terms if x is not None])


def _factors(a: Array, svd: Factors, left: bool, proper: bool) -> tuple[Array, Array]:
    if a.shape[-2] < a.shape[-1]:
        q, h = _factors(a.mT, transposed(svd), not left, proper)
        return q.mT, h.mT
    (u, s, vh), errors = svd, singular_value_rounding(a, svd).errors()
    if proper and a.shape[-1]:  # a reflection is cheapest to undo along the least singular value
        is_reflection = jnp.linalg.det(matmul(u, vh)) < 0
        signs = jnp.ones_like(s).at[..., -1].set(jnp.where(is_reflection, -1.0, 1.0))
        u, s = _ties.weighted(u, signs), s * signs
    return _polar(a, svd=(u, s, vh), errors=errors, left=left, proper=proper)[:2]


@op
def polar(a: ArrayLike, side: str = "right", *, proper: bool = False) -> tuple[Array, Array]:
    """The polar decomposition `a = u @ p`, as the pair `(u, p)` that `scipy.linalg.polar` gives.

    `u` is the nearest matrix to `a` that has orthonormal columns or rows, and `p` is positive
    semi-definite. Derivatives are right wherever `a` has full rank, even at tied singular values.
    At a lower rank `u` is not unique, and its derivatives are NaN unless only a sign is left open.

    Args:
        a: Matrices of any shape.
        side: "right" for `a = u @ p`, or "left" for `a = p @ u`.
        proper: Whether `u` must be a rotation, with determinant 1. `a` must then be real and
            square. If its determinant is negative, `p` has a negative eigenvalue. Derivatives are
            right wherever the nearest rotation is unique, as when aligning points that lie in a
            plane, and are NaN elsewhere.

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
