"""A small pullback, kept as the closure that it is. Tracing it would cost more than it saves."""

from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from thunks._compat import Tracer
from thunks._flat import Arrays
from thunks._functions import global_names
from thunks._rules._closures import HoldsFunctions, defaults, substitute, variables
from thunks._rules._cotangents import Pullback

MOST_BYTES = 1 << 16

_CODE = type, ModuleType, HoldsFunctions, jax.stages.Wrapped, jax.custom_jvp, np.ufunc
_VALUES = int, float, complex, str, np.generic, np.dtype, slice


class Snapshot(NamedTuple):
    pullback: Pullback
    tracers: list[Any]  # which must become residuals
    outer: list[tuple[CellType, Any]]  # the variables that outlive the rule, as they were

    @staticmethod
    def of(pullback: Pullback, rule: Callable[..., Any]) -> "Snapshot | None":
        """`None` if the pullback holds large arrays, or data that could change before it runs."""
        if not isinstance(rule, FunctionType):
            return None
        snapshot, size = Snapshot(pullback, [], []), 0
        shared, seen = _cells_of(rule, set()), {}
        pending: list[tuple[Any, bool]] = [(pullback, False)]
        while pending:
            x, is_outer = pending.pop()
            if isinstance(x, FunctionType):
                if id(x) in seen:
                    continue
                seen[id(x)] = x
                named = map(x.__globals__.get, global_names(x.__code__))
                if not all(g is None or isinstance(g, (FunctionType, *_CODE)) for g in named):
                    return None
                pending += [(value, False) for value in defaults(x)]
                for _, cell, value in variables(x):
                    if outlives := is_outer or id(cell) in shared:
                        snapshot.outer.append((cell, value))
                    pending.append((value, outlives))
            elif isinstance(x, jax.Array | np.ndarray) and not is_outer:
                size += x.size * getattr(x.dtype, "itemsize", 8)
                if not isinstance(size, int) or size > MOST_BYTES:
                    return None
                snapshot.tracers.extend([x] if isinstance(x, Tracer) else [])
            elif isinstance(x, _CODE) or (isinstance(x, _VALUES) and not is_outer):
                continue
            elif is_outer or jax.tree_util.all_leaves([x]):
                return None
            else:
                pending += [(leaf, False) for leaf in jax.tree_util.tree_leaves(x)]
        return snapshot

    def restored(self, residuals: Arrays) -> Pullback:
        moved = {id(old): new for old, new in zip(self.tracers, residuals) if new is not old}
        rebound = {id(cell): CellType(x) for cell, x in self.outer if cell.cell_contents is not x}
        return substitute(self.pullback, moved | rebound)


def _cells_of(fn: FunctionType, found: set[int]) -> set[int]:
    """The variables that `fn` and the functions in them close over."""
    for _, cell, value in variables(fn):
        if id(cell) not in found:
            found.add(id(cell))
            if isinstance(value, FunctionType):
                _cells_of(value, found)
    return found
