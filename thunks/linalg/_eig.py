"""The eigendecomposition A V = V diag(w) of a general matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._kernels.branches import repair
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import identity_like, largest
from thunks._kernels.products import matmul
from thunks._kernels.schur import geev, to_complex
from thunks._ops.computed import computed_root
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import diagonal, square
from thunks.linalg._guard import as_linear
from thunks.linalg._solve import solution
from thunks.linalg._wide import join

Pair = tuple[Array, Array]
Result = tuple[Array, Array | None]  # the values, and perhaps the vectors


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class _Factors(NamedTuple):
    w: Array
    v: Array
    lu: LUFactors  # of V


class _Basis(NamedTuple):
    w: Array
    v: Array
    inverse: Array
    is_pivot: Array  # the entry of each vector that is real: its largest
    is_tied: Array  # for each two eigenvalues, whether rounding A could make them equal

    @staticmethod
    def of(a: Array, factors: _Factors) -> "_Basis":
        w, v, lu = factors
        inverse, rows = lu.inverse(), lax.broadcasted_iota(int, v.shape, v.ndim - 2)
        is_pivot = rows == jnp.where(v.imag == 0, abs(v), abs(v) - 1).argmax(-2, keepdims=True)
        noise = (abs(inverse).mT * matmul(abs(a), abs(v))).sum(-2, keepdims=True)
        is_apart = abs(w[..., None] - w[..., None, :]) > 8 * jnp.finfo(a.dtype).eps * (
            noise + noise.mT
        )
        return _Basis(w, v, inverse, is_pivot, ~is_apart & (identity_like(a) == 0))

    def is_defective(self, a: Array) -> Array:
        """Which eigenvalues are repeated, with vectors too near to parallel to stand for A.

        A gradient is a sum over the eigenvalues, whose terms then cancel. It loses digits in
        proportion to their condition numbers, up to the inverse of their gap. That is measured
        against the spectrum, or for a nearly nilpotent A, against the unit that a loss may have.
        """
        eps, w = jnp.finfo(self.w.dtype).eps, self.w[..., None]
        error = eps * abs(self.inverse).max(-1)
        scale = jnp.maximum(largest(w), largest(a).clip(max=1))
        is_close = (abs(w - w.mT) <= eps ** (2 / 3) * scale).sum(-1) > 1
        is_tied = self.is_tied.any(-1) | jnp.isnan(error)
        return is_close & (error > eps ** (1 / 2)) | is_tied & ~(error < eps ** (1 / 3))


def _geev(a: Array, *, vectors: bool) -> tuple[Array, ...]:
    """LAPACK can lose track of its own scaling, so a very large or small A is scaled here."""
    limit, size = jnp.finfo(a.dtype).maxexp // 4, jnp.maximum(largest(a.real), largest(a.imag))
    exponent = jnp.frexp(size)[1]
    excess = exponent - exponent.clip(-limit, limit)
    w, *v = geev(join(a, -excess), vectors=vectors)
    return join(w, excess[..., 0]), *v


# With V̇ = V Y, the equation A V̇ - V̇ diag(w) - V diag(ẇ) = R becomes
#   (wᵢ - wⱼ) Yᵢⱼ - δᵢⱼ ẇⱼ = (V⁻¹ R)ᵢⱼ,
# and the normalization gives the diagonal of Y. Column j involves no other pair than the jth, so a
# tie spoils only its own columns, and in the transposed system only if they have a cotangent.
# See Magnus, "On differentiating eigenvalues and eigenvectors" (1985).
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


@computed_root(_solve_by_gaps)
def _eig(x: Pair, a: Array, *, basis: _Basis) -> Pair:
    """Each vector has length 1 and a real pivot, and is an eigenvector."""
    w, v = x
    length, phase = (v * v.conj()).real.sum(-2), jnp.where(basis.is_pivot, v.imag, 0).sum(-2)
    return lax.complex((length - 1) / 2, phase), matmul(to_complex(a), v) - v * w[..., None, :]


@custom_vjp(name="eigvals")
def _eigvals(a: Array, *, factors: _Factors) -> Array:
    return _geev(a, vectors=False)[0]


# ẇ = diag(V⁻¹ Ȧ V), so dA = V⁻ᵀ diag(dw) Vᵀ, with no gap in it (Magnus, as above).
@_eigvals.defrule
def _eigvals_rule(a: Array, *, factors: _Factors) -> tuple[Array, Pullback]:
    w, v = _eig((factors.w, factors.v), a, basis=_Basis.of(lax.stop_gradient(a), factors))

    def pullback(dw: Array) -> tuple[Array]:
        da = solution(v.mT, dw[..., None] * v.mT, factors=factors.lu, transposed=True)
        return (da if jnp.iscomplexobj(a) else da.real,)

    return w, pullback


# A defective value has no derivative, so forward mode spoils its tangent. Reverse mode has to take
# a pair without cotangents for unused, here and at a tie. But Σ w² gives none at a nilpotent
# matrix, nor does an entry off the diagonal of V f(w) V⁻¹ at the identity. So the rule `nudges`
# such pairs by less than their errors, which takes away the exact zeros.
@custom_vjp(name="repeated eigenvalues")
def _guard(w: Array, v: Array | None, *, defective: Array, nudges: Result) -> Result:
    return w, v


@_guard.defrule
def _guard_rule(
    w: Array, v: Array | None, *, defective: Array, nudges: Result
) -> tuple[Result, Pullback]:
    moved = _guard(*jax.tree.map(jnp.add, (w, v), nudges), defective=defective, nudges=nudges)
    pull, push = Partial(_spoil_if_used, mask=defective), Partial(_spoil, mask=defective)
    like = lax.stop_gradient(w)
    return moved, lambda d: (as_linear(pull, push, d[0], like), d[1])


@_guard.defjvp
def _guard_jvp(
    primals: Result, tangents: Result, *, defective: Array, nudges: Result
) -> tuple[Result, Result]:
    value = _guard(*primals, defective=defective, nudges=nudges)
    return value, (_spoil(tangents[0], defective), tangents[1])


def _spoil(x: Array, mask: Array) -> Array:
    return x * jnp.where(mask, jnp.nan, 1).astype(x.dtype)


def _spoil_if_used(dw: Array, mask: Array) -> Array:
    return _spoil(dw, mask & (dw != 0))


def _decompose(a: Array, *, vectors: bool) -> Pair:
    """Without `vectors`, they are computed only if the result is differentiated."""
    fixed, eps = lax.stop_gradient(a), jnp.finfo(a.dtype).eps
    w, v = _geev(fixed, vectors=True)
    factors = _Factors(w, v, LUFactors.of(v))

    def defects() -> tuple[Array, Array]:
        defective = _Basis.of(fixed, factors).is_defective(fixed)
        size = jnp.maximum(abs(w), largest(fixed)[..., 0])
        return defective, to_complex(jnp.where(defective, 2 * eps * size, 0))

    # Nearly parallel vectors leave a small pivot. Without one, a gradient of values needs no V⁻¹.
    is_doubtful = (abs(factors.lu.diagonal) < eps ** (1 / 3)).any(-1, keepdims=True)
    defective, shift = repair((jnp.zeros_like(w, bool), jnp.zeros_like(w)), is_doubtful, defects)
    if not vectors:
        values = _eigvals(a, factors=factors)
        return _guard(values, None, defective=defective, nudges=(shift, None))
    basis = _Basis.of(fixed, factors)
    tied, rows = basis.is_tied.any(-1), lax.broadcasted_iota(w.real.dtype, v.shape, v.ndim - 2)
    tilt = to_complex(jnp.where(tied[..., None, :], eps**2 * jnp.cos(rows), 0))
    return _guard(*_eig((w, v), a, basis=basis), defective=defective, nudges=(shift, tilt))


@op
def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and right eigenvectors of a general square matrix.

    It returns the named pair `(eigenvalues, eigenvectors)`, always complex and in no set order.
    Each vector is a column of length 1 whose largest entry is real, and derivatives keep that
    normalization. A derivative that involves a repeated eigenvalue or its vector is NaN.

    Args:
        a: Matrices of shape (..., n, n). For a Hermitian matrix, `eigh` is faster.

    >>> slope = lambda a: (lambda v: (v[0, 1] / v[1, 1]).real)(thunks.linalg.eig(a).eigenvectors)
    >>> print(jax.grad(slope)(jnp.diag(jnp.array([1.0, 5.0])))[0, 1])
    0.25
    """
    matrix = square("eig", a)
    if matrix.size == 0:
        return EigResult(to_complex(diagonal(matrix)), to_complex(matrix))
    return EigResult(*_decompose(matrix, vectors=True))


@op
def eigvals(a: ArrayLike) -> Array:
    """The eigenvalues of a general square matrix, always complex and in no set order.

    If a repeated eigenvalue has a full set of eigenvectors, the gradient is right for a loss that
    treats its copies alike, such as their sum. Second derivatives are NaN there.

    If it lacks some, the matrix is defective and the gradient is NaN. But rounding may move the
    copies so far apart that at least a third of the gradient's digits are right, and then it is
    returned.

    Args:
        a: Matrices of shape (..., n, n). For a Hermitian matrix, `eigvalsh` is faster.

    >>> radius = lambda a: abs(thunks.linalg.eigvals(a)).max()
    >>> print(jax.grad(radius)(jnp.array([[1.0, 2.0], [0.0, 3.0]]))[1].round(3))
    [1. 1.]
    """
    matrix = square("eigvals", a)
    return _decompose(matrix, vectors=False)[0] if matrix.size else to_complex(diagonal(matrix))
