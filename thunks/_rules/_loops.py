"""Keeping a staged rule's loops whole. This file can go when JAX 0.12 is the oldest that we run on.

Older versions split a `custom_jvp` rule by partial evaluation, which hoists what it can out of each
`scan`. A loss that works chunk by chunk would then hold all its chunks at once.
"""

import functools
from collections.abc import Callable

import jax

from thunks._base.flat import Arrays, jvp_along, present, select
from thunks._compat import trace
from thunks._compat.rules import PARTIAL_EVAL_DROPS_RULES, nonzero
from thunks._jaxprs import Equation, Program, apply, equations, interpret, programs
from thunks._rules._call import ForwardPass


def has_loop_to_guard(jaxpr: Program) -> bool:
    return PARTIAL_EVAL_DROPS_RULES and any(map(_is_scan, equations(jaxpr)))


def with_whole_loops(run: Callable[[Arrays], ForwardPass], operands: Arrays) -> ForwardPass:
    """`run(operands)`, with each `scan` inside a call that is never split."""
    passes: list[ForwardPass] = []

    def flat(*operands: jax.Array) -> Arrays:
        result = run(operands)
        passes.append(result._replace(ys=(), residuals=()))
        return [*result.ys, *result.residuals]

    jaxpr, consts = trace(flat, [*map(jax.typeof, operands)], prune=False)
    arrays, count = interpret(jaxpr, [*consts, *operands], _whole), len(passes[0].outputs.avals)
    return passes[0]._replace(ys=arrays[:count], residuals=arrays[count:])


def _whole(eqn: Equation, xs: Arrays) -> Arrays:
    def run(*xs: jax.Array) -> Arrays:
        return apply(eqn, xs)

    if eqn.effects or not (_is_scan(eqn) or any(map(has_loop_to_guard, programs(eqn)))):
        return run(*xs)
    call = jax.custom_jvp(run)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(xs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        moving = present(dxs := [*map(nonzero, tangents)])
        return jvp_along(run, xs, moving, select(dxs, moving))

    return call(*xs)


def _is_scan(eqn: Equation) -> bool:
    return eqn.primitive.name == "scan"
