"""The same problem in double precision, where rounding hides no fault."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp

from thunks._compat.jaxprs import equations, is_foreign, is_random
from thunks.testing._problem import DOUBLE_EPS, Problem, coarsest_eps, wide


def widen(problem: Problem, mode: str) -> Problem | None:
    """None if it is in double precision already, or has a part that cannot be.

    A function that is given doubles also takes its constants and tolerances in double precision,
    so that comes first. What it then casts to a narrower type is promoted in its traces.
    """
    if problem.eps <= DOUBLE_EPS or not problem.traceable:
        return None
    with contextlib.suppress(Exception), jax.enable_x64(True):  # it may insist on its dtypes
        xs = [jnp.asarray(wide(x)) for x in problem.xs]
        widened = dataclasses.replace(problem, xs=xs, eps=DOUBLE_EPS, x64=True).follow(problem)
        eqns = list(equations(widened.program(mode).jaxpr))
        if any(map(is_foreign, eqns)):
            return None
        if not any(map(is_random, eqns)):  # which would draw other numbers
            eps = coarsest_eps([*xs, *(v.aval for eqn in eqns for v in eqn.outvars)])
            return widened if eps <= DOUBLE_EPS else promote(widened, mode, eps)
    return promote(problem, mode, problem.eps)


def promote(problem: Problem, mode: str, eps: float) -> Problem | None:
    """The problem with its traces, whose constants are rounded to `eps`, in double precision."""
    promoted = dataclasses.replace(problem, eps=DOUBLE_EPS, eager=False, promoted_from=eps)
    try:
        promoted.follow(problem).program(mode)
    except Exception:  # some primitive has no double-precision form
        return None
    return promoted
