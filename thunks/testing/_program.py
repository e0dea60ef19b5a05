"""A function that is traced once, and compiled only if that pays."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from thunks._compat import eval_jaxpr, flatten, trace
from thunks._compat.interpreter import Interpreter, TooLong, is_small
from thunks._compat.jaxprs import double, in_double

# A small program runs for less time than the compiler would take to optimize it.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


class Program:
    """`fn`, traced at the types of `example`, with 64-bit mode as `x64` says.

    Most of the tester's programs run once, on small arrays, so a call interprets them. If
    `promoted`, all floating-point arithmetic is then done in double precision.
    """

    def __init__(
        self, fn: Callable[..., Any], example: Sequence[Any], *, x64: bool, promoted: bool
    ) -> None:
        leaves, tree = flatten(tuple(example))

        def flat(*leaves: Any) -> list[Any]:
            results, self._tree = flatten(fn(*tree.unflatten(leaves)))
            return results

        with jax.enable_x64(x64):
            jaxpr, consts = trace(flat, [*map(jax.typeof, leaves)])
        if promoted:
            with jax.enable_x64(True):
                types = [
                    a.update(dtype=double(a.dtype), weak_type=False)
                    for a in jaxpr.in_avals[len(consts) :]
                ]
                jaxpr, consts = trace(functools.partial(in_double, jaxpr, *consts), types)
        self.jaxpr, self._consts, self._x64 = jaxpr, consts, x64 or promoted
        self._dtypes = [a.dtype for a in jaxpr.in_avals[len(consts) :]]
        self._interpreter = Interpreter(jaxpr) if is_small(jaxpr) else None
        self._compiled = jax.jit(
            functools.partial(eval_jaxpr, jaxpr, ()),
            compiler_options=_QUICKLY if self._interpreter else None,
        )

    def __call__(self, *args: Any) -> Any:
        if self._interpreter is not None:
            with contextlib.suppress(TooLong):
                return self._run(self._interpreter, args)
        return self.compiled(*args)

    def compiled(self, *args: Any) -> Any:
        """The same call through XLA, which later calls use too."""
        self._interpreter = None
        return self._run(self._compiled, args)

    def _run(self, run: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Any:
        leaves = [
            x if x.dtype == dtype else np.asarray(x).astype(dtype)
            for x, dtype in zip(jax.tree.leaves(args), self._dtypes)
        ]
        with jax.enable_x64(self._x64):
            return self._tree.unflatten([*map(np.asarray, run(*self._consts, *leaves))])
