"""The host store: a table of bytes, with an optional folder behind it."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from thunks._caching import _bytes
from thunks._caching._computation import Computation
from thunks._caching._folder import Folder
from thunks._caching._table import CacheInfo, Table
from thunks._compat import io_callback
from thunks._flat import Arrays


@dataclass(slots=True)
class _Entry:
    data: bytes
    # The same as arrays, with their types, for eager hits until one is donated.
    placed: tuple[Arrays, Arrays] | None = None


def _key(c: Computation, arguments: bytes) -> Hashable:
    return c.key, arguments if len(arguments) < 32 else hashlib.sha256(arguments).digest()


class HostStore:
    def __init__(self, table: Table, folder: Folder | None) -> None:
        self._table, self._folder = table, folder

    def prepare(self, c: Computation) -> None:
        if self._folder:
            self._folder.check(c)

    def state(self, c: Computation) -> Sequence[Any]:
        return ()

    def eager(self, c: Computation, args: Arrays) -> Arrays:
        arguments = _bytes.to_bytes(args, c.in_avals)
        key = _key(c, arguments)
        if entry := self._table.get(key):
            self._table.count(hit=True)
        else:
            entry = self._compute_once(c, args, arguments)
        arrays, avals = entry.placed or ((), None)
        if avals is not c.out_avals or any(x.is_deleted() for x in arrays):
            arrays = _bytes.unpack(np.frombuffer(entry.data, np.uint8).copy(), c.out_avals)
            entry.placed = arrays, c.out_avals
        return arrays

    def _compute_once(self, c: Computation, args: Arrays, arguments: bytes) -> _Entry:
        computed = []

        def compute() -> _Entry:
            if entry := self._find(c, arguments):
                return entry
            computed.append(True)
            results = c.on_host(*args) if c.on_host else c.compiled(*c.consts, *args)
            return self._insert(c, arguments, _bytes.to_bytes(results, c.out_avals))

        try:
            return self._table.pending(_key(c, arguments)).get(compute, c.name)
        finally:
            self._table.count(hit=not computed)

    def step(self, c: Computation, state: Arrays, args: Arrays) -> Arrays:
        """The callbacks only move bytes: running JAX inside one can hang."""

        def find(arguments: Any) -> np.ndarray:
            entry = self._find(c, np.asarray(arguments).tobytes())
            self._table.count(hit=entry is not None)
            return np.frombuffer(entry.data + b"\1" if entry else bytes(c.out_size + 1), np.uint8)

        def insert(arguments: Any, results: Any) -> None:
            self._insert(c, np.asarray(arguments).tobytes(), np.asarray(results).tobytes())

        def miss() -> Arrays:
            results = c(*args)
            io_callback(insert, None, arguments, _bytes.pack(results))
            return results

        arguments = _bytes.pack(args)
        found = io_callback(find, jax.ShapeDtypeStruct((c.out_size + 1,), np.uint8), arguments)
        return lax.cond(found[-1] == 1, lambda: _bytes.unpack(found, c.out_avals), miss)

    def _find(self, c: Computation, arguments: bytes) -> _Entry | None:
        entry = self._table.get(_key(c, arguments))
        if entry is None and self._folder and (data := self._folder.read(c, arguments)) is not None:
            entry = self._remember(c, arguments, data)
        return entry

    def _insert(self, c: Computation, arguments: bytes, data: bytes) -> _Entry:
        entry = self._remember(c, arguments, data)
        if self._folder:
            self._folder.write(c, arguments, data)
        return entry

    def _remember(self, c: Computation, arguments: bytes, data: bytes) -> _Entry:
        self._table.put(_key(c, arguments), entry := _Entry(data), len(data))
        return entry

    def info(self) -> CacheInfo:
        return self._table.info()

    def clear(self, disk: bool) -> None:
        self._table.clear()
        if disk and self._folder:
            self._folder.clear()
