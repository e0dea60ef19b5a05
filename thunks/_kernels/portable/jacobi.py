"""Jacobi's method for large batches of 2 x 2 and 3 x 3 matrices.

Each entry is an array over the batch, so a rotation is a few vectorized passes. Only unitary maps
are applied and no entry is squared, which makes the method as accurate as LAPACK's. (Formulas for
the roots of the cubic lose half the digits near a tie.)

A step zeroes entries (0, 1) and (1, 0), and then moves index 0 to the end. So the loop's body is
one rotation, which compiles quickly, and three steps are a sweep.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.target import target

MOST_SWEEPS = 16  # three to five are usual
CHUNK = 2048  # matrices that a CPU iterates on at a time, so that they stay in its cache

T = TypeVar("T")
Entries = list[list[Array]]


class _State(NamedTuple):
    a: Entries
    bases: list[list[Array]]  # for each basis its columns, whose axes are (row, *batch)


def eigh(a: Array) -> tuple[Array, Array]:
    """Of a finite Hermitian `a`."""

    def solve(a: Array) -> tuple[Array, ...]:
        diagonal, bases = _diagonalize(a, _hermitian_step, 1)
        return _sorted([d.real for d in diagonal], bases, operator.gt)

    w, v = _in_chunks(solve, a)
    return w, v


def svd(a: Array) -> tuple[Array, Array, Array]:
    """Of a finite square `a`."""

    def solve(a: Array) -> tuple[Array, Array, Array]:
        diagonal, (u, v) = _diagonalize(a, _general_step, 2)
        u = [column * _phase(d)[None] for column, d in zip(u, diagonal)]
        s, left, right = _sorted([abs(d) for d in diagonal], [u, v], operator.lt)
        return left, s, right.mT.conj()

    return _in_chunks(solve, a)


def _in_chunks(f: Callable[[Array], T], a: Array) -> T:
    batch, count = a.shape[:-2], math.prod(a.shape[:-2])
    if not target().is_cpu or target().is_partitioned or count < 2 * CHUNK:
        return f(a)
    chunks = -(-count // CHUNK)
    size = -(-count // (16 * chunks)) * 16
    flat = jnp.pad(a.reshape(count, -1), ((0, chunks * size - count), (0, 0)))
    results = lax.map(f, flat.reshape(chunks, size, *a.shape[-2:]))
    return jax.tree.map(
        lambda y: y.reshape(-1, *y.shape[2:])[:count].reshape(batch + y.shape[2:]), results
    )


def _diagonalize(
    a: Array, step: Callable[[_State], _State], basis_count: int
) -> tuple[list[Array], list[list[Array]]]:
    n, info = a.shape[-1], jnp.finfo(a.dtype)
    entries = [[a[..., i, j] for j in range(n)] for i in range(n)]
    peak, root = _largest(*itertools.chain(*entries)), 2.0 ** (info.maxexp // 2)
    scale = jnp.where(peak > root, 1 / root, jnp.where(peak < 1 / root, root, 1.0)).astype(a.dtype)
    eye = (
        jnp.eye(n, dtype=a.dtype).reshape(n, n, *[1] * peak.ndim)
        + jnp.zeros_like(scale)[None, None]
    )
    state = _State([[x * scale for x in row] for row in entries], [list(eye)] * basis_count)

    def is_unfinished(carry: tuple[Array | int, _State]) -> Array:
        steps, (a, _) = carry
        pairs = itertools.combinations(range(n), 2)
        is_done = functools.reduce(operator.and_, (_is_diagonal(a, *pair) for pair in pairs)).all()
        return (steps % n != 0) | (~is_done & (steps < n * MOST_SWEEPS))

    if n == 2:
        state = step(state)
    else:
        _, state = lax.while_loop(
            is_unfinished, lambda carry: (carry[0] + 1, _shift(step(carry[1]))), (0, state)
        )
    return [state.a[i][i] / scale for i in range(n)], state.bases


def _shift(state: _State) -> _State:
    def roll(items: list[T]) -> list[T]:
        return [*items[1:], items[0]]

    return _State(roll([*map(roll, state.a)]), [*map(roll, state.bases)])


def _is_diagonal(a: Entries, i: int, j: int) -> Array:
    """Against the smaller diagonal entry, so that a graded matrix keeps its small values."""
    limit = jnp.finfo(a[i][i].dtype).eps * jnp.minimum(abs(a[i][i]), abs(a[j][j]))
    return _largest(a[i][j], a[j][i]) <= limit


def _hermitian_step(state: _State) -> _State:
    a, (v,) = state
    p, q, rotation = _rotation(a[0][0], a[1][1], jnp.where(_is_diagonal(a, 0, 1), 0, a[0][1]))
    rows = [_times(row, rotation) for row in a[2:]]
    columns = [[x.conj() for x in row] for row in rows]
    return _State(_assemble(p, q, rows, columns), [_times(v, rotation)])


def _general_step(state: _State) -> _State:
    """The unitary polar factor Q of the block makes it Hermitian, and then a rotation diagonal."""
    a, (u, v) = state
    skip = _is_diagonal(a, 0, 1)
    (m00, m01), (m10, m11) = a[0][:2], a[1][:2]

    # Q is a multiple of M + phase(det M) adj(M)ᴴ.
    n00, n01, n10, n11 = _normalized(m00, m01, m10, m11)
    phase = jnp.where(skip, 1, _phase(n00 * n11 - n01 * n10))
    x, y = (
        jnp.where(skip, 1, n00 + phase * n11.conj()),
        jnp.where(skip, 0, n01 - phase * n10.conj()),
    )
    norm = jnp.sqrt(_square(x) + _square(y)).astype(x.dtype)
    x, y = x / norm, y / norm
    polar = [[x, y], [-phase * y.conj(), phase * x.conj()]]

    (h00, _), (h01, h11) = (_times(column, _conj(polar)) for column in ([m00, m10], [m01, m11]))
    p, q, right = _rotation(h00, h11, jnp.where(skip, 0, h01))
    left = [_times(row, right) for row in polar]
    rows = [_times(row, right) for row in a[2:]]
    columns = [_times([row[j] for row in a], _conj(left)) for j in range(2, len(a))]
    return _State(_assemble(p, q, rows, columns), [_times(u, left), _times(v, right)])


def _rotation(p: Array, q: Array, c: Array) -> tuple[Array, Array, Entries]:
    """The eigenvalues of [[p, c], [c̄, q]], and its eigenvectors that are nearest the identity."""
    h, off = _normalized((q - p).real.astype(c.dtype) / 2, c)
    radius = jnp.sqrt(_square(h) + _square(off))
    divisor = h.real + jnp.where(h.real < 0, -radius, radius)
    tangent = off / jnp.where(divisor == 0, 1, divisor).astype(c.dtype)
    cosine = (1 / jnp.sqrt(1 + _square(tangent))).astype(c.dtype)
    sine, change = tangent * cosine, (tangent * c.conj()).real.astype(c.dtype)
    return p - change, q + change, [[cosine, sine], [-sine.conj(), cosine]]


def _times(row: list[Array], g: Entries) -> list[Array]:
    """`row`, with its first two items multiplied by the 2 x 2 matrix `g`."""
    x, y, *rest = row
    top, bottom = ([jnp.broadcast_to(z, x.shape) for z in line] for line in g)
    return [x * top[0] + y * bottom[0], x * top[1] + y * bottom[1], *rest]


def _assemble(p: Array, q: Array, rows: Entries, columns: Entries) -> Entries:
    """The block diag(p, q), with the last row and column if there are any."""
    zero = jnp.zeros_like(p)
    return [[p, zero, *(c[0] for c in columns)], [zero, q, *(c[1] for c in columns)], *rows]


def _sorted(
    values: list[Array], bases: list[list[Array]], is_misplaced: Callable[[Array, Array], Array]
) -> tuple[Array, ...]:
    """The values and each basis as arrays, with the batch axes first."""
    lists = [values, *bases]
    for i in [0] if len(values) == 2 else [0, 1, 0]:
        swap = is_misplaced(values[i], values[i + 1])
        for items in lists:
            x, y = items[i : i + 2]
            mask = jnp.broadcast_to(swap, x.shape)
            items[i : i + 2] = jnp.where(mask, y, x), jnp.where(mask, x, y)
    return jnp.stack(values, -1), *(jnp.moveaxis(jnp.stack(b), (0, 1), (-1, -2)) for b in bases)


def _largest(*xs: Array) -> Array:
    return functools.reduce(jnp.maximum, map(abs, xs))


def _normalized(*xs: Array) -> list[Array]:
    factor = 1 / jnp.maximum(_largest(*xs), jnp.finfo(xs[0].dtype).tiny)
    return [x * factor.astype(x.dtype) for x in xs]


def _square(x: Array) -> Array:
    return (x * x.conj()).real


def _phase(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.sign(x))


def _conj(g: Entries) -> Entries:
    return [[x.conj() for x in row] for row in g]
