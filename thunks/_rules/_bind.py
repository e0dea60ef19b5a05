"""Sorting the arguments of a call into operands and static values."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax

from thunks._base.flat import Arrays, Template
from thunks._compat import Tracer, valid_jaxtype
from thunks._rules._call import Argument, BoundCall
from thunks._thunk import Thunk


def bind(
    name: str,
    fun: Callable[..., Any],
    signature: inspect.Signature,
    nondiff: Collection[int],
    strict: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[BoundCall, Arrays]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}{signature}: {error}") from None
    bound.apply_defaults()
    count, options = len(bound.args), bound.kwargs
    if any(not -count <= i < count for i in nondiff):
        raise ValueError(
            f"{name}: nondiff_argnums is {tuple(nondiff)}, but the call has {count} positional "
            "arguments. Positions count from 0."
        )

    named: list[tuple[str, Any]] = []
    for key, value in bound.arguments.items():
        if signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL:
            named += [(f"{key}[{i}]", x) for i, x in enumerate(value)]
        elif len(named) < count:
            named.append((key, value))
    named += [(key, x) for key, x in options.items() if key in kwargs]
    given = {*kwargs, *(fun.keywords if isinstance(fun, functools.partial) else ())}
    defaults = {key: x for key, x in options.items() if key not in given}

    arguments: list[Argument] = []
    operands: list[Any] = []
    for i, (key, value) in enumerate(named):
        is_static = i in nondiff or i - count in nondiff or i >= count
        template, leaves = _split_static(value) if is_static else _split(name, key, value)
        span = slice(len(operands), len(operands) + len(leaves))
        operands += leaves
        arguments.append(Argument(key, template, span, is_static, i >= count))
    return BoundCall(name, fun, strict, arguments, defaults, [*map(jax.typeof, operands)]), operands


def _split_static(value: Any) -> tuple[Template, Arrays]:
    template, tracers = Template.split(value, lambda x: isinstance(x, Tracer))
    return template if tracers else Template.whole(value), tracers


def _split(function: str, name: str, value: Any) -> tuple[Template, Arrays]:
    """In a module, Python's integers and booleans are static too: they are sizes and switches."""
    is_module = not isinstance(value, tuple | list | dict | int)

    def is_operand(x: Any) -> bool:
        if isinstance(x, Thunk):
            raise TypeError(f"{function}: `{name}` is a thunk, not an array. Call it: write t().")
        return valid_jaxtype(x) and not (is_module and type(x) in (bool, int))

    template, leaves = Template.split(value, is_operand)
    if not leaves and template.tree.node_data() is None and not callable(value):
        raise TypeError(
            f"{function}: `{name}` is a {type(value).__name__}, not an array. Make it "
            "keyword-only, or list it in nondiff_argnums."
        )
    return template, leaves
