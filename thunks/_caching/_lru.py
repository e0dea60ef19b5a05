"""The table behind every cache that has a limit."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from thunks._base.slot import Sealed, Slot

V = TypeVar("V")


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int | None
    currsize: int


@dataclass(eq=False, slots=True)
class _Item(Generic[V]):
    key: Hashable
    value: V
    nbytes: int


class LRU(Sealed, Generic[V]):
    """A thread-safe table that drops its least recently used values, and tells `on_drop` of each.

    `functools.lru_cache` can neither limit bytes nor look a key up without computing its value.
    """

    def __init__(
        self,
        maxsize: int | None,
        max_bytes: int | None = None,
        on_drop: Callable[[V], None] | None = None,
    ) -> None:
        self._maxsize, self._max_bytes, self._on_drop = maxsize, max_bytes, on_drop
        self._lock = threading.RLock()  # a key's `__eq__`, or a finalizer, may come back here
        self._items: dict[Hashable, _Item[V]] = {}
        # The order is kept by address, so that a hit hashes its key only once.
        self._oldest_first: OrderedDict[_Item[V], None] = OrderedDict()
        self._pending: weakref.WeakValueDictionary[Hashable, Slot[Any]] = (
            weakref.WeakValueDictionary()
        )
        self._bytes = self._hits = self._misses = 0

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if (item := self._items.get(key)) is None:
                return None
            self._oldest_first.move_to_end(item)
            return item.value

    def add(self, key: Hashable, value: V, nbytes: int = 0) -> V:
        """Keeps `value` unless the key has one already, and returns the one to use."""
        if self._max_bytes is not None and nbytes > self._max_bytes:
            return value  # rather than evict everything else first
        with self._lock:
            new = _Item(key, value, nbytes)
            if (item := self._items.setdefault(key, new)) is new:
                self._oldest_first[item] = None
                self._bytes += nbytes
            self._oldest_first.move_to_end(item)
            while self._is_overfull():
                self._drop_oldest()
            return item.value

    def _is_overfull(self) -> bool:
        has_too_many = self._maxsize is not None and len(self._oldest_first) > self._maxsize
        return has_too_many or (self._max_bytes is not None and self._bytes > self._max_bytes)

    def _drop_oldest(self) -> None:
        item, _ = self._oldest_first.popitem(last=False)
        self._bytes -= item.nbytes
        if self._items.pop(item.key, None) is not item:  # its key was edited in place
            self._items = {kept.key: kept for kept in self._oldest_first}
        if self._on_drop:
            self._on_drop(item.value)

    def pending(self, key: Hashable) -> Slot[Any]:
        """The slot that all who miss on `key` at the same time share."""
        with self._lock:
            return self._pending.setdefault(key, Slot(nested=False))

    def count(self, hit: bool) -> None:
        with self._lock:
            self._hits += hit
            self._misses += not hit

    def info(self) -> CacheInfo:
        with self._lock:
            return CacheInfo(self._hits, self._misses, self._maxsize, len(self._items))

    def clear(self) -> None:
        with self._lock:
            dropped = self._oldest_first
            self._items, self._oldest_first = {}, OrderedDict()
            self._pending.clear()
            self._bytes = self._hits = self._misses = 0
        if self._on_drop:
            for item in dropped:
                self._on_drop(item.value)
