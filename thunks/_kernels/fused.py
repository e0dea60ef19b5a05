"""Many operations on small matrices, as a list of instructions that one native call runs.

While the list is written, an array is known by its `Cells`: the address of each of its entries. So
NumPy can transpose, slice, join and broadcast it, at no cost to the call. Entries are copied only
where an instruction needs them in rows.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from thunks._compat import Aval
from thunks._kernels import native
from thunks._kernels.target import Target, compiling_for

Cells = NDArray[np.int64]

# In the order of `Operation` in native/fused.h.
OPERATIONS = """load store copy gather product solve cholesky kernel select
    add sub mul div max min lt le eq ne neg abs sqrt log exp sin cos tanh""".split()  # noqa: SIM905

_WIDEST_VECTOR = 64  # in bytes
_BLOCK = 2**20  # an address is the number of its block times this, plus its place in the block


class _Place(NamedTuple):
    """A matrix whose entries are evenly spaced."""

    start: int
    down: int
    across: int
    rows: int
    cols: int

    def cells(self) -> Cells:
        rows, cols = np.arange(self.rows)[:, None], np.arange(self.cols)
        return self.start + self.down * rows + self.across * cols

    @staticmethod
    def of(x: Cells) -> "_Place | None":
        start, (rows, cols) = int(x[0, 0]), x.shape
        down = int(x[1, 0]) - start if rows > 1 else 0
        across = int(x[0, 1]) - start if cols > 1 else 1
        place = _Place(start, down, across, rows, cols)
        is_in_one_block = x.min() // _BLOCK == x.max() // _BLOCK
        return place if is_in_one_block and (place.cells() == x).all() else None


class _Instruction(NamedTuple):
    operation: str
    options: tuple[int, int]
    result: _Place | None
    operands: Sequence[_Place]
    table: Cells | None = None  # what a `gather` reads
    description: Sequence[int] = ()  # of a `kernel`

    def blocks_read(self) -> set[int]:
        gathered = [] if self.table is None else np.unique(self.table // _BLOCK).tolist()
        return {*gathered, *(place.start // _BLOCK for place in self.operands)}


class Assembler:
    """Writes the instructions for one element of a batch. No array may be empty.

    With `in_lanes`, each lane of a vector holds another element. Otherwise a vector holds
    neighbours in a row, and rows are padded to whole vectors.
    """

    def __init__(self, dtype: np.dtype, in_lanes: bool) -> None:
        self._dtype, self._in_lanes = dtype, in_lanes
        self._grain = 1 if in_lanes else _WIDEST_VECTOR // dtype.itemsize
        self._instructions: list[_Instruction] = []
        self._sizes: list[int] = []  # of the blocks
        self._operands: list[Array] = []
        self._numbers = [np.zeros(1, dtype)]
        self._known: dict[tuple[str, tuple[int, ...], bytes], _Place] = {}

    def load(self, x: Array, shape: Sequence[int]) -> Cells:
        """`x` has this shape, or the batch's axis before it."""
        self._operands.append(x)
        options = len(self._operands) + 1, 0
        return self._emit("load", _matrix(shape), options=options).cells().reshape(shape)

    def constant(self, x: NDArray[np.generic]) -> Cells:
        numbers = x.astype(self._dtype)
        if numbers.tobytes() == numbers.ravel()[:1].tobytes() * x.size:
            numbers = numbers.ravel()[:1].reshape(())
        if (key := ("constant", numbers.shape, numbers.tobytes())) not in self._known:
            options = 0, sum(map(len, self._numbers))
            self._known[key] = self._emit("load", _matrix(numbers.shape), options=options)
            self._numbers.append(numbers.ravel())
        return np.broadcast_to(self._known[key].cells().reshape(numbers.shape), x.shape)

    def elementwise(self, operation: str, *xs: Cells) -> Cells:
        xs = np.broadcast_arrays(*xs)
        given = [x.reshape(_matrix(x.shape)) for x in xs]
        turned = [x.T for x in given]
        is_turned = sum(map(self._cost, turned)) < sum(map(self._cost, given))
        operands = [*map(self._in_rows, turned if is_turned else given)]
        y = self._emit(operation, operands[0][-2:], operands).cells()
        return (y.T if is_turned else y).reshape(xs[0].shape)

    def product(self, a: Cells, b: Cells) -> Cells:
        def cost(a: Cells, b: Cells) -> float:
            return self._cost(b) + a.size * self._vectors(b.shape[1]) / 2

        if cost(b.T, a.T) < cost(a, b):
            return self.product(b.T, a.T).T
        return self._emit("product", (len(a), len(b.T)), [self._even(a), self._in_rows(b)]).cells()

    def solve(self, a: Cells, b: Cells, *, lower: bool, unit_diagonal: bool) -> Cells:
        """`a⁻¹ b`, reading one triangle."""
        operands = [self._even(a), self._in_rows(b)]
        return self._emit("solve", b.shape, operands, (lower, unit_diagonal)).cells()

    def cholesky(self, a: Cells) -> Cells:
        """The lower factor, reading the lower triangle. What is above its diagonal is undefined."""
        return self._emit("cholesky", a.shape, [self._even(a.T)]).cells().T

    def kernel(self, name: str, xs: Sequence[Cells], types: Sequence[Aval]) -> list[Cells]:
        """A native kernel that has no flags. `types` has those of its operands and its results."""
        layouts = [(math.prod(t.shape[:-1]), t.shape[-1], t.dtype.kind == "i") for t in types]
        ends = np.cumsum([t.size for t in types[len(xs) :]])
        letters = np.array([name], "S32").view(np.int32)
        description = [*letters, len(xs), len(ends), *np.ravel(layouts)]
        row = self._emit("gather", (1, sum(x.size for x in xs)), table=np.concatenate(xs, None))
        y = self._emit("kernel", (1, int(ends[-1])), [row], description=description)
        return np.split(y.cells()[0], ends[:-1])

    def run(self, results: Sequence[Cells], size: int | None) -> list[Array]:
        """The arrays in these cells, for a batch of this size if there is one."""
        for i, y in enumerate(results):
            place = self._in_rows(y.reshape(_matrix(y.shape)))
            if place.across != 1:
                place = self._emit("copy", place[-2:], [place])
            self._instructions.append(_Instruction("store", (i, 0), None, [place]))
        starts, cells = self._allocate()
        work = sum(map(self._work, self._instructions))
        with compiling_for(Target(is_cpu=True)):
            return native.call(
                "fused",
                [np.concatenate(self._numbers), self._encode(starts), *self._operands],  # type: ignore[list-item]
                [(y.shape if size is None else (size, *y.shape), self._dtype) for y in results],
                size=size or 1,
                length=len(self._instructions),
                cells=cells,
                in_lanes=self._in_lanes,
                work=min(work, 2**30),
            )

    def _emit(
        self,
        operation: str,
        shape: Sequence[int],
        operands: Sequence[_Place] = (),
        options: tuple[int, int] = (0, 0),
        table: Cells | None = None,
        description: Sequence[int] = (),
    ) -> _Place:
        """Appends an instruction, whose result is a new block."""
        rows, cols = shape
        down = math.ceil(cols / self._grain) * self._grain
        result = _Place(len(self._sizes) * _BLOCK, down, 1, rows, cols)
        self._sizes.append(rows * down)
        instruction = _Instruction(operation, options, result, operands, table, description)
        self._instructions.append(instruction)
        return result

    def _even(self, x: Cells) -> _Place:
        return _Place.of(x) or self._in_rows(x)

    def _as_vectors(self, x: Cells) -> _Place | None:
        """Its place, if its rows can be read as vectors there."""
        place = _Place.of(x)
        if place and (self._in_lanes or place.across == 1):
            return None if place.start % self._grain or place.down % self._grain else place
        return self._known.get(("copy", x.shape, x.tobytes()))

    def _in_rows(self, x: Cells) -> _Place:
        if place := self._as_vectors(x):
            return place
        if len(x) > 1 and (x == x[0]).all():
            return self._in_rows(x[:1])._replace(down=0, rows=len(x))
        place = _Place.of(x)
        copy = (
            self._emit("copy", x.shape, [place])
            if place
            else self._emit("gather", x.shape, table=x)
        )
        self._known["copy", x.shape, x.tobytes()] = copy
        return copy

    def _vectors(self, cols: int) -> int:
        """Roughly, since the width of a vector is chosen as the call runs."""
        return math.ceil(2 * cols / max(2, self._grain))

    def _cost(self, x: Cells) -> int:
        """In cycles, to read it by rows."""
        copied = 0 if self._as_vectors(x) else x.shape[1] if (x == x[0]).all() else x.size
        return copied + len(x) * self._vectors(x.shape[1])

    def _work(self, instruction: _Instruction) -> int:
        """In the unit of native/threads.h."""
        y = instruction.result or instruction.operands[0]
        if instruction.operation == "kernel":  # as for a factorization of one square matrix
            return 1024 + int(4 * instruction.operands[0].cols ** 1.5)
        is_cubic = instruction.operation in ("product", "solve", "cholesky")
        return 64 + y.rows * y.cols * (8 + instruction.operands[0].cols if is_cubic else 8)

    def _allocate(self) -> tuple[Cells, int]:
        """Where each block starts, and the room for all. One takes the place of a finished one."""
        reads = [instruction.blocks_read() for instruction in self._instructions]
        last_read = {block: i for i, blocks in enumerate(reads) for block in blocks}
        free: dict[int, list[int]] = collections.defaultdict(list)  # by size
        starts, end = np.zeros(len(self._sizes), np.int64), 0
        for i, instruction in enumerate(self._instructions):
            if instruction.result:
                size = self._sizes[block := instruction.result.start // _BLOCK]
                starts[block], end = (free[size].pop(), end) if free[size] else (end, end + size)
            for block in reads[i]:
                if last_read[block] == i:
                    free[self._sizes[block]].append(starts[block])
        return starts, end

    def _encode(self, starts: Cells) -> NDArray[np.int32]:
        """An `Instruction` of native/fused.h for each, and then their tables."""
        code = np.zeros((len(self._instructions), 3 + 4 * len(_Place._fields)), np.int32)
        parts, end = [code.reshape(-1)], code.size
        for row, instruction in zip(code, self._instructions):
            operation, options, result, operands, table, description = instruction
            row[:3] = OPERATIONS.index(operation), *options
            for fields, place in zip(row[3:].reshape(4, -1), [result, *operands]):
                if place:
                    fields[:] = starts[place.start // _BLOCK] + place.start % _BLOCK, *place[1:]
            words = description if table is None else starts[table // _BLOCK] + table % _BLOCK
            if np.size(words):
                parts.append(np.ravel(words).astype(np.int32))
                row[1], end = end, end + parts[-1].size
        return np.concatenate(parts)


def _matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The shape in which an array is held: its last axis that is longer than 1 is a row."""
    *rest, cols = [n for n in shape if n != 1] or [1]
    return math.prod(rest), cols
