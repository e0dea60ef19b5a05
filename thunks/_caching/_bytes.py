"""Arrays as one string of bytes. The NumPy and the traced form give the same bytes."""

import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from thunks._base.flat import Arrays
from thunks._compat import Aval, vary_as, with_spec

Layout = tuple[tuple[int, ...], np.dtype]  # a shape and a dtype
A = TypeVar("A", np.ndarray, jax.Array)


def _is_key(aval: Aval) -> bool:
    return not isinstance(aval.dtype, np.dtype)


def layout(aval: Aval) -> Layout:
    """The shape and dtype of the numbers that stand for a value: a random key has its own."""
    if _is_key(aval):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return aval.shape, aval.dtype


def size(avals: Sequence[Aval]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in map(layout, avals))


def to_bytes(xs: Arrays, avals: Sequence[Aval]) -> bytes:
    return b"".join(
        [
            (np.asarray(jax.random.key_data(x)) if _is_key(a) else np.asarray(x, a.dtype)).tobytes()
            for x, a in zip(xs, avals)
        ]
    )


def split(data: A, layouts: Sequence[Layout]) -> list[A]:
    """Cuts a NumPy or JAX vector of bytes into arrays."""
    arrays, start = [], 0
    for shape, dtype in layouts:
        stop = start + math.prod(shape) * dtype.itemsize
        arrays.append(data[start:stop].view(dtype).reshape(shape))
        start = stop
    return arrays


def pack(xs: Arrays) -> jax.Array:
    plain = [jax.random.key_data(x) if _is_key(jax.typeof(x)) else jnp.asarray(x) for x in xs]
    plain = [with_spec(x) for x in plain]
    return jnp.concatenate([jnp.zeros(0, np.uint8), *(x.ravel().view(np.uint8) for x in plain)])


def unpack(data: A, avals: Sequence[Aval]) -> list[jax.Array]:
    def restore(numbers: np.ndarray | jax.Array, aval: Aval) -> jax.Array:
        x = jnp.asarray(numbers)
        x = jax.random.wrap_key_data(x, dtype=aval.dtype) if _is_key(aval) else x
        x, sharding = vary_as(x, aval), aval.sharding
        return jax.reshard(x, sharding) if any(sharding.spec) else x

    return list(map(restore, split(data, [*map(layout, avals)]), avals))
