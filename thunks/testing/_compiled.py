"""A function that is traced once and compiled, in its own precision or in double."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from thunks._compat import eval_jaxpr, flatten, trace
from thunks._jaxprs import equations
from thunks.testing._double import double_type, in_double

# A program on small arrays runs for less time than the compiler would take to optimize it.
_SMALL = 50_000
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


class NoDoubleForm(Exception):
    """A part of the program, such as a foreign call, runs only in its own precision."""


class Compiled:
    """`fn`, traced at the types of `example`.

    If `promoted`, every floating-point type in the trace is then replaced by its double. So it is
    still the code that the example's precision runs, with that precision's constants.
    """

    def __init__(
        self, fn: Callable[..., object], example: Sequence[object], promoted: bool
    ) -> None:
        leaves, tree = flatten(tuple(example))

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            results, self._tree = flatten(fn(*tree.unflatten(leaves)))
            return results

        types = [*map(jax.typeof, leaves)]
        jaxpr, consts = trace(flat, types)
        self.equations = list(equations(jaxpr))
        if promoted:
            types = [*map(double_type, types)]
            try:
                with jax.enable_x64(True):
                    jaxpr, consts = trace(functools.partial(in_double, jaxpr, *consts), types)
            except Warning:
                raise
            except Exception as error:  # each primitive refuses in its own way
                raise NoDoubleForm from error
        sizes = (getattr(v.aval, "size", 0) for eqn in self.equations for v in eqn.outvars)
        self._compiled = jax.jit(
            functools.partial(eval_jaxpr, jaxpr, ()),
            compiler_options=_QUICKLY if max(sizes, default=0) <= _SMALL else None,
        )
        self._consts, self._dtypes = consts, [a.dtype for a in types]
        self._x64 = promoted or jax.enable_x64.value

    def __call__(self, *args: object) -> Any:
        leaves = [
            x if x.dtype == dtype else np.asarray(x).astype(dtype)
            for x, dtype in zip(jax.tree.leaves(args), self._dtypes)
        ]
        with jax.enable_x64(self._x64):
            return self._tree.unflatten([*map(np.asarray, self._compiled(*self._consts, *leaves))])
