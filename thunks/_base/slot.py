"""A place for one computed value, and the library's one rule for when it may be served.

A concrete value is served until one of its arrays is deleted, as donation does. A value that
holds tracers is served only inside the trace that computed it.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from thunks._base.flat import PyTree
from thunks._base.objects import code_in, walk
from thunks._compat import Tracer, flatten, is_eager, open_traces

T = TypeVar("T")

MISSING: Any = object()


class Sealed:
    """A cache that guards what it holds by itself, so that `arrays_in` need not look inside."""

    __slots__ = ()


_NOT_SEARCHED = type, ModuleType, FrameType, Sealed, jax.Array, Tracer


def arrays_in(
    value: object,
    module: str | None = None,
    inside: Callable[[object], list[object]] = gc.get_referents,
) -> list[jax.Array]:
    """The JAX arrays and tracers that `value` holds, in containers, attributes or closures.

    A function from `module` also holds the globals that its code names. `inside` lists what any
    other object holds.
    """

    def parts(x: object) -> Iterable[object]:
        if isinstance(x, _NOT_SEARCHED):
            return ()
        if not isinstance(x, FunctionType):
            return filter(gc.is_tracked, inside(x))  # the others hold no JAX array
        is_own = module and x.__globals__.get("__name__") == module
        names = [name for code in code_in(x.__code__) for name in code.co_names] if is_own else []
        return x.__closure__, x.__defaults__, x.__kwdefaults__, *map(x.__globals__.get, names)

    return [x for x in walk(value, parts) if isinstance(x, jax.Array | Tracer)]  # type: ignore[misc]


def holds_tracers(value: object, module: str | None = None) -> bool:
    return any(isinstance(x, Tracer) for x in arrays_in(value, module))


class _Entry(NamedTuple):
    load: Callable[[], PyTree]
    arrays: list[jax.Array]
    trace: weakref.ref[object] | None


def _entry(value: PyTree) -> _Entry | None:
    arrays = arrays_in(value)
    concrete = [x for x in arrays if not isinstance(x, Tracer)]
    if len(concrete) == len(arrays):
        return _Entry(lambda: value, concrete, None)
    if is_eager():  # the tracers belong to some other trace, whose end we would not see
        return None
    trace = weakref.ref(next(open_traces()))
    if not jax.config.jax_check_tracer_leaks:  # type: ignore[attr-defined]
        return _Entry(lambda: value, concrete, trace)

    # The leak checker objects to any tracer that outlives its trace, so hold them weakly.
    leaves, tree = flatten(value)
    if not all(isinstance(x, Tracer) for x in leaves):
        return None
    refs = [weakref.ref(x) for x in leaves]

    def load() -> PyTree:
        alive = [ref() for ref in refs]
        return MISSING if any(x is None for x in alive) else tree.unflatten(alive)

    return _Entry(load, [], trace)


_awaited: dict[int, "Slot[Any]"] = {}  # the slot that each thread is waiting for


class Slot(Sealed, Generic[T]):
    """Computes a value at most once while it stays valid. A hit takes no lock.

    With `nested`, a traced value is also served to the traces nested in its own, as if they
    closed over it.
    """

    __slots__ = ("__weakref__", "_entry", "_lock", "_nested", "_owner")

    def __init__(self, *, nested: bool = True) -> None:
        self._entry: _Entry | None = None
        self._lock = threading.Lock()
        self._nested = nested
        self._owner: int | None = None

    def peek(self) -> T:
        """The value if it may be served here, else `MISSING`."""
        entry = self._entry
        if entry is None or any(x.is_deleted() for x in entry.arrays):
            return MISSING
        if entry.trace is not None:
            home = entry.trace()
            traces = open_traces() if self._nested else [next(open_traces())]
            if not any(trace is home for trace in traces):
                return MISSING
        return entry.load()

    def get(self, compute: Callable[[], T], name: object) -> T:
        """The value, computed if need be. `name` says in an error whose value it is."""
        if (value := self.peek()) is not MISSING:
            return value
        me = threading.get_ident()
        _awaited[me] = self
        try:
            if self._waits_for(me):
                raise RecursionError(
                    f"{name} needs its own value: computing it forces it again. "
                    "Compute the shared part separately."
                )
            self._lock.acquire()
        finally:
            del _awaited[me]
        try:
            self._owner = me
            if (value := self.peek()) is MISSING:
                value = compute()
                self._entry = _entry(value)
            return value
        finally:
            self._owner = None
            self._lock.release()

    def clear(self) -> None:
        self._entry = None

    def _waits_for(self, thread: int) -> bool:
        """Whether `thread` is computing this slot, or one that its owner is waiting for."""
        slot: Slot[Any] | None = self
        for _ in range(len(_awaited)):
            if slot is None or (owner := slot._owner) is None:
                return False
            if owner == thread:
                return True
            slot = _awaited.get(owner)
        return False
