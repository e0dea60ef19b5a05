"""The Hermitian eigendecomposition and the SVD. A matrix with a non-finite entry gives NaN."""

import jax.numpy as jnp
from jax import Array, lax


def _finite(a: Array) -> tuple[Array, Array]:
    """`a` with zeros for each matrix that LAPACK might loop on, and a factor that is NaN there."""
    is_finite = jnp.isfinite(a).all((-2, -1), keepdims=True)
    return jnp.where(is_finite, a, 0), jnp.where(is_finite, 1, jnp.nan).astype(a.dtype)


def eigh(a: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and the eigenvectors of the Hermitian part of `a`."""
    a, spoil = _finite(a)
    v, w = lax.linalg.eigh(a)
    return w * spoil.real[..., 0], v * spoil


def svd(a: Array, *, full: bool = False) -> tuple[Array, Array, Array]:
    """`(u, s, vh)` with descending `s`."""
    a, spoil = _finite(a)
    u, s, vh = lax.linalg.svd(a, full_matrices=full)
    return u * spoil, s * spoil.real[..., 0], vh * spoil
