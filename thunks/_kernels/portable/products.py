"""Matrix products that skip what is known to be zero, mirrored or summed away.

XLA has only the general product, so these split a large matrix into panels. With p panels they
do (p + 1) / 2p of its flops.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import adjoint, mirror
from thunks._kernels.target import target

Precision = lax.PrecisionLike
HIGHEST = lax.Precision.HIGHEST  # on a GPU, the default would round float32 to TF32

SMALLEST_PANEL = 128


def is_tiny(a: Array, longest_side: int = 4) -> bool:
    """Whether elementwise arithmetic, which XLA fuses, is faster than a call to a library."""
    return all(n in range(1, longest_side + 1) for n in a.shape[-2:])


def panels(n: int, inner: int | None = None) -> list[slice]:
    """Splits `range(n)`, unless it or the product's `inner` size is too small to gain."""
    inner = n if inner is None else inner
    if not isinstance(n + inner, int) or n < 4 * SMALLEST_PANEL or 2 * inner < SMALLEST_PANEL:
        return [slice(0, n)]
    most = 6 if target().is_cpu else 4  # a GPU tunes each shape as it compiles
    return _split(n, min(most, n // SMALLEST_PANEL))


def _split(n: int, count: int) -> list[slice]:
    size = -(-n // count)
    return [slice(i, min(i + size, n)) for i in range(0, n, size)]


def summed_axes(x: Array, y: Array, like: Array | None) -> list[int]:
    """The batch axes of a product along which `like` was broadcast."""
    batch = () if like is None else like.shape[:-2]
    return [i for i, n in enumerate(batch) if n == 1 and (x.shape[i], y.shape[i]) != (1, 1)]


def matmul(
    x: Array, y: Array, precision: Precision = HIGHEST, *, like: Array | None = None
) -> Array:
    """`x @ y`, with the batch axes along which `like` was broadcast summed inside the product."""
    batch, summed = range(max(x.ndim, y.ndim) - 2), summed_axes(x, y, like)
    is_exact = precision is HIGHEST and x.dtype.itemsize >= 4  # half precision sums in single
    if not summed and is_exact and is_tiny(x, 5) and is_tiny(y, 5):
        return reduce(add, (x[..., i, None] * y[..., None, i, :] for i in range(x.shape[-1])))
    if not summed:
        return jnp.matmul(x, y, precision=precision)
    m, k, n = range(len(batch), len(batch) + 3)
    kept = [i for i in batch if i not in summed]
    product = jnp.einsum(x, [*batch, m, k], y, [*batch, k, n], [*kept, m, n], precision=precision)
    return jnp.expand_dims(product, summed)


def pad_columns(a: Array, before: int, after: int) -> Array:
    return jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(before, after)]) if before or after else a


def triangle_of_product(
    x: Array,
    y: Array,
    lower: bool,
    strict: bool,
    precision: Precision,
    *,
    like: Array | None = None,
) -> Array:
    """One triangle of `x @ y`, and zeros in the other."""
    n, parts, rows = x.shape[-2], panels(x.shape[-2], x.shape[-1]), []
    for i, p in enumerate(parts):
        columns = parts[: i + 1] if lower else parts[i:]
        row = jnp.concatenate(
            [matmul(x[..., p, :], y[..., q], precision, like=like) for q in columns], -1
        )
        row = jnp.tril(row, p.start - strict) if lower else jnp.triu(row, int(strict))
        rows.append(pad_columns(row, columns[0].start, n - columns[-1].stop))
    return jnp.concatenate(rows, -2)


def triangular_product(
    a: Array,
    b: Array,
    lower: bool,
    unit_diagonal: bool,
    precision: Precision,
    *,
    like: Array | None = None,
) -> Array:
    """The product of one triangle of `a` with `b`."""
    n, rows = a.shape[-1], []
    for p in panels(n, b.shape[-1]):
        columns = slice(0, p.stop) if lower else slice(p.start, n)
        row = a[..., p, columns]
        offset = p.start - columns.start
        row = jnp.tril(row, offset) if lower else jnp.triu(row)
        if unit_diagonal:
            row = jnp.where(
                jnp.broadcast_to(jnp.eye(row.shape[-2], row.shape[-1], offset, bool), row.shape),
                1,
                row,
            )
        rows.append(matmul(row, b[..., columns, :], precision, like=like))
    return jnp.concatenate(rows, -2)


def symmetric_product(
    x: Array, y: Array, precision: Precision = HIGHEST, hermitian: bool = True
) -> Array:
    """`x @ y`, which the caller knows to be symmetric or Hermitian."""
    parts = panels(x.shape[-2], x.shape[-1])

    def row(p: slice, _: Array) -> list[Array]:
        return [matmul(x[..., p, :], y[..., q], precision) for q in parts[parts.index(p) :]]

    shape = (*jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    return fill_symmetric(jnp.zeros(shape, x.dtype), parts, row, hermitian)


def fill_symmetric(
    out: Array,
    parts: list[slice],
    row: Callable[[slice, Array], Sequence[Array]],
    hermitian: bool = True,
) -> Array:
    """Fills `out` from its last panel to its first.

    `row(panel, rest)` gives the panel's diagonal block and the blocks to the right of it. `rest`
    is the finished square below and to the right.
    """
    batch = (0,) * (out.ndim - 2)
    for p in reversed(parts):
        block, *right = row(p, out[..., p.stop :, p.stop :])
        block = mirror(block, False, hermitian)
        if len(parts) == 1:
            return block
        strip = jnp.concatenate([block, *right], -1)
        for part in strip, adjoint(strip, hermitian):
            out = lax.dynamic_update_slice(out, part, (*batch, p.start, p.start))
    return out


def plus_adjoint(a: Array, hermitian: bool = True) -> Array:
    """`a + a^H`. JAX 0.10 takes four times as long on a large matrix in one piece."""
    rows = [a[..., p, :] + adjoint(a[..., p], hermitian) for p in panels(a.shape[-1])]
    return jnp.concatenate(rows, -2)
