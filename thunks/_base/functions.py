"""The names and signatures of users' functions."""

import functools
import inspect
from collections.abc import Callable

from thunks._base.flat import PyTree

Function = Callable[..., PyTree]  # a user's
Options = dict[str, PyTree]  # keyword arguments


def accepted(fn: Function, options: Options) -> Options:
    """Those of `options` that `fn` has a place for."""
    if not options:
        return options
    parameters = signature_of(fn).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return options
    return {name: x for name, x in options.items() if name in parameters}


def signature_of(fn: Function) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except (TypeError, ValueError):  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)


def without_partial(fn: Function) -> Function:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def name_of(fn: Function) -> str:
    fn = without_partial(fn)
    return getattr(fn, "__name__", type(fn).__name__)
