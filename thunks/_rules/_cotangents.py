"""Running a pullback: force the wanted cotangents, check them and project them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from thunks._compat import Aval, SymbolicZero, Tracer, flatten, valid_jaxtype, vary_as
from thunks._linear._record import Record, ThunkUse
from thunks._rules._call import Call
from thunks._thunk import CachedThunk, Thunk, force, site, watch


def run_pullback(
    call: Call, wanted: Sequence[bool], pullback: Callable[[Any], Any], dy: Any
) -> tuple[list[jax.Array | None], Record]:
    """The cotangent of each wanted operand, with `None` for zero."""
    found: dict[int, jax.Array] = {}
    status: dict[int, str] = {}
    free = {id(x) for x in jax.tree.leaves(dy)}
    pending: list[tuple[Any, Any, int, str, bool]] = []

    with watch() as forcings:
        cotangents = _one_for_each_argument(call, force(pullback(dy)))
        for argument, dx in zip(call.differentiable, cotangents):
            pending.append((dx, argument.template.tree, argument.start, argument.name, False))
        pending.reverse()
        while pending:
            dx, tree, start, name, lazy = pending.pop()
            span = range(start, start + tree.num_leaves)
            is_whole = dx is None or isinstance(dx, Thunk) or tree.node_data() is None
            if not span or (is_whole and not any(wanted[i] for i in span)):
                spent = isinstance(dx, Tracer) and id(dx) not in free
                status |= dict.fromkeys(span, "wasted" if spent else "skipped")
                continue
            lazy = lazy or isinstance(dx, Thunk)
            try:
                dx = force(dx)
            except Exception as error:
                error.add_note(f"Raised by the cotangent of `{name}` in the rule of {call.name}.")
                raise
            if dx is None or isinstance(dx, SymbolicZero):
                status |= {i: "zero" if wanted[i] else "skipped" for i in span}
            elif tree.node_data() is None:
                found[start] = _project(dx, call.avals[start], call.name, call.labels[start])
                status[start] = "forced" if lazy else "eager"
            else:
                parts = []
                for part, subtree in zip(_children(dx, tree, call.name, name), tree.children()):
                    parts.append((part, subtree, start, name, lazy))
                    start += subtree.num_leaves
                pending += reversed(parts)

    counts = Counter(forcings)
    uses = tuple(
        ThunkUse(site(t), isinstance(t, CachedThunk), counts[t, True], counts[t, False])
        for t in dict.fromkeys(t for t, _ in forcings)
    )
    record = Record({call.labels[i]: status[i] for i in sorted(status)}, uses)
    return [found.get(i) for i, is_wanted in enumerate(wanted) if is_wanted], record


def _one_for_each_argument(call: Call, cotangents: Any) -> Sequence[Any]:
    names = [a.name for a in call.differentiable]
    is_sequence = isinstance(cotangents, tuple | list)
    if is_sequence and len(cotangents) == len(names):
        return cotangents
    got = len(cotangents) if is_sequence else _describe(cotangents)
    example = ", ".join(f"d{name}" for name in names) + ("," if len(names) == 1 else "")
    raise TypeError(
        f"{call.name}: the pullback must return a tuple with one cotangent for each of the "
        f"{len(names)} differentiable arguments ({', '.join(names)}), but returned {got}. "
        f"Return ({example}), with None for a zero."
    )


def _children(dx: Any, tree: Any, function: str, name: str) -> list[Any]:
    children, node = flatten(dx, is_leaf=lambda x: x is not dx)
    if node.node_data() != tree.node_data() or len(children) != len(tree.children()):
        raise TypeError(
            f"{function}: the cotangent of `{name}` must have its argument's tree structure, but "
            f"has {jax.tree.structure(dx)} in place of {tree}. Return the same containers, with "
            "None for a part that is zero."
        )
    return children


def _describe(x: Any) -> str:
    return "None" if x is None else "an array" if valid_jaxtype(x) else f"a {type(x).__name__}"


def _project(dx: Any, aval: Aval, function: str, label: str) -> jax.Array:
    """Undoes what broadcasting and promotion did to an argument of type `aval`."""
    if not valid_jaxtype(dx):
        fix = "Wrap it in thunks.Thunk." if callable(dx) else "Match the argument's tree structure."
        raise TypeError(
            f"{function}: the cotangent of `{label}` must be an array of shape {aval.shape}, None "
            f"or a thunk, but is {_describe(dx)}. {fix}"
        )
    target = aval.to_ct_aval()
    if jax.typeof(dx).dtype == jax.dtypes.float0:
        dx = jnp.zeros(dx.shape, target.dtype)
    dx = jnp.asarray(dx)

    extra = dx.ndim - target.ndim
    if extra < 0 or any(m != n and n != 1 for m, n in zip(dx.shape[extra:], target.shape)):
        raise ValueError(
            f"{function}: the cotangent of `{label}` has shape {dx.shape}, but must have the "
            f"argument's shape {target.shape} or one that it broadcasts to. Look for a missing "
            "transpose or reshape, or for cotangents in the wrong order."
        )
    if jnp.iscomplexobj(dx) and not jnp.issubdtype(target.dtype, jnp.complexfloating):
        dx = dx.real
    if stretched := tuple(i for i, n in enumerate(target.shape, extra) if dx.shape[i] != n):
        dx = dx.sum(stretched, keepdims=True)
    if extra:
        dx = dx.sum(tuple(range(extra)))
    if dx.dtype != target.dtype:
        dx = dx.astype(target.dtype)

    dx = vary_as(dx, target)
    if target.sharding.mesh.explicit_axes and jax.typeof(dx).sharding != target.sharding:
        dx = jax.reshard(dx, target.sharding)
    return dx
