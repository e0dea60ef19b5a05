"""The replacement of JAX's pseudo-inverse.

Rules call it to solve with a factor that may be singular, as square-root filters do, and there it
is not differentiated. Only a derivative needs singular vectors, so the value has a kernel.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from thunks import linalg
from thunks._kernels import native
from thunks._kernels.primitive import kernel
from thunks._ops.op import Pullback
from thunks._rules import custom_vjp

_LARGEST = 128  # beyond, LAPACK on one thread is no match for our threaded factorizations


# A cut-off is part of what the caller's function computes, so the default stays JAX's.
@partial(jax.jit, static_argnames="hermitian")
def pinv(a: Array, rtol: Array | None = None, *, hermitian: bool) -> Array:
    dtype = jax.eval_shape(jnp.sqrt, a).dtype
    cutoff = 10 * max(a.shape[-2:]) * jnp.finfo(dtype).eps if rtol is None else rtol
    (m, n), is_sharded = a.shape[-2:], any(jax.typeof(a).sharding.spec)
    if hermitian or dtype.kind == "c" or m != n or n > _LARGEST or is_sharded:
        return linalg.pinv(a, cutoff, hermitian)
    return _of_square(a.astype(dtype), cutoff=jnp.broadcast_to(cutoff, a.shape[:-2]).astype(dtype))


@custom_vjp(name="pinv")
def _of_square(a: Array, *, cutoff: Array) -> Array:
    return square_pinv(a, cutoff[..., None])


@_of_square.defrule
def _(a: Array, *, cutoff: Array) -> tuple[Array, Pullback]:
    return jax.vjp(lambda a: linalg.pinv(a, cutoff), a)


@kernel("nn,k", like=lambda a, cutoff: a, tiny=0)
def square_pinv(a: Array, cutoff: Array) -> Array:
    a, _ = jnp.broadcast_arrays(a, cutoff[..., None])
    return linalg.pinv(a, cutoff[..., 0])


@square_pinv.defnative
def _(a: Array, cutoff: Array) -> native.Result:
    return native.call("pinv", [a, cutoff], [(a.shape[-2:], a.dtype)])
