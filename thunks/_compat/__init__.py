"""Every JAX name that is experimental or differs between versions, and thin helpers on them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jaxlib.version
from jax.api_util import debug_info
from jax.core import Tracer, eval_context, eval_jaxpr
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.experimental import io_callback
from jax.extend import linear_util
from jax.extend.backend import register_backend_cache
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    Literal,
    Primitive,
    find_top_trace,
    jaxprs_in_params,
    unmapped_aval,
    valid_jaxtype,
)
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

__all__ = [
    "ClosedJaxpr",
    "CustomVJPPrimal",
    "Jaxpr",
    "Literal",
    "Primitive",
    "SymbolicZero",
    "Tracer",
    "ad",
    "batching",
    "eval_context",
    "eval_jaxpr",
    "io_callback",
    "jaxprs_in_params",
    "mlir",
    "pe",
    "register_backend_cache",
    "unmapped_aval",
    "valid_jaxtype",
]

Aval = Any  # the type of an array, as `jax.typeof` gives it

# Beside a jaxpr, the parameters of these say how to transform it, not what it computes.
CALLS = "jit", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat", "checkpoint"

# Before 0.12, partial evaluation (which `scan` uses under `grad`) inlines a `custom_jvp`.
PARTIAL_EVAL_DROPS_RULES = jax.__version_info__ < (0, 12)

# From 0.12.2, jaxlib brings a LAPACK that runs on one core. Before, it calls SciPy's.
LAPACK_IS_SERIAL = jaxlib.version.__version_info__ >= (0, 12, 2)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`. Type checkers cannot read the type of its structure in JAX 0.10."""
    return jax.tree.flatten(tree, is_leaf)


def open_traces() -> Iterator[Any]:
    """This thread's current trace, then each one that encloses it."""
    trace = find_top_trace(())
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_staging() -> bool:
    """Whether operations are being recorded into a jaxpr, as under `jit` and `scan`."""
    return any(type(trace).__name__ == "DynamicJaxprTrace" for trace in open_traces())


def stages_next() -> bool:
    """Whether an operation will be recorded into a jaxpr before anything differentiates it."""
    names = (type(trace).__name__ for trace in open_traces())
    return next((name for name in names if name != "BatchTrace"), None) == "DynamicJaxprTrace"


def named_batch_axes() -> list[tuple[Any, int]]:
    """The name and size of each enclosing `vmap` axis that has a name."""
    axes = (t.axis_data for t in open_traces() if type(t).__name__ == "BatchTrace")
    return [(axis.name, axis.size) for axis in axes if type(axis.name) is not object]


def is_eager() -> bool:
    """Whether no transformation at all is under way."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


def trace(
    fn: Callable[..., Sequence[Any]],
    avals: Sequence[Aval],
    *,
    prune: bool = True,
    lower: bool = False,
) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of `fn`, and the values that it closes over, which become its leading inputs.

    With `prune`, dead code is removed, and so are the values that only dead code reads. With
    `lower`, the primitives that JAX expands before it compiles are expanded.
    """
    info = debug_info("thunks", fn, (), {}).with_unknown_names()
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(
        linear_util.wrap_init(fn, debug_info=info), avals, lower=lower
    )
    jaxpr = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars], debug_info=info)
    if not prune:
        return jaxpr, list(consts)
    keep = [False] * len(consts) + [True] * len(avals)
    jaxpr, read = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), keep)
    return jaxpr, [const for const, is_read in zip(consts, read) if is_read]


def expand_before_lowering(primitive: Any, implementation: Callable[..., Any]) -> None:
    """Has JAX expand a primitive that takes references once all transformations are done.

    A lowering rule comes too late: by then JAX has turned the references into plain arrays.
    """
    primitive.is_high = lambda *avals, **_: any(isinstance(a, jax.ref.AbstractRef) for a in avals)
    primitive.to_lojax = lambda *args, **params: (primitive.impl if is_eager() else implementation)(
        *args, **params
    )


def zeros(aval: Aval) -> jax.Array:
    """Zeros of the given type, with its sharding."""
    return ad.instantiate_zeros(ad.Zero(aval))


def with_spec(x: jax.Array, *spec: Any) -> jax.Array:
    """`x`, with its explicit sharding set to `spec`."""
    sharding = jax.typeof(x).sharding
    if not any([*sharding.spec, *spec]):
        return x
    return jax.reshard(x, jax.NamedSharding(sharding.mesh, jax.P(*spec)))


def varying_axes(aval: Aval) -> frozenset[Any]:
    """The `shard_map` axes along which a value differs between devices."""
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else frozenset()


def communicates(jaxpr: Any, axis: Any = None) -> bool:
    """Whether a jaxpr or an equation has a collective, along `axis` if that is given."""
    return any(hasattr(e, "name") and axis in (None, e.name) for e in jaxpr.effects)


def vary_as(x: jax.Array, *avals: Aval) -> jax.Array:
    """`x`, marked as differing between devices along every axis that one of `avals` does."""
    missing = frozenset().union(*map(varying_axes, avals)) - varying_axes(jax.typeof(x))
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x
