"""`memoize`: checking its options, and turning a call into a computation and its operands."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax
import numpy as np
from jax.sharding import get_abstract_mesh

from thunks._caching._computation import Computation, Store
from thunks._caching._device import DeviceStore
from thunks._caching._folder import Folder
from thunks._caching._host import HostStore
from thunks._caching._settings import numerical_settings
from thunks._caching._table import CacheInfo, Table
from thunks._caching._tracing import Traced, closes_over_tracers, trace_call
from thunks._compat import is_eager, valid_jaxtype
from thunks._functions import name_of, signature_of, without_partial
from thunks._registry import register

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Memoized(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def cache_info(self) -> CacheInfo: ...
    def clear_cache(self, disk: bool = False) -> None: ...
    def cache_clear(self, disk: bool = False) -> None: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Memoized[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Memoized[Q, R]": ...


@overload
def memoize(
    fn: Callable[P, R],
    *,
    store: str | os.PathLike[str] = "host",
    maxsize: int | None = None,
    max_bytes: int | None = None,
    version: str | int | None = None,
    static_argnames: str | Sequence[str] = (),
    result_shape: Any = None,
) -> Memoized[P, R]: ...
@overload
def memoize(
    fn: None = None,
    *,
    store: str | os.PathLike[str] = "host",
    maxsize: int | None = None,
    max_bytes: int | None = None,
    version: str | int | None = None,
    static_argnames: str | Sequence[str] = (),
    result_shape: Any = None,
) -> Callable[[Callable[P, R]], Memoized[P, R]]: ...
def memoize(
    fn: Any = None,
    *,
    store: str | os.PathLike[str] = "host",
    maxsize: int | None = None,
    max_bytes: int | None = None,
    version: str | int | None = None,
    static_argnames: str | Sequence[str] = (),
    result_shape: Any = None,
) -> Any:
    """Caches a pure function on the values of its arguments, under `jit`, `grad` and `vmap` too.

    Keys are bitwise: structure, shapes, dtypes and bits, so 0.0 and -0.0 differ. Hit or miss is
    decided at run time. Derivatives are cached as entries of their own. The result has
    `cache_info()` and `clear_cache(disk=False)`.

    Args:
        fn: The function.
        store: "host", "device" (which needs `maxsize`), or a `pathlib.Path` of a folder whose
            results outlive the process.
        maxsize: The most entries to keep in memory. The least recently used goes first.
        max_bytes: The most bytes of results to keep in host memory.
        version: Part of the key on disk. A function that JAX cannot trace must give one.
        static_argnames: Arguments that are hashable Python values, as in `jax.jit`.
        result_shape: The result's shapes and dtypes, as in `jax.pure_callback`, for a function
            that JAX cannot trace. It is then called with NumPy arrays.

    >>> square = thunks.memoize(lambda x: x * x)
    >>> print(jax.vmap(square)(jnp.array([2.0, 3.0, 2.0])))
    [4. 9. 4.]
    >>> square.cache_info()
    CacheInfo(hits=1, misses=2, maxsize=None, currsize=2)
    """
    maxsize, max_bytes = _limit("maxsize", maxsize), _limit("max_bytes", max_bytes)
    place = _place(store)
    if place == "device" and (not maxsize or max_bytes is not None):
        raise ValueError(
            "memoize: store='device' is a table with a fixed number of rows. Pass a positive "
            "maxsize, and no max_bytes."
        )
    if isinstance(place, Path) and result_shape is not None and version is None:
        raise ValueError(
            "memoize: an edit to a function with a result_shape would go unnoticed on disk. Pass "
            "version=, and change it whenever the results change."
        )
    static = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)

    def decorate(fn: Callable[..., Any]) -> Any:
        if not callable(fn):
            raise TypeError(f"memoize: `fn` is {fn!r}, not a function. Pass options by keyword.")
        if place == "device":
            return _memoized(fn, DeviceStore(maxsize or 1), static, result_shape)
        label = None if version is None else str(version)
        folder = Folder(place, _qualified_name(fn), label) if isinstance(place, Path) else None
        return _memoized(fn, HostStore(Table(maxsize, max_bytes), folder), static, result_shape)

    return decorate if fn is None else decorate(fn)


def _limit(name: str, value: Any) -> int | None:
    if value is not None and not (
        isinstance(value, int | float | np.integer) and value >= 0 and value % 1 == 0
    ):
        raise ValueError(
            f"memoize: {name} is {value!r}. Pass a whole number, or None for no limit."
        )
    return None if value is None else int(value)


def _place(store: object) -> str | Path:
    if isinstance(store, os.PathLike):
        return Path(store).expanduser().absolute()
    if isinstance(store, str) and store.lower() in ("host", "device"):
        return store.lower()
    raise ValueError(
        f"memoize: store is {store!r}. Choose 'host' or 'device', or for a folder, pass "
        f"pathlib.Path({store!r})."
    )


def _qualified_name(fn: Any) -> str:
    fn = without_partial(fn)
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def _memoized(
    fn: Callable[..., Any], store: Store, static: tuple[str, ...], result_shape: Any
) -> Any:
    name, signature = name_of(fn), signature_of(fn)
    has_kwargs = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if unknown := [key for key in static if key not in signature.parameters and not has_kwargs]:
        raise ValueError(
            f"memoize: static_argnames has {unknown[0]!r}, which is no argument of {name}. Choose "
            f"from {', '.join(signature.parameters)}."
        )
    positions = {
        i
        for i, (key, p) in enumerate(signature.parameters.items())
        if key in static and p.kind < p.VAR_POSITIONAL
    }
    traces: dict[Hashable, Traced] = {}

    @functools.wraps(fn)
    def memoized(*args: Any, **kwargs: Any) -> Any:
        statics: tuple[Any, ...] = ()
        if kwargs:
            bound = signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if static:
            given = [
                *((i, x) for i, x in enumerate(args) if i in positions),
                *((k, kwargs.pop(k)) for k in static if k in kwargs),
            ]
            statics = tuple((where, x, repr(x)) for where, x in given)  # repr tells 1 from 1.0
            args = tuple(None if i in positions else x for i, x in enumerate(args))
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        try:
            key = (
                tree,
                (*map(jax.typeof, leaves),),
                statics,
                numerical_settings(),
                get_abstract_mesh(),
            )
            traced = traces.get(key)
        except TypeError as error:
            raise _bad_argument(
                name, signature.bind_partial(*args, **kwargs).arguments, error
            ) from None

        eager = is_eager()
        if traced is None or (not eager and closes_over_tracers(fn, statics)):
            traced, closed_over = trace_call(fn, store, tree, key[1], statics, result_shape)
            leaves = [*closed_over, *leaves]
            if not closed_over:
                traced = traces.setdefault(key, traced)
        c: Computation = traced.computation
        return traced.out_tree.unflatten(store.eager(c, leaves) if eager else c.lookup(*leaves))

    def clear_cache(disk: bool = False) -> None:
        for traced in list(traces.values()):
            traced.computation.derived.clear()
        traces.clear()
        store.clear(disk)

    vars(memoized).update(cache_info=store.info, clear_cache=clear_cache, cache_clear=clear_cache)
    return register(memoized)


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
