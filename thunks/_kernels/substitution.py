"""Triangular solves, arranged so that XLA copies and gathers as little as it can."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._compat import LAPACK_IS_SERIAL
from thunks._kernels.matrices import identity_like, orient, triangular
from thunks._kernels.products import is_tiny, lapack_panels, matmul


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
    a: Array,
    b: Array,
    lower: bool,
    *,
    transpose: bool = False,
    unit_diagonal: bool = False,
    is_factor: bool = False,
) -> Array:
    """`a⁻¹ b` or `a⁻ᵀ b`. `is_factor` says that `a` came from LAPACK."""
    t, is_forward = a.mT if transpose else a, lower != transpose
    if is_tiny(a):
        return _unrolled(t, b, is_forward, unit_diagonal)

    solve = partial(
        solve_whole,
        lower=lower,
        transpose=transpose,
        unit_diagonal=unit_diagonal,
        is_factor=is_factor,
    )
    first, *rest = lapack_panels(*b.shape[-2:])[:: 1 if is_forward else -1]
    x = solve(a[..., first, first], b[..., first, :])
    for p in rest:
        solved = slice(0, p.start) if is_forward else slice(p.stop, None)
        row = solve(a[..., p, p], b[..., p, :] - matmul(t[..., p, solved], x))
        x = jnp.concatenate([x, row] if is_forward else [row, x], -2)
    return x


def solve_whole(
    a: Array,
    b: Array,
    lower: bool,
    *,
    transpose: bool = False,
    unit_diagonal: bool = False,
    is_factor: bool = False,
) -> Array:
    """In one call. A matrix shared by a batch is solved with all its columns at once.

    LAPACK stores matrices by columns. So it can read its own results (`is_factor`) in place, and
    of any other matrix, the transpose.
    """

    def solve(a: Array, b: Array) -> Array:
        left = _is_faster_from_left(*b.shape)
        x = lax.linalg.triangular_solve(
            a if is_factor else a.T,
            b if left else b.T,
            left_side=left,
            lower=lower == is_factor,
            transpose_a=transpose ^ is_factor ^ left,
            unit_diagonal=unit_diagonal,
        )
        return x if left else x.T

    batched = jnp.vectorize(solve, signature="(n,n),(n,k)->(n,k)")
    mesh = jax.typeof(b).sharding.mesh
    is_shared = any(m == 1 and n != 1 for m, n in zip(a.shape[:-2], b.shape))
    if not is_shared or all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
        return batched(a, b)

    # XLA cannot split a solve's columns between devices, and would gather a sharded batch.
    # Products it can split, and one step of refinement wins back a solve's accuracy.
    t, inverse = (
        orient(triangular(a, lower, unit_diagonal), "NT"[transpose]),
        batched(a, identity_like(a)),
    )
    x = matmul(inverse, b)
    return x + matmul(inverse, b - matmul(t, x))


def _is_faster_from_left(n: int, columns: int) -> bool:
    """Solving from the right spares a copy, but jaxlib's own LAPACK is slower at it when small."""
    is_small = isinstance(n + columns, int) and max(n, columns) <= 64
    return columns == 1 or (LAPACK_IS_SERIAL and is_small)
