"""Branches that stay branches under `vmap`, which would otherwise run both sides."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Tree = TypeVar("Tree")


@jax.custom_batching.custom_vmap
def any_in_batch(flags: Array) -> Array:
    """`flags.any()`, across `vmap` too."""
    return flags.any()


any_in_batch.def_vmap(lambda size, batched, flags: (any_in_batch(flags), False))


def repair(x: Tree, failed: Array, slow: Callable[[], Tree]) -> Tree:
    """`where(failed, slow(), x)`, without running `slow` unless something failed."""
    choose = functools.partial(jnp.where, failed)
    return lax.cond(any_in_batch(failed), lambda: jax.tree.map(choose, slow(), x), lambda: x)
