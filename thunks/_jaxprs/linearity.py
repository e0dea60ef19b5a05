"""Which of JAX's primitives are linear, and what follows for a jaxpr."""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from thunks._base.flat import Arrays, Mask
from thunks._compat import Jaxpr, Literal, zeros
from thunks._compat.programs import Atom, Equation, Program
from thunks._jaxprs._building import apply
from thunks._jaxprs._interpreter import Flow, interpret
from thunks._jaxprs._table import Solve, called, wiring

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


def _rounds(eqn: Equation) -> bool:
    return not jnp.issubdtype(eqn.params.get("new_dtype", float), jnp.inexact)


def _groups(eqn: Equation, xs: Sequence[T]) -> list[Sequence[T]]:
    """Each group of operands in which it is linear. A primitive of ours has them in `linear_in`."""
    if isinstance(solve := wiring(eqn), Solve):
        return [] if eqn.effects else [xs[solve.b]]
    ours = [[xs[i] for i in group] for group in getattr(eqn.primitive, "linear_in", ())]
    return [*ours, *(xs[part] for part in LINEAR_IN.get(eqn.primitive.name, ()))]


def _gives_zero(eqn: Equation, is_zero: Mask) -> bool:
    return any(map(all, _groups(eqn, is_zero))) and not _rounds(eqn)


def _is_zero_literal(atom: Atom) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)


def zero_results(program: Program, is_zero: Mask, *, in_any_call: bool = False) -> list[bool]:
    """Which results are sure to be zero when these inputs are.

    It looks inside `jit`. Only `in_any_call` makes it look inside a checkpoint or a custom rule.
    """

    def step(eqn: Equation, xs: list[bool]) -> list[bool]:
        if _gives_zero(eqn, xs):
            return [True] * len(eqn.outvars)
        if any(xs) and (in_any_call or _is_jit(eqn)) and (body := called(eqn)):
            return zero_results(body, xs, in_any_call=in_any_call)
        return [False] * len(eqn.outvars)

    return interpret(program, is_zero, step, lambda atom, _: _is_zero_literal(atom))


def eval_with_zeros(program: Program, args: Arrays) -> Arrays:
    """Evaluates a program. `None` stands for zero, in `args` and in the result.

    Filling in arrays of zeros would cost flops, and turn `0 * inf` into NaN.
    """

    def step(eqn: Equation, xs: Arrays) -> Arrays:
        is_zero = [x is None for x in xs]
        if _gives_zero(eqn, is_zero):
            return [None] * len(eqn.outvars)
        if any(is_zero) and _is_jit(eqn) and (body := called(eqn)):
            return eval_with_zeros(body, xs)
        return apply(eqn, [zeros(v.aval) if x is None else x for x, v in zip(xs, eqn.invars)])

    return interpret(program, args, step, lambda atom, x: None if _is_zero_literal(atom) else x)


def _is_jit(eqn: Equation) -> bool:
    return eqn.primitive.name == "jit"


class Terms(enum.Flag):
    """The kinds of term that a value is a sum of. With none, it is zero."""

    LINEAR = enum.auto()  # or else JAX will refuse to transpose it
    DATA = enum.auto()  # one without the linear inputs, which may be zero
    NUMBER = enum.auto()  # one without them that the code spells out, or a rounded linear one


def terms_of(jaxpr: Jaxpr, fixed: int) -> Terms:
    """Those of all the results, as a function of the inputs after the first `fixed`.

    JAX's transpose silently drops every term but the linear ones.
    """

    def start(atom: Atom) -> Terms:
        if not isinstance(atom, Literal) or np.isnan(atom.val).any():  # NaN marks a failed case
            return Terms.DATA
        return Terms.NUMBER if np.any(atom.val) else Terms(0)

    def step(eqn: Equation, xs: list[Terms]) -> list[Terms]:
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
