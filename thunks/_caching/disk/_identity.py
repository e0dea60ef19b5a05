"""A digest of code that JAX cannot trace: its instructions, and all that it can be seen to read."""

import ctypes
import functools
import sys
import sysconfig
from types import CodeType, FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np

from thunks._base.objects import closure_of, package_of
from thunks._caching.disk._digest import Digest, NoValue, is_literal
from thunks._caching.disk._left_out import left_out
from thunks._caching.disk._uses import globals_loaded, is_only_written

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
WRAPPERS = "jax", "jaxlib", "functools", "thunks"  # whose objects compute what they wrap
# Whose objects hold the numbers of processes and threads, which differ on every run.
_HANDLES = "concurrent", "multiprocessing", "subprocess", "threading", "tempfile"
_IMMUTABLE = 1 << 8  # among a type's flags
_UNQUALIFIED = None, "builtins", "math", "numpy"  # whose compiled functions go by a bare name


class Identity(Digest):
    """A function or class that another module than `home` exports is known by its name.

    An object that has no value raises `NoValue` if the user's own function holds it. Among globals,
    in a class, or inside a library's function, it is known by its type.
    """

    def __init__(self, code: object, context: object, home: str | None) -> None:
        self._home, self._is_strict = home, True
        super().__init__(code)
        self.digest = self._leniently([self.digest, context])

    def _leniently(self, x: object) -> str:
        was_strict, self._is_strict = self._is_strict, False
        try:
            return self._digest(x)
        finally:
            self._is_strict = was_strict

    def _parts(self, x: Any) -> object:
        if isinstance(x, FunctionType | type) and self._is_known_by_name(x):
            return x.__module__, x.__qualname__
        parts = self._contents(x)
        more = parts is not None and left_out(x, self._is_users, self._seen)
        return (parts, self._leniently(more)) if more else parts

    def _is_known_by_name(self, x: FunctionType | type) -> bool:
        if isinstance(x, type) and x.__flags__ & _IMMUTABLE:
            return True
        return x.__module__ != self._home and _is_exported(x) and not _is_code_of_a_script(x)

    def _is_users(self, fn: FunctionType) -> bool:
        return not is_library(fn, self._home)

    def _contents(self, x: Any) -> object:
        if type(x) is list and is_literal(x):  # at once, since it may be long
            return x
        if type(x) in (dict, set):  # which a run in another thread may be filling
            return super()._parts(x.copy())
        if isinstance(x, CodeType):
            names = x.co_names, x.co_varnames, x.co_freevars
            return self._digest([x.co_code, x.co_consts, names, x.co_exceptiontable])
        if isinstance(x, FunctionType | type):
            name = x.__module__, x.__qualname__
            return name, self._class(x) if isinstance(x, type) else self._function(x)
        if isinstance(x, MethodType):
            return self._digest([x.__func__, x.__self__])
        if isinstance(x, property):
            return self._digest(x.fget)
        if isinstance(x, staticmethod | classmethod):
            return self._digest(x.__func__)
        if isinstance(x, MappingProxyType):
            return self._digest(dict(x))
        if hasattr(type(x), "_thunks_identity"):
            return self._digest(x._thunks_identity())
        if isinstance(x, ctypes.CDLL):
            return x._name
        if isinstance(x, functools.partial) and hasattr(x, "__wrapped__"):  # which only names it
            return self._digest([x.func, x.args, x.keywords])
        package = package_of(x)
        if package in WRAPPERS and hasattr(x, "__wrapped__"):
            return self._digest(x.__wrapped__)
        if package in _HANDLES and not self._is_strict:
            return None
        return super()._parts(x)

    def _named(self, x: object, name: str) -> object:
        """A closure may hold `np.trace` or `np.linalg.trace`. A global's own name tells which."""
        module = None if isinstance(x, np.ufunc) else getattr(x, "__module__", None)
        is_plain = not self._is_strict or module in (*_UNQUALIFIED, self._home)
        return super()._named(x, name if is_plain else f"{module}.{name}")

    def _unpicklable(self, x: object) -> object:
        try:
            return super()._unpicklable(x), self._leniently(getattr(x, "__dict__", None))
        except NoValue:
            if self._is_strict:
                raise
            return None

    def _class(self, cls: type) -> str:
        items = sorted(vars(cls).items())
        own = {k: x for k, x in items if not k.startswith("__") or isinstance(x, FunctionType)}
        return self._leniently([cls.__bases__, own])

    def _function(self, fn: FunctionType) -> object:
        cells = {k: x for k, x in closure_of(fn).items() if not is_only_written(fn, k, x)}
        held = [fn.__code__, cells, fn.__defaults__, fn.__kwdefaults__]
        if is_library(fn, self._home):
            return self._leniently(held)
        space = fn.__globals__
        names = [k for k in globals_loaded(fn) if k in space]
        read = {k: space[k] for k in names if not is_only_written(fn, k, space[k])}
        return self._digest(held), self._leniently(read)


def _is_exported(x: FunctionType | type) -> bool:
    found: object = sys.modules.get(x.__module__)
    for name in x.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is x


def _is_code_of_a_script(x: FunctionType | type) -> bool:
    """Every script and notebook is called `__main__`, so a name there says nothing of the code."""
    if x.__module__ != "__main__" or isinstance(x, FunctionType):
        return x.__module__ == "__main__"
    own = (y for k, y in vars(x).items() if k == "__call__" or not k.startswith("__"))
    return any(isinstance(y, FunctionType | property | staticmethod | classmethod) for y in own)


def is_library(fn: FunctionType, home: str | None) -> bool:
    module = str(fn.__globals__.get("__name__"))
    is_installed = fn.__code__.co_filename.startswith(_LIBRARIES)
    return module != home and (is_installed or module.partition(".")[0] in WRAPPERS)
