"""The list of this library's in-memory caches."""

import weakref
from typing import Protocol, TypeVar, cast

T = TypeVar("T")


class Clearable(Protocol):
    def clear_cache(self) -> None: ...


_caches: weakref.WeakValueDictionary[int, Clearable] = weakref.WeakValueDictionary()


def register(cache: T) -> T:
    """Has `clear_caches` call `cache.clear_cache()`, without keeping it alive."""
    _caches[id(cache)] = cast(Clearable, cache)  # the type of a jitted function does not show it
    return cache


def clear_caches() -> None:
    """Clears every in-memory cache of this library. It never touches the disk.

    That covers `memoize`, `lru_cache` and `cached_property`, and what was compiled for rules and
    shipped ops.

    >>> square = thunks.memoize(lambda x: x * x)
    >>> _ = square(3.0)
    >>> thunks.clear_caches()
    >>> square.cache_info().currsize
    0
    """
    for ref in _caches.valuerefs():
        if (cache := ref()) is not None:
            cache.clear_cache()
