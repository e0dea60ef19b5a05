"""The matrix exponential."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import matrices
from thunks.linalg._pade import Pade, approximate, exponential, frechet


@custom_vjp(name="expm")
def _expm(A: Array, *, pade: Pade, value: Array) -> Array:
    return value


# With L(A, E) the derivative along E, tr(F L(A, E)) is symmetric in E and F. So dA = L(A, dYᵀ)ᵀ.
@_expm.defrule
def _expm_rule(A: Array, *, pade: Pade, value: Array) -> tuple[Array, Pullback]:
    return _expm(A, pade=pade, value=value), lambda dy: (frechet(A, dy.mT, pade).mT,)


@op
def expm(A: ArrayLike) -> Array:
    """The exponential of a square matrix.

    Args:
        A: Shape (..., n, n). Rounding it changes the result by its norm times eps. So a norm over
            about 5e5 in single precision, or 2e12 in double, gives NaN, unless `A` is triangular
            or its exponential decays to zero.

    >>> print(thunks.linalg.expm(jnp.array([[0.0, 3.0], [0.0, 0.0]]))[0])
    [1. 3.]
    """
    (a,) = matrices("expm", A=(A, "nn"))
    if a.shape[-1] in (0, 1):
        return jnp.exp(a * jnp.where(jnp.isfinite(a), 1, jnp.nan).astype(a.dtype))
    pade = approximate(lax.stop_gradient(a))
    return _expm(a, pade=pade, value=exponential(pade))
