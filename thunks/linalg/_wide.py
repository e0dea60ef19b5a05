"""Products that overflow only if their result does. A number is held as m 2ᵉ, with |m| near 1."""

import jax.numpy as jnp
from jax import Array, lax

Wide = tuple[Array, Array]


def join(m: Array, e: Array) -> Array:
    """m 2ᵉ, exactly. The power is applied in halves, since it may be out of range by itself."""
    info = jnp.finfo(m.dtype)
    for half in e >> 1, e - (e >> 1):
        biased = jnp.clip(half, info.minexp, info.maxexp - 1) + (1 - info.minexp)
        bits = biased.astype(f"int{info.bits}") << info.nmant
        m *= lax.bitcast_convert_type(bits, info.dtype).astype(m.dtype)
    return m


def split(x: Array) -> Wide:
    e = jnp.frexp(abs(x))[1]
    return join(x, -e), e


def product(x: Array) -> Wide:
    """Along the last axis."""

    def times(p: Wide, q: Wide) -> Wide:
        m, e = p[0] * q[0], p[1] + q[1]
        is_small = abs(m) < 0.5
        return jnp.where(is_small, 2 * m, m), jnp.where(is_small, e - 1, e)

    one = jnp.ones((), x.dtype), jnp.zeros((), "int32")
    return lax.reduce(split(x), one, times, [x.ndim - 1])  # type: ignore[no-any-return]


def all_but_one(x: Array) -> Array:
    """For each entry along the last axis, the product of the others."""
    is_zero = x == 0
    x = jnp.where(is_zero, 1, x)
    (m, e), (whole_m, whole_e) = split(x), product(x)
    others = join(whole_m[..., None] / m, whole_e[..., None] - e)
    zeros = is_zero.astype("int32")
    return jnp.where(zeros.sum(-1, keepdims=True, dtype="int32") > zeros, 0, others)
