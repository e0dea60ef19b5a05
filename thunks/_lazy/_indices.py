"""The integers of a loop that depend only on its counter, evaluated for all steps at once."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array, lax

from thunks._compat import Aval, Jaxpr, Literal, eval_context
from thunks._jaxprs import Atom, Equation, apply, equations, interpret, programs

Concrete = Array | np.ndarray
Values = list  # of arrays, with None for each that is not known

# On integers these give the same result wherever and whenever they run.
_EXACT = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "integer_pow", "square"),
    *("min", "max", "clamp", "select_n", "lt", "le", "gt", "ge", "eq", "ne"),
    *("and", "or", "not", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "concatenate", "stack"),
    *("iota", "copy", "slice", "dynamic_slice", "gather", "jit"),
}


class Indices:
    """`body` takes `fixed` constants, `carries` carries and then slices, as that of a scan does."""

    def __init__(
        self, body: Jaxpr, fixed: int, carries: int, known: Mapping[Atom, Concrete]
    ) -> None:
        known = {v: np.asarray(x, v.aval.dtype) for v, x in known.items() if _is_integer(v.aval)}
        inputs, end = body.invars, fixed + carries
        self._fixed, self._start, self._sliced = (
            {v: known[v] for v in part if v in known}
            for part in (inputs[:fixed], inputs[fixed:end], inputs[end:])
        )
        self._body, self._next = body, dict(zip(inputs[fixed:end], body.outvars))
        exact = [eqn for eqn in body.eqns if _is_exact(eqn)]
        while True:  # a carry is known only if its next value is
            self._known = {*self._fixed, *self._start, *self._sliced}
            for eqn in exact:
                if all(v in self for v in eqn.invars):
                    self._known.update(eqn.outvars)
            start = {v: x for v, x in self._start.items() if self._next[v] in self}
            if len(start) == len(self._start):
                break
            self._start = start

    def __contains__(self, atom: Atom) -> bool:
        return _is_integer(atom.aval) if isinstance(atom, Literal) else atom in self._known

    def evaluate(
        self, groups: Sequence[Sequence[Atom]], length: int, reverse: bool
    ) -> list[np.ndarray]:
        """For each group a table: a row for each step as they run, with the atoms' entries."""

        def step(fixed: Values, carry: Values, xs: Values) -> tuple[Values, list[Values]]:
            seen: dict[int, Array] = {}

            def run(eqn: Equation, operands: Values) -> Values:
                seen.update(zip(map(id, eqn.invars), operands))
                is_known = any(v in self for v in eqn.outvars)
                return apply(eqn, operands) if is_known else [None] * len(eqn.outvars)

            given = dict(zip([*self._fixed, *self._start, *self._sliced], [*fixed, *carry, *xs]))
            results = interpret(self._body, [*map(given.get, self._body.invars)], run)
            following = dict(zip(self._next, results))
            return [following[v] for v in self._start], [[seen[id(v)] for v in g] for g in groups]

        def loop(fixed: Values, start: Values, xs: Values) -> list[Values]:
            return lax.scan(functools.partial(step, fixed), start, xs, length, reverse)[1]

        with eval_context(), jax.disable_jit(False):
            parts = self._fixed, self._start, self._sliced
            results = jax.jit(loop)(*([*part.values()] for part in parts))
        columns = ([np.asarray(x, np.int64).reshape(length, -1) for x in xs] for xs in results)
        tables = [np.hstack([np.zeros((length, 0), np.int64), *group]) for group in columns]
        return [table[::-1] if reverse else table for table in tables]


def _is_integer(aval: Aval) -> bool:
    """Or a boolean. Every value must fit in an `int64`."""
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and np.can_cast(dtype, np.int64)


def _is_exact(eqn: Equation) -> bool:
    inner = (e for program in programs(eqn) for e in equations(program))
    return all(
        e.primitive.name in _EXACT and all(_is_integer(v.aval) for v in e.outvars)
        for e in itertools.chain([eqn], inner)
    )
