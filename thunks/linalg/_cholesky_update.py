"""A change of low rank in a Cholesky factor, without factorizing again."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._base.flags import boolean
from thunks._kernels.cholesky_update import update, update_pullback
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import matrices


@custom_vjp(name="cholesky_update")
def _updated(l: Array, x: Array, *, sign: int) -> Array:
    return update(l, x, sign=sign)[0]


# The pullback undoes the reflectors one by one: see `_kernels/portable/cholesky_update.py`. Higher
# orders differentiate that file's two loops, so the kernel gets the arguments themselves.
@_updated.defrule
def _updated_rule(l: Array, x: Array, *, sign: int) -> tuple[Array, Pullback]:
    new, c, s = update(l, x, sign=sign)
    return new, lambda dnew: update_pullback(new.conj(), c.conj(), s.conj(), dnew, sign=sign)


@op
def cholesky_update(l: ArrayLike, x: ArrayLike, *, downdate: bool = False) -> Array:
    """Updates a Cholesky factor: it returns the lower factor of `l @ l^H + x @ x^H`.

    For k vectors, the value and the gradient each take about k n² steps, where factorizing again
    takes n³.

    Args:
        l: The factor to update, of shape (..., n, n). Only the lower triangle is read. It may be
            singular, and its diagonal need not be positive.
        x: One vector, of shape (..., n), or k vectors as columns, of shape (..., n, k). It is read
            as one vector if it has fewer axes than `l`.
        downdate: Whether to subtract `x @ x^H`. If what remains is not positive definite, the
            factor is NaN.

    >>> print(thunks.linalg.cholesky_update(3 * jnp.eye(2), jnp.array([4.0, 0.0])).diagonal())
    [5. 3.]
    """
    sign = -1 if boolean("cholesky_update", "downdate", downdate) else 1
    are_vectors = jnp.asarray(x).ndim < max(jnp.asarray(l).ndim, 2)
    try:
        factor, change = matrices(
            "cholesky_update", l=(l, "nn"), x=(x, "n1" if are_vectors else "nk")
        )
    except ValueError as error:
        raise ValueError(
            f"{error} An x with fewer axes than l is read as vectors, and any other as matrices: "
            "x[..., None] makes vectors into matrices, and x[None] adds a batch axis."
        ) from None
    if not factor.shape[-1]:
        return factor + change.sum(-1, keepdims=True)
    return _updated(factor, change, sign=sign)
