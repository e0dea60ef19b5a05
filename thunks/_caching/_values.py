"""Digests of Python objects by value, the same in every process.

Stored results are filed under them, so a change to what is written here makes users' folders miss.
"""

import copyreg
import dataclasses
import hashlib
import inspect
import threading
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import jax
import numpy as np

from thunks._caching._bytes import to_bytes
from thunks._compat import Tracer

_SCALARS = NoneType, bool, int, float, complex, str, bytes
_LOCKS = type(threading.Lock()), type(threading.RLock())


class NoValue(ValueError):
    """An object that is known only by its address."""


def is_literal(x: object) -> bool:
    """Whether its repr is all there is to it."""
    if type(x) in (tuple, list):
        return all(map(is_literal, x))  # type: ignore[call-overload]
    return type(x) in _SCALARS


def is_constant(x: object) -> bool:
    """Whether it is an array, or data that cannot be changed in place."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        fields = [getattr(x, field.name, None) for field in dataclasses.fields(x)]
        return x.__dataclass_params__.frozen and all(map(is_constant, fields))  # type: ignore[attr-defined]
    if isinstance(x, tuple | frozenset):
        return all(map(is_constant, x))
    return isinstance(x, (*_SCALARS, np.generic, np.ndarray, jax.Array))


def closure_of(fn: FunctionType) -> dict[str, Any]:
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


class Value:
    """Takes an object apart as `pickle` would, which itself writes equal objects differently."""

    def __init__(self, x: object) -> None:
        self._leaves: list[Any] = []
        self._seen: dict[int, tuple[object, str]] = {}
        self.is_exact = True  # false if two different objects may well have this digest
        self.digest = self._digest(x)

    def is_shown_in(self, text: str) -> bool:
        """Whether `text` has every number and word in the object, to the last digit."""

        def is_shown(x: Any) -> bool:
            if isinstance(x, np.ndarray | jax.Array):  # printing rounds floats, and cuts long rows
                return np.issubdtype(x.dtype, np.integer) and repr(x) in text and "..." not in text
            return x is None or str(x) in text or repr(x) in text

        return all(map(is_shown, self._leaves))

    def _digest(self, x: Any) -> str:
        if isinstance(x, np.dtype | np.generic) or type(x) in _SCALARS:
            self._leaves.append(x)
            return f"{type(x).__name__} {str(x)!r}"
        if id(x) not in self._seen:
            self._seen[id(x)] = x, f"cycle {len(self._seen)}"
            text = repr((type(x).__name__, self._parts(x)))
            self._seen[id(x)] = x, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(x)][1]

    def _parts(self, x: Any) -> object:
        if isinstance(x, (Tracer, *_LOCKS)):  # a tracer's value is among the arguments
            return None
        if isinstance(x, jax.Array) or (type(x) is np.ndarray and not x.dtype.hasobject):
            self._leaves.append(x)
            return x.shape, str(x.dtype), hashlib.sha256(to_bytes([x], [x])).hexdigest()
        if isinstance(x, type | ModuleType):
            self.is_exact &= not (isinstance(x, type) and _may_have_twins(x))
            return getattr(x, "__module__", None), getattr(x, "__qualname__", x.__name__)
        if type(x) in (tuple, list):
            return [*map(self._digest, x)]
        if type(x) in (set, frozenset):
            return sorted(map(self._digest, x))
        if type(x) is dict:  # a repr may well leave out the names of attributes
            return [(k if type(k) is str else self._digest(k), self._digest(x[k])) for k in [*x]]
        if isinstance(x, CodeType):
            return self._digest([x.co_code, x.co_consts, x.co_names])
        if isinstance(x, FunctionType):
            code = x.__code__ if "<" in x.__qualname__ else None  # its name is not its alone
            held = closure_of(x), x.__defaults__, x.__kwdefaults__
            return self._digest([x.__module__, x.__qualname__, code, held])
        if isinstance(x, jax.stages.Wrapped) and hasattr(x, "__wrapped__"):
            return self._digest(x.__wrapped__)
        try:
            reduce = copyreg.dispatch_table.get(type(x))  # type: ignore[attr-defined]
            recipe: Any = reduce(x) if reduce else x.__reduce_ex__(4)
        except Exception:  # whatever its class raises to refuse pickling
            return self._unpicklable(x)
        if isinstance(recipe, str):
            return self._digest(recipe)
        args, state, items, pairs = (list(recipe) + [None] * 3)[1:5]
        return self._digest([type(x), args, state, [*(items or ())], [*(pairs or ())]])

    def _unpicklable(self, x: Any) -> object:
        if " at 0x" in repr(x):
            raise NoValue(repr(x)) from None
        self.is_exact &= not getattr(x, "__dict__", None)
        return self._digest(repr(x))


def _may_have_twins(cls: type) -> bool:
    """Whether a function makes the class, and can give each that it makes other contents."""
    fields = getattr(cls, "__dataclass_fields__", ())
    own = [x for k, x in vars(cls).items() if k == "__call__" or not (k[0] == "_" or k in fields)]
    return "<locals>" in cls.__qualname__ and any(
        x.__closure__ if isinstance(x, FunctionType) else not inspect.isdatadescriptor(x)
        for x in own
    )
