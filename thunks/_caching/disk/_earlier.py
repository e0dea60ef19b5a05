"""The keys under which earlier releases filed the results of code that JAX cannot trace.

The first release keyed on a function's name, its `version` and the reprs of its static arguments
and of a partial's. The second added their values, a method's object, the constants in a closure
and the functions that it calls. Such an entry is served only if what its key left out cannot have
been different. A change to how these keys are made loses users their stored results.
"""

import ast
import dataclasses
import dis
import functools
import inspect
import linecache
from collections.abc import Container, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import jax
import numpy as np

from thunks._base.objects import SCALARS, closure_of, code_in, package_of
from thunks._caching._computation import Computation
from thunks._caching._origin import CallOrigin
from thunks._caching.disk._digest import Digest, NoValue, is_array, is_literal, is_scalar
from thunks._caching.disk._identity import WRAPPERS, is_library
from thunks._caching.disk._left_out import left_out
from thunks._caching.disk._uses import is_only_written
from thunks._compat.settings import Numerical


class DiskKey(NamedTuple):
    parts: object
    is_first: bool = False  # then an entry that a later release marked as "exact" is another's


class _State(NamedTuple):
    """What the earlier releases saw of one function, and whether that was enough."""

    words: tuple[str, ...]  # what the second release keyed on
    in_second: bool  # whether they tell the function from all others
    is_printed: bool  # whether the reprs in the first release's key say as much as they do
    holds_nothing: bool  # whether its name and its bindings are all there is to it


class _EarlierDigest(Digest):
    """The second release's digest of an object, and how far it and the first's repr are trusted."""

    def __init__(self, x: object) -> None:
        self._leaves: list[object] = []
        self.is_exact = True  # false if two different objects may well have this digest
        super().__init__(x)

    def is_shown_in(self, text: str) -> bool:
        """Whether `text` has every number and word in the object, to the last digit."""

        def is_shown(x: object) -> bool:
            if isinstance(x, np.ndarray | jax.Array):  # printing rounds floats, and cuts long rows
                return np.issubdtype(x.dtype, np.integer) and repr(x) in text and "..." not in text
            return x is None or str(x) in text or repr(x) in text

        return all(map(is_shown, self._leaves))

    def _digest(self, x: object) -> str:
        if is_scalar(x) or is_array(x):
            self._leaves.append(x)
        return super()._digest(x)

    def _parts(self, x: object) -> object:
        parts = self._contents(x)
        self.is_exact &= not _hides_state(x, self._seen)
        return parts

    def _contents(self, x: object) -> object:
        if isinstance(x, type):
            self.is_exact &= not _may_have_twins(x)
        elif isinstance(x, CodeType):
            return self._digest([x.co_code, x.co_consts, x.co_names])
        elif isinstance(x, FunctionType):
            code = x.__code__ if "<" in x.__qualname__ else None  # its name is not its alone
            self.is_exact &= code is not None or len(_definitions(x.__code__)) <= 1
            held = closure_of(x), x.__defaults__, x.__kwdefaults__
            return self._digest([x.__module__, x.__qualname__, code, held])
        elif isinstance(x, jax.stages.Wrapped) and hasattr(x, "__wrapped__"):
            return self._digest(x.__wrapped__)
        return super()._parts(x)

    def _unpicklable(self, x: object) -> object:
        self.is_exact &= not getattr(x, "__dict__", None)
        return super()._unpicklable(x)


def _hides_state(x: object, seen: Container[int] = ()) -> bool:
    """The attributes of a module's own function or class are like globals, which no key held."""
    name = x.__code__.co_qualname if isinstance(x, FunctionType) else getattr(x, "__qualname__", "")
    if isinstance(x, FunctionType | type) and "<" not in name:
        return False
    return bool(left_out(x, lambda fn: not is_library(fn, None), seen))


def _may_have_twins(cls: type) -> bool:
    """Whether a function makes the class, and can give each that it makes other contents."""
    fields = getattr(cls, "__dataclass_fields__", ())
    own = [x for k, x in vars(cls).items() if k == "__call__" or not (k[0] == "_" or k in fields)]
    return "<locals>" in cls.__qualname__ and any(
        x.__closure__ if isinstance(x, FunctionType) else not inspect.isdatadescriptor(x)
        for x in own
    )


def earlier_keys(c: Computation, settings: Numerical) -> list[DiskKey]:
    """The keys, newest first, under which an entry can only be this computation's."""
    origin, digest, callees = c.origin, c.fingerprint.digest, c.fingerprint.callees
    origins = [origin, *callees]
    try:
        states = [*map(_state, origins)]
    except NoValue:
        return []
    authors = {author or origin for author, _ in c.fingerprint.unseen}  # a jaxpr shows the others
    if not all(state.in_second for o, state in zip(origins, states) if o in authors):
        return []
    short, words = (origin.version, (digest, origin.printed)), [state.words for state in states]
    if not (settings or callees or any(words)):
        return [DiskKey(short)]
    named = [(o.name, o.version, o.call) for o in origins]
    keys = [DiskKey((origin.version, digest, settings, named, words))]
    in_first = all(state.is_printed and state.holds_nothing for state in states)
    if in_first and not settings and all(o.version is None for o in callees):
        keys.append(DiskKey(short, is_first=True))
    return keys


def _state(origin: CallOrigin) -> _State:
    layers = [*_layers(origin.fn)]
    functions = [f for f in layers if isinstance(f, FunctionType)]
    owners = [x for x in map(_owner, layers) if x is not None]
    keyed = layers if origin.is_opaque else []  # only a derivative has a callback
    given = [(f.args, f.keywords) for f in keyed if isinstance(f, functools.partial)]
    shown = [
        *map(_EarlierDigest, given),
        *(_value_or_repr(x) for x in origin.static if not is_literal(x)),
    ]
    bound = [x for f in keyed if _has_state(x := _owner(f), f)]
    constants = [x for f in keyed if isinstance(f, FunctionType) for x in _constants(f)]
    values = [*shown, *map(_EarlierDigest, bound), *map(_EarlierDigest, constants)]

    held = [x for f in functions for x in _varying(f, layers)]
    in_second = (
        all(_is_only_one_of_its_name(f, layers) for f in functions)
        and all(any(x is y for y in constants) for x in held)
        and all(value.is_exact for value in [*values, *(_EarlierDigest(type(x)) for x in owners)])
        and (origin.is_opaque or len(layers) == 1)
        and all(map(_is_keyed, layers))
        and not any(_hides_state(f) for f in layers if isinstance(f, FunctionType | np.ufunc))
    )
    text = repr(origin.printed)
    is_printed = not bound and not origin.x64 and all(v.is_shown_in(text) for v in shown)
    words = *(v.digest for v in values), *["x64"] * origin.x64
    return _State(words, in_second, is_printed, not held)


def _value_or_repr(x: object) -> _EarlierDigest:
    try:
        return _EarlierDigest(x)
    except NoValue:
        return _EarlierDigest(repr(x))


def _layers(fn: object) -> Iterator[object]:
    """The function and all that it wraps, from the outside in."""
    while fn is not None:
        yield fn
        if isinstance(fn, functools.partial):
            fn = fn.func
        else:
            fn = fn.__func__ if inspect.ismethod(fn) else getattr(fn, "__wrapped__", None)


def _is_keyed(fn: object) -> bool:
    """No key held the state of a wrapper that is an object."""
    if isinstance(fn, FunctionType) or inspect.ismethod(fn) or not hasattr(fn, "__wrapped__"):
        return True
    return package_of(fn) in WRAPPERS


def _owner(fn: object) -> object:
    """A method's object, or an object that is called itself."""
    if inspect.ismethod(fn) or inspect.isbuiltin(fn):
        return None if isinstance(fn.__self__, ModuleType) else fn.__self__
    is_named = hasattr(fn, "__qualname__") or hasattr(fn, "__wrapped__")
    return None if is_named or isinstance(fn, functools.partial) else fn


def _has_state(owner: object, fn: object) -> bool:
    """Whether there is more to `owner` than the class that the name of `fn` already names."""
    if owner is None:
        return False
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    cls = owner if isinstance(owner, type) else type(owner)
    if cls.__qualname__ not in (name, name.rpartition(".")[0]):
        return True
    return owner is not cls and (
        cls.__new__ is not object.__new__ or bool(object.__getstate__(owner))
    )


def _defaults(fn: FunctionType) -> list[object]:
    return [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]


def _constants(fn: FunctionType) -> list[object]:
    """What the second release took from its defaults and its closure."""
    steps = [step for code in code_in(fn.__code__) for step in dis.get_instructions(code)]
    assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    cells = [x for name, x in closure_of(fn).items() if name not in assigned]
    return [x for x in [*cells, *_defaults(fn)] if _is_constant(x)]


def _is_constant(x: object) -> bool:
    """Whether it is an array, or data that cannot be changed in place."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        fields = [getattr(x, field.name, None) for field in dataclasses.fields(x)]
        return x.__dataclass_params__.frozen and all(map(_is_constant, fields))  # type: ignore[attr-defined]
    if isinstance(x, tuple | frozenset):
        return all(map(_is_constant, x))
    return isinstance(x, (*SCALARS, np.generic, np.ndarray, jax.Array))


def _varying(fn: FunctionType, layers: list[object]) -> list[object]:
    """What it holds that another function from the same `def` may hold otherwise."""
    if _is_decorator(fn, layers):
        return []
    cells = [
        x
        for name, x in closure_of(fn).items()
        if name != "__class__" and x is not fn and not is_only_written(fn, name, x)
    ]
    found = _definitions(fn.__code__)
    are_fixed = all(found) if found else "<locals>" not in fn.__code__.co_qualname
    return cells + ([] if are_fixed else _defaults(fn))


def _is_decorator(fn: FunctionType, layers: list[object]) -> bool:
    """Whether it is a wrapper that its module defines the function with."""
    inner = layers[-1]
    if fn is inner or not isinstance(inner, FunctionType):
        return False
    first, *rest = inner.__qualname__.split(".")
    found = inner.__globals__.get(first)
    for name in rest:
        found = getattr(found, name, None)
    return any(f is fn for f in _layers(found))


def _is_only_one_of_its_name(fn: FunctionType, layers: list[object]) -> bool:
    if fn is not layers[-1]:
        return _is_decorator(fn, layers)
    return fn.__code__.co_name != "<lambda>" and len(_definitions(fn.__code__)) <= 1


def _definitions(code: CodeType) -> list[bool]:
    """For each `def` of this name in its file, whether its defaults are the same on every run."""
    return _definitions_in("".join(linecache.getlines(code.co_filename))).get(code.co_qualname, [])


@functools.lru_cache(16)
def _definitions_in(source: str) -> dict[str, list[bool]]:
    found: dict[str, list[bool]] = {}

    def visit(node: ast.AST, scope: str, repeats: bool) -> None:
        if isinstance(node, ast.FunctionDef):
            defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
            has_names = any(isinstance(x, ast.Name) for d in defaults for x in ast.walk(d))
            found.setdefault(scope + node.name, []).append(not (repeats and has_names))
            scope, repeats = f"{scope}{node.name}.<locals>.", True
        elif isinstance(node, ast.ClassDef):
            scope = f"{scope}{node.name}."
        for child in ast.iter_child_nodes(node):
            visit(child, scope, repeats or isinstance(node, ast.For | ast.While))

    try:
        visit(ast.parse(source), "", False)
    except SyntaxError:  # a notebook's cell, or a file that is being edited
        return {}
    return found
