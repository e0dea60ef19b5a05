"""Whether a tracer has come within a function's reach since it was traced."""

import gc
import inspect
import math
from collections.abc import Callable

from thunks._base.functions import without_partial
from thunks._base.slot import Sealed, arrays_in
from thunks._compat import Tracer, trace

_LONG = 10_000
_SIZED = list, tuple, dict, set
_OBJECTS_PER_SECOND = 1e6  # roughly; it only chooses between two ways to the same answer


class _TooFar(Exception):
    pass


class Reach(Sealed):
    def __init__(self) -> None:
        self._copies: dict[int, list[object]] = {}  # of the long lists of plain data, by id

    def has_tracers(
        self, fn: Callable[..., object], statics: object, seconds: float = math.inf
    ) -> bool | None:
        """Searches the closures, and the globals of `fn`'s module that its code names.

        Gives up with `None` when that would take more than about `seconds`.
        """
        left = max(_LONG, seconds * _OBJECTS_PER_SECOND)
        copies: dict[int, list[object]] = {}

        def inside(item: object) -> list[object]:
            nonlocal left
            if type(item) is list and len(item) >= _LONG:
                if (copy := self._copies.get(id(item))) and _is_unchanged(item, copy):
                    copies[id(item)] = copy
                    return []
                if not any(map(gc.is_tracked, copy := item.copy())):
                    copies[id(item)] = copy
                    return []
            left -= 1 + (len(item) / 4 if type(item) in _SIZED else 0)  # type: ignore[arg-type]
            if left < 0:
                raise _TooFar
            return gc.get_referents(item)

        inner = inspect.unwrap(without_partial(fn))
        module = getattr(inner, "__globals__", {}).get("__name__")
        try:
            return any(
                isinstance(x, Tracer) for x in arrays_in([fn, inner, statics], module, inside)
            )
        except _TooFar:
            return None
        finally:
            self._copies = copies


def _is_unchanged(items: list[object], copy: list[object]) -> bool:
    """Lists compare by address first, which is many times as quick as looking at each item.

    An item that has become a tracer is compared by value. Under a trace of our own, that raises.
    """
    equal = []
    try:
        trace(lambda: equal.append(items == copy) or [], [], prune=False)  # type: ignore[func-returns-value]
    except (TypeError, ValueError):
        return False
    return equal[0]
