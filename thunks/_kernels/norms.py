"""The Euclidean norm, without overflow or underflow."""

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.branches import any_in_batch
from thunks._kernels.primitive import kernel


def into_range(length: Array) -> Array:
    """A power of two that makes a vector of about this length safe to square. Usually it is 1."""
    k = 2.0 ** (jnp.finfo(length.dtype).maxexp * 3 // 10)
    return jnp.where(length > k, k**-2, jnp.where(length < 1 / k, k**2, jnp.ones_like(length)))


def _length(x: Array) -> Array:
    return jnp.sqrt((x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2).sum(-1))


@kernel("n", like=_length)
def norm(x: Array) -> Array:
    """Sums again at another scale if the squares were out of range (after Blue, 1978)."""
    y = _length(x)

    def rescaled() -> Array:
        scale = into_range(y)  # passed in, it would cost the usual path a kernel
        k = scale[..., None]
        scaled = lax.complex(k * x.real, k * x.imag) if jnp.iscomplexobj(x) else k * x
        return _length(scaled) / scale

    return lax.cond(any_in_batch(into_range(y) != 1), rescaled, lambda: y)


@norm.defnative
def _(x: Array) -> native.Result:
    """Where the work is small, one call is cheaper than a branch. Else XLA's threads gain more."""
    if x.size > min(2**16, x.shape[-1] ** 2):
        return NotImplemented
    return native.call("nrm2", [x], [((), x.real.dtype)])[0]
