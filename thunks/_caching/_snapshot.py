"""A jaxpr that no longer shares memory with the NumPy arrays that it was traced from.

JAX keeps a view of such an array, at any depth of nested calls, and reads it whenever it compiles.
An edit in place would then change the results, but not the fingerprint that they are filed under.
"""

import dataclasses
import functools
import operator
from typing import Any

import numpy as np

from thunks._compat import ClosedJaxpr, Jaxpr, Literal, eval_jaxpr, trace
from thunks._rules.linear import Derivative


def snapshot(value: Any) -> Any:
    """`value` with a copy of each NumPy array. A part that holds none stays the same object."""
    seen: dict[int, tuple[Any, Any]] = {}

    def visit(x: Any) -> Any:
        if id(x) not in seen:
            seen[id(x)] = x, rebuild(x)
        return seen[id(x)][1]

    def rebuild(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return x.copy()
        if isinstance(x, Literal):
            return x if (val := visit(x.val)) is x.val else Literal(val, x.aval)
        if isinstance(x, tuple | list):
            items = [*map(visit, x)]
            return x if all(map(operator.is_, items, x)) else getattr(x, "_make", type(x))(items)
        if isinstance(x, ClosedJaxpr | Jaxpr):
            return rebuild_jaxpr(x)
        if isinstance(x, Derivative):
            traced = trace(x, [*x.residual_avals, *x.in_avals])
            if (copied := visit(traced)) is not traced:
                return dataclasses.replace(x, push=functools.partial(_push, *copied))
        return x

    def rebuild_jaxpr(x: Any) -> Any:
        jaxpr = getattr(x, "jaxpr", x)
        equations = [(e.invars, [*e.params.values()]) for e in jaxpr.eqns]
        parts = equations, jaxpr.outvars, getattr(x, "consts", ())
        if (copied := visit(parts)) is parts:
            return x
        equations, outvars, consts = copied
        eqns = [
            e.replace(invars=invars, params=dict(zip(e.params, params)))
            for e, (invars, params) in zip(jaxpr.eqns, equations)
        ]
        jaxpr = jaxpr.replace(eqns=eqns, outvars=outvars, debug_info=jaxpr.debug_info)
        return ClosedJaxpr(jaxpr, consts) if isinstance(x, ClosedJaxpr) else jaxpr

    try:
        return visit(value)
    finally:
        seen.clear()  # the functions above form a cycle, which would keep the copies


def _push(jaxpr: Jaxpr, consts: list[Any], residuals: Any, dxs: Any) -> list[Any]:
    return eval_jaxpr(jaxpr, (), *consts, *residuals, *dxs)
