"""What depends on k eigenvectors or singular vectors only through their span.

An orthonormal basis Y of that span is a smooth function of A, whatever ties there are on either
side of the cut. It is defined by an equation, so it has derivatives of every order, and they divide
only by the gaps across the cut. Of all such bases, Y is the one nearest to the vectors held.
"""

import operator
from typing import SupportsIndex

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._base.flags import boolean
from thunks._kernels import spectral
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul, symmetric_product
from thunks._ops.computed import computed_root
from thunks._ops.op import op
from thunks.linalg import _ties
from thunks.linalg._common import hermitian_part, matrices, square
from thunks.linalg._eigh import Basis, eigenvalue_rounding
from thunks.linalg._svd import Factors, singular_value_rounding
from thunks.linalg._ties import weighted

Pair = tuple[Array, Array]


def _drift(y: Array, held: Array) -> Pair:
    """How Y has stretched, and turned within its span: the two parts of Yᴴ Ẏ, to first order."""
    gram, overlap = matmul(adjoint(y), y), matmul(adjoint(held), y)
    return (gram - identity_like(gram)) / 2, (overlap - adjoint(overlap)) / 2


def _outside(y: Array, x: Array) -> Array:
    """(I - Y Yᴴ) X."""
    return x - matmul(y, matmul(adjoint(y), x))


def _across(values: Array, errors: Array, k: int) -> Array:
    """1 / (xⱼ - xᵢ) for a kept j and a dropped i, and NaN if the cut splits a tie."""
    tied = _ties.are_tied(values, errors)[..., k:, :k]
    return _ties.reciprocal(_ties.gaps(values)[..., k:, :k], tied, jnp.nan)


# The span is invariant: (I - Y Yᴴ) A Y = 0. In the eigenbasis, the Jacobian multiplies the kept
# rows of Vᴴ Ẏ by 1, and the others by the gaps.
def _invariance(y: Array, a: Array, *, v: Array) -> Array:
    k = y.shape[-1]
    stretch, turn = _drift(y, v[..., :k])
    leak = matmul(adjoint(v[..., k:]), _outside(y, matmul(a, y)))
    return jnp.concatenate([stretch + turn, -leak], -2)


def _divide(_: object, b: Array, *, v: Array, inverse: Array, transpose: bool) -> Array:
    k = b.shape[-1]
    factors = jnp.concatenate([jnp.ones_like(b[..., :k, :]), inverse.astype(b.dtype)], -2)
    return matmul(v.mT, b) * factors if transpose else matmul(v, b * factors)


_eigenspace = computed_root(_divide)(_invariance)


# The spans of Y and Z belong together: (I - Y Yᴴ) A Z = 0 and (I - Z Zᴴ) Aᴴ Y = 0. With the drift
# added in, the kept values S and the dropped part A₂ of A, the Jacobian is Hermitian:
#   (Ẏ, Ż) ↦ (A₂ Ż - Ẏ S,  A₂ᴴ Ẏ - Ż S).
# Along the dropped vectors, Ẏ + Ż comes from dividing by gaps and Ẏ - Ż by sums.
def _pairing(spans: Pair, a: Array, *, svd: Factors) -> Pair:
    (y, z), (u, s, vh), k = spans, svd, spans[0].shape[-1]

    def side(y: Array, image: Array, held: Array) -> Array:
        stretch, turn = _drift(y, held)
        return _outside(y, image) + matmul(held, weighted(stretch - turn, s[..., :k]))

    return side(y, matmul(a, z), u[..., :k]), side(
        z, adjoint(matmul(adjoint(y), a)), adjoint(vh[..., :k, :])
    )


def _unpair(_: object, b: Pair, *, svd: Factors, inverse: Array, transpose: bool) -> Pair:
    k = inverse.shape[-1]
    u, s, vh = (x.conj() if transpose else x for x in svd)
    u, v, dropped = u[..., k:], adjoint(vh[..., k:, :]), s[..., k:, None]
    p, q = matmul(adjoint(u), b[0]), matmul(adjoint(v), b[1])
    plus = (p + q) * (dropped * inverse / 2).astype(p.dtype)
    minus = (p - q) * (dropped / (dropped + s[..., None, :k]) / 2).astype(p.dtype)
    scale = -1 / s[..., :k]
    return weighted(b[0] + matmul(u, plus - minus), scale), weighted(
        b[1] + matmul(v, plus + minus), scale
    )


_singular_spaces = computed_root(_unpair)(_pairing)


def _count(name: str, k: SupportsIndex, most: int | None = None) -> int:
    try:
        count = operator.index(k)
    except TypeError:
        raise TypeError(f"{name}: k is {k!r}. Pass a Python integer.") from None
    if count < 0 or (most is not None and count > most):
        limits = "of at least 0" if most is None else f"from 0 to the size of a, {most}"
        raise ValueError(f"{name}: k is {count}. Pass a number {limits}.")
    return count


def project(name: str, a: Array, basis: Basis, k: int, largest: bool) -> Array:
    k, (w, v), errors = (
        _count(name, k, a.shape[-1]),
        basis,
        eigenvalue_rounding(a, None, basis).errors(),
    )
    if boolean(name, "largest", largest):
        w, v, errors = w[..., ::-1], v[..., ::-1], errors[..., ::-1]
    y = _eigenspace(v[..., :k], hermitian_part(a), v=v, inverse=_across(w, errors, k))
    return symmetric_product(y, adjoint(y))


@op
def projector(a: ArrayLike, k: int, *, largest: bool = False) -> Array:
    """The orthogonal projector onto the eigenvectors of the `k` smallest eigenvalues.

    That is `v[:, :k] @ v[:, :k]^H`, for the eigenvectors `v` from `eigh`. Derivatives of every
    order are right at tied eigenvalues too, unless one that is kept is tied with one that is left
    out. Then they are NaN.

    Args:
        a: Hermitian matrices.
        k: How many eigenvectors to keep, as a Python integer.
        largest: Whether to take the `k` largest eigenvalues instead.

    >>> a = jnp.diag(jnp.array([1.0, 1.0, 3.0]))
    >>> print(jax.grad(lambda a: thunks.linalg.projector(a, 2)[0, 2])(a)[0, 2])
    -0.25
    """
    matrix = square("projector", a)
    return project("projector", matrix, spectral.eigh(lax.stop_gradient(matrix)), k, largest)


@op
def low_rank(a: ArrayLike, k: int) -> Array:
    """The best approximation of `a` whose rank is at most `k`.

    That is `(u[:, :k] * s[:k]) @ vh[:k]`, for the factors from `svd`. Derivatives of every order
    are right at tied singular values too, unless one that is kept is tied with one that is left
    out. Then they are NaN.

    Args:
        a: Matrices of any shape.
        k: The rank, as a Python integer.

    >>> a = jnp.diag(jnp.array([3.0, 3.0, 1.0]))
    >>> print(jax.grad(lambda a: thunks.linalg.low_rank(a, 2)[0, 1])(a)[0, 1])
    1.0
    """
    (matrix,), k = matrices("low_rank", a=(a, "mn")), _count("low_rank", k)
    if k >= min(matrix.shape[-2:]):
        return matrix
    svd = spectral.svd(lax.stop_gradient(matrix))
    inverse = _across(svd[1], singular_value_rounding(matrix, svd).errors(), k)
    leading = svd[0][..., :k], adjoint(svd[2][..., :k, :])
    y, _ = _singular_spaces(leading, matrix, svd=svd, inverse=inverse)
    return matmul(y, matmul(adjoint(y), matrix))
