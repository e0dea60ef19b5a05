"""Which of JAX's primitives are linear, and what follows for a jaxpr."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from thunks._compat import CALLS, Jaxpr, Literal, apply_equation, interpret, jaxprs_in_params, zeros
from thunks._flat import Arrays, Mask, select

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
    "scatter-add": (slice(0, 3, 2),),
    "select_n": (slice(1, None),),
    "triangular_solve": (_SECOND,),
}

# These begin the names of the primitives that add or join their operands, unscaled.
SUMS = "add", "sub", "concatenate", "stack", "scatter", "dynamic_update_slice"


def _rounds(eqn: Any) -> bool:
    return not jnp.issubdtype(eqn.params.get("new_dtype", float), jnp.inexact)


def _gives_zero(eqn: Any, is_zero: Mask) -> bool:
    """A primitive of ours lists its groups of linear operands in `linear_in`."""
    if eqn.primitive.name == "custom_linear_solve":
        return all(is_zero[sum(eqn.params["const_lengths"]) :]) and not eqn.effects
    groups = [[is_zero[i] for i in group] for group in getattr(eqn.primitive, "linear_in", ())]
    groups += [is_zero[part] for part in LINEAR_IN.get(eqn.primitive.name, ())]  # type: ignore[misc]
    return any(map(all, groups)) and not _rounds(eqn)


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


def passes_through_integers(jaxpr: Jaxpr, inputs: Sequence[Any]) -> bool:
    """Whether these inputs are rounded on their way. JAX would silently transpose that to zero."""
    reached = {*map(id, inputs)}
    for eqn in jaxpr.eqns:
        if not any(mask := [id(atom) in reached for atom in eqn.invars]):
            continue
        if _rounds(eqn):
            return True
        if eqn.primitive.name.startswith((*CALLS, "scan", "cond")) and any(
            passes_through_integers(body, select(body.invars[::-1], mask[::-1]))
            for body in jaxprs_in_params(eqn.params)
        ):
            return True
        dtypes = {id(v): getattr(v.aval, "dtype", bool) for v in eqn.outvars}
        reached.update(v for v, dtype in dtypes.items() if jnp.issubdtype(dtype, jnp.inexact))
    return False
