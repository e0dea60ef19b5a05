"""Which of JAX's primitives are linear, and what follows for a jaxpr."""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from thunks._base.flat import Arrays, Mask, select
from thunks._compat import Jaxpr, Literal, apply_equation, interpret, jaxprs_in_params, zeros
from thunks._compat.flows import Flow

T = TypeVar("T")

_ALL, _FIRST, _SECOND = slice(None), slice(0, 1), slice(1, 2)

# A primitive gives zero if all the operands in any one of its slices are zero.
LINEAR_IN: dict[str, tuple[slice, ...]] = {
    **dict.fromkeys(
        """add add_any broadcast_in_dim complex concatenate conj convert_element_type copy cumsum
        fft imag neg pad real reduce_sum reshape reshard rev slice split squeeze stack sub tile
        transpose unstack""".split(),  # noqa: SIM905
        (_ALL,),
    ),
    **dict.fromkeys(["conv_general_dilated", "dot_general", "mul"], (_FIRST, _SECOND)),
    **dict.fromkeys(["div", "dynamic_slice", "gather"], (_FIRST,)),
    "dynamic_update_slice": (slice(0, 2),),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], (slice(0, 3, 2),)),
    "select_n": (slice(1, None),),
    "triangular_solve": (_SECOND,),
}

# These begin the names of the primitives that add or join their operands, unscaled.
SUMS = "add", "sub", "concatenate", "stack", "scatter", "dynamic_update_slice"


def _rounds(eqn: Any) -> bool:
    return not jnp.issubdtype(eqn.params.get("new_dtype", float), jnp.inexact)


def _groups(eqn: Any, xs: Sequence[T]) -> list[Sequence[T]]:
    """Each group of operands in which it is linear. A primitive of ours has them in `linear_in`."""
    if eqn.primitive.name == "custom_linear_solve":
        return [] if eqn.effects else [xs[sum(eqn.params["const_lengths"]) :]]
    ours = [[xs[i] for i in group] for group in getattr(eqn.primitive, "linear_in", ())]
    return [*ours, *(xs[part] for part in LINEAR_IN.get(eqn.primitive.name, ()))]


def _gives_zero(eqn: Any, is_zero: Mask) -> bool:
    return any(map(all, _groups(eqn, is_zero))) and not _rounds(eqn)


def _is_zero_literal(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)


def _body(eqn: Any, calls: tuple[str, ...]) -> Jaxpr | None:
    """The jaxpr of a call that takes just the equation's operands."""
    body = (
        next(iter(jaxprs_in_params(eqn.params))) if eqn.primitive.name.startswith(calls) else None
    )
    return body if body is not None and not body.constvars else None


def zero_results(jaxpr: Jaxpr, is_zero: Mask, calls: tuple[str, ...] = ("jit",)) -> list[bool]:
    """Which results are sure to be zero when these inputs are. It looks inside `calls`."""
    known = {*select(jaxpr.invars, is_zero)}

    def read(atom: Any) -> bool:
        return _is_zero_literal(atom) if isinstance(atom, Literal) else atom in known

    for eqn in jaxpr.eqns:
        if _gives_zero(eqn, mask := [*map(read, eqn.invars)]):
            known.update(eqn.outvars)
        elif any(mask) and (body := _body(eqn, calls)) is not None:
            known.update(select(eqn.outvars, zero_results(body, mask, calls)))
    return [*map(read, jaxpr.outvars)]


def eval_with_zeros(jaxpr: Jaxpr, args: Arrays) -> Arrays:
    """Evaluates a jaxpr without constants. `None` stands for zero, in `args` and in the result.

    Filling in arrays of zeros would cost flops, and turn `0 * inf` into NaN.
    """

    def step(eqn: Any, xs: Arrays) -> Arrays:
        is_zero = [x is None or _is_zero_literal(atom) for x, atom in zip(xs, eqn.invars)]
        if _gives_zero(eqn, is_zero):
            return [None] * len(eqn.outvars)
        if any(is_zero) and (body := _body(eqn, ("jit",))) is not None:
            return eval_with_zeros(body, [None if zero else x for x, zero in zip(xs, is_zero)])
        return apply_equation(
            eqn, [zeros(v.aval) if z else x for x, v, z in zip(xs, eqn.invars, is_zero)]
        )

    ys = interpret(jaxpr, args, step)
    return [None if _is_zero_literal(atom) else y for y, atom in zip(ys, jaxpr.outvars)]


class Terms(enum.Flag):
    """The kinds of term that a value is a sum of. With none, it is zero."""

    LINEAR = enum.auto()  # or else JAX will refuse to transpose it
    DATA = enum.auto()  # one without the linear inputs, which may be zero
    NUMBER = enum.auto()  # one without them that the code spells out, or a rounded linear one


def terms_of(jaxpr: Jaxpr, fixed: int) -> Terms:
    """Those of all the results, as a function of the inputs after the first `fixed`.

    JAX's transpose silently drops every term but the linear ones.
    """

    def start(atom: Any) -> Terms:
        if not isinstance(atom, Literal) or np.isnan(atom.val).any():  # NaN marks a failed case
            return Terms.DATA
        return Terms.NUMBER if np.any(atom.val) else Terms(0)

    def step(eqn: Any, xs: list[Terms]) -> list[Terms]:
        linear = _union(x for x in xs if Terms.LINEAR in x)
        factors = [*map(_union, _groups(eqn, xs))]
        if _rounds(eqn):
            y = Terms.LINEAR | Terms.NUMBER if linear else Terms.DATA
        elif not all(factors):
            y = Terms(0)
        elif len(factors) == 1:
            y = factors[0] | linear
        else:
            y = linear or (Terms.NUMBER if {*factors} == {Terms.NUMBER} else Terms.DATA)
        return [y] * len(eqn.outvars)

    inputs = [Terms.DATA] * fixed + [Terms.LINEAR] * (len(jaxpr.invars) - fixed)
    return _union(Flow(start, step)(jaxpr, inputs))


def _union(terms: Iterable[Terms]) -> Terms:
    return functools.reduce(operator.or_, terms, Terms(0))
