"""The determinant, with derivatives to third order at any rank."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.branches import repair
from thunks._kernels.lu import LUFactors, RankRevealingFactors
from thunks._kernels.matrices import identity_like
from thunks._kernels.products import matmul
from thunks._ops.computed import computed
from thunks._ops.op import Pullback, op
from thunks.linalg._common import add_to_diagonal, square
from thunks.linalg._lu import LU
from thunks.linalg._solve import factorize
from thunks.linalg._wide import all_but_one, join, product

ORDER = 3  # of the derivatives that hold at any rank, and of the block that is expanded by minors


def _from_factors(factors: LUFactors) -> Array:
    return join(*product(factors.signed_diagonal()))


# ẏ = Σ C ∘ Ȧ, where C is the matrix of cofactors (Jacobi's formula).
@computed
def _det(y: Array, a: Array, *, factors: LUFactors) -> Pullback:
    def pullback(dy: Array) -> tuple[Array]:
        if a.shape[-1] > ORDER:
            return (
                dy[..., None, None] * _cofactors(_cofactors_of(lax.stop_gradient(a), factors), a),
            )
        return (dy[..., None, None] * _nan_unless_finite(a) * _by_minors(a),)

    return pullback


def _nan_unless_finite(a: Array) -> Array:
    return jnp.where(jnp.isfinite(a).all((-2, -1), keepdims=True), 1, jnp.nan).astype(a.dtype)


def _by_minors(a: Array) -> Array:
    """The cofactors of up to 3 rows, as polynomials. Minors this small gain nothing by pivots."""
    if a.shape[-1] < 2:
        return jnp.ones_like(a)
    if a.shape[-1] == 2:
        return jnp.where(identity_like(a) != 0, a, -a)[..., ::-1, ::-1]

    def minor(i: int, j: int) -> Array:
        (p, q), (r, s) = ([a[..., (i + k) % 3, (j + l) % 3] for l in (1, 2)] for k in (1, 2))
        return p * s - q * r

    return jnp.stack([jnp.stack([minor(i, j) for j in range(3)], -1) for i in range(3)], -2)


def _cofactors_of(a: Array, factors: LUFactors) -> Array:
    """det(A) A⁻ᵀ is accurate however close A is to singular, until a factor leaves the range.

    Then A = X D Y gives C(A) = det(X Y) X⁻ᵀ C(D) Y⁻ᵀ.
    """
    y, z = _from_factors(factors)[..., None, None], factors.inverse(transpose=True)
    is_normal = jnp.isfinite(y) & (abs(y) >= jnp.finfo(y.dtype).tiny)
    failed = ~(is_normal & jnp.isfinite(z).all((-2, -1), keepdims=True))

    def at_any_rank() -> Array:
        xdy = RankRevealingFactors.of(a)
        c = all_but_one(xdy.diagonal) * xdy.sign[..., None] * _nan_unless_finite(a)[..., 0]
        return xdy.reduce_transposed(add_to_diagonal(jnp.zeros_like(a), c))

    return jnp.where(failed, 1, y) * repair(z, failed, at_any_rank)


# Near A, the cofactors are det(X Y) X⁻ᵀ C(D + B) Y⁻ᵀ, where B = X⁻¹ (change of A) Y⁻¹. The
# derivative of det(A) A⁻ᵀ would instead cancel as many digits as A's condition number has.
@computed
def _cofactors(c: Array, a: Array) -> Pullback:
    def pullback(dc: Array) -> tuple[Array]:
        xdy = RankRevealingFactors.of(lax.stop_gradient(a))

        def cofactors(a: Array) -> Array:
            c = _near_diagonal(xdy.diagonal, xdy.reduce(a - lax.stop_gradient(a)))
            return xdy.sign[..., None, None] * xdy.reduce_transposed(c)

        return jax.vjp(cofactors, a)[1](dc)  # type: ignore[no-any-return]

    return pullback


# Split M after all but its last three rows, which hold the smallest of D. With Z = M₁₁⁻¹ and the
# Schur complement S = M₂₂ - M₂₁ Z M₁₂, nothing divides by those three:
#   C(M)ᵀ = det(M₁₁) (det(S) diag(Z, 0) + [-Z M₁₂; I] C(S)ᵀ [-M₂₁ Z, I]).
# To stay in range, M = W (D + B), where W makes M₁₁ the identity and has determinant 1.
def _near_diagonal(d: Array, b: Array) -> Array:
    """C(D + B), for a B whose value is zero."""
    k = d.shape[-1] - ORDER
    leading = jnp.where(d[..., :k] == 0, 1, d[..., :k])
    mantissa, e = product(leading)
    third = join(jnp.ones_like(mantissa), e // 3)
    trailing = jnp.stack([third, third, join(mantissa, e - 2 * (e // 3))], -1)
    w = jnp.concatenate([1 / leading, trailing], -1)[..., None]
    m = add_to_diagonal(w * b, jnp.concatenate([jnp.ones_like(leading), trailing * d[..., k:]], -1))

    m11 = LU(m[..., :k, :k])
    z, (sign, logarithm) = m11.inverse(), m11.slogdet()
    right, left = -matmul(z, m[..., :k, k:]), -matmul(m[..., k:, :k], z)
    s = m[..., k:, k:] + matmul(m[..., k:, :k], right)
    c, eye = _by_minors(s), identity_like(s) + jnp.zeros_like(s)
    outer = matmul(
        matmul(jnp.concatenate([right, eye], -2), c.mT), jnp.concatenate([left, eye], -1)
    )
    inner = (s * c)[..., :1, :].sum(-1, keepdims=True) * z
    adjugate = outer + jnp.pad(inner, [(0, 0)] * (z.ndim - 2) + [(0, ORDER)] * 2)
    result = w * (sign * jnp.exp(logarithm).astype(sign.dtype))[..., None, None] * adjugate.mT

    # With more than three zeros in D, the cofactors and their first two derivatives are zero. So
    # is this power, and its later derivatives are not finite, which says that we do not know them.
    is_flat = (d[..., k - 1] == 0)[..., None, None]
    unknown = jnp.where(is_flat, (b.real + b.imag).sum((-2, -1), keepdims=True), 1) ** 2.5
    return jnp.where(is_flat, unknown.astype(b.dtype), result)


@op
def det(a: ArrayLike) -> Array:
    """The determinant of `a`.

    Its first three derivatives are right even if `a` is singular, whatever its rank. For a large
    matrix, `slogdet` is faster to differentiate twice, and does not overflow.

    Args:
        a: Matrices of shape (..., n, n).

    >>> print(jax.grad(thunks.linalg.det)(jnp.diag(jnp.array([0.0, 2.0, 3.0, 4.0])))[0, 0])
    24.0
    """
    matrix = square("det", a)
    factors = factorize(matrix)
    return _det(_from_factors(factors), matrix, factors=factors)
