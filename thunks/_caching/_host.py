"""The host store: a table of bytes, with an optional folder behind it."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from thunks._base.flat import Arrays
from thunks._caching import _bytes
from thunks._caching._computation import Computation
from thunks._caching._lru import LRU, CacheInfo
from thunks._caching.disk._folder import Folder
from thunks._compat import io_callback
from thunks._compat.settings import Numerical, Settings, numerical_settings


@dataclass(slots=True)
class _Entry:
    data: bytes
    # The same as arrays, for eager hits, with the types and settings that they were placed under.
    placed: tuple[Arrays, Arrays, Settings] | None = None


@dataclass(slots=True)
class _Request:
    c: Computation
    settings: Numerical  # those under which it is compiled, which may not be those of its trace
    arguments: bytes

    @property
    def key(self) -> Hashable:
        x = self.arguments
        return self.c.key, self.settings, x if len(x) < 32 else hashlib.sha256(x).digest()


@jax.jit
def _copies(arrays: Arrays) -> Arrays:
    """Each caller gets arrays of its own, which it may donate."""
    return [jnp.copy(x) for x in arrays]


class HostStore:
    def __init__(self, maxsize: int | None, max_bytes: int | None, folder: Folder | None) -> None:
        self._table: LRU[_Entry] = LRU(maxsize, max_bytes)
        self._folder = folder
        # Kept arrays make an eager hit quicker, but double an entry's memory.
        self._keeps_arrays = max_bytes is None

    def prepare(self, c: Computation) -> Sequence[jax.Ref]:
        if self._folder:
            self._folder.check(c)
        return ()

    def eager(self, c: Computation, settings: Settings, args: Arrays) -> Arrays:
        request = _Request(c, settings.numerical, _bytes.to_bytes(args, c.in_avals))
        if entry := self._table.get(request.key):
            self._table.count(hit=True)
        else:
            entry = self._compute_once(request, args)
        placed = entry.placed
        if placed is None or placed[1] is not c.out_avals or placed[2] != settings:
            arrays = _bytes.unpack(np.frombuffer(entry.data, np.uint8).copy(), c.out_avals)
            placed = arrays, c.out_avals, settings
            if self._keeps_arrays:
                entry.placed = placed
        return _copies(placed[0])

    def _compute_once(self, request: _Request, args: Arrays) -> _Entry:
        c, computed = request.c, []

        def compute() -> _Entry:
            if entry := self._find(request):
                return entry
            computed.append(True)
            results = c.on_host(*args) if c.on_host else c.compiled(*c.consts, *args)
            return self._insert(request, _bytes.to_bytes(results, c.out_avals))

        try:
            return self._table.pending(request.key).get(compute, c.name)
        finally:
            self._table.count(hit=not computed)

    def step(self, c: Computation, state: Arrays, args: Arrays) -> Arrays:
        """The callbacks only move bytes: running JAX inside one can hang."""
        settings = numerical_settings()

        def find(arguments: ArrayLike) -> np.ndarray:
            entry = self._find(_Request(c, settings, np.asarray(arguments).tobytes()))
            self._table.count(hit=entry is not None)
            return np.frombuffer(entry.data + b"\1" if entry else bytes(c.out_size + 1), np.uint8)

        def insert(arguments: ArrayLike, results: ArrayLike) -> None:
            request = _Request(c, settings, np.asarray(arguments).tobytes())
            self._insert(request, np.asarray(results).tobytes())

        def miss() -> Arrays:
            results = c(*args)
            io_callback(insert, None, arguments, _bytes.pack(results))
            return results

        arguments = _bytes.pack(args)
        found = io_callback(find, jax.ShapeDtypeStruct((c.out_size + 1,), np.uint8), arguments)
        return lax.cond(found[-1] == 1, lambda: _bytes.unpack(found, c.out_avals), miss)

    def _find(self, request: _Request) -> _Entry | None:
        entry = self._table.get(request.key)
        if entry is None and self._folder:
            data = self._folder.read(request.c, request.settings, request.arguments)
            entry = None if data is None else self._remember(request, data)
        return entry

    def _insert(self, request: _Request, data: bytes) -> _Entry:
        entry = self._remember(request, data)
        if self._folder:
            self._folder.write(request.c, request.settings, request.arguments, data)
        return entry

    def _remember(self, request: _Request, data: bytes) -> _Entry:
        # A forward pass gives the plain value too. That stays off the disk, where it would outlive
        # an edit to a rule that computed it.
        if base := request.c.extends:
            plain = _Request(base, request.settings, request.arguments)
            if not self._table.get(plain.key):
                self._remember(plain, data[: base.out_size])
        return self._table.add(request.key, _Entry(data), len(data))

    def info(self) -> CacheInfo:
        return self._table.info()

    def clear(self, disk: bool) -> None:
        self._table.clear()
        if disk and self._folder:
            self._folder.clear()
