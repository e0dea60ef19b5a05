"""Reads from a function's jaxpr how each of its results depends on the eigenvalues.

Every axis of every variable gets the set of things that it runs over: axes of the eigenvalues, by
their negative index, and `OTHER`. Along an axis with an empty set, the variable is constant. A
primitive that is not known to keep an axis is taken to mix its entries, which is always safe.
"""

import math
from collections.abc import Callable, Sequence

from thunks._compat import Jaxpr
from thunks._compat.composites import expansion
from thunks._jaxprs import Atom, Branches, Call, Equation, Loop, Program, interpret, wiring

Axes = tuple[frozenset[int], ...]
OTHER = 0

_REDUCTIONS = [f"reduce_{kind}" for kind in ("sum", "prod", "max", "min", "and", "or")]
ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type
    copy cos cosh cospi device_put digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor
    fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log
    log1p log2 log2p1 logistic lt lt_to max min mul name ne neg nextafter not one_minus_square or
    polygamma polynomial population_count pow pvary real reduce_precision
    regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient
    sub tan tanh tanpi xor zeta
""".split()  # noqa: SIM905


class _Mixes(Exception):
    """An equation combines different eigenvalues."""


def reductions(jaxpr: Jaxpr) -> list[Equation] | None:
    """The sums, products and extremes of elementwise functions of the jaxpr's last argument.

    Given their results, the jaxpr applies one function to each eigenvalue. Else this is None.
    """
    *constants, w = jaxpr.invars
    shape = _shape(w)
    own = tuple(frozenset([k] if shape[k] != 1 else []) for k in range(-len(shape), 0))
    found: list[Equation] = []

    def step(eqn: Equation, operands: list[Axes]) -> list[Axes]:
        if (
            eqn.primitive.name in _REDUCTIONS
            and len(shape) - 1 in eqn.params["axes"]
            and _shape(eqn.invars[0]) == shape
            and _moves(operands[0])
            and is_alike(operands[0])
        ):
            found.append(eqn)
            return [*map(_unknown, eqn.outvars)]
        return _step(eqn, operands)

    def is_alike(axes: Axes) -> bool:
        """Each matrix of a batch may have a function of its own, but no eigenvalue may."""
        return axes[-1] <= own[-1] and all(x <= y | {OTHER} for x, y in zip(axes, own))

    try:
        (result,) = _run(jaxpr, [*map(_unknown, constants), own], step)
    except _Mixes:
        return None
    return found if is_alike(result) else None


def _shape(v: Atom) -> tuple[int, ...]:
    return getattr(v.aval, "shape", ())


def _unknown(v: Atom) -> Axes:
    return tuple(frozenset([OTHER] if n != 1 else []) for n in _shape(v))


def _moves(axes: Sequence[frozenset[int]]) -> bool:
    return any(x - {OTHER} for x in axes)


def _join(*operands: Axes) -> Axes:
    return tuple(frozenset().union(*sets) for sets in zip(*operands))


def _run(
    program: Program, arguments: Sequence[Axes], step: Callable[[Equation, list[Axes]], list[Axes]]
) -> list[Axes]:
    return interpret(program, arguments, step, lambda atom, _: _unknown(atom))


def _step(eqn: Equation, operands: list[Axes]) -> list[Axes]:
    match wiring(eqn):
        case Call(program):
            return _run(program, operands, _step)
        case Branches(programs):
            branches = [_run(branch, operands[1:], _step) for branch in programs]
            return [_join(*results) for results in zip(*branches)]
        case Loop() as loop:
            return _loop(loop, operands)
    if (body := expansion(eqn)) is not None:
        constants = body.invars[: len(body.invars) - len(operands)]
        return _run(body, [*map(_unknown, constants), *operands], _step)
    return [_result(eqn, operands, y) for y in eqn.outvars]


def _loop(loop: Loop, operands: list[Axes]) -> list[Axes]:
    """Runs the body until the carry's axes settle. When to stop is locally constant.

    `Flow` cannot serve, since a loop takes an axis from its rows and adds one to what it stacks.
    """
    if _moves([x[0] for x in operands[loop.rows]]):
        raise _Mixes
    carry, rows = operands[loop.carry], [x[1:] for x in operands[loop.rows]]
    while True:
        results = _run(loop.body, [*operands[loop.consts], *carry, *rows], _step)
        if (grown := [*map(_join, carry, results)]) == carry:
            return carry + [(frozenset([OTHER]), *y) for y in results[len(carry) :]]
        carry = grown


def _result(eqn: Equation, operands: list[Axes], y: Atom) -> Axes:
    maps = [_kept(eqn, i, _shape(y)) for i in range(len(operands))]
    if any(_moves([x[k] for k in range(len(x)) if k not in m]) for x, m in zip(operands, maps)):
        raise _Mixes
    is_broadcast = eqn.primitive.name in ("broadcast_in_dim", *ELEMENTWISE)
    result = []
    for k, otherwise in enumerate(_unknown(y)):
        sources = [x[j] for x, m in zip(operands, maps) for j in m if m[j] == k]
        result.append(frozenset().union(*sources) if sources or is_broadcast else otherwise)
    return tuple(result)


def _kept(eqn: Equation, i: int, result: tuple[int, ...]) -> dict[int, int]:
    """The axes of operand i whose entries stay apart and in order, and where they go."""
    name, p, shape = eqn.primitive.name, eqn.params, _shape(eqn.invars[i])
    axes, places = range(len(shape)), range(len(result))

    def without(axes: range, *dropped: int) -> list[int]:
        return [k for k in axes if k not in dropped]

    if name in ELEMENTWISE:
        return dict(zip(axes, places))
    if name == "broadcast_in_dim":
        return dict(zip(axes, p["broadcast_dimensions"]))
    if name == "transpose":
        return dict(zip(p["permutation"], places))
    if name in (*_REDUCTIONS, "argmax", "argmin", "squeeze"):
        return dict(zip(without(axes, *(p["axes"] if "axes" in p else p["dimensions"])), places))
    if name == "stack":
        return dict(zip(axes, without(places, p["axis"])))
    if name == "unstack":
        return dict(zip(without(axes, p["axis"]), places))
    if name in ("slice", "dynamic_slice", "split", "concatenate"):
        return {k: k for k in axes if shape[k] == result[k]}
    if name.startswith("cum"):
        return {k: k for k in without(axes, p["axis"])}
    if name == "reshape" and p["dimensions"] is None:
        return {
            j: k
            for j in axes
            for k in places
            if shape[j] == result[k] and math.prod(shape[:j]) == math.prod(result[:k])
        }
    if name == "dot_general":
        contracted, batch = (pair[i] for pair in p["dimension_numbers"])
        free = without(axes, *contracted, *batch)
        start = len(result) - len(free) if i else len(batch)
        return dict(zip(batch, places)) | dict(zip(free, places[start:]))
    if name == "gather" and i == 1 and not p["dimension_numbers"].operand_batching_dims:
        return dict(zip(axes[:-1], without(places, *p["dimension_numbers"].offset_dims)))
    return {}
