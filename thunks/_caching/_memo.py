"""What stands behind one memoized function: its store, and its traces."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from thunks._base.functions import name_of, signature_of
from thunks._base.registry import register
from thunks._caching._computation import Store
from thunks._caching._device import DeviceStore
from thunks._caching._host import HostStore
from thunks._caching._lookup import lookup
from thunks._caching._lru import LRU, CacheInfo
from thunks._caching._origin import Statics, qualified_name
from thunks._caching._reach import Reach
from thunks._caching._tracing import (
    AbstractCall,
    Prepared,
    StagedCall,
    prepare,
    stage,
)
from thunks._caching._untraced import stage_on_host
from thunks._caching.disk._folder import Folder
from thunks._compat import is_eager, valid_jaxtype
from thunks._compat.settings import settings


# A key on disk takes apart any memoized function that untraced code holds. So the names `Options`
# and `Memo`, their module, and what `Memo.__reduce__` returns are part of format 1.
class Options(NamedTuple):
    place: str | Path
    maxsize: int | None
    max_bytes: int | None
    version: str | None
    static: tuple[str, ...]
    result_shape: object
    residuals: bool


class Memo:
    def __init__(self, fn: Callable[..., object], options: Options) -> None:
        self._fn, self._options = fn, options
        self._signature = signature_of(fn)
        self._positions = self._static_positions()
        self._reach = Reach()
        place, maxsize, max_bytes, *_ = options
        if place == "device":
            self._store: Store = DeviceStore(maxsize or 1)
        else:
            folder = Folder(place, qualified_name(fn)) if isinstance(place, Path) else None
            self._store = HostStore(maxsize, max_bytes, folder)
        self._traces: LRU[Prepared] = LRU(_most_traces(options), on_drop=Prepared.release)
        register(self)

    def __reduce__(self) -> tuple[object, ...]:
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

    def call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        statics: Statics = ()
        if kwargs:
            bound = self._signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if static := self._options.static:
            given: list[tuple[int | str, object]] = [
                *((i, x) for i, x in enumerate(args) if i in self._positions),
                *((k, kwargs.pop(k)) for k in static if k in kwargs),
            ]
            statics = tuple((where, x, repr(x)) for where, x in given)  # repr tells 1 from 1.0
            args = tuple(None if i in self._positions else x for i, x in enumerate(args))
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        now, eager = settings(), is_eager()
        try:
            key = tree, (*map(jax.typeof, leaves),), statics, now
            prepared = self._traces.get(key)
        except TypeError as error:
            arguments = self._signature.bind_partial(*args, **kwargs).arguments
            raise _bad_argument(name_of(self._fn), arguments, error) from None

        # Only under a transformation can the function have come to close over a tracer.
        if prepared is None or not eager:
            call = AbstractCall(self._fn, *key[:3])
            if staged := self._new_trace(call, prepared):
                if staged.has_refs:  # JAX's record of errors, which a hit would not update
                    return staged(leaves)
                if closed_over := staged.closed_over:  # so the trace serves this call alone
                    prepared, leaves = self._prepare(call, staged), [*closed_over, *leaves]
                elif prepared is None:
                    prepared = self._traces.add(key, self._prepare(call, staged))
        assert prepared is not None
        c = prepared.computation
        results = self._store.eager(c, now, leaves) if eager else lookup(c, *leaves)
        return prepared.unflatten(results)

    def _prepare(self, call: AbstractCall, staged: StagedCall) -> Prepared:
        return prepare(call, staged, self._store, self._options.version, self._options.residuals)

    def _new_trace(self, call: AbstractCall, known: Prepared | None) -> StagedCall | None:
        """A new trace, unless there is one and the function has not closed over a tracer since."""
        if (result_shape := self._options.result_shape) is None:
            if known and self._reach.has_tracers(call.fn, call.statics, known.seconds) is False:
                return None
            return stage(call)
        if self._reach.has_tracers(call.fn, call.statics):
            raise TypeError(
                f"memoize: {name_of(call.fn)} closes over a traced value, which a function with a "
                "result_shape cannot be keyed on. Pass the value as an argument."
            )
        return None if known else stage_on_host(call, result_shape)

    def cache_info(self) -> CacheInfo:
        return self._store.info()

    def clear_cache(self, disk: bool = False) -> None:
        self._traces.clear()
        self._reach = Reach()
        self._store.clear(disk)


def _most_traces(options: Options) -> int | None:
    """A trace holds executables, so a limit on the entries bounds the traces too."""
    if options.maxsize is not None:
        return min(max(options.maxsize, 8), 256)
    return None if options.max_bytes is None else 32


def _bad_argument(name: str, arguments: dict[str, object], error: Exception) -> TypeError:
    for key, value in arguments.items():
        for leaf in jax.tree.leaves(value):
            if not valid_jaxtype(leaf):
                return TypeError(
                    f"{name}: `{key}` holds a {type(leaf).__name__}, which is not an array. "
                    "List it in memoize's static_argnames."
                )
    return TypeError(
        f"{name}: a static argument is not hashable ({error}). Take it out of static_argnames."
    )
