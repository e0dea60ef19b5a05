"""Sorting the arguments of a call into operands and static values."""

import functools
import inspect
from collections.abc import Collection, Sequence

import jax

from thunks._base.flat import Arrays, PyTree, Template
from thunks._base.functions import Function, Options, signature_of
from thunks._compat import Tracer, valid_jaxtype
from thunks._rules._call import Argument
from thunks._thunk import Thunk

Named = list[tuple[str, PyTree]]


class Parameters:
    """A function's signature, which is read once and matched with the arguments of every call."""

    def __init__(self, fun: Function) -> None:
        self.signature = signature_of(fun)
        self._preset = {*fun.keywords} if isinstance(fun, functools.partial) else set()
        parameters = self.signature.parameters
        is_plain = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values())
        self._plain_names = [*parameters] if is_plain else None

    def match(
        self, function: str, args: Sequence[PyTree], kwargs: Options
    ) -> tuple[Named, Named, Options]:
        """The positional arguments, the options that were passed, and the others' defaults."""
        if self._plain_names and len(args) == len(self._plain_names) and not kwargs:
            return [*zip(self._plain_names, args)], [], {}  # a small eager rule would feel the rest
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function}{self.signature}: {error}") from None
        bound.apply_defaults()
        positional: Named = []
        for key, value in bound.arguments.items():
            kind = self.signature.parameters[key].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                positional += [(f"{key}[{i}]", x) for i, x in enumerate(value)]
            elif kind < inspect.Parameter.VAR_POSITIONAL:
                positional.append((key, value))
        options = bound.kwargs.items()
        passed = [(key, x) for key, x in options if key in kwargs]
        return positional, passed, {k: x for k, x in options if k not in {*kwargs, *self._preset}}


def split_arguments(
    function: str, positional: Named, options: Named, nondiff: Collection[int]
) -> tuple[list[Argument], Arrays]:
    """Each argument without its operands, and all those operands."""
    count = len(positional)
    if any(not -count <= i < count for i in nondiff):
        raise ValueError(
            f"{function}: nondiff_argnums is {tuple(nondiff)}, but the call has {count} positional "
            "arguments. Positions count from 0."
        )
    arguments: list[Argument] = []
    operands: list[jax.Array] = []
    for i, (name, value) in enumerate(positional + options):
        is_static = i in nondiff or i - count in nondiff or i >= count
        template, leaves = _split_static(value) if is_static else _split(function, name, value)
        start = len(operands)
        operands += leaves
        span = slice(start, len(operands))
        arguments.append(Argument(name, template, span, is_static, is_keyword=i >= count))
    return arguments, operands


def _split_static(value: PyTree) -> tuple[Template, Arrays]:
    template, tracers = Template.split(value, lambda x: isinstance(x, Tracer))
    return template if tracers else Template.whole(value), tracers


def _split(function: str, name: str, value: PyTree) -> tuple[Template, Arrays]:
    """In a module, Python's integers and booleans are static too: they are sizes and switches."""
    if isinstance(value, jax.Array):
        return Template.HOLE, [value]
    is_module = not isinstance(value, tuple | list | dict | int)

    def is_operand(x: object) -> bool:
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
