"""Which eigenvalues of a Hermitian matrix count as zero, and functions that leave them out."""

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._kernels.branches import repair
from thunks._kernels.products import matmul
from thunks.linalg._common import hermitian_part
from thunks.linalg._divided_differences import Params
from thunks.linalg._eigh import Basis
from thunks.linalg._ties import largest


def within_rtol(name: str, w: Array, rtol: ArrayLike) -> Array:
    tolerance = jnp.asarray(rtol).astype(w.dtype)[..., None]
    if tolerance.ndim > w.ndim or any(
        m not in (1, n) for m, n in zip(tolerance.shape[::-1], w.shape[::-1])
    ):
        raise ValueError(
            f"{name}: rtol has shape {jnp.shape(rtol)}. Pass a number, or an array with the batch "
            f"axes of a, {w.shape[:-1]}."
        )
    return abs(w) <= jnp.broadcast_to(tolerance, w.shape) * largest(w)


def within_rounding(a: Array, basis: Basis, *, semidefinite: Array | bool) -> Array:
    """The eigenvalues that their own errors could explain.

    Rounding the entries of A moves one by eps |v|ᵀ |A| |v|, and hardly ever by more than eps ‖A‖.
    Forming A has rounded them several times. The decomposition's error shows in the distance from
    vᴴ A v. Two signs show that A came with more noise than that, as I - Q Qᴴ does, whose small
    entries have the errors of large ones. One is an eigenvalue near eps ‖A‖ that is all that is
    left of far larger terms. The other is a slightly negative one, if A should be `semidefinite`.
    """
    (w, v), a = basis, lax.stop_gradient(a)
    eps = jnp.finfo(w.dtype).eps
    unit = eps * largest(w)
    is_small = abs(w) <= max(w.shape[-1], 16) * unit  # else the two products are spared

    def is_zero() -> Array:
        h = hermitian_part(a)
        moved = (abs(v) * matmul(eps * abs(h), abs(v))).sum(-2)
        drift = abs((v.conj() * matmul(h, v)).sum(-2).real - w)
        roundings = jnp.where(1024 * abs(w) > unit, eps ** (-2 / 3), 32).astype(w.dtype)
        errors = jnp.minimum(roundings * moved, 8 * unit) + 2 * drift
        is_evidence = semidefinite & (w < -errors) & (w >= -16 * unit)
        noise = jnp.where(is_evidence, -w, 0).max(-1, keepdims=True, initial=0)
        return abs(w) <= errors + 2 * noise

    return repair(jnp.zeros_like(is_small), is_small, is_zero)


def on_range(f: Partial, is_zero: Array) -> Partial:
    """`f` on the eigenvalues that are not numerically zero, and zero on those that are."""
    return Partial(_masked, f, is_zero)


def _masked(f: Partial, is_zero: Array, params: Params, w: Array) -> Array:
    # The stand-in for a zero is the eigenvalue that `f` is surest to be smooth at.
    return jnp.where(is_zero, 0, f(params, jnp.where(is_zero, _stand_in(w), w)))


def _stand_in(w: Array) -> Array:
    w = lax.stop_gradient(w)
    top = jnp.where(w[..., -1:] >= -w[..., :1], w[..., -1:], w[..., :1])
    return jnp.where(top == 0, 0.5, top)
