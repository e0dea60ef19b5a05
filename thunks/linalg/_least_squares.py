"""The minimum-norm least-squares solution X = A⁺ B."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._compat import vary_as
from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks._thunk import CachedThunk, Thunk
from thunks.linalg._common import peak, solve_for
from thunks.linalg._pseudoinverse import Pseudoinverse


@custom_vjp(name="least_squares")
def _solve(a: Array, b: Array, *, pinv: Pseudoinverse, transposed: bool) -> Array:
    return pinv.apply(b, transposed)


# At fixed rank (Golub and Pereyra, 1973), with R = B - A X and the shared solve dB = A⁺ᵀ dX:
#   dA = -dB Xᵀ + conj(R) (A⁺ conj(dB))ᵀ + (A⁺ᵀ conj(X)) (dX - Aᵀ dB)ᴴ.
# The second term vanishes at full row rank, and the third at full column rank. Every A⁺ is this
# function again, on the same factors, so higher derivatives follow.
@_solve.defrule
def _solve_rule(
    a: Array, b: Array, *, pinv: Pseudoinverse, transposed: bool
) -> tuple[Array, Pullback]:
    by_a = functools.partial(_solve, a, pinv=pinv, transposed=transposed)
    by_transpose = functools.partial(_solve, a.mT, pinv=pinv, transposed=not transposed)
    x = by_a(b)

    def pullback(dx: Array) -> tuple[Thunk[Array], ...]:
        db = CachedThunk(lambda: by_transpose(dx))

        @Thunk
        def da() -> Array:
            scale = 1 / peak(pinv.left)  # so that applying A⁺ twice cannot overflow
            at_fixed_rank = (
                matmul(-db(), x.mT, like=a)
                + matmul((b - matmul(a, x)).conj() / scale, by_a(db().conj() * scale).mT, like=a)
                + matmul(by_transpose(x.conj()), adjoint(dx - matmul(a.mT, db())), like=a)
            )
            return _across_cut(a, at_fixed_rank, pinv, transposed) if pinv.cut else at_fixed_rank

        return da, db

    return x, pullback


# The above is the gradient G₁ for the part of A that is kept. The dropped part, E = A - A A⁺ A,
# turns the kept singular vectors too, so the whole gradient solves G - E Gᴴ A⁺ᴴ - A⁺ᴴ Gᴴ E = G₁.
def _across_cut(a: Array, da: Array, pinv: Pseudoinverse, transposed: bool) -> Array:
    # In shard_map, JAX differentiates a solve only if all its operands vary along the same axes.
    a, pinv = jax.tree.map(lambda x: vary_as(x, jax.typeof(da)), (a, pinv))
    by_a = functools.partial(_solve, a, pinv=pinv, transposed=transposed)
    by_transpose = functools.partial(_solve, a.mT, pinv=pinv, transposed=not transposed)

    def system(g: Array) -> Array:
        e = a - matmul(a, by_a(a))
        return g - matmul(e, adjoint(by_a(g))) - by_transpose(matmul(g.mT, e.conj())).conj()

    return lax.custom_linear_solve(
        system,
        da.conj(),
        lambda _, g: pinv.across_cut(g, transposed),
        lambda _, d: pinv.across_cut(d.conj(), transposed).conj(),
    ).conj()


@op
def least_squares(a: ArrayLike, b: ArrayLike, *, rcond: ArrayLike | None = None) -> Array:
    """The `x` of least norm that minimizes `|a @ x - b|`. A `b` with one axis is a vector.

    Singular values under `rcond` times the largest count as zero (by default, `rcond` is
    max(m, n) * eps), and derivatives keep the same number of singular values.

    >>> print(thunks.linalg.least_squares(jnp.eye(3, 2), jnp.array([1.0, 2.0, 3.0])))
    [1. 2.]
    """

    def solve(a: Array, b: Array) -> Array:
        m, n = a.shape[-2:]
        eps = jnp.finfo(a.dtype).eps
        cutoff = jnp.asarray(max(m, n) * eps if rcond is None else rcond)
        constants = lax.stop_gradient((a.mT if m < n else a, jnp.where(cutoff < 0, eps, cutoff)))
        pinv = Pseudoinverse.of(*constants)
        if rcond is None:  # then only rounding error is dropped
            pinv = pinv._replace(cut=None)
        return _solve(a, b, pinv=pinv, transposed=m < n)

    return solve_for("least_squares", solve, a, "mn", b)
