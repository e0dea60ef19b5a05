"""`functools.lru_cache`, made safe for helpers that create arrays."""

import abc
import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax
import numpy as np

from thunks._base.functions import name_of
from thunks._base.registry import register
from thunks._base.slot import Slot, holds_tracers
from thunks._caching._lru import LRU, CacheInfo
from thunks._compat import register_backend_cache
from thunks._compat.settings import settings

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
    """Like `functools.lru_cache`, but safe for a helper that builds JAX arrays.

    It never returns a deleted array, or a tracer outside the trace that made it. It keeps separate
    results for each setting that makes `jax.jit` trace again, such as 64-bit mode.
    `jax.clear_caches()` clears it too.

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

    def decorate(fn: Callable[..., object]) -> object:
        cache = (_Guarded if trace_context_in_key else _Plain)(fn, limit)

        @functools.wraps(fn)
        def cached(*args: Hashable, **kwargs: Hashable) -> object:
            return cache.call(*args, **kwargs)

        clear = cache.clear_cache
        vars(cached).update(cache_info=cache.cache_info, clear_cache=clear, cache_clear=clear)
        vars(cached).update(cache_parameters=lambda: {"maxsize": limit, "typed": False})
        return cached

    return decorate


class _Cache(abc.ABC):
    """The state of one cached function. A pickled copy starts empty."""

    def __init__(self, fn: Callable[..., object], maxsize: int | None) -> None:
        self._fn, self._maxsize, self._name = fn, maxsize, name_of(fn)
        register_backend_cache(register(self), f"thunks.lru_cache of {self._name}")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._fn, self._maxsize)

    @abc.abstractmethod
    def clear_cache(self) -> None: ...

    def cache_clear(self) -> None:
        """JAX's name for it."""
        self.clear_cache()


class _Plain(_Cache):
    def __init__(self, fn: Callable[..., object], maxsize: int | None) -> None:
        self.call = functools.lru_cache(maxsize)(fn)
        super().__init__(fn, maxsize)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(*self.call.cache_info())

    def clear_cache(self) -> None:
        self.call.cache_clear()


class _Guarded(_Cache):
    def __init__(self, fn: Callable[..., object], maxsize: int | None) -> None:
        self._table: LRU[Slot[object]] = LRU(maxsize)
        super().__init__(fn, maxsize)

    def call(self, /, *args: object, **kwargs: object) -> object:
        table, ran = self._table, []

        def compute() -> object:
            ran.append(True)
            return self._fn(*args, **kwargs)

        key = args, (*kwargs.items(),), _spelling((*args, *kwargs.values())), settings()
        try:
            slot = table.get(key) or table.pending(key)
        except TypeError as error:
            raise TypeError(
                f"{self._name}: lru_cache needs hashable arguments, but got an {error}. For "
                "arrays, use thunks.memoize."
            ) from None
        try:
            value = slot.get(compute, self._name)
        finally:
            table.count(hit=not ran)
        # JAX's leak checker would object to a tracer that is kept in a key.
        if ran and not (jax.config.jax_check_tracer_leaks and holds_tracers(key)):  # type: ignore[attr-defined]
            table.add(key, slot)
        return value

    def cache_info(self) -> CacheInfo:
        return self._table.info()

    def clear_cache(self) -> None:
        self._table.clear()


def _spelling(x: Any) -> object:
    """What equality overlooks: 1 and 1.0 make different arrays, and so do 0.0 and -0.0."""
    if isinstance(x, int | str):
        return type(x)
    if isinstance(x, tuple):
        return type(x), *map(_spelling, x)
    if isinstance(x, numbers.Number | np.generic):
        return type(x), str(x)
    if isinstance(x, frozenset):
        return frozenset((item, _spelling(item)) for item in x)
    if (params := getattr(type(x), "__dataclass_params__", None)) and params.eq:
        fields = [field.name for field in dataclasses.fields(x) if field.compare]
        return type(x), *(_spelling(getattr(x, name, None)) for name in fields)
    return type(x)
