"""What a function's instructions do with the variables and attributes that they load."""

import collections
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType

from thunks._base.objects import code_in

_LOGS = list, set, collections.deque
_ATTRIBUTE = "LOAD_ATTR", "LOAD_METHOD"


def globals_loaded(fn: FunctionType) -> list[str]:
    return _uses(fn.__code__)[0]


def is_only_written(fn: FunctionType, name: str, value: object) -> bool:
    """Whether a variable, or an attribute `.name`, is a log or a counter.

    Those cannot change what `fn` returns. An attribute that it never loads may be read elsewhere.
    """
    harmless = {"count", "log"} if type(value) in _LOGS else {"count"}
    return _uses(fn.__code__)[1].get(name, {"read"} if name[0] == "." else set()) <= harmless


@functools.lru_cache(1024)
def _uses(code: CodeType) -> tuple[list[str], dict[str, set[str]]]:
    """The globals that it loads, and for every variable, what it does with it."""
    loads = [load for inner in code_in(code) for load in _loads(inner)]
    uses = collections.defaultdict(set)
    for name, _, use in loads:
        uses[name].add(use)
    return sorted({name for name, is_global, _ in loads if is_global}), dict(uses)


def _loads(code: CodeType) -> Iterator[tuple[str, bool, str]]:
    """Each load from outside, as a "count" (`n += 1`), a "log" (`x.append`) or a "read"."""
    steps = [*dis.get_instructions(code)]
    for i, step in enumerate(steps):
        is_global = "GLOBAL" in step.opname or step.opname == "LOAD_NAME"
        is_variable = step.opname.startswith("LOAD") and (is_global or "DEREF" in step.opname)
        if not is_variable and step.opname not in _ATTRIBUTE:
            continue
        after = [(s.opname, s.argrepr) for s in steps[i + 1 : i + 4]]
        store = "STORE_GLOBAL" if is_global else "STORE_DEREF", step.argval
        if after[1:] == [("BINARY_OP", "+="), store if is_variable else ("SWAP", "")]:
            use = "count"
        elif after[0][0] in _ATTRIBUTE:
            use = "log" if steps[i + 1].argval in ("append", "extend", "add") else "read"
        else:
            use = "read"
        yield step.argval if is_variable else f".{step.argval}", is_global, use
