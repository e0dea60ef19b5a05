"""Finding the arrays that a function closes over, and making a copy that closes over others."""

import copy
import functools
import gc
from collections import defaultdict
from collections.abc import Mapping
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import jax

from thunks._compat import Tracer

T = TypeVar("T")

_ATOMS = {type(None), bool, int, float, str}


class HoldsFunctions:
    """An object whose attributes `tracers_in` searches, although it is no pytree."""


def tracers_in(*roots: object) -> list[tuple[str, Tracer]]:
    """The tracers in closures, partials and pytrees, each with the variable that holds it.

    Other objects are not searched: through them nearly everything is in reach.
    """
    found, seen = [], {}
    pending = [("", root) for root in roots]
    while pending:
        name, x = pending.pop()
        if type(x) in _ATOMS or id(x) in seen:
            continue
        seen[id(x)] = x
        if isinstance(x, Tracer):
            found.append((name, x))
        elif isinstance(x, FunctionType):
            for key, cell in zip(x.__code__.co_freevars, x.__closure__ or ()):
                pending += [(key, value) for value in gc.get_referents(cell)]  # none if unset
            pending += [(name, x.__defaults__), (name, x.__kwdefaults__)]
        elif isinstance(x, functools.partial):
            pending += [(name, part) for part in (x.func, x.args, x.keywords)]
        elif isinstance(x, MethodType):
            pending += [("self", x.__self__), (name, x.__func__)]
        elif isinstance(x, HoldsFunctions):
            pending += [(name, part) for part in vars(x).values()]
        elif isinstance(x, tuple | list | dict):  # whose keys a pytree would have to sort
            parts = x.values() if isinstance(x, dict) else x
            pending += [(name, part) for part in parts if type(part) not in _ATOMS]
        else:
            pending += [(name, leaf) for leaf in jax.tree_util.tree_leaves(x)]
    return found


def substitute(root: T, replacements: Mapping[int, object]) -> T:
    """`root`, with objects replaced by their `id`. Only what leads to one of them is copied."""
    if not replacements:
        return root
    objects, holders = {id(root): root}, defaultdict(list)
    pending: list[Any] = [root]
    while pending:
        if id(holder := pending.pop()) not in replacements:
            for x in _held_by(holder):
                holders[id(x)].append(id(holder))
                if id(x) not in objects:
                    pending.append(objects.setdefault(id(x), x))

    stale: dict[int, object] = {}
    keys = [key for replaced in replacements for key in holders[replaced]]
    while keys:
        if (key := keys.pop()) not in stale:
            stale[key] = objects.pop(key)
            keys += holders[key]

    # `deepcopy` takes what its memo holds as already copied. It cannot copy a closure itself.
    memo: dict[int, Any] = {**objects, **replacements}
    cells = [x for x in stale.values() if isinstance(x, CellType)]
    functions = [x for x in stale.values() if isinstance(x, FunctionType)]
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


def _held_by(x: object) -> list[Any]:
    if isinstance(x, FunctionType):
        return [*(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__, x.__dict__]
    if isinstance(x, type | ModuleType | FrameType | Tracer | jax.Array):
        return []
    return gc.get_referents(x)
