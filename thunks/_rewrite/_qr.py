"""The replacement of JAX's QR factorization."""

import jax.numpy as jnp
from jax import Array, lax

from thunks import linalg


def qr(a: Array, *, pivoting: bool, full_matrices: bool, use_magma: bool | None) -> list[Array]:
    """Only JAX can choose the pivots. Once they are chosen, the factors are the plain ones."""
    mode = "complete" if full_matrices else "reduced"
    if not pivoting:
        return [*linalg.qr(a, mode)]
    *_, order = lax.linalg.qr(lax.stop_gradient(a), pivoting=True, use_magma=use_magma)
    return [*linalg.qr(jnp.take_along_axis(a, order[..., None, :], -1), mode), order]
