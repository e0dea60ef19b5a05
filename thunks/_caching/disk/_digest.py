"""Digests of Python objects by value, the same in every process.

Stored results are filed under them, so a change to what is written here makes users' folders miss.
"""

import copyreg
import hashlib
import threading
from types import ModuleType
from typing import Any

import jax
import numpy as np

from thunks._base.objects import SCALARS, walk
from thunks._caching._bytes import to_bytes
from thunks._compat import Tracer

_LOCKS = type(threading.Lock()), type(threading.RLock())


class NoValue(ValueError):
    """An object that is known only by its address."""


def is_literal(x: Any) -> bool:
    """Whether its repr is all there is to it."""
    items = walk(x, lambda item: item if type(item) in (tuple, list) else ())
    return {*map(type, items)} <= {tuple, list, *SCALARS}


def is_scalar(x: object) -> bool:
    return isinstance(x, np.dtype | np.generic) or type(x) in SCALARS


def is_array(x: object) -> bool:
    """Whether it is a concrete array of numbers."""
    if isinstance(x, jax.Array):
        return not isinstance(x, Tracer)
    return type(x) is np.ndarray and not x.dtype.hasobject


class Digest:
    """Takes an object apart as `pickle` would, which itself writes equal objects differently.

    A subclass says in `_parts` what stands for a function, since that differs between releases.
    """

    def __init__(self, x: object) -> None:
        self._seen: dict[int, tuple[object, str]] = {}
        self.digest = self._digest(x)

    def _digest(self, x: object) -> str:
        if is_scalar(x):
            return f"{type(x).__name__} {str(x)!r}"
        if id(x) not in self._seen:
            self._seen[id(x)] = x, f"cycle {len(self._seen)}"
            text = repr((type(x).__name__, self._parts(x)))
            self._seen[id(x)] = x, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(x)][1]

    def _parts(self, x: Any) -> object:
        """Plain data whose repr stands for `x`."""
        if isinstance(x, (Tracer, *_LOCKS)):  # a tracer's value is among the arguments
            return None
        if is_array(x):
            return x.shape, str(x.dtype), hashlib.sha256(to_bytes([x], [x])).hexdigest()
        if isinstance(x, type | ModuleType):
            return getattr(x, "__module__", None), getattr(x, "__qualname__", x.__name__)
        if type(x) in (tuple, list):
            return [*map(self._digest, x)]
        if type(x) in (set, frozenset):
            return sorted(map(self._digest, x))
        if type(x) is dict:  # a repr may well leave out the names of attributes
            return [(k if type(k) is str else self._digest(k), self._digest(x[k])) for k in [*x]]
        try:
            reduce = copyreg.dispatch_table.get(type(x))  # type: ignore[attr-defined]
            recipe: Any = reduce(x) if reduce else x.__reduce_ex__(4)
        except Exception:  # whatever its class raises to refuse pickling
            return self._unpicklable(x)
        if isinstance(recipe, str):
            return self._named(x, recipe)
        args, state, items, pairs = (list(recipe) + [None] * 3)[1:5]
        return self._digest([type(x), args, state, [*(items or ())], [*(pairs or ())]])

    def _named(self, x: object, name: str) -> object:
        return self._digest(name)

    def _unpicklable(self, x: object) -> object:
        if " at 0x" in repr(x):
            raise NoValue(repr(x)) from None
        return self._digest(repr(x))
