"""The determinant, with first and second derivatives at any rank."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.branches import repair
from thunks._kernels.matrices import identity_like
from thunks._kernels.products import matmul
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import add_to_diagonal, diagonal, square
from thunks.linalg._solve import LU


def _is_normal(x: Array) -> Array:
    return jnp.isfinite(x) & (abs(x) >= jnp.finfo(x.dtype).tiny)


def _from_factors(lu: LU) -> Array:
    rows = lax.broadcasted_iota(lu.pivots.dtype, lu.pivots.shape, lu.pivots.ndim - 1)
    d = jnp.where(lu.pivots == rows, 1, -1) * diagonal(lu.packed)
    product = d.prod(-1)  # which may overflow or underflow on its way
    by_logarithms = jnp.sign(d).prod(-1) * jnp.exp(jnp.log(abs(d)).sum(-1))
    return jnp.where(_is_normal(product), product, jnp.where((d == 0).any(-1), 0, by_logarithms))


@custom_vjp(name="det")
def _det(a: Array, *, lu: LU) -> Array:
    return _from_factors(lu)


# ẏ = Σ C ∘ Ȧ, where C is the matrix of cofactors.
@_det.defrule
def _det_rule(a: Array, *, lu: LU) -> tuple[Array, Pullback]:
    return _det(a, lu=lu), lambda dy: (dy[..., None, None] * _cofactors(a, lu=lu),)


def _all_but_one(s: Array) -> Array:
    """The product of all the other entries along the last axis, without dividing."""
    ones = jnp.ones_like(s[..., :1])
    before = jnp.cumprod(jnp.concatenate([ones, s[..., :-1]], -1), -1)
    return before * lax.cumprod(jnp.concatenate([s[..., 1:], ones], -1), s.ndim - 1, reverse=True)


def _rotations(a: Array) -> tuple[Array, Array, Array, Array]:
    """A = U S Vᴴ gives C(A) = det(U Vᴴ) conj(U) C(S) conj(Vᴴ)."""
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return jnp.linalg.det(matmul(u, vh))[..., None, None], u.conj(), s, vh.conj()


@custom_vjp(name="cofactors")
def _cofactors(a: Array, *, lu: LU) -> Array:
    """det(A) A⁻ᵀ is accurate however close A is to singular, until it divides by zero."""
    y = _from_factors(lu)[..., None, None]
    c = y * lu.solve(identity_like(a) + jnp.zeros_like(a)).mT
    failed = ~(_is_normal(y) & jnp.isfinite(c).all((-2, -1), keepdims=True))

    def by_svd() -> Array:
        phase, u, s, vh = _rotations(a)
        return phase * matmul(u * _all_but_one(s)[..., None, :], vh)

    return repair(c, failed, by_svd)


# At a diagonal S, let pᵢⱼ be the product of all s but sᵢ and sⱼ. A change B moves the cofactors by
#   Ċᵢⱼ = -pᵢⱼ Bⱼᵢ  off the diagonal,  and  Ċᵢᵢ = Σₖ≠ᵢ pᵢₖ Bₖₖ.
# This is the Hessian of det, so it is its own transpose.
@_cofactors.defrule
def _cofactors_rule(a: Array, *, lu: LU) -> tuple[Array, Pullback]:
    def pullback(dc: Array) -> tuple[Array]:
        phase, u, s, vh = _rotations(a)
        on_diagonal = identity_like(a) != 0
        p = jnp.where(on_diagonal, 0, _all_but_one(jnp.where(on_diagonal, 1, s[..., None, :])))
        b = matmul(matmul(u.mT, dc), vh.mT)
        change = add_to_diagonal(-p * b.mT, (p * diagonal(b)[..., None, :]).sum(-1))
        return (phase * matmul(matmul(u, change), vh),)

    return _cofactors(a, lu=lu), pullback


def _expand(a: Array, row: int, columns: list[int]) -> Array:
    """Laplace's expansion: a polynomial, which JAX differentiates rightly everywhere."""
    if len(columns) == 1:
        return a[..., row, columns[0]]
    minors = [a[..., row, j] * _expand(a, row + 1, [k for k in columns if k != j]) for j in columns]
    return sum(minors[2::2], minors[0]) - sum(minors[3::2], minors[1])


@op
def det(a: ArrayLike) -> Array:
    """The determinant. Its gradient is the matrix of cofactors, at any rank.

    >>> print(jax.grad(thunks.linalg.det)(jnp.diag(jnp.array([0.0, 2.0, 3.0, 4.0])))[0, 0])
    24.0
    """
    matrix = square("det", a)
    if (n := matrix.shape[-1]) == 0:
        return jnp.ones(matrix.shape[:-2], matrix.dtype)
    if n in (1, 2, 3):
        return _expand(matrix, 0, list(range(n)))
    return _det(matrix, lu=LU.of(lax.stop_gradient(matrix)))
