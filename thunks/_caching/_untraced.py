"""A function that JAX cannot trace, as a callback."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from thunks._base.flat import Arrays
from thunks._base.functions import name_of
from thunks._caching._tracing import AbstractCall, StagedCall
from thunks._compat import flatten, trace, vary_as


def stage_on_host(call: AbstractCall, result_shape: object) -> StagedCall:
    name, avals = name_of(call.fn), call.avals
    declared, out_tree = flatten(result_shape)
    if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in declared):
        raise TypeError(
            f"memoize: result_shape is {result_shape!r}. Pass jax.ShapeDtypeStruct(shape, dtype)."
        )
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in [*avals, *declared]):
        raise TypeError(
            f"memoize: {name} has a result_shape, so it works on NumPy arrays, which cannot hold "
            "a random key. Pass jax.random.key_data(key)."
        )
    shapes = [
        jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in declared
    ]

    @_under_current_settings
    def run(*leaves: ArrayLike) -> Arrays:
        results = out_tree.flatten_up_to(
            call([np.array(x, a.dtype) for x, a in zip(leaves, avals)])
        )
        results = [np.asarray(y, s.dtype) for y, s in zip(results, shapes)]
        if (got := [y.shape for y in results]) != (want := [s.shape for s in shapes]):
            raise ValueError(
                f"memoize: {name} returned shapes {got}, but result_shape says {want}. "
                "Make them agree."
            )
        return results

    def called_back(*leaves: Array) -> Arrays:
        return [vary_as(y, *avals) for y in jax.pure_callback(run, shapes, *leaves)]

    return StagedCall(*trace(called_back, avals), out_tree, on_host=run)


def _under_current_settings(fn: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """`fn` for a callback, whose thread does not have the caller's settings."""
    managers: tuple[Any, ...] = (
        jax.enable_x64,
        jax.default_matmul_precision,
        jax.default_prng_impl,
        jax.threefry_partitionable,
    )
    values = [manager.value for manager in managers]

    def wrapped(*args: ArrayLike) -> Arrays:
        with contextlib.ExitStack() as stack:
            for manager, value in zip(managers, values):
                stack.enter_context(manager(value))
            return fn(*args)

    return wrapped
