"""The matrix exponential."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._ops.computed import computed
from thunks._ops.op import Pullback, op
from thunks.linalg._common import matrices
from thunks.linalg._pade import expm_frechet, exponential


# With L(A, E) the derivative along E, tr(F L(A, E)) is symmetric in E and F. So dA = L(A, dYᵀ)ᵀ.
# L is that of Al-Mohy and Higham, "Computing the Fréchet derivative of the matrix exponential".
@computed
def _expm(y: Array, A: Array, *, factor: Array, pade: list[Array]) -> Pullback:
    return lambda dy: (expm_frechet(A, factor.astype(dy.dtype) * dy.mT, *pade).mT,)


@op
def expm(A: ArrayLike) -> Array:
    """The exponential of a square matrix.

    The result is NaN where rounding errors would swamp it. Rounding `A` changes the result by its
    norm times eps. So that happens at a norm over about 5e5 in single precision, or 2e12 in double,
    unless `A` is triangular or its exponential decays to zero. It can happen at a smaller norm if
    `A` is far from normal.

    Args:
        A: Matrices of shape (..., n, n).

    >>> print(thunks.linalg.expm(jnp.array([[0.0, 3.0], [0.0, 0.0]]))[0])
    [1. 3.]
    """
    (a,) = matrices("expm", A=(A, "nn"))
    if a.shape[-1] in (0, 1):
        return jnp.exp(a * jnp.where(jnp.isfinite(a), 1, jnp.nan).astype(a.dtype))
    y, factor, *pade = exponential(lax.stop_gradient(a), checked=True)
    return _expm(y, a, factor=factor, pade=pade)
