"""Products with Q, as one I - Y T Yᴴ for each panel of its columns. It is never formed.

The factorization is JAX's. Its `ormqr` is not used: XLA can split these products between devices,
but not a call to a library.
"""

import jax.numpy as jnp
from jax import Array

from thunks._kernels.matrices import identity_like, orient
from thunks._kernels.portable.products import matmul, panels
from thunks._kernels.portable.substitution import solve_triangular


def multiply(columns: Array, tau: Array, b: Array, *, adjoint: bool) -> Array:
    """Q b or Qᴴ b, from LAPACK's vectors: T = (I + diag(τ) strict_upper(Yᴴ Y))⁻¹ diag(τ)."""
    for p in panels(tau.shape[-1])[:: 1 if adjoint else -1]:
        rows, scale = columns[..., p, :], tau[..., p, None]
        ones = jnp.eye(rows.shape[-2], rows.shape[-1], p.start, rows.dtype)
        y = jnp.triu(rows, p.start + 1) + jnp.broadcast_to(ones, rows.shape)
        coupling = scale * matmul(y.conj(), y.mT)
        t = solve_triangular(coupling, scale * identity_like(coupling), False, unit_diagonal=True)
        b -= matmul(y.mT, matmul(orient(t, "NC"[adjoint]), matmul(y.conj(), b)))
    return b
