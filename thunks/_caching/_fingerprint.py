"""A digest of what a jaxpr computes, constants included.

Stored results are filed under it, so a change to what is written here makes users' folders miss.
"""

import hashlib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from thunks._caching import _equations
from thunks._caching._bytes import to_bytes
from thunks._caching._origin import CallOrigin
from thunks._compat import ClosedJaxpr, Jaxpr, Literal, Tracer, trace
from thunks._compat.expansion import expanded, needs_expansion
from thunks._compat.programs import called_back
from thunks._compat.settings import Numerical, numerical_settings
from thunks._jaxprs import Atom, Equation, Program, context, interpret, opened
from thunks._rules.linear import Derivative


class Fingerprint:
    """The digest of programs and their parameters, and a list of the code that it cannot see."""

    def __init__(self, *parts: object) -> None:
        self._hash = hashlib.sha256()
        self._settings = numerical_settings()
        self._in_context: dict[Hashable, Numerical] = {}
        self.is_complete = True  # false once it leaves something out
        # What may be the user's own code: the memoized function that runs it, unless that is this
        # one, and the callback, if it is one.
        self.unseen: list[tuple[CallOrigin | None, object]] = []
        self.callees: list[CallOrigin] = []  # the opaque memoized functions that it calls
        self._add(parts)
        if self._settings:
            self._write(self._settings)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    @property
    def is_opaque(self) -> bool:
        return bool(self.unseen)

    def leave_out(self, callback: object = None) -> None:
        self.is_complete = False
        self.unseen.append((None, callback))

    def _write(self, *words: object) -> None:
        self._hash.update(repr(words).encode())

    def _add(self, x: Any) -> None:
        if isinstance(x, Jaxpr) and needs_expansion(x):
            self._add(expanded(x))
        elif isinstance(x, Program):
            self._add_program(x)
        elif isinstance(x, Tracer):  # left in a jaxpr that is given its constants as operands
            self._write(x.shape, str(x.dtype))
        elif isinstance(x, jax.Array | np.ndarray | np.generic):
            self._write(x.shape, str(x.dtype))
            self._hash.update(to_bytes([x], [x]))
        elif isinstance(x, tuple | list):
            self._write(len(x))
            for item in x:
                self._add(item)
        elif isinstance(x, Mapping):
            self._add(sorted(x.items()))
        elif isinstance(x, set | frozenset):
            self._write(sorted(map(repr, x)))
        elif isinstance(x, Derivative):
            self._add(trace(x, [*x.residual_avals, *x.in_avals]))
        elif isinstance(x, Fingerprint):
            self._write(x.digest)
            self.is_complete &= x.is_complete
            self.unseen += x.unseen
            self._call(*x.callees)
        elif isinstance(getattr(x, "fingerprint", None), Fingerprint):  # a memoized computation
            count = len(self.unseen)
            self._add(x.fingerprint)
            self.unseen[count:] = [(author or x.origin, f) for author, f in self.unseen[count:]]
            if x.fingerprint.is_opaque:
                self._call(x.origin)
        elif " at 0x" in repr(x) or (callable(x) and not isinstance(x, type | jax.sharding.Mesh)):
            self.leave_out(called_back(x))
        else:
            self._write(x)

    def _call(self, *origins: CallOrigin) -> None:
        self.callees += [origin for origin in origins if origin not in self.callees]

    def _add_program(self, program: Program) -> None:
        """Runs it on names. Each variable's name is its number, in the order of definition."""
        jaxpr, consts = opened(program)
        numbers = itertools.count()

        def define(variables: Sequence[Atom]) -> list[object]:
            for v in variables:
                self._write(getattr(v.aval, "shape", ()), str(getattr(v.aval, "dtype", "")))
            return [next(numbers) for _ in variables]

        def constant(atom: Atom, value: object) -> object:
            aval = atom.aval
            return np.asarray(value, aval.dtype) if isinstance(atom, Literal) else names[atom]

        def step(eqn: Equation, operands: list[object]) -> list[object]:
            if _equations.only_reports(eqn):
                return []
            if _equations.only_weakens(eqn):  # so a Python scalar shares entries with an array
                return operands
            self._add_operation(eqn)
            self._add(operands)
            return define(eqn.outvars)

        self._add(list(consts))
        names: dict[Atom, object] = dict(zip(jaxpr.constvars, define(jaxpr.constvars)))
        if names and not consts:  # their values are in another parameter
            program = ClosedJaxpr(jaxpr, [*names.values()])
        self._add(interpret(program, define(jaxpr.invars), step, constant))

    def _add_operation(self, eqn: Equation) -> None:
        if _equations.only_names_its_code(eqn):
            self.leave_out()
        count = len(self.unseen)
        self._add([eqn.primitive.name, _equations.defining_params(eqn)])
        if _equations.spells_out_its_functions(eqn):
            del self.unseen[count:]
        # An equation remembers some of the settings that the function itself changed.
        if eqn.ctx not in self._in_context:
            with context(eqn):
                self._in_context[eqn.ctx] = numerical_settings()
        if self._in_context[eqn.ctx] != self._settings:
            self._write(self._in_context[eqn.ctx])
