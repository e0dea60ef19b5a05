"""The Cholesky factor of a tiny matrix, in elementwise arithmetic.

XLA compiles a whole `scan` of these into one kernel, which a call to LAPACK would prevent.
"""

import jax.numpy as jnp
from jax import Array

from thunks._kernels.substitution import quotient


def cholesky(a: Array) -> Array:
    """As `lax.linalg.cholesky`."""
    n = a.shape[-1]
    l: dict[tuple[int, int], Array] = {}
    for i in range(n):
        for j in range(i + 1):
            x = a[..., i, i] if i == j else (a[..., i, j] + a[..., j, i].conj()) / 2
            x -= sum(l[i, k] * l[j, k].conj() for k in range(j))
            l[i, j] = jnp.sqrt(x.real).astype(a.dtype) if i == j else quotient(x, l[j, j])
    last = l[n - 1, n - 1]  # a pivot that is not positive spoils every later one
    l = {key: jnp.where(last.real > 0, x, jnp.nan) for key, x in l.items()}
    rows = [[l.get((i, j), jnp.zeros_like(last)) for j in range(n)] for i in range(n)]
    return jnp.stack([jnp.stack(row, -1) for row in rows], -2)
