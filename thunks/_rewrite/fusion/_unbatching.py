"""Undoes a `vmap` that was applied before `with_rules` saw the program.

The batch's axis is followed from the inputs through each equation, and shortened to 1. A guess at
which inputs have it cannot give a wrong answer: any equation that mixes its entries ends the try.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thunks import _jaxprs as jaxprs
from thunks._base.flat import Arrays, Flat
from thunks._compat import Aval
from thunks._jaxprs import Equation, Program
from thunks._jaxprs.dividing import flattened
from thunks._rewrite.fusion._choice import is_plain

Axes = Sequence[int | None]
Change = tuple[int, dict[str, Any]]  # where the result has the batch, and the new parameters


class Element(NamedTuple):
    """The program for a batch of one, and where its inputs and its results have the batch."""

    program: Program
    inputs: Axes
    results: Axes

    def squeezed(self, f: Flat) -> Flat:
        """A function like the program, without the axes of length 1 that stand for the batch."""

        def one(*xs: Array) -> Arrays:
            ys = f(*(x if i is None else jnp.expand_dims(x, i) for x, i in zip(xs, self.inputs)))
            return [y if i is None else y.squeeze(i) for y, i in zip(ys, self.results)]

        return one


class _Mixes(Exception):
    """An equation may not treat each element of the batch alone."""


def element_of(program: Program) -> Element | None:
    """For a program that factorizes a batch of matrices, if it keeps them apart throughout."""
    eqns, jaxpr = [*jaxprs.equations(program)], jaxprs.opened(program)[0]
    solvers = (eqn for eqn in eqns if eqn.primitive.name in ("cholesky", "triangular_solve"))
    sizes = {a.shape[0] for eqn in solvers if (a := eqn.invars[0].aval).ndim == 3}
    avals: list[Aval] = [v.aval for v in jaxpr.invars]
    if len(sizes) != 1 or jaxpr.effects or not all(map(is_plain, avals)):
        return None
    (size,) = sizes
    inputs = [a.shape.index(size) if size in a.shape else None for a in avals]
    if size < 2 or all(i is None for i in inputs):
        return None
    flat, consts = flattened(lambda *xs: jaxprs.interpret(program, xs, jaxprs.apply), avals)
    results: list[int | None] = []

    def one(*xs: Array) -> Arrays:
        args = [*((x, None) for x in consts), *zip(xs, inputs)]
        ys = jaxprs.interpret(flat, args, functools.partial(_step, size), lambda _, x: (x, None))
        results.extend(axis for _, axis in ys)
        return [y for y, _ in ys]

    types = (
        jax.ShapeDtypeStruct(_shortened(a.shape, i), a.dtype, weak_type=a.weak_type)
        for a, i in zip(avals, inputs)
    )
    try:
        return Element(jax.make_jaxpr(one)(*types), inputs, results)
    except _Mixes:
        return None


def _step(
    size: int, eqn: Equation, operands: Sequence[tuple[Array, int | None]]
) -> list[tuple[Array, int | None]]:
    xs, axes, name = [x for x, _ in operands], [i for _, i in operands], eqn.primitive.name
    axis: int | None = None
    params: dict[str, Any] = {}
    if any(i is not None for i in axes):
        _require(name in _RULES)
        axis, params = _RULES[name](eqn, *axes)
    elif name == "broadcast_in_dim":
        shape, old = eqn.params["shape"], eqn.params["broadcast_dimensions"]
        axis = next((i for i, n in enumerate(shape) if n == size and i not in old), None)
        params = {"shape": _shortened(shape, axis)}
    return [(y, axis) for y in jaxprs.apply(eqn.replace(params=eqn.params | params), xs)]


def _require(condition: bool) -> None:
    if not condition:
        raise _Mixes


def _shortened(shape: Sequence[int], axis: int | None) -> tuple[int, ...]:
    return tuple(1 if i == axis else n for i, n in enumerate(shape))


def _common(axes: Axes) -> int:
    """The axis, which all the operands must have."""
    _require(len(set(axes)) == 1)
    return axes[0] or 0


def _first_only(axes: Axes) -> int:
    _require(all(i is None for i in axes[1:]))
    return axes[0] or 0


def _elementwise(eqn: Equation, *axes: int | None) -> Change:
    axis = _common([i for i in axes if i is not None])
    shared = [v.aval.shape for v, i in zip(eqn.invars, axes) if i is None]
    _require(all(not shape or shape[axis] == 1 for shape in shared))
    return axis, {}


def _broadcast(eqn: Equation, axis: int) -> Change:
    new = int(eqn.params["broadcast_dimensions"][axis])
    _require(eqn.params["shape"][new] == eqn.invars[0].aval.shape[axis])
    return new, {"shape": _shortened(eqn.params["shape"], new)}


def _dropping(key: str) -> Callable[..., Change]:
    def rule(eqn: Equation, axis: int) -> Change:
        _require(axis not in eqn.params[key])
        return axis - sum(int(i < axis) for i in eqn.params[key]), {}

    return rule


def _reshape(eqn: Equation, axis: int) -> Change:
    old, new = eqn.invars[0].aval.shape, eqn.params["new_sizes"]
    before = math.prod(old[:axis])
    places = [i for i, n in enumerate(new) if (math.prod(new[:i]), n) == (before, old[axis])]
    _require(bool(places) and eqn.params["dimensions"] is None)
    return places[0], {"new_sizes": _shortened(new, places[0])}


def _slice(eqn: Equation, axis: int) -> Change:
    _require(eqn.outvars[0].aval.shape[axis] == eqn.invars[0].aval.shape[axis])
    return axis, {"limit_indices": _shortened(eqn.params["limit_indices"], axis)}


def _window(eqn: Equation, *axes: int | None) -> Change:
    axis, sizes = _first_only(axes), eqn.params["slice_sizes"]
    _require(sizes[axis] == eqn.invars[0].aval.shape[axis])
    return axis, {"slice_sizes": _shortened(sizes, axis)}


def _gather(eqn: Equation, *axes: int | None) -> Change:
    (axis, params), numbers = _window(eqn, *axes), eqn.params["dimension_numbers"]
    _require(axis not in numbers.collapsed_slice_dims and not numbers.operand_batching_dims)
    place = axis - sum(int(i < axis) for i in numbers.collapsed_slice_dims)
    return int(numbers.offset_dims[place]), params


def _concatenate(eqn: Equation, *axes: int | None) -> Change:
    _require((axis := _common(axes)) != eqn.params["dimension"])
    return axis, {}


def _dot(eqn: Equation, *axes: int | None) -> Change:
    summed, batches = eqn.params["dimension_numbers"]
    pairs = [*zip(*batches)]
    free = [
        [i for i in range(v.aval.ndim) if i not in (*gone, *batch)]
        for v, gone, batch in zip(eqn.invars, summed, batches)
    ]
    order = [*pairs, *((i, None) for i in free[0]), *((None, i) for i in free[1])]
    _require(axes in order)
    return order.index(axes), {}


def _of_matrices(eqn: Equation, *axes: int | None) -> Change:
    _require((axis := _common(axes)) < eqn.invars[0].aval.ndim - 2)
    return axis, {}


_RULES: dict[str, Callable[..., Change]] = {
    **dict.fromkeys(
        """abs add add_any and convert_element_type copy cos div eq exp ge gt integer_pow is_finite
        le log log1p logistic lt max min mul ne neg not or pow select_n sin sqrt square
        stop_gradient sub tanh""".split(),  # noqa: SIM905
        _elementwise,
    ),
    **dict.fromkeys(["reduce_max", "reduce_min", "reduce_sum"], _dropping("axes")),
    "broadcast_in_dim": _broadcast,
    "cholesky": _of_matrices,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "dynamic_slice": _window,
    "gather": _gather,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": _dropping("dimensions"),
    "transpose": lambda eqn, axis: (list(eqn.params["permutation"]).index(axis), {}),
    "triangular_solve": _of_matrices,
}
