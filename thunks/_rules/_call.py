"""One call of a function with a rule: its arguments, split into arrays and everything else."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import jax

from thunks._base.flat import Arrays, Leaf, Mask, PyTree, Template, TreeDef, select
from thunks._base.functions import Function, Options, accepted
from thunks._compat import Aval, Tracer, cotangent_type, has_tangent, valid_jaxtype
from thunks._rules._closures import substitute
from thunks._rules.linear._derivative import Map

T = TypeVar("T")


class Argument(NamedTuple):
    name: str
    template: Template  # with a hole for each operand
    span: slice  # where those are among the call's operands
    is_static: bool
    is_keyword: bool

    def fill(self, operands: Arrays, rest: Callable[[Leaf], Leaf] = lambda x: x) -> PyTree:
        return self.template.fill(iter(operands[self.span]), rest)


@dataclass(frozen=True)
class BoundCall:
    """Everything about a call but its operands, so that it may outlive the trace that made it.

    The operands are the arrays in the differentiable arguments and the tracers in the static ones,
    in order. After them come the tracers that the function and its rules close over.
    """

    name: str
    fun: Function
    reverse: "ReverseRule | None"
    forward: "ForwardRule | None"
    strict: bool
    arguments: list[Argument]
    defaults: Options  # of the keyword-only options that were not passed
    avals: list[Aval]
    closure: tuple[Tracer, ...] = ()
    read: int = 0  # how many of those, from the first, the function itself is known to read

    @functools.cached_property
    def differentiable(self) -> list[Argument]:
        return [a for a in self.arguments if not a.is_static]

    @functools.cached_property
    def is_static(self) -> list[bool]:
        """For each operand, whether the rule gives it no cotangent."""
        mask = [a.is_static for a in self.arguments for _ in self.avals[a.span]]
        return mask + [True] * len(self.closure)

    @functools.cached_property
    def labels(self) -> list[str]:
        """For each operand of an argument, its name, such as "params['w']"."""
        return [
            a.name + path
            for a in self.arguments
            for path in select(_paths(a.template.tree), a.template.holes)
        ]

    def positional(self, operands: Arrays) -> list[PyTree]:
        return [a.fill(operands) for a in self.arguments if not a.is_keyword]

    def statics(self, operands: Arrays) -> list[PyTree]:
        return [a.fill(operands) for a in self.arguments if a.is_static and not a.is_keyword]

    def options(self, operands: Arrays) -> Options:
        return {a.name: a.fill(operands) for a in self.arguments if a.is_keyword}

    def reopened(self, x: T, operands: Arrays) -> T:
        """`x`, closing over today's operands in place of the tracers that they came from."""
        if not self.closure:
            return x
        pairs = zip(self.closure[::-1], operands[::-1])
        return substitute(x, {id(old): new for old, new in pairs if new is not old})

    def invoke(self, rule: Function, args: list[PyTree], operands: Arrays) -> PyTree:
        """Calls the function or a rule, with the options that the function has."""
        options = self.options(operands)
        if rule is not self.fun:
            options = accepted(rule, self.defaults) | options
        rule, args, options = self.reopened((rule, args, options), operands)
        return rule(*args, **options)

    def value(self, operands: Arrays) -> PyTree:
        return self.invoke(self.fun, self.positional(operands), operands)

    def evaluate(self, *operands: jax.Array) -> Arrays:
        """The leaves of the function's plain value."""
        return jax.tree.leaves(self.value(operands))


class Outputs(NamedTuple):
    """The structure and types of a function's value, and which leaves have cotangents."""

    tree: TreeDef
    avals: list[Aval]
    inexact: list[bool]

    @staticmethod
    def of(call: BoundCall, value: PyTree) -> tuple["Outputs", Arrays]:
        leaves, tree = jax.tree.flatten(value)
        for leaf in leaves:
            if not isinstance(leaf, jax.Array) and not valid_jaxtype(leaf):
                raise TypeError(
                    f"{call.name}: the rule's value must hold only arrays, but holds a "
                    f"{type(leaf).__name__}. Return the value first, as the function gives it."
                )
        avals = [*map(jax.typeof, leaves)]
        return Outputs(tree, avals, [*map(has_tangent, avals)]), leaves

    @property
    def cotangent_avals(self) -> list[Aval]:
        return [cotangent_type(a) for a in select(self.avals, self.inexact)]


def pair(call: BoundCall, result: PyTree, rule: str, second: str) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{call.name}: {rule} must return a pair, but returned {jax.tree.structure(result)}. "
            f"End it with `return value, {second}`."
        )
    return result[0], result[1]


def _paths(tree: TreeDef) -> list[str]:
    if tree.node_data() is None:
        return [""]
    try:
        keyed = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    except Exception:  # a class that checks its leaves
        keyed = []
    if len(keyed) != tree.num_leaves:
        return [f"[<leaf {i}>]" for i in range(tree.num_leaves)]
    return [jax.tree_util.keystr(path) for path, _ in keyed]


class ForwardPass(NamedTuple):
    """What a reverse rule's first half gives: `pull(residuals, dys)` is its second."""

    outputs: Outputs
    ys: Arrays
    residuals: Arrays
    pull: Map
    is_traced: bool = False  # whether `pull` replays a trace, and runs none of the author's code


class ReverseRule(Protocol):
    """`defrule` or `defvjp`. Iterating gives what the author passed to that method."""

    def __call__(self, call: BoundCall, operands: Arrays, wanted: Mask) -> ForwardPass: ...
    def __iter__(self) -> Iterator[object]: ...


class ForwardRule(Protocol):
    """`defjvp`. It gives the value, and the tangents of those outputs that have one."""

    def __call__(
        self, call: BoundCall, operands: Arrays, dxs: Arrays
    ) -> tuple[Outputs, Arrays, Arrays]: ...
    def __iter__(self) -> Iterator[object]: ...
