"""The eigendecomposition A V = V diag(w) of a general matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import identity_like
from thunks._kernels.products import matmul
from thunks._kernels.schur import geev, to_complex
from thunks._op import Pullback, op
from thunks._rules import custom_vjp, implicit
from thunks.linalg._common import diagonal, square
from thunks.linalg._solve import solve

Pair = tuple[Array, Array]


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class _Basis(NamedTuple):
    w: Array
    v: Array
    inverse: Array
    is_pivot: Array  # the entry of each vector that is real: its largest
    is_tied: Array  # for each two eigenvalues, whether rounding A could make them equal

    @staticmethod
    def of(a: Array) -> "_Basis":
        w, v = geev(a, vectors=True)
        inverse, rows = LUFactors.of(v).inverse(), lax.broadcasted_iota(int, v.shape, v.ndim - 2)
        is_pivot = rows == jnp.where(v.imag == 0, abs(v), abs(v) - 1).argmax(-2, keepdims=True)
        noise = (abs(inverse).mT * matmul(abs(a), abs(v))).sum(-2, keepdims=True)
        is_apart = abs(w[..., None] - w[..., None, :]) > 8 * jnp.finfo(a.dtype).eps * (
            noise + noise.mT
        )
        return _Basis(w, v, inverse, is_pivot, ~is_apart & (identity_like(a) == 0))


def _residual(x: Pair, a: Array, *, basis: _Basis) -> Pair:
    """Each vector has length 1 and a real pivot, and is an eigenvector."""
    w, v = x
    length, phase = (v * v.conj()).real.sum(-2), jnp.where(basis.is_pivot, v.imag, 0).sum(-2)
    return lax.complex((length - 1) / 2, phase), matmul(to_complex(a), v) - v * w[..., None, :]


# With V̇ = V Y, the equation A V̇ - V̇ diag(w) - V diag(ẇ) = R becomes
#   (wᵢ - wⱼ) Yᵢⱼ - δᵢⱼ ẇⱼ = (V⁻¹ R)ᵢⱼ,
# and the normalization gives the diagonal of Y. Column j involves no other pair than the jth, so a
# tie spoils only its own columns, and in the transposed system only if they have a cotangent.
def _solve_by_gaps(_: object, b: Pair, *, basis: _Basis, transpose: bool) -> Pair:
    w, v, inverse, is_pivot, is_tied = basis
    is_skipped = is_tied | (identity_like(v) != 0)
    gaps = jnp.where(is_skipped, 1, w[..., None] - w[..., None, :])

    def at_pivots(x: Array) -> Array:
        return jnp.where(is_pivot, x, 0).sum(-2)

    def change(b: Pair) -> Pair:
        normalization, p = b[0], matmul(inverse, b[1])
        y = matmul(v, jnp.where(is_skipped, 0, p / gaps))
        stretch = normalization.real - (v.conj() * y).real.sum(-2)
        turn = (normalization.imag - at_pivots(y.imag)) / at_pivots(v.real)
        return -diagonal(p), y + v * lax.complex(stretch, turn)[..., None, :]

    is_spoiled = is_tied.any(-2)
    if transpose:
        is_spoiled &= (b[0] != 0) | (b[1] != 0).any(-2)
    values, vectors = jax.vjp(change, b)[1](b)[0] if transpose else change(b)
    return values, jnp.where(is_spoiled[..., None, :], jnp.nan, vectors)


_eig = implicit(
    lambda a, *, basis: (basis.w, basis.v), _residual, linear_solve=_solve_by_gaps, name="eig"
)


def _decompose(a: Array) -> Pair:
    return _eig(a, basis=_Basis.of(lax.stop_gradient(a)))


@custom_vjp(name="eigvals")
def _eigvals(a: Array) -> Array:
    return geev(a, vectors=False)[0]


# ẇ = diag(V⁻¹ Ȧ V), so dA = V⁻ᵀ diag(dw) Vᵀ, with no gap in it.
@_eigvals.defrule
def _eigvals_rule(a: Array) -> tuple[Array, Pullback]:
    w, v = _decompose(a)

    def pullback(dw: Array) -> tuple[Array]:
        da = solve(v.mT, dw[..., None] * v.mT)
        return (da if jnp.iscomplexobj(a) else da.real,)

    return w, pullback


@op
def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and right eigenvectors of a square matrix, complex and in no set order.

    A derivative that involves a repeated eigenvalue or its vector is NaN.

    Args:
        a: Shape (..., n, n). For a Hermitian matrix, `eigh` is faster.

    Returns:
        `(eigenvalues, eigenvectors)`. Each vector is a column of length 1, whose largest entry is
        real. Derivatives keep that normalization.

    >>> slope = lambda a: (lambda v: (v[0, 1] / v[1, 1]).real)(thunks.linalg.eig(a).eigenvectors)
    >>> print(jax.grad(slope)(jnp.diag(jnp.array([1.0, 5.0])))[0, 1])
    0.25
    """
    matrix = square("eig", a)
    if matrix.size == 0:
        return EigResult(to_complex(diagonal(matrix)), to_complex(matrix))
    return EigResult(*_decompose(matrix))


@op
def eigvals(a: ArrayLike) -> Array:
    """The eigenvalues of a square matrix, complex and in no set order.

    At a repeated eigenvalue with a full set of vectors, the gradient is right for a loss that
    treats the copies alike, and second derivatives are NaN.

    Args:
        a: Shape (..., n, n). For a Hermitian matrix, `eigvalsh` is faster.

    >>> radius = lambda a: abs(thunks.linalg.eigvals(a)).max()
    >>> print(jax.grad(radius)(jnp.array([[1.0, 2.0], [0.0, 3.0]]))[1].round(3))
    [1. 1.]
    """
    matrix = square("eigvals", a)
    return _eigvals(matrix) if matrix.size else to_complex(diagonal(matrix))
