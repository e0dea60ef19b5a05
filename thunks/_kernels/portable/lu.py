"""LU factors. `columns` is the transpose of L and U packed in one matrix, as LAPACK stores it.

The factorization is JAX's, with two exceptions. JAX has no complete pivoting. And a tiny matrix is
unrolled, which the benchmarks' small solves and inverses show to be 9 to 16 times as fast.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.portable.products import is_tiny
from thunks._kernels.portable.substitution import quotient, solve_triangular


def factor(a: Array) -> tuple[Array, Array, Array, Array]:
    """The columns, the diagonal of U, the pivots and the permutation."""
    if is_tiny(a):
        return _unrolled(a)
    packed, pivots, permutation = lax.linalg.lu(a)
    return packed.mT, jnp.diagonal(packed, axis1=-2, axis2=-1), pivots, permutation


def _unrolled(a: Array) -> tuple[Array, Array, Array, Array]:
    """Partial pivoting in elementwise arithmetic, which XLA fuses."""
    n = a.shape[-1]
    column = lax.broadcasted_iota("int32", a.shape[:-1], a.ndim - 2)
    rows = [a[..., i, :] for i in range(n)]
    order = [jnp.full_like(column[..., :1], i) for i in range(n)]
    pivots = [*order]
    for k in range(n - 1):
        pivot_size = _size(rows[k][..., k, None])
        for i in range(k + 1, n):
            size = _size(rows[i][..., k, None])
            pivots[k] = jnp.where(size > pivot_size, i, pivots[k])
            pivot_size = jnp.maximum(size, pivot_size)
        for lines in rows, order:
            for i in range(k + 1, n):
                swap, x, y = pivots[k] == i, lines[k], lines[i]
                lines[k], lines[i] = jnp.where(swap, y, x), jnp.where(swap, x, y)
        pivot = jnp.where(pivot_size == 0, 1, rows[k][..., k, None])
        for i in range(k + 1, n):
            m = quotient(rows[i][..., k, None], pivot)
            rows[i] = jnp.where(
                column > k, rows[i] - m * rows[k], jnp.where(column == k, m, rows[i])
            )
    diagonal = jnp.stack([row[..., i] for i, row in enumerate(rows)], -1)
    return jnp.stack(rows, -1), diagonal, jnp.concatenate(pivots, -1), jnp.concatenate(order, -1)


def _size(x: Array) -> Array:
    """What LAPACK chooses a pivot by."""
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


def solve(columns: Array, permutation: Array, b: Array, *, transpose: bool) -> Array:
    def divide(b: Array, lower: bool) -> Array:
        return solve_triangular(columns, b, not lower, transpose=not transpose, unit_diagonal=lower)

    if transpose:
        return take_rows(divide(divide(b, lower=False), lower=True), permutation, undo=True)
    return divide(divide(take_rows(b, permutation), lower=True), lower=False)


def take_rows(b: Array, permutation: Array, *, undo: bool = False) -> Array:
    """`b[permutation]` for each matrix, or the reverse."""
    if b.size == 0 or b.shape[-2] == 1:
        return b
    if not is_tiny(permutation[..., None]):
        return _gather(b, jnp.argsort(permutation) if undo else permutation)  # beats a scatter
    row = lax.broadcasted_iota("int32", permutation.shape, permutation.ndim - 1)
    x = b[..., :1, :]
    for i in range(1, b.shape[-2]):
        is_target = permutation[..., i, None] == row if undo else permutation == i
        x = jnp.where(is_target[..., None], b[..., i, None, :], x)
    return x


@functools.partial(jnp.vectorize, signature="(n,k),(n)->(n,k)")
def _gather(b: Array, rows: Array) -> Array:
    return b.at[rows].get(
        unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


@functools.partial(jnp.vectorize, signature="(n,n)->(n,n),(n),(n),()")
def pivot_completely(a: Array) -> tuple[Array, Array, Array, Array]:
    """Each step brings the largest entry that is left to the diagonal, and divides by it."""
    n = a.shape[-1]
    index = jnp.arange(n, dtype="int32")
    i, j = index[:, None], index[None]

    def step(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        a, rows, columns, sign = state
        place = lax.argmax(jnp.where((i >= k) & (j >= k), abs(a), -1).ravel(), 0, "int32")
        p, q = lax.div(place, jnp.int32(n)), lax.rem(place, jnp.int32(n))
        down, across = (jnp.where(index == k, x, jnp.where(index == x, k, index)) for x in (p, q))
        a = a[down][:, across]
        pivot = jnp.where(a[k, k] == 0, 1, a[k, k])
        l, u = a[:, k, None] / pivot, a[None, k]
        below = jnp.where(j > k, a - l * u, l)
        a = jnp.where((i > k) & (j >= k), below, jnp.where((i == k) & (j > k), u / pivot, a))
        return a, rows[down], columns[across], jnp.where((p == k) == (q == k), sign, -sign)

    start = a, index, index, jnp.ones((), a.dtype)
    return lax.fori_loop(jnp.int32(0), jnp.int32(n - 1), step, start)  # type: ignore[no-any-return]
