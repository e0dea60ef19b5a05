"""A digest of what a jaxpr computes, constants included.

Stored results are filed under it, so a change to this file makes users' folders miss.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np

from thunks._caching._bytes import to_bytes
from thunks._compat import CALLS, Aval, ClosedJaxpr, Jaxpr, Literal, eval_jaxpr, trace
from thunks._linear import Derivative


class Fingerprint:
    def __init__(self, *parts: Any) -> None:
        self._hash = hashlib.sha256()
        self.is_complete = True  # false once it leaves something out
        self.is_opaque = False  # true once that may be the user's own code
        self._add(parts)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def leave_out(self) -> None:
        self.is_complete, self.is_opaque = False, True

    def _write(self, *words: object) -> None:
        self._hash.update(repr(words).encode())

    def _add(self, x: Any) -> None:
        if isinstance(x, Jaxpr) and x.is_high and not x.constvars:
            avals = [v.aval for v in x.invars]
            self._add(trace(lambda *args: eval_jaxpr(x, (), *args), avals, lower=True))
        elif isinstance(x, ClosedJaxpr | Jaxpr):
            self._add(list(getattr(x, "consts", ())))
            self._add_jaxpr(getattr(x, "jaxpr", x))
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
        elif isinstance(fingerprint := getattr(x, "fingerprint", None), Fingerprint):
            self._write(fingerprint.digest)
            self.is_complete &= fingerprint.is_complete
            self.is_opaque |= fingerprint.is_opaque
        elif " at 0x" in repr(x) or (callable(x) and not isinstance(x, type | jax.sharding.Mesh)):
            self.leave_out()
        else:
            self._write(x)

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
            name, params = eqn.primitive.name, eqn.params
            if not eqn.outvars and ("callback" in name or name == "debug_print"):
                continue  # it cannot change the result
            if name == "convert_element_type" and _only_weakens(eqn):
                names[eqn.outvars[0]] = names[eqn.invars[0]]
                aliases += 1
                continue
            if name.startswith(CALLS):
                params = {k: x for k, x in params.items() if isinstance(x, ClosedJaxpr | Jaxpr)}
            if name in ("ffi_call", "call_exported"):
                self.leave_out()
            was_opaque = self.is_opaque
            self._add([name, params])
            if name in ("random_seed", "random_wrap", "reduce"):
                self.is_opaque = was_opaque  # the key's dtype, or the jaxpr, stands for their code
            use(eqn.invars)
            define(eqn.outvars)
        use(jaxpr.outvars)


def _only_weakens(eqn: Any) -> bool:
    """Ignoring these lets a Python scalar share entries with an array of the same dtype."""
    return (
        not isinstance(eqn.invars[0], Literal)
        and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype
    )
