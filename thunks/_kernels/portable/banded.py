"""Banded matrices, as loops whose carry is a window of the band.

SciPy stores a band by diagonals, with A[i, j] at [upper + i - j, j]. Its transpose, the band "by
columns", has shape (n, width), and is what the products and the triangular factors use. Every
function here takes one matrix, and none reads an entry that lies outside it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.portable.batches import zeros_with
from thunks._kernels.portable.products import HIGHEST
from thunks._kernels.portable.substitution import quotient

Pair = tuple[Array, Array]


def _shifted(x: Array, offset: Array) -> Array:
    """x[j + offset] for each j along the first axis, or zero where there is none."""
    places = (jnp.arange(len(x)) + offset).reshape(-1, *[1] * (x.ndim - 1))
    return jnp.where((places >= 0) & (places < len(x)), jnp.roll(x, -offset, 0), 0)


def _sheared(diagonals: Array, step: int, start: int = 0) -> Array:
    """Row i shifted by `start + step * i`, for a step of ±1: read with rows of another length."""
    (width, n), margin = diagonals.shape, len(diagonals) + abs(start)
    length = n + 2 * margin + step
    flat = jnp.pad(diagonals, [(0, 1), (margin, margin)]).ravel()
    return flat[: width * length].reshape(width, length)[:, margin + start :][:, :n]


def _inside(columns: Array) -> Array:
    """A lower band by columns, with zeros below the matrix."""
    n, width = columns.shape
    return jnp.where(jnp.arange(n)[:, None] + jnp.arange(width)[None] < n, columns, 0)


def _pushed(window: Array, last: Array) -> Array:
    return jnp.concatenate([window, last[None]])


def _dot(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=HIGHEST)


def product(a: Array, x: Array, upper: int, transpose: bool) -> Array:
    """A X or Aᵀ X."""

    def add(y: Array, item: Pair) -> tuple[Array, None]:
        diagonal, offset = item
        if not transpose:
            return y + _shifted(diagonal[:, None] * x, -offset), None
        inside = _shifted(_shifted(diagonal, -offset), offset)
        return y + inside[:, None] * _shifted(x, offset), None

    return lax.scan(add, zeros_with(x.shape, x), (a.T, jnp.arange(a.shape[1]) - upper))[0]


def band_of_product(y: Array, x: Array, lower: int, upper: int) -> Array:
    """The band of Y Xᵀ. For one column, XLA fuses it into whatever reads it."""
    if x.shape[1] == 1:
        rows = jnp.arange(len(x))[:, None] + jnp.arange(-upper, lower + 1)[None]
        window = _sheared(jnp.broadcast_to(y.T, rows.T.shape), 1, -upper).T
        return jnp.where((rows >= 0) & (rows < len(x)), window * x, 0)

    def diagonal(offset: Array) -> Array:
        is_inside = _shifted(jnp.ones(len(x), bool), offset)
        return jnp.where(is_inside, (_shifted(y, offset) * x).sum(-1), 0)

    return lax.map(diagonal, jnp.arange(-upper, lower + 1)).T


def substitute(l: Array, b: Array, transpose: bool) -> Array:
    """L⁻¹ B or L⁻ᵀ B, for a lower triangular L."""
    start = zeros_with((l.shape[1] - 1, b.shape[1]), b)

    def forward(pending: Array, item: Pair) -> Pair:
        column, row = item
        pending = _pushed(pending, jnp.zeros_like(row))
        x = quotient(row - pending[0], column[0])
        return pending[1:] + column[1:, None] * x[None], x

    def backward(later: Array, item: Pair) -> Pair:
        column, row = item
        x = quotient(row - (column[1:, None] * later).sum(0), column[0])
        return jnp.concatenate([x[None], later])[:-1], x

    return lax.scan(backward if transpose else forward, start, (l, b), reverse=transpose)[1]


def lower_columns(ab: Array, lower: bool) -> Array:
    """The lower band, by columns, of the Hermitian matrix that has one half in `ab`."""
    return _inside(ab.T) if lower else _sheared(ab[::-1].conj(), 1).T


def half_band(columns: Array, lower: bool) -> Array:
    """The inverse of `lower_columns`, with zeros outside the matrix."""
    return _inside(columns).T if lower else _sheared(columns.T, -1)[::-1].conj()


def cholesky(ab: Array, lower: bool) -> Array:
    """L, or NaN. The carry is what the earlier columns subtract from the next ones."""

    def step(taken: Array, column: Array) -> Pair:
        column = column - taken[:, 0]
        pivot = jnp.sqrt(jnp.where(column[0].real > 0, column[0].real, jnp.nan)).astype(ab.dtype)
        below = quotient(column[1:], pivot)
        taken = jnp.pad(taken[1:, 1:] + below[:, None] * below.conj()[None], (0, 1))
        return taken, jnp.concatenate([pivot[None], below])

    l = lax.scan(step, zeros_with((len(ab), len(ab)), ab), lower_columns(ab, lower))[1]
    return jnp.where(jnp.isnan(l[-1, 0]), jnp.nan, l)


# A step takes r = √a and l = b / r, and subtracts l lᴴ from the rest. If the rest has the Hermitian
# gradient Z, and r and l have the gradients h₀ and h, then
#   G_b = (h - 2 Z l) / r,    G_a = Re(h₀ - lᴴ G_b) / 2r,
# and Z grows by a row and a column, of which b has half each. Only its band is ever read. For the
# log-determinant Z is A⁻¹, and this is the recurrence of Takahashi, Fagan and Chen (1973).
def cholesky_pullback(l: Array, gradient: Array, lower: bool) -> Array:
    """The gradient for each stored entry of A, from that for L."""

    def step(z: Array, item: Pair) -> Pair:
        column, h = item
        b = quotient(h[1:] - 2 * _dot(z, column[1:]), column[0])
        a = quotient((h[0] - (column[1:].conj() * b).sum()).real.astype(l.dtype), 2 * column[0])
        top = jnp.concatenate([a[None], b.conj() / 2])
        z = jnp.concatenate([top[None], jnp.concatenate([b[:, None] / 2, z], 1)])
        return z[:-1, :-1], jnp.concatenate([a[None], b])

    start, inside = zeros_with((l.shape[1] - 1,) * 2, gradient), _inside(gradient)
    return half_band(lax.scan(step, start, (l, inside), reverse=True)[1], lower)


def _exchanged(window: Array, pivot: Array) -> Array:
    """With the rows 0 and `pivot` swapped."""
    rows = jnp.arange(len(window))[:, None]
    return jnp.where(rows == 0, window[pivot, None], jnp.where(rows == pivot, window[:1], window))


def lu(ab: Array, lower: int) -> Pair:
    """For each step, its multipliers followed by a row of U, and how far below its pivot was."""
    width, n = ab.shape
    # Row i of A from column i - lower on. A window starts `lower` steps early, and fills up.
    rows = jnp.pad(_sheared(ab[::-1], 1, -lower).T, [(0, lower), (0, 0)])

    def step(window: Array, item: Pair) -> tuple[Array, Pair]:
        j, row = item
        window = _pushed(window, row)
        sizes = abs(window[:, 0].real) + abs(window[:, 0].imag)
        pivot = jnp.where(j < 0, 0, sizes.argmax()).astype("int32")
        window = _exchanged(window, pivot)
        multipliers = quotient(window[1:, 0], jnp.where(window[0, 0] == 0, 1, window[0, 0]))
        rest = window[1:, 1:] - multipliers[:, None] * window[:1, 1:]
        return jnp.pad(rest, [(0, 0), (0, 1)]), (jnp.concatenate([multipliers, window[0]]), pivot)

    steps = jnp.arange(-lower, n), rows
    factors, pivots = lax.scan(step, zeros_with((lower, width), ab), steps)[1]
    return factors[lower:], pivots[lower:]


def lu_solve(factors: Array, pivots: Array, b: Array, lower: int, transpose: bool) -> Array:
    """A⁻¹ B or A⁻ᵀ B. The rows of U are the columns of a lower triangle."""

    def step(window: Array, item: tuple[Array, Array, Array]) -> Pair:
        multipliers, pivot, row = item
        window = _exchanged(_pushed(window, row), pivot)
        return window[1:] - multipliers[:, None] * window[:1], window[0]

    def eliminate(b: Array) -> Array:
        b = jnp.pad(b, [(0, lower), (0, 0)])
        return lax.scan(step, b[:lower], (factors[:, :lower], pivots, b[lower:]))[1]

    if transpose:
        return jax.vjp(eliminate, b)[1](substitute(factors[:, lower:], b, False))[0]
    return substitute(factors[:, lower:], eliminate(b), True)
