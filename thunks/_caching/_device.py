"""The device store: a fixed-size table in mutable references.

There is one table for each set of argument types. Derivatives share it, because JAX cannot take
up a new reference while it differentiates a loop. Its rows are wide enough for first derivatives.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from thunks._base.flat import Arrays
from thunks._caching import _bytes
from thunks._caching._computation import Computation
from thunks._caching._derivatives import linearize
from thunks._caching._lru import CacheInfo
from thunks._compat import eval_context
from thunks._compat.settings import Settings, numerical_settings


class _DeviceTable(list[jax.Ref]):
    """The references, and a tag for each computation. Tags also tell rows from empty ones."""

    tags: dict[Hashable, int]


class DeviceStore:
    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize
        # A table lives as long as a computation that uses it. A function that closes over a tracer
        # has a new computation for each call, so the newest tables are kept for it.
        self._tables: weakref.WeakValueDictionary[Hashable, _DeviceTable] = (
            weakref.WeakValueDictionary()
        )
        self._newest: collections.deque[_DeviceTable] = collections.deque(maxlen=8)
        self._lock = threading.RLock()  # a call donates the table's buffers

    def prepare(self, c: Computation) -> Arrays:
        if c.inherited is not None:
            return c.inherited
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty and any(a.sharding.mesh.size > 1 for a in c.in_avals):
            raise ValueError(
                f"memoize: {c.name} has store='device' and a sharded argument, so its table must "
                "live on the same devices. Call it inside `with jax.set_mesh(mesh)`."
            )
        if mesh.manual_axes:
            raise ValueError(
                f"memoize: {c.name} has store='device', which is one table, but inside shard_map "
                "each device would need its own. Use store='host'."
            )
        key = c.key, mesh
        with self._lock:
            if (table := self._tables.get(key)) is None:
                table = self._tables[key] = self._new_table(c)
                self._newest.append(table)
            return table

    def _new_table(self, c: Computation) -> _DeviceTable:
        n, in_size, residuals = self._maxsize, _bytes.size(c.in_avals), _residual_size(c)
        with eval_context():
            table = _DeviceTable(
                jax.new_ref(jnp.zeros(shape, dtype))
                for shape, dtype in [
                    (2, np.uint32),  # hits and misses, whose sum is the clock
                    (n, np.uint32),  # when each row was last used, or 0 if it is empty
                    (n, np.uint32),  # the hash of its key
                    ((n, 4 + 2 * in_size + c.out_size + residuals), np.uint8),  # its key
                    ((n, max(1, in_size, c.out_size + residuals)), np.uint8),  # its value
                ]
            )
        table.tags = {}
        return table

    def eager(self, c: Computation, settings: Settings, args: Arrays) -> Arrays:
        with self._lock:
            return c.once("step", lambda: jax.jit(lambda *xs: self.step(c, c.state, xs)))(*args)

    def _tag(self, c: Computation) -> np.uint32:
        assert isinstance(c.state, _DeviceTable)
        with self._lock:
            tags = c.state.tags
            return np.uint32(tags.setdefault((c.key, numerical_settings()), len(tags) + 1))

    def step(self, c: Computation, state: Arrays, args: Arrays) -> Arrays:
        counts, used, hashes, keys, values = state

        def compute() -> Arrays:
            return jax.jit(c)(*args)  # which keeps its constants out of an enclosing while_loop

        def widen(data: jax.Array, column: jax.Ref) -> jax.Array:
            return jnp.pad(data, (0, column.shape[1] - len(data)))

        key = _bytes.pack([self._tag(c), *args])
        if len(key) > keys.shape[1] or c.out_size > values.shape[1]:
            return compute()
        digest, key = _hash(key), widen(key, keys)
        row = jnp.argmax(hashes[...] == digest)
        hit = (keys[row] == key).all()  # a collision of hashes costs a miss, never a wrong result
        row, value = lax.cond(
            hit,
            lambda row, value: (row, value),
            lambda row, value: (jnp.argmin(used[...]), widen(_bytes.pack(compute()), values)),
            row,
            values[row],
        )
        counts[...] += jnp.stack([hit, ~hit]).astype(np.uint32)
        used[row] = counts[...].sum(dtype=np.uint32)
        hashes[row], keys[row], values[row] = digest, key, value
        return _bytes.unpack(value, c.out_avals)

    def info(self) -> CacheInfo:
        hits = misses = size = 0
        with self._lock, eval_context():
            for counts, used, *_ in [*self._tables.values()]:
                hits, misses = hits + int(counts[0]), misses + int(counts[1])
                size += int(np.count_nonzero(used[...]))
        return CacheInfo(hits, misses, self._maxsize, size)

    def clear(self, disk: bool) -> None:
        """Empties the tables in place, since compiled functions hold on to them."""
        with self._lock, eval_context():
            for table in [*self._tables.values()]:
                for ref in table:
                    ref[...] = np.zeros(ref.shape, ref.dtype)


def _residual_size(c: Computation) -> int:
    if c.keeps_residuals:
        with contextlib.suppress(Exception):  # some arguments may have no derivative
            jaxpr = linearize(c, [jnp.issubdtype(a.dtype, jnp.inexact) for a in c.in_avals])[0]
            inputs = {*map(id, jaxpr.invars)}
            residuals = jaxpr.outvars[len(c.out_avals) :]
            return _bytes.size([v.aval for v in residuals if id(v) not in inputs])
    return 0


def _hash(key: jax.Array) -> jax.Array:
    """Scrambles each byte with its position, by multiplying and shifting, and sums."""
    x = jnp.arange(len(key), dtype=np.uint32) << 8 | key.astype(np.uint32)
    for _ in range(3):
        x *= np.uint32(0x9E3779B1)  # 2³² over the golden ratio
        x ^= x >> 15
    return x.sum(dtype=np.uint32)
