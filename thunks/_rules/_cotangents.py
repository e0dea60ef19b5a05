"""Calls a pullback, forces the wanted cotangents, checks them and fits them to their arguments."""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp

from thunks._base.flat import Arrays, Leaf, Mask, PyTree, TreeDef, scatter, select
from thunks._compat import SymbolicZero, Tracer, cotangent_type, flatten, valid_jaxtype, vary_as
from thunks._rules._call import BoundCall
from thunks._rules.linear._record import Record, ThunkUse, is_collecting, note
from thunks._thunk import Thunk, force, watch

Pullback = Callable[[PyTree], PyTree]


def run_pullback(call: BoundCall, wanted: Mask, pullback: Pullback, dy: PyTree) -> Arrays:
    """Returns the cotangent of each wanted operand, with `None` for zero."""
    dxs: list[jax.Array | None] = [None] * len(wanted)
    status, given = {}, [*map(id, jax.tree.leaves(dy))]
    with watch() as forcings:
        for a, part in zip(call.differentiable, _one_for_each_argument(call, force(pullback(dy)))):
            places = scatter(range(a.span.start, a.span.stop), a.template.holes)
            for i, dx, is_lazy in _by_operand(call, wanted, a.name, part, a.template.tree, places):
                if isinstance(dx, SymbolicZero):
                    _check_shape(call, i, dx, may_sum=id(dx) in given)
                if not wanted[i]:
                    is_new = isinstance(dx, Tracer) and id(dx) not in given
                    status[i] = "wasted" if is_new else "skipped"
                elif dx is None or isinstance(dx, SymbolicZero):
                    status[i] = "zero"
                else:
                    dxs[i], status[i] = _project(call, i, dx), "forced" if is_lazy else "eager"
    if is_collecting():
        uses = tuple(ThunkUse(str(site), site.is_cached, *n) for site, n in forcings.items())
        note(Record(call.name, {call.labels[i]: x for i, x in status.items()}, uses))
    return select(dxs, wanted)


def _by_operand(
    call: BoundCall, wanted: Mask, name: str, dx: PyTree, tree: TreeDef, places: list[int | None]
) -> Iterator[tuple[int, Leaf, bool]]:
    """Yields each operand under `tree`, its part of `dx`, and whether that came from a thunk.

    `places` has the operand for each leaf of `tree`, or `None` for a static leaf. A thunk is
    forced only if a wanted operand lies under it.
    """
    operands = [i for i in places if i is not None]
    if is_lazy := isinstance(dx, Thunk) and any(wanted[i] for i in operands):
        dx = _force(call.name, call.labels[operands[0]] if len(places) == 1 else name, dx)
    if not operands or dx is None or tree.node_data() is None or jax.tree_util.all_leaves([dx]):
        yield from ((i, dx, is_lazy) for i in operands)  # as in JAX, one may stand for them all
        return
    children, node = flatten(dx, is_leaf=lambda x: x is not dx)
    if node.node_data() != tree.node_data() or len(children) != len(tree.children()):
        raise TypeError(
            f"{call.name}: the cotangent of `{name}` must have its argument's tree structure, but "
            f"has {jax.tree.structure(dx)} in place of {tree}. Return the same containers, with "
            "None for a part that is zero, or use thunks.tangent."
        )
    for child, subtree in zip(children, tree.children()):
        own, places = places[: subtree.num_leaves], places[subtree.num_leaves :]
        for i, leaf, was_lazy in _by_operand(call, wanted, name, child, subtree, own):
            yield i, leaf, is_lazy or was_lazy


def _force(function: str, label: str, thunk: Thunk[PyTree]) -> PyTree:
    try:
        return force(thunk)
    except NotImplementedError as error:
        raise missing_derivative(function, label, error) from error
    except Exception as error:
        error.add_note(f"Raised by the cotangent of `{label}` in the rule of {function}.")
        raise


def missing_derivative(function: str, label: str, reason: object) -> NotImplementedError:
    return NotImplementedError(
        f"{function}: the cotangent of `{label}` is not implemented: {reason}. Write it in the "
        "rule, or hold that argument fixed with jax.lax.stop_gradient."
    )


def _one_for_each_argument(call: BoundCall, cotangents: PyTree) -> Sequence[PyTree]:
    is_sequence = isinstance(cotangents, tuple | list)
    if is_sequence and len(cotangents) == len(call.differentiable):
        return cotangents
    names = [a.name for a in call.differentiable]
    got = len(cotangents) if is_sequence else _describe(cotangents)
    example = ", ".join(f"d{name}" for name in names) + ("," if len(names) == 1 else "")
    raise TypeError(
        f"{call.name}: the pullback must return a tuple with one cotangent for each of the "
        f"{len(names)} differentiable arguments ({', '.join(names)}), but returned {got}. "
        f"Return ({example}), with None for a zero."
    )


def _describe(x: object) -> str:
    return "None" if x is None else "an array" if valid_jaxtype(x) else f"a {type(x).__name__}"


def _check_shape(call: BoundCall, i: int, dx: Leaf, may_sum: bool) -> None:
    shape, may_sum = call.avals[i].shape, may_sum and not call.strict
    if dx.shape == shape:
        return
    extra = len(dx.shape) - len(shape)
    broadcasts = extra >= 0 and all(m == n or n == 1 for m, n in zip(dx.shape[extra:], shape))
    if may_sum and broadcasts:
        return
    if isinstance(dx, SymbolicZero):
        fix = "Consider just returning a None here, which is a zero of any shape."
    elif broadcasts:
        fix = "The function is strict, so sum over the broadcast axes yourself."
    else:
        fix = "Look for a missing transpose or reshape, or for cotangents in the wrong order."
    raise ValueError(
        f"{call.name}: the cotangent of `{call.labels[i]}` has shape {dx.shape}, but must have the "
        f"argument's shape {shape}{' or one that it broadcasts to' * may_sum}. {fix}"
    )


def _project(call: BoundCall, i: int, dx: Leaf) -> jax.Array:
    """Fits a cotangent to operand `i`, by undoing what broadcasting and promotion did."""
    target = cotangent_type(call.avals[i])
    if isinstance(dx, jax.Array) and jax.typeof(dx) == target:
        return dx
    if not valid_jaxtype(dx):
        fix = "Wrap it in thunks.Thunk." if callable(dx) else "Match the argument's tree structure."
        raise TypeError(
            f"{call.name}: the cotangent of `{call.labels[i]}` must be an array of shape "
            f"{target.shape}, None or a thunk, but is {_describe(dx)}. {fix}"
        )
    if jax.typeof(dx).dtype == jax.dtypes.float0:
        dx = jnp.zeros(dx.shape, target.dtype)
    dx = jnp.asarray(dx)
    _check_shape(call, i, dx, may_sum=True)
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in (dx, target)):
        return dx  # its own rules say how it adds, as those of Flax's FP8 scales do

    extra = dx.ndim - target.ndim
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
