"""A thread-safe table that drops its least recently used entries."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

from thunks._base.slot import Sealed, Slot


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int | None
    currsize: int


class Table(Sealed):
    def __init__(self, maxsize: int | None, max_bytes: int | None = None) -> None:
        self._maxsize, self._max_bytes = maxsize, max_bytes
        self._lock = threading.RLock()  # a key's `__eq__`, or a finalizer, may come back here
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._pending: weakref.WeakValueDictionary[Hashable, Slot[Any]] = (
            weakref.WeakValueDictionary()
        )
        self._bytes = self._hits = self._misses = 0

    def get(self, key: Hashable) -> Any:
        """The value, or `None`."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: Any, nbytes: int = 0) -> None:
        if self._max_bytes is not None and nbytes > self._max_bytes:
            return  # rather than evict everything else first
        with self._lock:
            self._bytes += nbytes - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, nbytes
            while (self._maxsize is not None and len(self._entries) > self._maxsize) or (
                self._max_bytes is not None and self._bytes > self._max_bytes
            ):
                self._bytes -= self._entries.popitem(last=False)[1][1]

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
            return CacheInfo(self._hits, self._misses, self._maxsize, len(self._entries))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._pending.clear()
            self._bytes = self._hits = self._misses = 0
