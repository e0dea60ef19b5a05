"""Keeps the loops of a staged rule whole. This file can go once JAX 0.12 is the oldest supported.

Older versions split a `custom_jvp` rule by partial evaluation, which moves constant work out of
each `scan`. A loop that multiplies by `w.T` would then hold a transposed copy of `w`.
"""

from collections.abc import Callable

from thunks._base.flat import Arrays, Leaf, jvp_along, present, select
from thunks._compat import Jaxpr
from thunks._compat.rules import PARTIAL_EVAL_DROPS_RULES, with_jvp
from thunks._jaxprs import Equation, apply, interpret, opened, programs, trace_call
from thunks._rules._call import ForwardPass


def with_whole_loops(staged: Jaxpr | None, run: Callable[[], ForwardPass]) -> ForwardPass:
    """Returns `run()`. If the staged function has a loop, each loop goes in a call of its own."""
    if not (PARTIAL_EVAL_DROPS_RULES and staged and any(map(_has_loop, staged.eqns))):
        return run()
    traced = trace_call(run)
    return traced.result(interpret(traced.jaxpr, traced.operands, _whole))


def _whole(eqn: Equation, xs: Arrays) -> Arrays:
    if eqn.effects or not _has_loop(eqn):
        return apply(eqn, xs)

    def run(*xs: Leaf) -> Arrays:
        return apply(eqn, xs)

    def jvp(xs: Arrays, dxs: Arrays, _: bool) -> tuple[Arrays, Arrays]:
        return jvp_along(run, xs, present(dxs), select(dxs, present(dxs)))

    return with_jvp("loop", run, jvp, xs)


def _has_loop(eqn: Equation) -> bool:
    inner = (e for program in programs(eqn) for e in opened(program)[0].eqns)
    return eqn.primitive.name == "scan" or any(map(_has_loop, inner))
