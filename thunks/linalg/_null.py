"""Which eigenvalues or singular values count as zero, and functions that leave them out."""

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._kernels.branches import any_in_batch
from thunks._kernels.products import matmul
from thunks.linalg._common import diagonal, hermitian_part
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


def largest_remainder(a: Array) -> int:
    """In units of eps ‖A‖. With few entries, all of them may have cancelled, and so has ‖A‖."""
    return 32 if a.shape[-1] in range(7) else 8


def is_remainder(a: Array, values: Array, terms: Array) -> Array:
    """Which of the sorted values uᴴ A v are what a subtraction left of zero, given |u|ᵀ |A| |v|.

    A matrix such as I - Q Qᴴ has more noise than it shows: its small entries have the errors of
    large ones. The sign of that is a value near eps ‖A‖ that is all that is left of far larger
    terms. In a projector any cancellation is a sign. But a 1 on its diagonal suggests a graded
    matrix instead, unless a 0 there stands in a row that is not zero.
    """
    eps, sizes = jnp.finfo(values.dtype).eps, abs(values)
    unit = eps * largest(values)
    is_small = sizes <= largest_remainder(a) * unit
    is_projector = (is_small | (abs(values - 1) <= 16 * eps)).all(-1)
    is_used_up = (diagonal(a) == 0) & (a != 0).any(-1)
    is_projector &= (diagonal(a) != 1).all(-1) | is_used_up.any(-1)
    return is_small & jnp.where(
        is_projector[..., None],
        terms > (1 + 2**-10) * sizes,
        (1024 * sizes > unit) & (eps ** (1 / 3) * terms >= sizes),
    )


def within_rounding(a: Array, basis: Basis, *, semidefinite: Array | bool) -> Array:
    """The eigenvalues that their own errors could explain.

    Rounding the entries of A moves one by eps |v|ᵀ |A| |v|, and hardly ever by more than eps ‖A‖.
    Forming A has rounded them several times. The decomposition's error shows in the distance from
    vᴴ A v. If A should be `semidefinite`, a slightly negative eigenvalue shows more noise.
    """
    (w, v), a = basis, lax.stop_gradient(a)
    eps, most = jnp.finfo(w.dtype).eps, largest_remainder(a)

    def is_small() -> Array:  # else the two products are spared
        return abs(w) <= max(w.shape[-1], 16, most) * eps * largest(w)

    def is_zero() -> Array:
        h, unit = hermitian_part(a), eps * largest(w)
        moved = (abs(v) * matmul(eps * abs(h), abs(v))).sum(-2)
        drift = abs((v.conj() * matmul(h, v)).sum(-2).real - w)
        errors = jnp.minimum(32 * moved, 8 * unit)
        errors = jnp.where(is_remainder(h, w, moved / eps), most * unit, errors) + 2 * drift
        is_evidence = semidefinite & (w < -errors) & (w >= -16 * unit)
        noise = jnp.where(is_evidence, -w, 0).max(-1, keepdims=True, initial=0)
        return is_small() & (abs(w) <= errors + 2 * noise)

    # Each branch computes all that it needs, since in a loop every operand would cost a kernel.
    return lax.cond(
        any_in_batch(is_small()), is_zero, lambda: jnp.zeros_like(w, bool) & semidefinite
    )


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
