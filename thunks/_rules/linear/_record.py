"""Collects what rules and rewrites report to `explain`. Otherwise, their notes are dropped."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class ThunkUse:
    """How often one thunk was forced in one call of a pullback."""

    site: str
    cached: bool
    runs: int
    reuses: int


@dataclass(frozen=True)
class Record:
    """What one call of a pullback did."""

    name: str
    cotangents: dict[str, str]
    thunks: tuple[ThunkUse, ...]


@dataclass(frozen=True)
class Replacement:
    """Whether `with_rules` replaced one operation, and why."""

    name: str
    replaced: bool
    reason: str


@dataclass(frozen=True)
class LargeArray:
    """A product that `lazy` considered. `forced_by` is None if it is never formed."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    made_by: str
    forced_by: str | None


@dataclass(frozen=True)
class Decomposition:
    """Whether `with_rules` makes one decomposition exact at ties, and why."""

    name: str
    covered: bool
    reason: str


Note = Record | Replacement | LargeArray | Decomposition

# The names of the public ops, by the source of their jitted functions, for `explain`.
OP_NAMES: dict[str, str] = {}

_notes: ContextVar[list[Note] | None] = ContextVar("notes", default=None)


@contextlib.contextmanager
def collect_notes() -> Iterator[list[Note]]:
    token = _notes.set(notes := [])  # type: ignore[var-annotated]
    try:
        yield notes
    finally:
        _notes.reset(token)


def is_collecting() -> bool:
    return _notes.get() is not None


def note(item: Note) -> None:
    if (notes := _notes.get()) is not None:
        notes.append(item)
