"""One call of a function with a rule, with its arguments split into arrays and everything else."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax

from thunks._base.flat import Arrays, Leaf, Mask, PyTree, Template, TreeDef, select
from thunks._base.functions import Function, Options, accepted
from thunks._compat import Aval, Jaxpr, Tracer, communicates, has_tangent, valid_jaxtype, zeros
from thunks._compat.traces import BatchAxis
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


class Outputs(NamedTuple):
    """The structure and types of a function's value, and which leaves have cotangents."""

    tree: TreeDef
    avals: list[Aval]
    inexact: list[bool]

    def __str__(self) -> str:
        return f"{self.tree} of {[f'{a.dtype}{list(a.shape)}' for a in self.avals]}"


class ForwardPass(NamedTuple):
    """What the first half of a reverse rule gives. `pull(residuals, dys)` is the second half."""

    outputs: Outputs
    ys: Arrays
    residuals: Arrays
    pull: Map
    is_traced: bool = False  # whether `pull` replays a trace, and runs none of the author's code


# These are `run_defrule` or `run_defvjp`, and `run_defjvp`, with the author's rule filled in.
ReverseRule = Callable[["BoundCall", Arrays, Mask], ForwardPass]
ForwardRule = Callable[["BoundCall", Arrays, Arrays], tuple[Arrays, Arrays]]


@dataclass
class BoundCall:
    """Holds everything about a call but its operands, so it may outlive the trace that made it.

    The operands are the arrays in the differentiable arguments and the tracers in the static ones,
    in order. After them come the tracers that the function and its rules close over. JAX may
    evaluate, stage and differentiate one call in any order, and more than once.
    """

    name: str
    fun: Function
    reverse: ReverseRule | None
    forward: ForwardRule | None
    strict: bool
    arguments: list[Argument]
    defaults: Options  # of the keyword-only options that were not passed
    avals: list[Aval]
    closure: Sequence[Tracer] = ()
    read: int = 0  # how many of those, from the first, the function itself is known to read
    jaxpr: Jaxpr | None = None  # the function's, if the call was staged
    outputs: Outputs | None = None  # as the function or a rule first gave them

    @property
    def differentiable(self) -> list[Argument]:
        return [a for a in self.arguments if not a.is_static]

    @property
    def is_static(self) -> list[bool]:
        """Says for each operand whether the rule gives it no cotangent."""
        mask = [a.is_static for a in self.arguments for _ in self.avals[a.span]]
        return mask + [True] * len(self.closure)

    @functools.cached_property
    def labels(self) -> list[str]:
        """Gives each operand of an argument a name, such as "params['w']"."""
        return [a.name + path for a in self.arguments for path in _paths(a.template)]

    def positional(self, operands: Arrays) -> list[PyTree]:
        return [a.fill(operands) for a in self.arguments if not a.is_keyword]

    def statics(self, operands: Arrays) -> list[PyTree]:
        return [a.fill(operands) for a in self.arguments if a.is_static and not a.is_keyword]

    def options(self, operands: Arrays) -> Options:
        return {a.name: a.fill(operands) for a in self.arguments if a.is_keyword}

    def reopened(self, x: T, operands: Arrays) -> T:
        """Returns a copy of `x` that closes over these operands, and not over the first ones."""
        pairs = zip(self.closure[::-1], operands[::-1])
        return substitute(x, {id(old): new for old, new in pairs if new is not old})

    def invoke(self, rule: Function, args: list[PyTree], operands: Arrays) -> PyTree:
        """Calls the function or a rule, with the options that the function has."""
        options = self.options(operands)
        if rule is not self.fun:
            options = accepted(rule, self.defaults) | options
        rule, args, options = self.reopened((rule, args, options), operands)
        return rule(*args, **options)

    def evaluate(self, *operands: jax.Array) -> Arrays:
        """Returns the leaves of the function's plain value."""
        ys, tree = jax.tree.flatten(self.invoke(self.fun, self.positional(operands), operands))
        self._expect(Outputs(tree, [jax.typeof(y) if valid_jaxtype(y) else y for y in ys], []))
        return ys

    def unpack(self, result: PyTree, rule: str, second: str) -> tuple[Outputs, Arrays, PyTree]:
        """Checks the pair that a rule returned. Gives the value's leaves, and the second item."""
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{self.name}: {rule} must return a pair, but returned "
                f"{jax.tree.structure(result)}. End it with `return value, {second}`."
            )
        ys, tree = jax.tree.flatten(result[0])
        for y in ys:
            if not isinstance(y, jax.Array) and not valid_jaxtype(y):
                raise TypeError(
                    f"{self.name}: the rule's value must hold only arrays, but holds a "
                    f"{type(y).__name__}. Return the value first, as the function gives it."
                )
        avals = [*map(jax.typeof, ys)]
        self._expect(outputs := Outputs(tree, avals, [*map(has_tangent, avals)]))
        return outputs, ys, result[1]

    def is_collective(self, outer: list[tuple[Hashable, int]], axis: BatchAxis) -> bool:
        """Says whether the function communicates along a `vmap` that is inside the `outer` ones."""
        env = [*outer, (axis.name, axis.size)]
        jaxpr = jax.make_jaxpr(lambda: self.evaluate(*map(zeros, self.avals)), axis_env=env)()
        return communicates(jaxpr, axis.name)

    def _expect(self, outputs: Outputs) -> None:
        first = self.outputs = self.outputs or outputs
        if first is not outputs and str(outputs) != str(first):
            raise TypeError(
                f"{self.name}: the rule's value has structure {outputs}, but the function's has "
                f"{first}. Return the same value from both."
            )


def _paths(template: Template) -> list[str]:
    if (tree := template.tree).node_data() is None:
        return select([""], template.holes)
    try:
        keyed = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    except Exception:  # a class that checks its leaves
        keyed = []
    if len(keyed) != tree.num_leaves:
        return select((f"[<leaf {i}>]" for i in range(tree.num_leaves)), template.holes)
    return select((jax.tree_util.keystr(path) for path, _ in keyed), template.holes)
