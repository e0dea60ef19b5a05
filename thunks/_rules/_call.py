"""One call of a function with a rule: its arguments, split into arrays and everything else."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from thunks._compat import Aval, Tracer, valid_jaxtype
from thunks._flat import _HOLE, Template
from thunks._functions import accepted
from thunks._thunk import Thunk


@dataclass(frozen=True)
class Argument:
    name: str
    template: Template
    start: int  # its operands are start:stop
    stop: int
    is_static: bool
    is_keyword: bool


@dataclass(frozen=True)
class Call:
    """Everything about a call but its operands, so that it may outlive the trace that made it.

    The operands are the leaves of the differentiable arguments, and the tracers in static ones.
    """

    name: str
    fun: Callable[..., Any]
    arguments: list[Argument]
    defaults: dict[str, Any]  # of the keyword-only options that were not passed
    labels: list[str]  # one for each operand, such as "params['w']"
    avals: list[Aval]

    @property
    def differentiable(self) -> list[Argument]:
        return [a for a in self.arguments if not a.is_static]

    def values(self, operands: Sequence[Any], arguments: Sequence[Argument]) -> list[Any]:
        return [a.template.fill(iter(operands[a.start : a.stop])) for a in arguments]

    def statics(self, operands: Sequence[Any]) -> list[Any]:
        return self.values(
            operands, [a for a in self.arguments if a.is_static and not a.is_keyword]
        )

    def options(self, operands: Sequence[Any]) -> dict[str, Any]:
        passed = [a for a in self.arguments if a.is_keyword]
        return {a.name: x for a, x in zip(passed, self.values(operands, passed))}

    def invoke(self, fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Calls the function, or a rule that takes the same arguments."""
        args = self.values(operands, [a for a in self.arguments if not a.is_keyword])
        defaults = {} if fn is self.fun else accepted(fn, self.defaults)
        return fn(*args, **defaults, **self.options(operands))

    def evaluate(self, *operands: Any) -> list[Any]:
        """The leaves of the function's plain value."""
        return jax.tree.leaves(self.invoke(self.fun, operands))


def bind(
    name: str,
    fun: Callable[..., Any],
    signature: inspect.Signature,
    nondiff: Collection[int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Call, list[Any]]:
    """Splits the arguments of a call into a `Call` and its operands."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}{signature}: {error}") from None
    bound.apply_defaults()
    count = len(bound.args)
    if any(not -count <= i < count for i in nondiff):
        raise ValueError(
            f"{name}: nondiff_argnums is {tuple(nondiff)}, but the call has {count} positional "
            "arguments. Positions count from 0."
        )
    static = {i % count for i in nondiff}

    named: list[tuple[str, Any]] = []
    for key, value in bound.arguments.items():
        if signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL:
            named += [(f"{key}[{i}]", x) for i, x in enumerate(value)]
        elif len(named) < count:
            named.append((key, value))
    named += [(key, x) for key, x in bound.kwargs.items() if key in kwargs]
    given = {*kwargs, *(fun.keywords if isinstance(fun, functools.partial) else ())}
    defaults = {key: x for key, x in bound.kwargs.items() if key not in given}

    arguments: list[Argument] = []
    operands: list[Any] = []
    labels: list[str] = []
    for i, (key, value) in enumerate(named):
        if is_static := i in static or i >= count:
            template, leaves = Template.split(value, lambda x: isinstance(x, Tracer))
            labels += [key] * len(leaves)
        else:
            paths, tree = jax.tree.flatten_with_path(value)
            template, leaves = Template(tree, [_HOLE] * len(paths)), [x for _, x in paths]
            labels += [key + jax.tree_util.keystr(path) for path, _ in paths]
        start = len(operands)
        operands += leaves
        arguments.append(Argument(key, template, start, len(operands), is_static, i >= count))

    for label, x in zip(labels, operands):
        if isinstance(x, Thunk):
            raise TypeError(f"{name}: `{label}` is a thunk, not an array. Call it: write t().")
        if not valid_jaxtype(x):
            raise TypeError(
                f"{name}: `{label}` is a {type(x).__name__}, not an array. Make it keyword-only, "
                "or list it in nondiff_argnums."
            )
    return Call(name, fun, arguments, defaults, labels, [jax.typeof(x) for x in operands]), operands
