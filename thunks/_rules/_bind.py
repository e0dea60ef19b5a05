"""Sorts the arguments of a call into operands and static values."""

import functools
import inspect
from collections.abc import Collection, Sequence

import jax

from thunks._base.flat import Arrays, PyTree, Template
from thunks._base.functions import Function, Options, signature_of
from thunks._compat import Tracer, valid_jaxtype
from thunks._rules._call import Argument
from thunks._thunk import Thunk


class Parameters:
    """A function's signature, which is read once and matched with the arguments of every call."""

    def __init__(self, fun: Function) -> None:
        self.signature = signature_of(fun)
        self._preset = {*fun.keywords} if isinstance(fun, functools.partial) else set()
        kinds = {key: p.kind for key, p in self.signature.parameters.items()}
        self._names = [key for key in kinds if kinds[key] < inspect.Parameter.VAR_POSITIONAL]
        self._star = "".join(key for key in kinds if kinds[key] is inspect.Parameter.VAR_POSITIONAL)

    def split(
        self, function: str, args: Sequence[PyTree], kwargs: Options, nondiff: Collection[int]
    ) -> tuple[list[Argument], Options, Arrays]:
        """Returns the arguments, the defaults of the options not passed, and the operands."""
        defaults: Options = {}
        if kwargs or not len(args) == len(self._names) == len(self.signature.parameters):
            try:
                bound = self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function}{self.signature}: {error}") from None
            bound.apply_defaults()
            args, options = bound.args, bound.kwargs
            defaults = {k: x for k, x in options.items() if k not in {*kwargs, *self._preset}}
            kwargs = {k: x for k, x in options.items() if k in kwargs}
        count = len(args)
        if any(not -count <= i < count for i in nondiff):
            raise ValueError(
                f"{function}: nondiff_argnums is {tuple(nondiff)}, but the call has {count} "
                "positional arguments. Positions count from 0."
            )
        names = [*self._names, *(f"{self._star}[{i}]" for i in range(count - len(self._names)))]
        arguments: list[Argument] = []
        operands: list[jax.Array] = []
        for i, (name, x) in enumerate([*zip(names, args), *kwargs.items()]):
            is_static = i in nondiff or i - count in nondiff or i >= count
            template, leaves = _split_static(x) if is_static else _split(function, name, x)
            span = slice(len(operands), len(operands) + len(leaves))
            arguments.append(Argument(name, template, span, is_static, is_keyword=i >= count))
            operands += leaves
        return arguments, defaults, operands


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
