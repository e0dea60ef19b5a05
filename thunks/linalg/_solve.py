"""The general linear solve."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.products import matmul
from thunks._kernels.substitution import solve_triangular
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks._thunk import CachedThunk, Thunk
from thunks.linalg._common import solve_for


class LU(NamedTuple):
    """A[permutation] = L U."""

    packed: Array
    pivots: Array
    permutation: Array

    @staticmethod
    def of(a: Array) -> "LU":
        return LU(*lax.linalg.lu(a))

    def solve(self, b: Array, *, transpose: bool = False) -> Array:
        def divide(b: Array, lower: bool) -> Array:
            return solve_triangular(
                self.packed, b, lower, transpose=transpose, unit_diagonal=lower, is_factor=True
            )

        if b.size == 0 or b.shape[-2] == 1:
            return divide(b, lower=False)
        if transpose:
            return _scatter_rows(divide(divide(b, lower=False), lower=True), self.permutation)
        return divide(divide(_gather_rows(b, self.permutation), lower=True), lower=False)


@functools.partial(jnp.vectorize, signature="(n,k),(n)->(n,k)")
def _gather_rows(b: Array, rows: Array) -> Array:
    return b.at[rows].get(
        unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


@functools.partial(jnp.vectorize, signature="(n,k),(n)->(n,k)")
def _scatter_rows(b: Array, rows: Array) -> Array:
    return _gather_rows(b, jnp.argsort(rows))  # which XLA runs faster than a scatter


@custom_vjp(name="solve")
def _solve(a: Array, b: Array) -> Array:
    return LU.of(a).solve(b)


# A X = B, so A Ẋ = Ḃ - Ȧ X:  dB = A⁻ᵀ dX  and  dA = -dB Xᵀ, from the forward pass's factors.
@_solve.defrule
def _solve_rule(a: Array, b: Array) -> tuple[Array, Pullback]:
    lu = LU.of(a)
    x = lu.solve(b)

    def pullback(dx: Array) -> tuple[Thunk[Array], ...]:
        db = CachedThunk(lambda: lu.solve(dx, transpose=True))
        return Thunk(lambda: matmul(-db(), x.mT, like=a)), db

    return x, pullback


@op
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """Solves `a @ x = b`. A `b` with one axis is a vector.

    >>> print(thunks.linalg.solve(jnp.array([[0.0, 2.0], [1.0, 0.0]]), jnp.array([4.0, 3.0])))
    [3. 2.]
    """
    return solve_for("solve", _solve, a, "nn", b)
