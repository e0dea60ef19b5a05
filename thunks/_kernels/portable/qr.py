"""Q from its reflectors, products with it, and the rank that the factors show.

The factorization is JAX's. Its `ormqr` is not used: XLA can split these products between devices,
but not a call to a library.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from thunks._kernels.matrices import identity_like, orient
from thunks._kernels.portable.products import matmul, pad_columns, panels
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


def expand(columns: Array, tau: Array, width: int) -> Array:
    """The first `width` columns of Q."""
    reflectors = columns[..., : tau.shape[-1], :].mT
    padded = pad_columns(reflectors, 0, width - tau.shape[-1])
    if not tau.shape[-1]:
        return jnp.broadcast_to(jnp.eye(*padded.shape[-2:], dtype=tau.dtype), padded.shape)
    return lax.linalg.householder_product(padded, tau)


def magnitude(x: Array) -> Array:
    """Within a factor of √2 of the absolute value, and cheaper."""
    return jnp.maximum(abs(x.real), abs(x.imag)) if jnp.iscomplexobj(x) else abs(x)


def positions(x: Array) -> Array:
    """0, 1, ... along the last axis of `x`."""
    return lax.broadcasted_iota("int32", x.shape, x.ndim - 1)


def pivots_that_matter(m: int, n: int, dtype: DTypeLike) -> int:
    """Nothing is divided by the last pivot of a real matrix that is not tall, so it may be zero."""
    return n if m > n else m - (not jnp.issubdtype(dtype, jnp.complexfloating))


def independent_columns(columns: Array) -> Array:
    """The position of the first pivot that is within its own rounding error, or else min(m, n).

    With D the columns' sizes, rounding changes pivot j by eps times column j of D R⁻¹, relatively.
    One solve with an irregular vector estimates all of those. The error is less as far as the
    earlier reflectors leave the rows from j on alone, as they do small rows and triangles.
    """
    (n, m), eps = columns.shape[-2:], jnp.finfo(columns.dtype).eps
    k = min(m, n)
    if not k:
        return jnp.zeros(columns.shape[:-2], "int32")
    l = jnp.tril(columns[..., :k, :k])
    sizes, pivots = magnitude(l).max(-1), magnitude(jnp.diagonal(l, axis1=-2, axis2=-1))
    j = positions(sizes)
    probe = sizes * (1 - j.astype(eps.dtype) * 0.618034 % 1 / 2)
    z = solve_triangular(l, probe[..., None].astype(l.dtype), True)[..., 0]
    squares = abs(jnp.triu(columns[..., :k, :], 1)) ** 2
    below = squares[..., k:].sum(-1, keepdims=True) + lax.cumsum(squares[..., :k], l.ndim - 1, True)
    mixing = jnp.sqrt(jnp.minimum(jnp.triu(below, 1).sum(-2), 1))
    is_noise = (pivots == 0) | (8 * eps * jnp.maximum(magnitude(z), sizes / pivots) * mixing >= 1)
    return jnp.where(is_noise & (j < pivots_that_matter(m, n, l.dtype)), j, k).min(-1)
