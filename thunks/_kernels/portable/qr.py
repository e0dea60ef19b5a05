"""Q from its reflectors, products with it, and the rank that the factors show.

The factorization is JAX's. Its `ormqr` is not used: XLA can split these products between devices,
but not a call to a library.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from thunks._kernels.matrices import identity_like, orient
from thunks._kernels.portable.products import matmul, panels
from thunks._kernels.portable.substitution import solve_triangular


def multiply(columns: Array, tau: Array, b: Array, *, adjoint: bool) -> Array:
    """Q b or Qᴴ b, with Q as one I - Y T Yᴴ for each panel of LAPACK's vectors Y.

    T = (I + diag(τ) strict_upper(Yᴴ Y))⁻¹ diag(τ).
    """
    for p in panels(tau.shape[-1])[:: 1 if adjoint else -1]:
        rows, scale = columns[..., p, :], tau[..., p, None]
        ones = jnp.eye(rows.shape[-2], rows.shape[-1], p.start, rows.dtype)
        y = jnp.triu(rows, p.start + 1) + jnp.broadcast_to(ones, rows.shape)
        coupling = scale * matmul(y.conj(), y.mT)
        t = solve_triangular(coupling, scale * identity_like(coupling), False, unit_diagonal=True)
        b -= matmul(y.mT, matmul(orient(t, "NC"[adjoint]), matmul(y.conj(), b)))
    return b


def expand(columns: Array, tau: Array) -> Array:
    """Q as a matrix."""
    return lax.linalg.householder_product(columns[..., : tau.shape[-1], :].mT, tau)


def magnitude(x: Array) -> Array:
    """Within a factor of √2 of the absolute value, and cheaper."""
    return jnp.maximum(abs(x.real), abs(x.imag)) if jnp.iscomplexobj(x) else abs(x)


def positions(x: Array) -> Array:
    """0, 1, ... along the last axis of `x`."""
    return lax.broadcasted_iota("int32", x.shape, x.ndim - 1)


def pivots_that_matter(m: int, n: int, dtype: DTypeLike) -> int:
    """Nothing is divided by the last pivot of a real matrix that is not tall, so it may be zero."""
    return n if m > n else m - (not jnp.issubdtype(dtype, jnp.complexfloating))


def mixing(columns: Array) -> Array:
    """For each j, the share of a column that the reflectors before it moved to the rows from j on.

    Only that much can cancel in pivot j. It is tiny for rows that are, and zero for a triangle.
    """
    k = columns.shape[-2]
    l = jnp.tril(magnitude(columns[..., :k]))
    sizes = l.max(-1, keepdims=True)
    weights = (l / jnp.where(sizes > 0, sizes, 1)).max(-2)
    squares = (abs(jnp.triu(columns, 1)) * weights[..., None]) ** 2
    below = squares[..., k:].sum(-1, keepdims=True) + lax.cumsum(squares[..., :k], l.ndim - 1, True)
    return jnp.sqrt(jnp.minimum(jnp.triu(below, 1).sum(-2), 1))


def independent_columns(columns: Array) -> Array:
    """The position of the first pivot that is within its own rounding error, or else min(m, n).

    With D the columns' sizes, rounding changes pivot j by eps times column j of D R⁻¹, relatively.
    A solve with two irregular vectors estimates all of those.
    """
    (n, m), eps = columns.shape[-2:], jnp.finfo(columns.dtype).eps
    k = min(m, n)
    l = jnp.tril(columns[..., :k, :k])
    sizes, pivots = magnitude(l).max(-1), magnitude(jnp.diagonal(l, axis1=-2, axis2=-1))
    j = positions(sizes)
    turns = jnp.stack([j.astype(eps.dtype) * step for step in (0.618034, 0.414214)], -1)
    z = solve_triangular(l, (sizes[..., None] * (1 - 2 * (turns % 1))).astype(l.dtype), True)
    unit = min(8 * m**0.25, 64) * eps  # longer sums leave more noise
    error = unit * jnp.maximum(magnitude(z).max(-1), sizes / pivots) * mixing(columns[..., :k, :])
    is_noise = (pivots == 0) | (error >= 1)
    return jnp.where(is_noise & (j < pivots_that_matter(m, n, l.dtype)), j, k).min(-1)
