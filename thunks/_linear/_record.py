"""What a pullback did, for `explain`."""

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

    cotangents: dict[str, str]
    thunks: tuple[ThunkUse, ...]
