"""Finds the tracers that a function closes over, and makes a copy that closes over others."""

import copy
import functools
import gc
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

import jax

from thunks._base.objects import SCALARS, closure_of, walk
from thunks._compat import Tracer

T = TypeVar("T")


class HoldsFunctions:
    """Marks an object whose attributes `tracers_in` searches, although it is not a pytree."""


def tracers_in(root: object) -> list[Tracer]:
    """Returns the tracers in closures, partials and pytrees.

    Other objects are not searched: through them nearly everything is in reach.
    """
    return [x for x in walk(root, _visible) if isinstance(x, Tracer)]


def variable_of(tracer: Tracer, root: object) -> str | None:
    """Returns the name of the innermost variable through which `tracers_in` finds the tracer."""
    names = [
        name
        for fn in walk(root, _visible)
        if isinstance(fn, FunctionType)
        for name, value in closure_of(fn).items()
        if any(x is tracer for x in tracers_in(value))
    ]
    return names[-1] if names else None


def _visible(x: object) -> list[object]:
    parts: Iterable[object]
    if isinstance(x, FunctionType):
        parts = *gc.get_referents(*x.__closure__ or ()), x.__defaults__, x.__kwdefaults__
    elif isinstance(x, tuple | list | dict):  # whose keys a pytree would have to sort
        parts = x.values() if isinstance(x, dict) else x
    elif isinstance(x, functools.partial):
        parts = x.func, x.args, x.keywords
    elif isinstance(x, MethodType):
        parts = x.__self__, x.__func__
    elif isinstance(x, HoldsFunctions):
        parts = vars(x).values()
    else:
        parts = jax.tree_util.tree_leaves(x)
    return [part for part in parts if type(part) not in SCALARS]


def substitute(root: T, replacements: Mapping[int, object]) -> T:
    """Replaces the objects with these `id`s in `root`. Only what leads to one of them is copied."""
    if not replacements:
        return root
    holders: dict[int, list[object]] = defaultdict(list)

    def parts(holder: object) -> list[object]:
        held = [] if id(holder) in replacements else _held_by(holder)
        for x in held:
            holders[id(x)].append(holder)
        return held

    objects = {id(x): x for x in walk(cast(object, root), parts)}
    holders[id(start := object())] = [x for key in replacements for x in holders[key]]
    _, *stale = walk(start, lambda x: holders[id(x)])
    for x in stale:
        del objects[id(x)]

    # `deepcopy` takes what its memo holds as already copied. It cannot copy a closure itself.
    memo: dict[int, Any] = {**objects, **replacements}
    cells = [x for x in stale if isinstance(x, CellType)]
    functions = [x for x in stale if isinstance(x, FunctionType)]
    memo |= {id(cell): CellType() for cell in cells}
    for fn in functions:
        closure = tuple(memo[id(cell)] for cell in fn.__closure__ or ())
        new = FunctionType(fn.__code__, fn.__globals__, fn.__name__, None, closure)
        memo[id(fn)] = new
    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    for fn in functions:
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(memo[id(fn)], name, copy.deepcopy(getattr(fn, name), memo))
    return copy.deepcopy(root, memo)


def _held_by(x: object) -> list[object]:
    if isinstance(x, FunctionType):
        return [*(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__, x.__dict__]
    if isinstance(x, type | ModuleType | FrameType | Tracer | jax.Array):
        return []
    return gc.get_referents(x)
