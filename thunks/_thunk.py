"""Defines thunks, which put off a computation until its value is needed."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar, overload

import jax

from thunks._base.flat import PyTree
from thunks._base.slot import MISSING, Slot

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(eq=False)
class Site:
    """Stands for one thunk in a report. It holds none of the thunk's values."""

    filename: str
    line: int
    is_cached: bool

    def __str__(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.line}"


Forcings = dict[Site, list[int]]  # how often each thunk ran, and how often its value was reused

_forcings: ContextVar[Forcings | None] = ContextVar("forcings", default=None)


@contextlib.contextmanager
def watch() -> Iterator[Forcings]:
    """Counts the calls of thunks inside the `with` block."""
    forcings: Forcings = {}
    token = _forcings.set(forcings)
    try:
        yield forcings
    finally:
        _forcings.reset(token)


def _count(site: Site, is_reuse: bool) -> None:
    if (forcings := _forcings.get()) is not None:
        forcings.setdefault(site, [0, 0])[is_reuse] += 1


class _NoArrayAttribute(AttributeError, TypeError):
    """It is an `AttributeError` so that `hasattr` works, and a `TypeError` like other misuse."""


class _ThunkType(type):
    def __repr__(cls) -> str:
        # When a jitted function such as `jnp.sin` rejects an argument, it shows only the type.
        return f"<class 'thunks.{cls.__name__}' (lazy. Call it to get its value)>"


class Thunk(Generic[T_co], metaclass=_ThunkType):
    """Puts off a computation until you call the thunk. It runs again on every call.

    In a pullback, wrap a cotangent that takes work in a `Thunk`. It then runs only if its argument
    is being differentiated. There is no gain in wrapping a value that already exists, such as `dy`
    itself. For a value that is needed twice, use `CachedThunk`.

    Args:
        fn: A function of no arguments.

    >>> t = thunks.Thunk(lambda: 6 * 7)
    >>> t()
    42
    """

    __slots__ = ("__weakref__", "_fn", "_has_run", "_site")

    def __init__(self, fn: Callable[[], T_co]) -> None:
        if not callable(fn):
            kind = type(self).__name__
            raise TypeError(
                f"{kind}: `fn` must be a function of no arguments, got {type(fn).__name__}. "
                f"Write {kind}(lambda: ...)."
            )
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in (__name__, "typing"):
            frame = frame.f_back
        self._fn = fn
        self._has_run = False
        self._site = Site(frame.f_code.co_filename, frame.f_lineno, isinstance(self, CachedThunk))

    def __call__(self) -> T_co:
        value = self._fn()
        self._has_run = True
        _count(self._site, is_reuse=False)
        return value

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} at {self._site}, {'has run' if self._has_run else 'not run'}>"
        )

    def _misuse(self) -> str:
        return f"{self!r} is not an array. Call it to get its value: write t(), not t."

    def _not_an_array(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(self._misuse())

    __jax_array__ = property(_not_an_array)
    __array__ = __bool__ = __float__ = __int__ = __complex__ = _not_an_array
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _not_an_array
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _not_an_array
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __getitem__ = _not_an_array
    __neg__ = __pos__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _not_an_array

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(jax.Array, name):
            raise _NoArrayAttribute(self._misuse())
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class CachedThunk(Thunk[T_co]):
    """Puts off a computation until you first call the thunk, and then keeps its value.

    Use one for an intermediate result that several cotangents share, and create it inside the
    pullback. It runs once even if several threads call it. If it raises, nothing is kept. A value
    that was computed under a trace, such as in a branch of a `cond`, is reused only inside that
    trace.

    Args:
        fn: A function of no arguments.

    >>> t = thunks.CachedThunk(lambda: print("running") or 42)
    >>> t() + t()
    running
    84
    """

    __slots__ = ("_slot",)

    def __init__(self, fn: Callable[[], T_co]) -> None:
        super().__init__(fn)
        self._slot: Slot[T_co] = Slot()

    def __call__(self) -> T_co:
        if (value := self._slot.peek()) is MISSING:
            return self._slot.get(super().__call__, self)
        _count(self._site, is_reuse=True)
        return value

    @property
    def is_cached(self) -> bool:
        """Whether a call at this point would return the kept value without running `fn`."""
        return self._slot.peek() is not MISSING

    def clear_cache(self) -> None:
        """Forgets the value, so that the next call runs `fn` again."""
        self._slot.clear()
        self._has_run = False


def force(value: PyTree) -> PyTree:
    """Calls a thunk, and any thunk that it returns, until the result is not a thunk."""
    chain: set[Thunk[object]] = set()
    while isinstance(value, Thunk):
        if value in chain:
            raise RecursionError(f"{value!r} returns itself, so it has no value. Return an array.")
        chain.add(value)
        value = value()
    return value


@overload
def unthunk(tree: Thunk[jax.Array] | jax.Array) -> jax.Array: ...
@overload
def unthunk(tree: object) -> PyTree: ...
def unthunk(tree: PyTree) -> PyTree:
    """Replaces each thunk in a pytree by its value, and likewise any thunks in those values.

    Args:
        tree: A thunk, an array or a pytree of them.

    >>> thunks.unthunk({"a": thunks.Thunk(lambda: [thunks.Thunk(lambda: 1)]), "b": 2})
    {'a': [1], 'b': 2}
    """
    return jax.tree.map(lambda x: unthunk(force(x)) if isinstance(x, Thunk) else x, tree)


def not_implemented(reason: str) -> Thunk[NoReturn]:
    """Stands in for a cotangent that you have not derived.

    It raises `NotImplementedError` if its argument is differentiated, and does nothing otherwise.

    Args:
        reason: The message of the error.

    >>> dorder = thunks.not_implemented("no derivative for the order")
    >>> dorder()
    Traceback (most recent call last):
    NotImplementedError: no derivative for the order
    """

    def fail() -> NoReturn:
        raise NotImplementedError(reason)

    return Thunk(fail)
