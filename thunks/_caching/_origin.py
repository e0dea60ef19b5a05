"""What tells two computations apart when their jaxprs do not show all of their code."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax

from thunks._caching._values import NoValue, Value, closure_of, is_constant, is_literal
from thunks._compat import Aval
from thunks._compat.settings import settings
from thunks._functions import name_of, without_partial
from thunks._slot import Sealed

Statics = tuple[tuple[int | str, Any, str], ...]  # each one's position or keyword, value and repr


def qualified_name(fn: Any) -> str:
    fn = without_partial(fn)
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


class Structure(NamedTuple):
    """A tree structure whose repr is ours, so that it stays the same between JAX versions."""

    tree: Any

    def __repr__(self) -> str:
        if (node := self.tree.node_data()) is None:
            return "*"
        return f"{node[0].__name__}({node[1]!r}, {[*map(Structure, self.tree.children())]})"


class State(NamedTuple):
    words: tuple[str, ...]  # what the reprs leave open
    is_printed: bool  # whether they, with the version, still tell the function from its likes
    problem: str | None


class Origin(Sealed):
    """The Python side of one traced call: the function, what it is bound to, and static data."""

    def __init__(
        self,
        fn: Callable[..., Any],
        version: str | None,
        tree: Any,
        statics: Statics,
        is_opaque: bool,
        avals: list[Aval],
    ) -> None:
        self.name, self.version = qualified_name(fn), version
        self.settings = settings()
        self.call = Structure(tree), statics
        partial = (repr(fn.args), repr(fn.keywords)) if isinstance(fn, functools.partial) else ()
        self.printed = *self.call, partial
        self._fn = fn if is_opaque else None  # else the jaxpr says it all
        shows_x64 = any(str(a.dtype) in ("int64", "uint64", "float64", "complex128") for a in avals)
        self._x64 = jax.enable_x64.value and not shows_x64
        self._state: State | None = None
        self._last_seen: State | None = None

    def state(self) -> State:
        """What the function holds now, not counting the changes that it made itself."""
        now = self._look()
        if self._state is None or now != self._last_seen:
            if now.problem:
                raise ValueError(
                    f"memoize: {name_of(self._fn)} calls code that JAX cannot trace, so on disk it "
                    "is keyed on its static arguments and on what it is bound to, but the repr "
                    f"{now.problem} does not spell out a value. Use numbers, strings, arrays or "
                    "dataclasses, or memoize a plain function with a version of its own."
                )
            self._state = self._last_seen = now
        return self._state

    def state_before_run(self) -> State:
        """Called after a run, which may have counted itself or filled a cache on its object."""
        self._last_seen = self._look()
        return self._state or self.state()

    def _look(self) -> State:
        structure, statics = self.call
        if " at 0x" in repr(self.call):
            return State((), False, repr(self.call))
        static = [*(x for _, x, _ in statics), *_node_data(structure.tree)]
        given, owners, constants = _bindings(self._fn)
        try:
            shown = [*map(Value, given), *(_value_or_repr(x) for x in static if not is_literal(x))]
            values = [*shown, *map(Value, owners), *map(Value, constants)]
        except NoValue as error:
            return State((), False, str(error))
        text = repr(self.printed)
        is_printed = not owners and not self._x64 and all(v.is_shown_in(text) for v in shown)
        return State((*(v.digest for v in values), *["x64"] * self._x64), is_printed, None)


def _value_or_repr(x: object) -> Value:
    try:
        return Value(x)
    except NoValue:
        return Value(repr(x))


def _node_data(tree: Any) -> Iterator[Any]:
    if (node := tree.node_data()) is not None:
        yield node[1]
        for child in tree.children():
            yield from _node_data(child)


def _bindings(fn: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """Through any wrappers: a partial's arguments, a method's object, a closure's constants."""
    given, owners, closed_over = [], [], []
    while True:
        if isinstance(fn, functools.partial):
            given.append((fn.args, fn.keywords))
            fn = fn.func
            continue
        if isinstance(fn, FunctionType):
            closed_over += _constants(fn)
        is_method = inspect.ismethod(fn) or inspect.isbuiltin(fn)
        if is_method and _has_state(fn.__self__, fn.__qualname__):
            owners.append(fn.__self__)
        inner = fn.__func__ if inspect.ismethod(fn) else getattr(fn, "__wrapped__", None)
        if inner is None:
            if not hasattr(fn, "__qualname__") and _has_state(fn, type(fn).__qualname__):
                owners.append(fn)
            return given, owners, closed_over
        fn = inner


def _has_state(owner: object, name: str) -> bool:
    """Whether there is more to `owner` than the class that `name` already names."""
    if owner is None or isinstance(owner, ModuleType):
        return False
    cls = owner if isinstance(owner, type) else type(owner)
    if cls.__qualname__ not in (name, name.rpartition(".")[0]):
        return True
    return owner is not cls and (
        cls.__new__ is not object.__new__ or bool(object.__getstate__(owner))
    )


def _constants(fn: FunctionType) -> list[Any]:
    """Its defaults and closure. A list or a variable that it assigns may be a log or a counter."""
    assigned = {*_assigned(fn.__code__)}
    cells = [x for name, x in closure_of(fn).items() if name not in assigned]
    values = [*cells, *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    return [x for x in values if is_constant(x)]


def _assigned(code: CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "STORE_DEREF")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _assigned(inner)
