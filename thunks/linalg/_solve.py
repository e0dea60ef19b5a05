"""The general linear solve."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._thunk import CachedThunk, Thunk
from thunks.blas._op import Pullback, named, op
from thunks.blas._products import matmul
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
        def one(packed: Array, permutation: Array, b: Array) -> Array:
            def divide(b: Array, lower: bool) -> Array:
                return lax.linalg.triangular_solve(
                    packed, b, left_side=True, lower=lower, unit_diagonal=lower, transpose_a=transpose
                )

            if transpose:
                return jnp.zeros_like(b).at[permutation].add(divide(divide(b, False), True), unique_indices=True, mode="promise_in_bounds")
            return divide(divide(b.at[permutation].get(unique_indices=True, mode="promise_in_bounds"), True), False)

        if b.size == 0:
            return matmul(self.packed, b)
        return jnp.vectorize(one, signature="(n,n),(n),(n,k)->(n,k)")(self.packed, self.permutation, b)


@named("solve")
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
