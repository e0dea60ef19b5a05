"""Triangular solves, arranged so that XLA copies and gathers as little as it can."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import identity_like, orient, shared_axes, triangular
from thunks._kernels.portable.products import is_tiny, matmul
from thunks._kernels.target import target


@jax.custom_jvp
def quotient(x: Array, y: Array) -> Array:
    """`x / y`. JAX's own derivative squares `y`, which halves the range in which it is right."""
    return x / y


quotient.defjvps(lambda dx, q, x, y: dx / y, lambda dy, q, x, y: -(dy / y) * q)


def _unrolled(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    b = b + jnp.zeros_like(a[..., :1])  # with every batch axis
    rows: dict[int, Array] = {}
    for i in range(a.shape[-1])[:: 1 if lower else -1]:
        row = b[..., i, None, :] - sum(a[..., i, j, None, None] * x for j, x in rows.items())
        rows[i] = row if unit_diagonal else quotient(row, a[..., i, i, None, None])
    return jnp.concatenate([rows[i] for i in sorted(rows)], -2)


def solve_triangular(
    a: Array, b: Array, lower: bool, *, transpose: bool = False, unit_diagonal: bool = False
) -> Array:
    """`a⁻¹ b` or `a⁻ᵀ b`. A matrix shared by a batch is solved with all its columns at once."""
    if is_tiny(a):
        return _unrolled(a.mT if transpose else a, b, lower != transpose, unit_diagonal)

    def one(a: Array, b: Array) -> Array:
        left = b.shape[-1] == 1  # LAPACK stores by columns, so the right side spares a copy
        x = lax.linalg.triangular_solve(
            a.T,
            b if left else b.T,
            left_side=left,
            lower=not lower,
            transpose_a=transpose != left,
            unit_diagonal=unit_diagonal,
        )
        return x if left else x.T

    batched = jnp.vectorize(one, signature="(n,n),(n,k)->(n,k)")
    if not (target().is_partitioned and shared_axes(a, b)):
        return batched(a, b)

    # XLA cannot split a solve's columns between devices, and would gather a sharded batch.
    # Products it can split, and one step of refinement wins back a solve's accuracy.
    t = orient(triangular(a, lower, unit_diagonal), "NT"[transpose])
    inverse = batched(a, identity_like(a))
    x = matmul(inverse, b)
    return x + matmul(inverse, b - matmul(t, x))
