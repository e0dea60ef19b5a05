"""For portable kernels that are written as a loop over one matrix."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Tree = TypeVar("Tree")


def each(f: Callable[..., Tree], rank: int, *operands: Array) -> Tree:
    """`f` for each element of `rank` batch axes. An operand's axis of size 1 is shared."""
    if not rank:
        return f(*operands)
    (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in operands))
    axes = [0 if x.shape[0] == size else None for x in operands]
    mapped = jax.vmap(lambda *xs: each(f, rank - 1, *xs), axes)
    return mapped(*(x if axis == 0 else x[0] for x, axis in zip(operands, axes)))


def zeros_with(shape: tuple[int, ...], like: Array) -> Array:
    """A start for a loop's carry, which varies over the same axes of a `shard_map` as `like`."""
    return jnp.zeros_like(like, shape=shape)
