"""`memoize`, and the checks of its options."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import numpy as np

from thunks._caching._lru import CacheInfo
from thunks._caching._memo import Memo, Options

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
    residuals: bool = False,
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
    residuals: bool = False,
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
    residuals: bool = False,
) -> Any:
    """Caches a pure function on the values of its arguments, under `jit`, `grad` and `vmap` too.

    A call with arguments that it has seen before returns the stored result, even inside compiled
    code. Arguments are compared bit for bit, so 0.0 and -0.0 differ. Derivatives are cached too,
    as entries of their own. The new function has the methods `cache_info()` and
    `clear_cache(disk=False)`.

    Args:
        fn: The function.
        store: Where to keep the results: in "host" memory, in "device" memory, which needs
            `maxsize`, or in a folder, given as a `pathlib.Path`.
        maxsize: The most entries to keep in memory. The least recently used goes first.
        max_bytes: The most bytes of results to keep in host memory.
        version: A label that is part of the key on disk. It is required there for a function that
            JAX cannot trace. Change it when something outside the function's module changes the
            results, such as a file or a program.
        static_argnames: The arguments that are hashable Python values and not arrays, as in
            `jax.jit`.
        result_shape: For a function that JAX cannot trace, the shapes and dtypes of its result, as
            in `jax.pure_callback`. The function is then called with NumPy arrays.
        residuals: Whether to store the forward pass of a derivative, so that the function runs
            once for its value and any number of cotangents. Entries are then as large as what
            `jax.vjp` keeps.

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
    if residuals and result_shape is not None:
        raise ValueError(
            "memoize: a function with a result_shape has no derivative, so it has no residuals. "
            "Drop residuals=True, and return what its rule needs among its results."
        )
    static = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    label = None if version is None else str(version)
    options = Options(place, maxsize, max_bytes, label, static, result_shape, bool(residuals))

    def decorate(fn: Callable[..., Any]) -> Any:
        if not callable(fn):
            raise TypeError(f"memoize: `fn` is {fn!r}, not a function. Pass options by keyword.")
        memo = Memo(fn, options)

        @functools.wraps(fn)
        def memoized(*args: Any, **kwargs: Any) -> Any:
            return memo.call(args, kwargs)

        clear = memo.clear_cache
        vars(memoized).update(cache_info=memo.cache_info, clear_cache=clear, cache_clear=clear)
        return memoized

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
