"""Runs a fused program in as few native calls as it can. What they cannot do, XLA does between."""

import collections
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from thunks import _jaxprs as jaxprs
from thunks._base.flat import Arrays, Mask, select
from thunks._compat import Jaxpr, Literal, eval_jaxpr
from thunks._jaxprs import Atom, Equation, Program
from thunks._jaxprs.dividing import among, divided, flattened, only, plain_call
from thunks._kernels.fused import Assembler, Cells
from thunks._rewrite.fusion._choice import is_small
from thunks._rewrite.fusion._translation import Constants, Translator, evaluating_now, is_translated

_MOST_IN_LANES = 16 * 16  # entries. A larger matrix fills vectors with its own rows
_FEWEST_IN_LANES = 4


def in_stages(*xs: Array, jaxpr: Jaxpr, batched: Mask, size: int | None) -> Arrays:
    f = functools.partial(eval_jaxpr, jaxpr, ())
    flat, consts = flattened(f, [v.aval for v in jaxpr.invars], _any_call)
    flat, constants = _folded(flat, consts)
    inputs = flat.invars[len(flat.invars) - len(xs) :]
    run = _Run(flat, constants, dict(zip(inputs, xs)), set(select(inputs, batched)), size)
    for by_xla, native in _schedule(flat, run.is_native):
        for eqn in by_xla:
            run.apply(eqn)
        if native:
            run.call(native)
    return [*map(run.result, flat.outvars)]


def _any_call(eqn: Equation) -> tuple[Program, Sequence[int]] | None:
    """Nothing is differentiated any more, so rules may go. One for `vmap` may still be needed."""
    positions = range(len(eqn.invars))
    match jaxprs.wiring(eqn):
        case jaxprs.Call(program) if jaxprs.has_own_rule(eqn) or jaxprs.is_checkpoint(eqn):
            return program, positions
        case jaxprs.Solve(program, consts, b):
            return program, [*positions[consts], *positions[b]]
    return plain_call(eqn)


def _folded(jaxpr: Jaxpr, consts: Arrays) -> tuple[Jaxpr, Constants]:
    """The program without what needs no operand, such as masks and indices, and those values."""
    is_operand = [i >= len(consts) for i in range(len(jaxpr.invars))]
    head, tail = divided(jaxpr, is_operand, _is_worth_folding)
    head, read = only(head, [True] * len(head.outvars))
    with evaluating_now():
        values = jax.jit(functools.partial(eval_jaxpr, head, ()))(*select(consts, read))
    arrays = map(np.asarray, [*values, *consts])
    return tail, dict(zip(tail.invars, arrays))


def _is_worth_folding(eqn: Equation) -> bool:
    return all(map(is_small, (v.aval for v in eqn.outvars)))


def _schedule(
    jaxpr: Jaxpr, is_native: Callable[[Equation], bool]
) -> list[tuple[list[Equation], list[Equation]]]:
    """For each stage, the equations for XLA and then those for a native call.

    XLA's come as early as they can and the others as late, so that few arrays leave a call.
    """
    native = {eqn for eqn in jaxpr.eqns if is_native(eqn)}
    ready: dict[Atom, int] = {}  # even steps are XLA's, and odd ones native
    steps: dict[Equation, int] = {}
    for eqn in jaxpr.eqns:
        step = max([0, *(ready.get(v, 0) for v in _variables(eqn.invars))])
        steps[eqn] = step + (step + (eqn in native)) % 2
        ready |= dict.fromkeys(eqn.outvars, steps[eqn])

    last = max([0, *steps.values()]) | 1
    needed: dict[Atom, int] = collections.defaultdict(lambda: last)
    has_call = {steps[eqn] for eqn in native}
    for eqn in reversed(jaxpr.eqns):
        if eqn in native:
            deadline = min(needed[v] for v in eqn.outvars)
            steps[eqn] = max(step for step in has_call if step <= deadline)
        for v in _variables(eqn.invars):
            needed[v] = min(needed[v], steps[eqn])
    parts = [[eqn for eqn in steps if steps[eqn] == step] for step in range(last + 1)]
    return [*zip(parts[::2], parts[1::2])]


def _variables(atoms: Sequence[Atom]) -> list[Atom]:
    return [v for v in atoms if not isinstance(v, Literal)]


class _Run:
    """The arrays of a program so far, and which of them have the batch."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        constants: Constants,
        values: dict[Atom, Array],
        batched: set[Atom],
        size: int | None,
    ) -> None:
        self._jaxpr, self._constants, self._values = jaxpr, constants, values
        self._batched, self._size = batched, size
        counts: collections.Counter[np.dtype] = collections.Counter()
        for v in (v for eqn in jaxprs.equations(jaxpr) for v in eqn.outvars):
            counts[v.aval.dtype] += v.aval.size
        self._dtype = max(map(np.dtype, "fd"), key=counts.__getitem__)

    def is_native(self, eqn: Equation) -> bool:
        return is_translated(eqn, self._dtype, self._constants)

    def apply(self, eqn: Equation) -> None:
        def f(*xs: Array) -> list[Array]:
            return jaxprs.apply(eqn, xs)

        if any(batched := among(eqn.invars, self._batched)):
            f = jax.vmap(f, tuple(0 if b else None for b in batched))
            self._batched.update(eqn.outvars)
        self._values.update(zip(eqn.outvars, f(*map(self._read, eqn.invars))))

    def call(self, eqns: Sequence[Equation]) -> None:
        inside, made = set(eqns), [v for eqn in eqns for v in eqn.outvars]
        outside = [v for eqn in self._jaxpr.eqns if eqn not in inside for v in eqn.invars]
        leaving = select(made, among(made, set(_variables([*outside, *self._jaxpr.outvars]))))
        in_lanes = (self._size or 0) >= _FEWEST_IN_LANES and all(
            v.aval.size <= _MOST_IN_LANES for v in made
        )
        assembler = Assembler(self._dtype, in_lanes)

        def load(v: Atom) -> Cells:
            return assembler.load(self._read(v).astype(self._dtype), v.aval.shape)

        translator = Translator(assembler, self._constants, load)
        for eqn in eqns:
            translator.add(eqn)
        ys = assembler.run([*map(translator.cells, leaving)], self._size) if leaving else []
        self._values.update({v: y.astype(v.aval.dtype) for v, y in zip(leaving, ys)})
        if self._size is not None:
            self._batched.update(leaving)

    def result(self, v: Atom) -> Array:
        y = self._read(v)
        is_whole = self._size is None or among([v], self._batched)[0]
        return y if is_whole else jnp.broadcast_to(y, (self._size, *y.shape))

    def _read(self, v: Atom) -> Array:
        if isinstance(v, Literal) or v in self._constants:
            value = v.val if isinstance(v, Literal) else self._constants[v]
            return jnp.asarray(value, v.aval.dtype)
        return self._values[v]
