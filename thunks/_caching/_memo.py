"""What stands behind one memoized function: its store, and its traces."""

import itertools
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from thunks._base.functions import name_of, signature_of
from thunks._base.registry import register
from thunks._base.slot import Sealed
from thunks._caching._computation import Store
from thunks._caching._device import DeviceStore
from thunks._caching._folder import Folder
from thunks._caching._host import HostStore
from thunks._caching._lookup import lookup
from thunks._caching._origin import Statics, qualified_name
from thunks._caching._reach import Reach
from thunks._caching._table import CacheInfo, Table
from thunks._caching._tracing import Call, Program, Traced, host_program, prepare, trace_program
from thunks._compat import is_eager, valid_jaxtype
from thunks._compat.settings import settings


class Options(NamedTuple):
    place: str | Path
    maxsize: int | None
    max_bytes: int | None
    version: str | None
    static: tuple[str, ...]
    result_shape: Any
    residuals: bool


class _Traces(Sealed):
    """Like `Table`, but a hit hashes its key once and takes no lock."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._clock, self._lock = limit, itertools.count(), threading.RLock()
        self._traces: dict[Hashable, Traced] = {}

    def get(self, key: Hashable) -> Traced | None:
        if traced := self._traces.get(key):
            traced.last_used = next(self._clock)
        return traced

    def add(self, key: Hashable, traced: Traced) -> Traced:
        with self._lock:
            if self._limit and len(self._traces) >= self._limit:
                self._drop(min(self._traces.items(), key=lambda item: item[1].last_used)[0])
            traced.last_used = next(self._clock)
            return self._traces.setdefault(key, traced)

    def clear(self) -> None:
        with self._lock:
            for key in [*self._traces]:
                self._drop(key)

    def _drop(self, key: Hashable) -> None:
        self._traces.pop(key).computation.derived.clear()  # which refer back to it


class Memo:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self._fn, self._options = fn, options
        self._signature = signature_of(fn)
        self._positions = self._static_positions()
        self._reach = Reach()
        place, maxsize, max_bytes, *_ = options
        if place == "device":
            self._store: Store = DeviceStore(maxsize or 1)
        else:
            folder = Folder(place, qualified_name(fn)) if isinstance(place, Path) else None
            self._store = HostStore(Table(maxsize, max_bytes), folder, max_bytes is None)
        # A trace holds executables. Dropping it loses no entry on the host.
        limit = None if max_bytes is None else 32
        self._traces = _Traces(limit if maxsize is None else min(max(maxsize, 8), 256))
        register(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._fn, self._options)

    def _thunks_identity(self) -> object:
        """What it computes, wherever it keeps that."""
        return self._fn, self._options.version, self._options.result_shape

    def _static_positions(self) -> set[int]:
        static, parameters = self._options.static, self._signature.parameters
        has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if unknown := [key for key in static if key not in parameters and not has_kwargs]:
            raise ValueError(
                f"memoize: static_argnames has {unknown[0]!r}, which is no argument of "
                f"{name_of(self._fn)}. Choose from {', '.join(parameters)}."
            )
        return {
            i
            for i, (key, p) in enumerate(parameters.items())
            if key in static and p.kind < p.VAR_POSITIONAL
        }

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        statics: Statics = ()
        if kwargs:
            bound = self._signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if static := self._options.static:
            given: list[tuple[int | str, Any]] = [
                *((i, x) for i, x in enumerate(args) if i in self._positions),
                *((k, kwargs.pop(k)) for k in static if k in kwargs),
            ]
            statics = tuple((where, x, repr(x)) for where, x in given)  # repr tells 1 from 1.0
            args = tuple(None if i in self._positions else x for i, x in enumerate(args))
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        now, eager = settings(), is_eager()
        try:
            key = tree, (*map(jax.typeof, leaves),), statics, now
            traced = self._traces.get(key)
        except TypeError as error:
            arguments = self._signature.bind_partial(*args, **kwargs).arguments
            raise _bad_argument(name_of(self._fn), arguments, error) from None

        if traced is None or not eager:
            call = Call(self._fn, *key[:3])
            if program := self._program(call, traced):
                if program.has_refs:  # JAX's record of errors, which a hit would not update
                    return program(leaves)
                if (closed_over := program.closed_over) or traced is None:
                    options, leaves = self._options, [*closed_over, *leaves]
                    traced = prepare(call, program, self._store, options.version, options.residuals)
                    traced = traced if closed_over else self._traces.add(key, traced)
        assert traced is not None
        c = traced.computation
        return traced.unflatten(self._store.eager(c, now, leaves) if eager else lookup(c, *leaves))

    def _program(self, call: Call, known: Traced | None) -> Program | None:
        """A new trace, unless there is one and the function has not closed over a tracer since."""
        if (result_shape := self._options.result_shape) is None:
            if known and self._reach.has_tracers(call.fn, call.statics, known.seconds) is False:
                return None
            return trace_program(call)
        if self._reach.has_tracers(call.fn, call.statics):
            raise TypeError(
                f"memoize: {name_of(call.fn)} closes over a traced value, which a function with a "
                "result_shape cannot be keyed on. Pass the value as an argument."
            )
        return None if known else host_program(call, result_shape)

    def cache_info(self) -> CacheInfo:
        return self._store.info()

    def clear_cache(self, disk: bool = False) -> None:
        self._traces.clear()
        self._reach = Reach()
        self._store.clear(disk)


def _bad_argument(name: str, arguments: dict[str, Any], error: Exception) -> TypeError:
    for key, value in arguments.items():
        for leaf in jax.tree.leaves(value):
            if not valid_jaxtype(leaf):
                return TypeError(
                    f"{name}: `{key}` holds a {type(leaf).__name__}, which is no array. List it "
                    "in memoize's static_argnames."
                )
    return TypeError(
        f"{name}: a static argument is not hashable ({error}). Take it out of static_argnames."
    )
