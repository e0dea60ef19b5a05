"""The pseudo-inverse A⁺, and the minimum-norm least-squares solution X = A⁺ B."""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._base.flags import boolean
from thunks._kernels.matrices import adjoint, identity_like, largest
from thunks._kernels.products import gram, matmul
from thunks._ops.computed import computed
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp, implicit
from thunks._thunk import CachedThunk, Thunk
from thunks.linalg._common import hermitian_part, matrices, solve_for
from thunks.linalg._pseudoinverse import Pseudoinverse

Product = Callable[[Array], Array]


def _range(factors: Pseudoinverse) -> tuple[Array, Array]:
    """The size of A⁺ and its reciprocal, with which applying A⁺ twice cannot overflow."""
    size = largest(lax.stop_gradient(factors.left))
    size = jnp.where(size > 0, size, 1)
    return size.astype(factors.left.dtype), (1 / size).astype(factors.left.dtype)


def _outside(x: Array, factors: Pseudoinverse) -> Array:
    """Columns that are orthogonal to the range of A or Aᵀ, and so zero if that is everything.

    The rounding error in their place would grow by the condition number with each derivative.
    """
    return jnp.where(factors.rank == x.shape[-2], 0, x)


def _with_cut(a: Array, da: Array, factors: Pseudoinverse, transposed: bool) -> Array:
    if factors.cut is None:
        return da
    return _across_cut(a, da.conj(), factors=factors, transposed=transposed).conj()


def _solve_cut(
    _: object, g1: Array, *, factors: Pseudoinverse, transposed: bool, transpose: bool = False
) -> Array:
    if transpose:
        return factors.across_cut(g1.conj(), transposed).conj()
    return factors.across_cut(g1, transposed)


# The rules below give the gradient G₁ for the part of A that is kept. The dropped part,
# E = A - A A⁺ A, turns the kept singular vectors too, so the whole gradient solves
#   G - E Gᴴ A⁺ᴴ - A⁺ᴴ Gᴴ E = G₁.
# That is the adjoint of the equations for a turn of singular subspaces in Stewart, "Error and
# perturbation bounds for subspaces associated with certain eigenvalue problems" (1973).
def _cut_residual(
    g: Array, a: Array, g1: Array, *, factors: Pseudoinverse, transposed: bool
) -> Array:
    by_a, by_transpose = _products(a, factors, transposed)
    e = a - matmul(a, by_a(a))
    return g - matmul(e, adjoint(by_a(g))) - by_transpose(matmul(g.mT, e.conj())).conj() - g1


_across_cut = implicit(_solve_cut, _cut_residual, linear_solve=_solve_cut, check=False)


def _products(a: Array, factors: Pseudoinverse, transposed: bool) -> tuple[Product, Product]:
    return (
        functools.partial(_solve, a, factors=factors, transposed=transposed),
        functools.partial(_solve, a.mT, factors=factors, transposed=not transposed),
    )


@jax.custom_jvp
def _only_by_rule(factor: Array, a: Array) -> Array:
    """`jax.linear_transpose` drops the rule below, after which the derivative would be zero."""
    return factor


@_only_by_rule.defjvp
def _(*_: object) -> NoReturn:
    raise NotImplementedError(
        "least_squares: once it is transposed in b, it has no derivative in a. Use jax.vjp in "
        "place of jax.linear_transpose, or multiply by pinv(a)."
    )


@custom_vjp
def _solve(a: Array, b: Array, *, factors: Pseudoinverse, transposed: bool) -> Array:
    """A⁺ B. With `transposed`, the factors are those of Aᵀ."""
    return factors._replace(left=_only_by_rule(factors.left, a)).apply(b, transposed)


# At fixed rank (Golub and Pereyra, 1973), with R = B - A X and dB = A⁺ᵀ dX:
#   dA = -dB Xᵀ + conj(R) (A⁺ conj(dB))ᵀ + (A⁺ᵀ conj(X)) (dX - Aᵀ dB)ᴴ.
# The second term vanishes at full row rank, and the third at full column rank.
@_solve.defrule
def _solve_rule(
    a: Array, b: Array, *, factors: Pseudoinverse, transposed: bool
) -> tuple[Array, Pullback]:
    x = _solve(a, b, factors=factors, transposed=transposed)

    def pullback(dx: Array) -> tuple[Thunk[Array], ...]:
        by_a, by_transpose = _products(a, factors, transposed)
        db = CachedThunk(lambda: by_transpose(dx))

        @Thunk
        def da() -> Array:
            up, down = _range(factors)
            r = _outside(b - matmul(a, x), factors)
            dr = _outside(dx - matmul(db().mT, a).mT, factors)
            left = r.conj() * up, by_transpose(x.conj() * down)
            right = by_a(db().conj() * down), dr.conj() * up
            u, v = (jnp.concatenate(jnp.broadcast_arrays(*side), -1) for side in (left, right))
            terms = matmul(u, v.mT, like=a) - matmul(db(), x.mT, like=a)
            return _with_cut(a, terms, factors, transposed)

        return da, db

    return x, pullback


# The same for a tall A and B = I, with the products grouped into small squares. With C = dX Xᵀ,
#   dA = Xᵀ (Cᴴ conj(I - X A) - C) + (dX - C Aᵀ)ᴴ conj(X Xᴴ).
@computed
def _pinv(x: Array, a: Array, *, factors: Pseudoinverse) -> Pullback:
    def pullback(dx: Array) -> tuple[Array]:
        (up, down), c = _range(factors), matmul(dx, x.mT)
        null = _outside(identity_like(c) - matmul(x, a), factors)
        r = _outside((dx - matmul(c, a.mT)).mT, factors)
        da = matmul(x.mT, matmul(c.mT, null).conj() - c)
        da += matmul(r * up, gram(x * down) * up).conj()
        return (_with_cut(a, da, factors, False),)

    return pullback


def _factorize(name: str, tall: Array, cutoff: Array | None) -> Pseudoinverse:
    if cutoff is None:
        return Pseudoinverse.of(lax.stop_gradient(tall), None)
    batch = tall.shape[:-2]
    try:
        cutoff = jnp.broadcast_to(cutoff, batch)[..., None, None]
    except ValueError:
        raise ValueError(
            f"{name} has shape {cutoff.shape}. Pass one number, or one for each matrix: {batch}."
        ) from None
    return Pseudoinverse.of(*lax.stop_gradient((tall, cutoff)))


@op
def least_squares(a: ArrayLike, b: ArrayLike, *, rcond: ArrayLike | None = None) -> Array:
    """The `x` that minimizes `|a @ x - b|`. If several do, it is the one of least norm.

    Args:
        a: Matrices of shape (..., m, n).
        b: A vector of shape (m,), or matrices of shape (..., m, k).
        rcond: Singular values under `rcond` times the largest count as zero. By default, only those
            within their own rounding error do. Derivatives treat the rank as fixed.

    >>> print(thunks.linalg.least_squares(jnp.eye(3, 2), jnp.array([1.0, 2.0, 3.0])))
    [1. 2.]
    """

    def solve(a: Array, b: Array) -> Array:
        (m, n), eps = a.shape[-2:], jnp.finfo(a.dtype).eps
        cutoff = None if rcond is None else jnp.asarray(rcond, eps.dtype)
        cutoff = None if cutoff is None else jnp.where(cutoff < 0, eps, cutoff)
        factors = _factorize("least_squares: rcond", a.mT if m < n else a, cutoff)
        return _solve(a, b, factors=factors, transposed=m < n)

    return solve_for("least_squares", solve, a, "mn", b)


@op
def pinv(
    a: ArrayLike,
    rtol: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rcond: ArrayLike | None = None,
) -> Array:
    """The Moore-Penrose pseudo-inverse of `a`. Its derivatives treat the rank as fixed.

    Args:
        a: Matrices of shape (..., m, n).
        rtol: Singular values up to `rtol` times the largest count as zero. One number, or one for
            each matrix. By default only those within their own rounding error count as zero.
        hermitian: Whether to read `a` as `(a + a^H) / 2`.
        rcond: Another name for `rtol`.

    >>> print(thunks.linalg.pinv(jnp.array([[2.0, 0.0], [0.0, 0.0]])).diagonal())
    [0.5 0. ]
    """
    if rtol is not None and rcond is not None:
        raise ValueError("pinv: rtol and rcond are two names for one argument. Pass only rtol.")
    given, is_hermitian = rcond if rtol is None else rtol, boolean("pinv", "hermitian", hermitian)
    (matrix,) = matrices("pinv", a=(a, "nn" if is_hermitian else "mn"))
    matrix = hermitian_part(matrix) if is_hermitian else matrix
    (m, n), eps = matrix.shape[-2:], jnp.finfo(matrix.dtype).eps
    tall = matrix.mT if m < n else matrix
    # The extra eps drops a value that is exactly at the cutoff, as JAX does.
    cutoff = None if given is None else jnp.asarray(given, eps.dtype) * (1 + eps)
    factors = _factorize("pinv: rtol", tall, cutoff)
    x = _pinv(adjoint(factors.q.embed(adjoint(factors.left))), tall, factors=factors)
    return x.mT if m < n else x
