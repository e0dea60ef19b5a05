"""One array of a loop as its rows: which write each read sees, and which writes last."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from thunks._lazy._windows import Access

MOST_CARRIED = 64  # rows, each of which is copied at every step
MOST_SOURCES = 8  # for one row that is read
FEW = 2  # rows of the initial array that a read may close over, rather than scan

Inputs = tuple[Array | None, Array | np.ndarray | None]  # a read's initial row, and its choice


@dataclass
class Read:
    """One row of an access. Its sources are rows written lately, then rows of the initial array."""

    slots: list[int]  # writes, counted from this step's first. Earlier steps' are negative
    fixed: list[int]  # initial rows that are a source at every step
    scanned: np.ndarray | None  # or else the initial row of each step
    choice: np.ndarray  # the source at each step

    def xs(self, initial: Array, order: slice) -> Inputs:
        """What the loop scans for it. `order` turns the order of steps into that of a scan's xs."""
        rows = None if self.scanned is None else initial[_sliced(self.scanned[order])]
        return rows, self.choice[order] if self.choice.any() else None


class Rows:
    """`accesses` are in order, each with the number of rows that its step writes before it."""

    def __init__(self, accesses: dict[Access, int], axis: int, steps: int) -> None:
        self.axis = axis
        writes = [a.rows for a in accesses if a.window.is_write]
        self._written = np.hstack([np.zeros((steps, 0), np.int64), *writes])
        # Sorted by row and then by time, so that a search finds a row's latest write.
        self._times = self._written.size + 1
        keys = self._written.ravel() * self._times + np.arange(self._written.size)
        self._keys = np.sort(np.append(keys, -2 * self._times))
        self.reads = {
            access: [] if access.overwrites else [self._read(r, before) for r in access.rows.T]
            for access, before in accesses.items()
        }
        reads = [read for reads in self.reads.values() for read in reads]
        self.carried = -min([0, *(slot for read in reads for slot in read.slots)])
        is_simple = all(len(read.slots) <= MOST_SOURCES for read in reads)
        self.is_cheap = is_simple and self.carried <= MOST_CARRIED

    def _latest(self, rows: np.ndarray, before: np.ndarray | int) -> np.ndarray:
        """The time of each row's last write before the given one, or -1."""
        found = self._keys[np.searchsorted(self._keys, rows * self._times + before) - 1]
        return np.where((found // self._times == rows) & (rows >= 0), found % self._times, -1)

    def _read(self, rows: np.ndarray, before: int) -> Read:
        first = np.arange(len(rows)) * self._written.shape[1]
        time = self._latest(rows, first + before)
        is_written, is_initial = time >= 0, (time < 0) & (rows >= 0)
        slots, fixed = np.unique((time - first)[is_written]), np.unique(rows[is_initial])
        choice = np.where(is_written, np.searchsorted(slots, time - first), 0).astype(np.int32)
        choice[is_initial] = len(slots)
        if len(fixed) > FEW or not len(fixed) + len(slots):
            return Read(slots.tolist(), [], np.maximum(rows, 0), choice)
        choice[is_initial] += np.searchsorted(fixed, rows[is_initial])
        return Read(slots.tolist(), fixed.tolist(), None, choice)

    def filled(self, initial: Array, written: Sequence[Array], order: slice) -> Array:
        """The array after the loop, from each write's rows as the scan stacked them."""
        times = np.arange(self._written.size).reshape(self._written.shape)
        is_last = self._latest(self._written, self._written.size) == times
        for rows, lasts, stacked in zip(self._written[order].T, is_last[order].T, written):
            (steps,) = np.nonzero(lasts)
            steps = steps[np.argsort(rows[steps])]
            if len(steps):
                new = stacked[_sliced(steps)]
                initial = initial.at[_sliced(rows[steps])].set(new, unique_indices=True)
        return jnp.moveaxis(initial, 0, self.axis)


def _sliced(rows: np.ndarray) -> slice | np.ndarray:
    """The same index as a slice, if it counts up or down, since that is cheaper to copy."""
    for step in 1, -1:
        if (np.diff(rows) == step).all():
            end = int(rows[-1]) + step
            return slice(int(rows[0]), end if end >= 0 else None, step)
    return rows
