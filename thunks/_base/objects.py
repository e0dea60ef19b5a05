"""The one way through a graph of Python objects, and what some kinds of object hold."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, NoneType
from typing import TypeVar

T = TypeVar("T")

SCALARS = NoneType, bool, int, float, complex, str, bytes


def walk(root: T, parts: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`root` and all that `parts` leads to from it: each object once, depth first and in order."""
    seen: dict[int, T] = {}  # holds the objects, so that no address is used twice
    pending = [root]
    while pending:
        if id(x := pending.pop()) not in seen:
            seen[id(x)] = x
            yield x
            pending += reversed([*parts(x)])


def code_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, classes and comprehensions that are defined inside it."""
    return walk(code, lambda outer: [x for x in outer.co_consts if isinstance(x, CodeType)])


def closure_of(fn: FunctionType) -> dict[str, object]:
    """The variables that `fn` closes over, by name."""
    variables = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            variables[name] = cell.cell_contents
    return variables


def package_of(x: object) -> str:
    """The top-level package that defines the class of `x`."""
    return str(type(x).__module__).partition(".")[0]
