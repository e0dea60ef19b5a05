"""All that this library assumes about JAX. Each assumption has a test in `tests/compat`.

This module has the names that are experimental or differ between versions, and thin helpers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import Tracer, eval_context, eval_jaxpr
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.experimental import io_callback
from jax.extend import linear_util
from jax.extend.backend import register_backend_cache
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    Literal,
    Primitive,
    primal_dtype_to_tangent_dtype,
    unmapped_aval,
    valid_jaxtype,
)
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from thunks._compat.traces import is_eager, open_traces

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
    "is_eager",
    "mlir",
    "open_traces",
    "pe",
    "register_backend_cache",
    "unmapped_aval",
    "valid_jaxtype",
]

Aval = Any  # the type of an array, as `jax.typeof` gives it


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`. Type checkers cannot read the type of its structure in JAX 0.10."""
    return jax.tree.flatten(tree, is_leaf)


def with_children(tree: Any, children: Sequence[Any]) -> Any:
    """The root node of a tree structure, with these children."""
    leaves = [jax.tree.structure(0)] * len(children)
    node = tree.from_node_data_and_children(
        jax.tree_util.default_registry, tree.node_data(), leaves
    )
    return node.unflatten(children)


def wrapped(fn: Callable[..., Any], name: str = "thunks") -> Any:
    """`fn` as JAX's tracing takes it, without the cost of inspecting its signature."""
    return linear_util.wrap_init(fn, debug_info=_debug_info(name))


def is_wrapped(x: object) -> bool:
    """Whether it is a function in that form, as some parameters of equations are."""
    return isinstance(x, linear_util.WrappedFun)


@functools.lru_cache(1024)
def _debug_info(name: str) -> Any:
    return DebugInfo("thunks", name, None, None)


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
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped(fn), avals, lower=lower)
    if consts:
        jaxpr = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
    if not (prune and _may_have_dead_code(jaxpr, len(consts))):
        return jaxpr, list(consts)
    keep = [False] * len(consts) + [True] * len(avals)
    jaxpr, read = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), keep)
    return jaxpr, [const for const, is_read in zip(consts, read) if is_read]


def _may_have_dead_code(jaxpr: Jaxpr, consts: int) -> bool:
    """Most pullbacks have none, and to see that costs far less than JAX's pass does."""
    eqns = jaxpr.eqns
    read = {*map(id, jaxpr.outvars), *map(id, [v for eqn in eqns for v in eqn.invars])}
    made = [*jaxpr.invars[:consts], *[v for eqn in eqns for v in eqn.outvars]]
    return not read.issuperset(map(id, made)) or any(
        eqn.primitive in pe.dce_rules or not eqn.outvars for eqn in eqns
    )


def expand_before_lowering(primitive: Any, implementation: Callable[..., Any]) -> None:
    """Has JAX expand a primitive that takes references once all transformations are done.

    A lowering rule comes too late: by then JAX has turned the references into plain arrays.
    """
    primitive.is_high = lambda *avals, **_: any(map(is_ref, avals))
    primitive.to_lojax = lambda *args, **params: (primitive.impl if is_eager() else implementation)(
        *args, **params
    )


def zeros(aval: Aval) -> jax.Array:
    """Zeros of the given type, with its sharding."""
    return ad.instantiate_zeros(ad.Zero(aval))


@functools.lru_cache(1024)  # JAX takes microseconds, which a small eager rule would feel
def cotangent_type(aval: Aval) -> Aval:
    return aval.to_ct_aval()


def has_tangent(aval: Aval) -> bool:
    """Whether values of this type can be differentiated. Some extended dtypes can."""
    return bool(primal_dtype_to_tangent_dtype(aval.dtype) != jax.dtypes.float0)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def with_spec(x: jax.Array, *spec: Any) -> jax.Array:
    """`x`, with its explicit sharding set to `spec`."""
    sharding = jax.typeof(x).sharding
    if not any([*sharding.spec, *spec]):
        return x
    return jax.reshard(x, jax.NamedSharding(sharding.mesh, jax.P(*spec)))


def as_weak_as(x: jax.Array, aval: Aval) -> jax.Array:
    """`x`, weakly typed if and only if `aval` is. That decides how it promotes later."""
    if jax.typeof(x).weak_type == aval.weak_type:
        return x
    return jax.lax.convert_element_type_p.bind(  # type: ignore[no-any-return]
        x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def varying_axes(aval: Aval) -> frozenset[Any]:
    """The `shard_map` axes along which a value differs between devices."""
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else frozenset()


def communicates(jaxpr: Any, axis: Any = None) -> bool:
    """Whether a jaxpr or an equation has a collective, along `axis` if that is given."""
    return any(hasattr(e, "name") and axis in (None, e.name) for e in jaxpr.effects)


def has_io(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr has an `io_callback`, ordered or not."""
    return any("IOEffect" in type(effect).__name__ for effect in jaxpr.effects)


def outward_effects(jaxpr: Jaxpr) -> set[object]:
    """Its effects, but for the use of references that it makes itself."""
    return {e for e in jaxpr.effects if type(e).__name__ != "InternalMutableArrayEffect"}


def writes_refs(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr assigns to a reference that it is given."""
    return any(type(effect).__name__.startswith(("Write", "Accum")) for effect in jaxpr.effects)


def uses_refs(jaxpr: Jaxpr) -> bool:
    """Whether it assigns to one, reads one or makes one of its own."""
    names = (type(effect).__name__ for effect in jaxpr.effects)
    return writes_refs(jaxpr) or any(n.startswith(("Read", "InternalMutable")) for n in names)


def vary_as(x: jax.Array, *avals: Aval) -> jax.Array:
    """`x`, marked as differing between devices along every axis that one of `avals` does."""
    missing = frozenset().union(*map(varying_axes, avals)) - varying_axes(jax.typeof(x))
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def sum_as(x: jax.Array, aval: Aval) -> jax.Array:
    """`x`, summed over the devices along every axis where it differs and `aval` does not."""
    extra = varying_axes(jax.typeof(x)) - varying_axes(aval)
    return jax.lax.psum(x, tuple(sorted(extra))) if extra else x
