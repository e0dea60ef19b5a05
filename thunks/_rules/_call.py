"""One call of a function with a rule: its arguments, split into arrays and everything else."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax

from thunks._base.flat import Arrays, Template, select
from thunks._base.functions import accepted
from thunks._compat import Aval, cotangent_type, has_tangent, valid_jaxtype
from thunks._rules._closures import substitute
from thunks._rules.linear._derivative import Map

T = TypeVar("T")


class Argument(NamedTuple):
    name: str
    template: Template  # with a hole for each operand
    span: slice  # where those are among the call's operands
    is_static: bool
    is_keyword: bool

    def fill(self, operands: Arrays, rest: Callable[[Any], Any] = lambda x: x) -> Any:
        return self.template.fill(iter(operands[self.span]), rest)


@dataclass(frozen=True)
class BoundCall:
    """Everything about a call but its operands, so that it may outlive the trace that made it.

    The operands are the arrays in the differentiable arguments and the tracers in the static ones,
    in order. After them come the tracers that the function and its rules close over.
    """

    name: str
    fun: Callable[..., Any]
    strict: bool
    arguments: list[Argument]
    defaults: dict[str, Any]  # of the keyword-only options that were not passed
    avals: list[Aval]
    closure: tuple[Any, ...] = ()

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

    def positional(self, operands: Arrays) -> list[Any]:
        return [a.fill(operands) for a in self.arguments if not a.is_keyword]

    def statics(self, operands: Arrays) -> list[Any]:
        return [a.fill(operands) for a in self.arguments if a.is_static and not a.is_keyword]

    def options(self, operands: Arrays) -> dict[str, Any]:
        return {a.name: a.fill(operands) for a in self.arguments if a.is_keyword}

    def reopened(self, x: T, operands: Arrays) -> T:
        """`x`, closing over today's operands in place of the tracers that they came from."""
        pairs = zip(self.closure[::-1], operands[::-1])
        return substitute(x, {id(old): new for old, new in pairs if new is not old})

    def invoke(self, rule: Callable[..., Any], args: list[Any], operands: Arrays) -> Any:
        """Calls the function or a rule, with the options that the function has."""
        options = self.options(operands)
        if rule is not self.fun:
            options = accepted(rule, self.defaults) | options
        rule, args, options = self.reopened((rule, args, options), operands)
        return rule(*args, **options)

    def value(self, operands: Arrays) -> Any:
        return self.invoke(self.fun, self.positional(operands), operands)

    def evaluate(self, *operands: jax.Array) -> Arrays:
        """The leaves of the function's plain value."""
        return jax.tree.leaves(self.value(operands))


class Outputs(NamedTuple):
    """The structure and types of a function's value, and which leaves have cotangents."""

    tree: Any
    avals: list[Aval]
    inexact: list[bool]

    @staticmethod
    def of(call: BoundCall, value: Any) -> tuple["Outputs", Arrays]:
        leaves, tree = jax.tree.flatten(value)
        for leaf in leaves:
            if not valid_jaxtype(leaf):
                raise TypeError(
                    f"{call.name}: the rule's value must hold only arrays, but holds a "
                    f"{type(leaf).__name__}. Return the value first, as the function gives it."
                )
        avals = [*map(jax.typeof, leaves)]
        return Outputs(tree, avals, [*map(has_tangent, avals)]), leaves

    @property
    def cotangent_avals(self) -> list[Aval]:
        return [cotangent_type(a) for a in select(self.avals, self.inexact)]


def pair(call: BoundCall, result: Any, rule: str, second: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{call.name}: {rule} must return a pair, but returned {jax.tree.structure(result)}. "
            f"End it with `return value, {second}`."
        )
    return result[0], result[1]


def _paths(tree: Any) -> list[str]:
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
