"""A jaxpr that no longer shares memory with the NumPy arrays that it was traced from.

JAX keeps a view of such an array, at any depth of nested calls, and reads it whenever it compiles.
An edit in place would then change the results, but not the fingerprint that they are filed under.
"""

import dataclasses
import functools
import operator
from typing import TypeVar, cast

import numpy as np

from thunks._base.flat import Arrays
from thunks._compat import ClosedJaxpr, Jaxpr, Literal, eval_jaxpr, trace
from thunks._jaxprs import Program, opened
from thunks._rules.linear import Derivative

T = TypeVar("T")


def snapshot(value: T) -> T:
    """`value` with a copy of each NumPy array. A part that holds none stays the same object."""
    return _Copier().copy(value)


class _Copier:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, object]] = {}  # each original, and its copy

    def copy(self, x: T) -> T:
        if id(x) not in self._seen:
            self._seen[id(x)] = x, self._rebuild(x)
        return cast(T, self._seen[id(x)][1])

    def _rebuild(self, x: object) -> object:
        if isinstance(x, np.ndarray):
            return x.copy()
        if isinstance(x, Literal):
            return x if (val := self.copy(x.val)) is x.val else Literal(val, x.aval)
        if isinstance(x, tuple | list):
            items = [*map(self.copy, x)]
            return x if all(map(operator.is_, items, x)) else getattr(x, "_make", type(x))(items)
        if isinstance(x, Program):
            return self._rebuild_program(x)
        if isinstance(x, Derivative):
            traced = trace(x, [*x.residual_avals, *x.in_avals])
            if (copied := self.copy(traced)) is not traced:
                return dataclasses.replace(x, push=functools.partial(_push, *copied))
        return x

    def _rebuild_program(self, program: Program) -> Program:
        """Edits the equations rather than bind them again, which would trace every body anew."""
        jaxpr, consts = opened(program)
        parts = [(e.invars, [*e.params.values()]) for e in jaxpr.eqns], jaxpr.outvars, consts
        if (copied := self.copy(parts)) is parts:
            return program
        equations, outvars, consts = copied
        eqns = [
            e.replace(invars=invars, params=dict(zip(e.params, params)))
            for e, (invars, params) in zip(jaxpr.eqns, equations)
        ]
        jaxpr = jaxpr.replace(eqns=eqns, outvars=outvars, debug_info=jaxpr.debug_info)
        return ClosedJaxpr(jaxpr, consts) if isinstance(program, ClosedJaxpr) else jaxpr


def _push(jaxpr: Jaxpr, consts: Arrays, residuals: Arrays, dxs: Arrays) -> Arrays:
    return eval_jaxpr(jaxpr, (), *consts, *residuals, *dxs)
