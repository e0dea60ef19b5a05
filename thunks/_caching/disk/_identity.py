"""A digest of code that JAX cannot trace: its instructions, and all that it can be seen to read."""

import collections
import ctypes
import dis
import functools
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType, MethodType
from typing import Any

from thunks._base.objects import closure_of, code_in, package_of
from thunks._caching.disk._digest import Digest, NoValue, is_literal

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
WRAPPERS = "jax", "jaxlib", "functools", "thunks"  # whose objects compute what they wrap
# Whose objects hold the numbers of processes and threads, which differ on every run.
_HANDLES = "concurrent", "multiprocessing", "subprocess", "threading", "tempfile"
_IMMUTABLE = 1 << 8  # among a type's flags
_LOGS = list, set, collections.deque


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
        if type(x) is list and is_literal(x):  # at once, since it may be long
            return x
        if type(x) in (dict, set):  # which a run in another thread may be filling
            return super()._parts(x.copy())
        if isinstance(x, CodeType):
            names = x.co_names, x.co_varnames, x.co_freevars
            return self._digest([x.co_code, x.co_consts, names, x.co_exceptiontable])
        if isinstance(x, FunctionType | type):
            name = x.__module__, x.__qualname__
            is_builtin = isinstance(x, type) and x.__flags__ & _IMMUTABLE
            if is_builtin or (x.__module__ != self._home and _is_exported(x)):
                return name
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
        package = package_of(x)
        if package in WRAPPERS and hasattr(x, "__wrapped__"):
            return self._digest(x.__wrapped__)
        if package in _HANDLES and not self._is_strict:
            return None
        return super()._parts(x)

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
        names = [k for k in _uses(fn.__code__)[0] if k in space]
        read = {k: space[k] for k in names if not is_only_written(fn, k, space[k])}
        return self._digest(held), self._leniently(read)


def _is_exported(x: FunctionType | type) -> bool:
    found: object = sys.modules.get(x.__module__)
    for name in x.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is x


def is_library(fn: FunctionType, home: str | None) -> bool:
    module = str(fn.__globals__.get("__name__"))
    is_installed = fn.__code__.co_filename.startswith(_LIBRARIES)
    return module != home and (is_installed or module.partition(".")[0] in WRAPPERS)


def is_only_written(fn: FunctionType, name: str, value: object) -> bool:
    """Whether a variable is a log or a counter, which cannot change what `fn` returns."""
    harmless = {"count", "log"} if type(value) in _LOGS else {"count"}
    return _uses(fn.__code__)[1].get(name, set()) <= harmless


@functools.lru_cache(1024)
def _uses(code: CodeType) -> tuple[list[str], dict[str, set[str]]]:
    """The globals that it loads, and for every variable, what it does with it."""
    loads = [load for inner in code_in(code) for load in _loads(inner)]
    uses = collections.defaultdict(set)
    for name, _, use in loads:
        uses[name].add(use)
    return sorted({name for name, is_global, _ in loads if is_global}), dict(uses)


def _loads(code: CodeType) -> Iterator[tuple[str, bool, str]]:
    """Each load of an outer variable, as a "count" (`n += 1`), a "log" (`x.append`) or a "read"."""
    steps = [*dis.get_instructions(code)]
    for i, step in enumerate(steps):
        is_global = "GLOBAL" in step.opname or step.opname == "LOAD_NAME"
        if not step.opname.startswith("LOAD") or not (is_global or "DEREF" in step.opname):
            continue
        after = [(s.opname, s.argrepr) for s in steps[i + 1 : i + 4]]
        store = "STORE_GLOBAL" if is_global else "STORE_DEREF"
        if after[1:] == [("BINARY_OP", "+="), (store, step.argval)]:
            use = "count"
        elif after[0][0] in ("LOAD_ATTR", "LOAD_METHOD"):
            use = "log" if steps[i + 1].argval in ("append", "extend", "add") else "read"
        else:
            use = "read"
        yield step.argval, is_global, use
