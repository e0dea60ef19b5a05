"""What an object holds at one moment, to tell later whether it has been edited."""

import collections
import hashlib
import marshal
import weakref
from types import FunctionType, ModuleType

import jax
import numpy as np

from thunks._base.objects import SCALARS, package_of, walk
from thunks._base.slot import Sealed, arrays_in
from thunks._compat import Tracer, is_eager

_COLLECTIONS = tuple, list, set, frozenset, collections.deque
_PLAIN = frozenset(SCALARS)
# These count as a whole. Through them much of the process is in reach, and it changes all the time.
_WHOLE_TYPES = type, ModuleType, FunctionType, Sealed, jax.Array, jax.Ref, Tracer
_WHOLE_PACKAGES = "asyncio", "concurrent", "logging", "multiprocessing", "threading"


class Contents:
    """An object's attributes at any depth: data by value, and other objects by identity.

    It keeps no container and holds objects weakly where it can, since they may refer back to the
    object, which would then never die.
    """

    def __init__(self, root: object) -> None:
        self._data: list[object] = []
        self._numbers: dict[int, int] = {}  # of the objects, by id, which shows the shared ones
        objects = [x for x in walk(root, self._record) if not (x is root or _is_data(x))]
        if not is_eager():  # a function among the attributes may close over a new tracer
            objects += [x for x in arrays_in(root) if isinstance(x, Tracer)]
        self.has_refs = any(isinstance(x, jax.Ref) for x in objects)
        self._objects = [_Weak(x) if type(x).__weakrefoffset__ else x for x in objects]

    def _record(self, x: object) -> list[object]:
        """Notes the data that `x` itself holds, and returns its other parts."""
        parts = _parts(x)
        others = [p for p in parts if type(p) not in _PLAIN]
        # Version 2 of `marshal` writes equal scalars alike, and tells 1 from 1.0 and 0.0 from -0.0.
        self._data.append(marshal.dumps([p if type(p) in _PLAIN else ... for p in parts], 2))
        self._data += [
            (type(p), self._numbers.setdefault(id(p), len(self._numbers))) for p in others
        ]
        return others

    def is_same_as(self, other: "Contents") -> bool:
        return (
            self._data == other._data
            and len(self._objects) == len(other._objects)
            and all(map(_is_same_object, self._objects, other._objects))
        )


class _Weak(weakref.ref[object]):
    """Our own reference, as opposed to one that the object holds."""


def _is_same_object(x: object, y: object) -> bool:
    if isinstance(x, _Weak) and isinstance(y, _Weak):
        return x() is not None and x() is y()
    return x is y


def _is_data(x: object) -> bool:
    return isinstance(x, (*_COLLECTIONS, dict, bytearray))


def _parts(x: object) -> list[object]:
    if isinstance(x, _WHOLE_TYPES) or package_of(x) in _WHOLE_PACKAGES:
        return []
    state = object.__getstate__(x)  # its `__dict__`, or that and its slots
    tables = [*(state if isinstance(state, tuple) else [state]), x]
    parts = [p for t in tables if isinstance(t, dict) for pair in [*t.items()] for p in pair]
    if isinstance(x, _COLLECTIONS):
        parts += x
    elif isinstance(x, bytearray):
        parts.append(bytes(x))
    elif isinstance(x, np.ndarray) and x.dtype.hasobject:
        parts += x.ravel().tolist()
    elif isinstance(x, np.ndarray) and _is_writable(x):
        parts += *x.shape, hashlib.sha256(np.ascontiguousarray(x).view(np.uint8).data).digest()
    return parts


def _is_writable(x: object) -> bool:
    return isinstance(x, np.ndarray) and (x.flags.writeable or _is_writable(x.base))
