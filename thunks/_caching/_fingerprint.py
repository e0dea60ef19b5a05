"""A digest of what a jaxpr computes, constants included.

Stored results are filed under it, so a change to what is written here makes users' folders miss.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np

from thunks._caching._bytes import to_bytes
from thunks._caching._origin import Origin
from thunks._compat import (
    Aval,
    ClosedJaxpr,
    Jaxpr,
    Literal,
    Tracer,
    equations,
    eval_jaxpr,
    jaxprs,
    trace,
)
from thunks._compat.settings import Numerical, numerical_settings
from thunks._rules.linear import Derivative


class Fingerprint:
    def __init__(self, *parts: Any) -> None:
        self._hash = hashlib.sha256()
        self._settings = numerical_settings()
        self._in_context: dict[Any, Numerical] = {}
        self.is_complete = True  # false once it leaves something out
        # What may be the user's own code: the memoized function that runs it, unless that is this
        # one, and the callback, if it is one.
        self.unseen: list[tuple[Origin | None, object]] = []
        self.callees: list[Origin] = []  # the opaque memoized functions that it calls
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
        if isinstance(x, Jaxpr) and x.is_high and not x.constvars:
            avals = [v.aval for v in x.invars]
            self._add(trace(lambda *args: eval_jaxpr(x, (), *args), avals, lower=True))
        elif isinstance(x, ClosedJaxpr | Jaxpr):
            self._add(list(getattr(x, "consts", ())))
            self._add_jaxpr(getattr(x, "jaxpr", x))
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
            self.leave_out(jaxprs.called_back(x))
        else:
            self._write(x)

    def _call(self, *origins: Origin) -> None:
        self.callees += [origin for origin in origins if origin not in self.callees]

    def _add_jaxpr(self, jaxpr: Any) -> None:
        names: dict[Any, int] = {}

        def define(variables: Any) -> None:
            for v in variables:
                names[v] = len(names) - aliases
                self._write(getattr(v.aval, "shape", ()), str(getattr(v.aval, "dtype", "")))

        def use(atoms: Any) -> None:
            self._add(
                [
                    np.asarray(a.val, cast(Aval, a.aval).dtype)
                    if isinstance(a, Literal)
                    else names[a]
                    for a in atoms
                ]
            )

        aliases = 0
        define([*jaxpr.constvars, *jaxpr.invars])
        for eqn in jaxpr.eqns:
            if equations.only_reports(eqn):
                continue
            if equations.only_weakens(eqn):  # so a Python scalar shares entries with an array
                names[eqn.outvars[0]] = names[eqn.invars[0]]
                aliases += 1
                continue
            if equations.is_foreign(eqn):
                self.leave_out()
            count = len(self.unseen)
            self._add([eqn.primitive.name, equations.defining_params(eqn)])
            if equations.spells_out_its_functions(eqn):
                del self.unseen[count:]
            self._add_context(eqn.ctx)
            use(eqn.invars)
            define(eqn.outvars)
        use(jaxpr.outvars)

    def _add_context(self, context: Any) -> None:
        """An equation remembers some of the settings that the function itself changed."""
        if context not in self._in_context:
            with context.manager:
                self._in_context[context] = numerical_settings()
        if self._in_context[context] != self._settings:
            self._write(self._in_context[context])
