"""What can change an object's results, although neither its code, its name nor its pickle shows it.

Most objects have nothing of the kind, and so keep the digests that folders already hold.
"""

import functools
import gc
import operator
import sys
from collections.abc import Callable, Container
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from thunks._base.objects import walk
from thunks._caching.disk._digest import is_literal
from thunks._caching.disk._uses import is_only_written

_VIEWS: tuple[type[Any], ...] = type({}.keys()), type({}.values()), type({}.items())


def left_out(x: Any, is_users: Callable[[FunctionType], bool], seen: Container[int] = ()) -> object:
    """Data to digest beside `x`, or something false. `seen` has the ids of all that is digested."""
    if isinstance(x, FunctionType):
        return is_users(x) and _attributes(x)
    if isinstance(x, type):
        call, meta = vars(x).get("__call__"), type(x)
        own = [] if call is None or isinstance(call, FunctionType) else [call]
        return [*own, meta] if meta.__module__ == x.__module__ != "builtins" else own
    if isinstance(x, ModuleType):  # those that are loaded from a path may all have one name
        is_imported = sys.modules.get(x.__name__) is x
        return not is_imported and {k: y for k, y in vars(x).items() if not k.startswith("__")}
    if isinstance(x, _VIEWS):  # they are known by a repr, which rounds arrays
        return not is_literal([*x]) and [*x]
    if isinstance(x, np.ufunc):  # `np.frompyfunc` keeps its function where only the collector looks
        return [*filter(callable, gc.get_referents(x))]
    if isinstance(x, operator.methodcaller):  # it pickles its name and keywords in a partial
        return isinstance(make := x.__reduce__()[0], functools.partial) and make
    is_wrapper = callable(x) and hasattr(x, "__wrapped__")
    hooks = (getattr(type(x), name) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    if not (is_wrapper or any(isinstance(f, FunctionType) for f in hooks)):
        return None  # its pickle has all its attributes, and asking for `__dict__` can change that
    # A derivative rule, or a lambda that `__getstate__` drops because it cannot be pickled.
    attributes = tuple(getattr(x, "__dict__", {}).values())
    held = walk(attributes, lambda y: y if isinstance(y, tuple) else ())
    return [f for f in held if isinstance(f, FunctionType) and id(f) not in seen and is_users(f)]


def _attributes(fn: FunctionType) -> dict[str, object]:
    """Without its logs and counters, and what `functools.wraps` has copied to it."""
    copied = getattr(vars(fn).get("__wrapped__"), "__dict__", {})
    return {
        k: x
        for k, x in sorted(vars(fn).items())
        if not (k.startswith("__") or (k in copied and copied[k] is x))
        and not is_only_written(fn, f".{k}", x)
    }
