"""Running a pullback: force the wanted cotangents, check them and project them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from thunks._base.flat import Arrays, Leaf, Mask, PyTree, TreeDef
from thunks._compat import SymbolicZero, Tracer, cotangent_type, flatten, valid_jaxtype, vary_as
from thunks._rules._call import BoundCall
from thunks._rules.linear._record import Record, ThunkUse, is_collecting, note
from thunks._thunk import CachedThunk, Thunk, force, site, watch

Pullback = Callable[[PyTree], PyTree]


def run_pullback(call: BoundCall, wanted: Mask, pullback: Pullback, dy: PyTree) -> Arrays:
    """The cotangent of each wanted operand, with `None` for zero."""
    harvest = _Harvest(call, wanted, jax.tree.leaves(dy))
    with watch() if is_collecting() else contextlib.nullcontext() as forcings:
        for a, dx in zip(call.differentiable, _one_for_each_argument(call, force(pullback(dy)))):
            positions = iter(range(a.span.start, a.span.stop))
            places = [next(positions) if is_hole else None for is_hole in a.template.holes]
            harvest.visit(dx, a.template.tree, places, a.name, lazy=False)
    if forcings is not None:
        counts = Counter(forcings)
        uses = tuple(
            ThunkUse(site(t), isinstance(t, CachedThunk), counts[t, True], counts[t, False])
            for t in dict.fromkeys(t for t, _ in forcings)
        )
        note(Record(call.name, {call.labels[i]: x for i, x in harvest.status.items()}, uses))
    return [harvest.found.get(i) for i, is_wanted in enumerate(wanted) if is_wanted]


@dataclass
class _Harvest:
    """Walks each cotangent beside its argument's tree, and forces the thunks of wanted leaves."""

    call: BoundCall
    wanted: Mask
    dys: Arrays
    found: dict[int, jax.Array] = field(default_factory=dict)
    status: dict[int, str] = field(default_factory=dict)

    def visit(
        self, dx: PyTree, tree: TreeDef, places: list[int | None], name: str, lazy: bool
    ) -> None:
        """`places` has the operand for each leaf of `tree`, or `None` for a static leaf."""
        operands = [i for i in places if i is not None]
        if isinstance(dx, Thunk) and any(map(self.wanted.__getitem__, operands)):
            label = self.call.labels[operands[0]] if len(places) == 1 else name
            dx, lazy = self._force(dx, label), True
        if not operands:
            return
        if dx is None or tree.node_data() is None or jax.tree_util.all_leaves([dx]):
            for i in operands:  # as in JAX, one cotangent may stand for all the leaves below it
                self.status[i] = self._take(dx, i, lazy)
            return
        for part, subtree in zip(self._children(dx, tree, name), tree.children()):
            self.visit(part, subtree, places[: subtree.num_leaves], name, lazy)
            places = places[subtree.num_leaves :]

    def _take(self, dx: Leaf, i: int, lazy: bool) -> str:
        is_given = id(dx) in map(id, self.dys)
        if isinstance(dx, SymbolicZero):
            _check_shape(self.call, i, dx, may_sum=is_given)
        if not self.wanted[i]:
            return "wasted" if isinstance(dx, Tracer) and not is_given else "skipped"
        if dx is None or isinstance(dx, SymbolicZero):
            return "zero"
        self.found[i] = _project(self.call, i, dx)
        return "forced" if lazy else "eager"

    def _force(self, thunk: Thunk[PyTree], label: str) -> PyTree:
        try:
            return force(thunk)
        except NotImplementedError as error:
            raise missing_derivative(self.call.name, label, error) from error
        except Exception as error:
            error.add_note(f"Raised by the cotangent of `{label}` in the rule of {self.call.name}.")
            raise

    def _children(self, dx: PyTree, tree: TreeDef, name: str) -> list[PyTree]:
        children, node = flatten(dx, is_leaf=lambda x: x is not dx)
        if node.node_data() != tree.node_data() or len(children) != len(tree.children()):
            raise TypeError(
                f"{self.call.name}: the cotangent of `{name}` must have its argument's tree "
                f"structure, but has {jax.tree.structure(dx)} in place of {tree}. Return the same "
                "containers, with None for a part that is zero, or use thunks.tangent."
            )
        return children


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
    """Undoes what broadcasting and promotion did to operand `i`."""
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
