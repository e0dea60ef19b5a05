"""JAX's primitives as instructions for the native interpreter, with a short function for each."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from thunks import _jaxprs as jaxprs
from thunks._compat import Literal, eval_context
from thunks._jaxprs import Atom, Equation
from thunks._kernels.fused import Assembler, Cells
from thunks._rewrite.fusion._choice import is_plain, is_small

Constants = Mapping[Atom, NDArray[Any]]

_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "max", "min"}
_COMPARISONS = {"lt", "le", "eq", "ne"}
_TRANSCENDENTAL = {"log", "exp", "sin", "cos", "tanh"}
_MOST_TRANSCENDENTAL = 64  # entries. XLA computes more of them faster, in vectors
_INDEXED = {"gather", "scatter", "scatter-add"}  # the second operand holds the indices
# Our kernels that pass their operands, as they are, to a native one of the same name.
_KERNELS = {
    f"thunks_{name}" for name in ("geqrf", "orgqr", "qr_with_rank", "r_pullback", "qr_pullback")
}


def _broadcast(
    _: Assembler, x: Cells, *, shape: Any, broadcast_dimensions: Any, **__: Any
) -> Cells:
    new = [i for i in range(len(shape)) if i not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _reshape(_: Assembler, x: Cells, *, new_sizes: Any, dimensions: Any, **__: Any) -> Cells:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(
    _: Assembler, x: Cells, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Cells:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(_: Assembler, x: Cells, filling: Cells, *, padding_config: Any) -> Cells:
    for axis, (low, high, between) in enumerate(padding_config):
        length, step = x.shape[axis], between + 1
        source, rest = np.divmod(np.arange(-low, (length - 1) * step + 1 + high), step)
        is_kept = (rest == 0) & (source >= 0) & (source < length)
        kept = x.take(source, axis, mode="clip")
        x = np.where(is_kept.reshape(-1, *[1] * (x.ndim - axis - 1)), kept, filling)
    return x


def _dot(to: Assembler, x: Cells, y: Cells, *, dimension_numbers: Any, **_: Any) -> Cells:
    """Any batch axes have size 1."""
    (left, right), _batches = dimension_numbers
    x, y = np.moveaxis(x, left, range(-len(left), 0)), np.moveaxis(y, right, range(len(right)))
    depth = math.prod(y.shape[: len(right)])
    return to.product(x.reshape(-1, depth), y.reshape(depth, -1))


def _sum(to: Assembler, x: Cells, *, axes: Any, **_: Any) -> Cells:
    if (count := math.prod(x.shape[i] for i in axes)) == 1:
        return x
    terms = np.moveaxis(x, axes, range(len(axes))).reshape(count, -1)
    return to.product(to.constant(np.ones((1, count))), terms)


def _power(to: Assembler, x: Cells, *, y: int) -> Cells:
    if y <= 0:
        one = to.constant(np.ones(x.shape))
        return to.elementwise("div", one, _power(to, x, y=-y)) if y else one
    if y == 1:
        return x
    half = _power(to, x, y=y // 2)
    even = to.elementwise("mul", half, half)
    return to.elementwise("mul", even, x) if y % 2 else even


def _cholesky(to: Assembler, a: Cells) -> Cells:
    a = a.reshape(a.shape[-2:])
    return np.where(np.tri(len(a), dtype=bool), to.cholesky(a), to.constant(np.zeros(())))


def _triangular_solve(to: Assembler, a: Cells, b: Cells, **flags: bool) -> Cells:
    """x A = b is Aᵀ xᵀ = bᵀ."""
    a, b, is_left = a.reshape(a.shape[-2:]), b.reshape(b.shape[-2:]), flags["left_side"]
    turns = flags["transpose_a"] == is_left
    x = to.solve(
        a.T if turns else a,
        b if is_left else b.T,
        lower=flags["lower"] != turns,
        unit_diagonal=flags["unit_diagonal"],
    )
    return x if is_left else x.T


def _elementwise(operation: str) -> Callable[..., Cells]:
    return lambda to, *xs, **_: to.elementwise(operation, *xs)


def _same(_: Assembler, x: Cells, **__: Any) -> Cells:
    return x


# Each takes the assembler, the operands and the parameters. Only the size of its result matters.
_TABLE: dict[str, Callable[..., Cells | Sequence[Cells]]] = {
    **{name: _elementwise(name) for name in _ARITHMETIC | _COMPARISONS | _TRANSCENDENTAL},
    **dict.fromkeys(["convert_element_type", "copy", "squeeze", "stop_gradient"], _same),
    "add_any": _elementwise("add"),
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "concatenate": lambda _, *xs, dimension: np.concatenate(xs, dimension),
    "dot_general": _dot,
    "ge": lambda to, x, y: to.elementwise("le", y, x),
    "gt": lambda to, x, y: to.elementwise("lt", y, x),
    "integer_pow": _power,
    "pad": _pad,
    "reduce_sum": _sum,
    "reshape": _reshape,
    "rev": lambda _, x, dimensions: np.flip(x, dimensions),
    "select_n": _elementwise("select"),
    "slice": _slice,
    "split": lambda _, x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "square": lambda to, x: to.elementwise("mul", x, x),
    "stack": lambda _, *xs, axis: np.stack(xs, axis),
    "transpose": lambda _, x, permutation: x.transpose(permutation),
    "triangular_solve": _triangular_solve,
    "unstack": lambda _, x, axis: [*np.moveaxis(x, axis, 0)],
}


def is_translated(eqn: Equation, dtype: np.dtype, constants: Constants) -> bool:
    """Whether the interpreter, which computes in `dtype`, can run it."""
    name, operands = eqn.primitive.name, list(eqn.invars)
    if name in _KERNELS:
        first = operands[0].aval
        are_small = all(is_small(v.aval) and v.aval.size for v in (*operands, *eqn.outvars))
        return are_small and first.dtype == dtype and math.prod(first.shape[:-2]) == 1
    if name in _INDEXED:
        if _value(operands.pop(1), constants) is None:
            return False
    elif name not in _TABLE:
        return False
    avals = [v.aval for v in (*operands, *eqn.outvars)]
    if not all(is_plain(a) and is_small(a) and a.size and a.dtype in (dtype, bool) for a in avals):
        return False
    if name == "select_n":
        return len(operands) == 3 and avals[0].dtype == bool
    if name == "convert_element_type":
        return bool(avals[1].dtype == dtype)
    if name in ("broadcast_in_dim", "reshape", "squeeze", "transpose"):
        return True
    takes_numbers = all(a.dtype == dtype for a in avals[: len(operands)])
    return takes_numbers and _has_plain_options(eqn, constants)


def _has_plain_options(eqn: Equation, constants: Constants) -> bool:
    name, params, first = eqn.primitive.name, eqn.params, eqn.invars[0].aval
    if name in ("cholesky", "triangular_solve"):
        return math.prod(first.shape[:-2]) == 1
    if name == "dot_general":
        is_single = all(first.shape[i] == 1 for i in params["dimension_numbers"][1][0])
        return is_single and isinstance(params["precision"], lax.Precision | tuple | None)
    if name == "scatter-add":  # no two updates may meet
        blank, ones = np.zeros(first.shape), np.ones(eqn.invars[2].aval.shape)
        return bool(_evaluate(eqn, constants, [blank, ones]).max() <= 1)
    return name not in _TRANSCENDENTAL or first.size <= _MOST_TRANSCENDENTAL


def _value(atom: Atom, constants: Constants) -> NDArray[Any] | None:
    return np.asarray(atom.val) if isinstance(atom, Literal) else constants.get(atom)


@contextlib.contextmanager
def evaluating_now() -> Iterator[None]:
    """For constants that are computed as a program is lowered, which the user's checks ignore."""
    with eval_context(), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        yield


def _evaluate(eqn: Equation, constants: Constants, xs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """A gather or a scatter, with its own indices and these other operands."""
    first, *rest = (x.astype(eqn.invars[0].aval.dtype) for x in xs)
    operands: list[Any] = [first, _value(eqn.invars[1], constants), *rest]
    with evaluating_now():
        return np.asarray(jaxprs.apply(eqn, operands)[0])


class Translator:
    """Turns equations into instructions. `load` gives the cells of a variable from outside."""

    def __init__(self, to: Assembler, constants: Constants, load: Callable[[Atom], Cells]) -> None:
        self._to, self._constants, self._load = to, constants, load
        self._cells: dict[Atom, Cells] = {}

    def cells(self, atom: Atom) -> Cells:
        if (value := _value(atom, self._constants)) is not None:
            return self._to.constant(value)
        if atom not in self._cells:
            self._cells[atom] = self._load(atom)
        return self._cells[atom]

    def add(self, eqn: Equation) -> None:
        ys = self._translate(eqn)
        for v, y in zip(eqn.outvars, ys if eqn.primitive.multiple_results else [ys], strict=True):
            self._cells[v] = np.reshape(y, v.aval.shape)

    def _translate(self, eqn: Equation) -> Cells | Sequence[Cells]:
        name, (first, *rest) = eqn.primitive.name, eqn.invars
        if name == "select_n" and (mask := _value(first, self._constants)) is not None:
            return np.where(mask, *map(self.cells, reversed(rest)))
        if name in _KERNELS:
            xs = [*map(self.cells, eqn.invars)]
            types = [v.aval for v in (*eqn.invars, *eqn.outvars)]
            return self._to.kernel(name.removeprefix("thunks_"), xs, types)
        if name not in _INDEXED:
            return _TABLE[name](self._to, *map(self.cells, eqn.invars), **eqn.params)
        x, *updates = map(self.cells, [first, *rest[1:]])
        if name != "scatter-add":
            return self._moved(eqn, [x, *updates])
        return self._to.elementwise("add", x, self._moved(eqn, [None, *updates]))

    def _moved(self, eqn: Equation, xs: Sequence[Cells | None]) -> Cells:
        """Sends numbered entries through a gather or a scatter, to see where each lands.

        None is an array of zeros. An entry that ignores the numbering is a constant.
        """
        sources = np.concatenate([x.ravel() for x in xs if x is not None])

        def landed(start: int) -> NDArray[Any]:
            numbered = []
            for x in xs:
                if x is None:
                    numbered.append(np.zeros(eqn.invars[0].aval.shape))
                else:
                    numbered.append(start + np.arange(x.size).reshape(x.shape))
                    start += x.size
            return _evaluate(eqn, self._constants, numbered)

        y = landed(0)
        is_moved = (landed(1) == y + 1) & (y >= 0) & (y < len(sources))
        moved = sources[np.where(is_moved, y, 0).astype(int)]
        if is_moved.all():
            return moved
        return np.where(is_moved, moved, self._to.constant(np.where(is_moved, 0, y)))
