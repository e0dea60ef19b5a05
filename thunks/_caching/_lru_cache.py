"""`functools.lru_cache`, made safe for helpers that create arrays."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax

from thunks._caching._settings import all_settings
from thunks._caching._table import CacheInfo, Table
from thunks._compat import register_backend_cache
from thunks._functions import name_of
from thunks._registry import register
from thunks._slot import holds_tracers

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Cached(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def cache_info(self) -> CacheInfo: ...
    def clear_cache(self) -> None: ...
    def cache_clear(self) -> None: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Cached[Q, R]": ...


@overload
def lru_cache(maxsize: Callable[P, R], *, trace_context_in_key: bool = True) -> Cached[P, R]: ...
@overload
def lru_cache(
    maxsize: int | None = 128, *, trace_context_in_key: bool = True
) -> Callable[[Callable[P, R]], Cached[P, R]]: ...
def lru_cache(maxsize: Any = 128, *, trace_context_in_key: bool = True) -> Any:
    """Caches a Python-level helper on its hashable arguments.

    The key includes the JAX settings that change results. A deleted array is never served, nor a
    tracer outside the trace that made it. `jax.clear_caches()` clears it too.

    Args:
        maxsize: How many results to keep, or `None` for all.
        trace_context_in_key: If false, this is plain `functools.lru_cache`, with none of the
            safeguards above. Use that for results that hold no JAX array.

    >>> @thunks.lru_cache
    ... def grid(n):
    ...     return jnp.arange(n) / n
    >>> _ = jax.jit(lambda x: x * grid(2))(1.0)
    >>> print(grid(2))
    [0.  0.5]
    """
    if callable(maxsize):
        return lru_cache(trace_context_in_key=trace_context_in_key)(maxsize)
    if maxsize is not None and not hasattr(maxsize, "__index__"):
        raise TypeError(
            f"lru_cache: maxsize is {maxsize!r}. Pass an integer, or None for no limit."
        )
    limit = None if maxsize is None else max(0, int(maxsize))

    def decorate(fn: Callable[..., Any]) -> Any:
        cached: Any = (
            _guarded(fn, limit) if trace_context_in_key else functools.lru_cache(limit)(fn)
        )
        cached.clear_cache = cached.cache_clear
        register_backend_cache(cached, f"thunks.lru_cache of {name_of(fn)}")
        return register(cached)

    return decorate


def _types(x: Any) -> Any:
    """1 and 1.0 are equal, but make different arrays."""
    return (type(x), *map(_types, x)) if isinstance(x, tuple) else type(x)


def _guarded(fn: Callable[..., Any], maxsize: int | None) -> Any:
    table, name = Table(maxsize), name_of(fn)

    @functools.wraps(fn)
    def cached(*args: Any, **kwargs: Any) -> Any:
        key = args, (*kwargs.items(),), _types((*args, *kwargs.values())), all_settings()
        try:
            slot = table.get(key) or table.pending(key)
        except TypeError as error:
            raise TypeError(
                f"{name}: lru_cache needs hashable arguments, but got an {error}. For arrays, use "
                "thunks.memoize."
            ) from None
        ran = []
        try:
            value = slot.get(lambda: ran.append(True) or fn(*args, **kwargs), name)  # type: ignore[func-returns-value]
        finally:
            table.count(hit=not ran)
        if ran and not (jax.config.jax_check_tracer_leaks and holds_tracers(key)):  # type: ignore[attr-defined]
            table.put(key, slot)
        return value

    vars(cached).update(cache_info=table.info, cache_clear=table.clear)
    return cached
