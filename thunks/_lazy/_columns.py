"""An `eigh` of which the program reads only a few pairs computes just those."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array

from thunks import _jaxprs as jaxprs
from thunks._jaxprs import Equation
from thunks._lazy._expressions import NotLazy
from thunks._lazy._graph import Scope, Step, Value, walk
from thunks.linalg import eigh
from thunks.linalg._subset import are_few

# These only move entries. On NumPy's views, they say which pair each entry belongs to.
_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "slice": lambda x, start_indices, limit_indices, strides: x[
        *map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...
    ],
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
}


def may_be_eigh(eqn: Equation) -> bool:
    if eqn.primitive.name != "jit" or eqn.params["name"] not in ("eigh", "_eigh"):
        return False
    match [v.aval.shape for v in (*eqn.invars, *eqn.outvars)]:
        case [a, (*_, n) as w, v]:
            return a == v == (*w, n) and are_few(1, n)
    return False


def choose_subsets(top: Scope, is_claimed: Callable[[Equation], bool], ties: str) -> None:
    """Gives such steps a replacement. `ties` is for JAX's own functions."""
    for step, pairs in _pairs_read(top).items():
        first, last = min(pairs), max(pairs)
        subset = functools.partial(_padded, first=first, last=last)
        inside = [step.eqn, *jaxprs.equations(jaxprs.programs(step.eqn)[0])]
        if are_few(last + 1 - first, step.results[0].aval.shape[-1]) and not any(
            map(is_claimed, inside)
        ):
            theirs = functools.partial(subset, ties=ties)
            spellings: list[tuple[jaxprs.Function, jaxprs.Function]]
            spellings = [(jnp.linalg.eigh, theirs), (jsl.eigh, theirs), (eigh, subset)]
            step.replacement = jaxprs.match(step.eqn, spellings, rank=2)
            step.gain = f"only the pairs from {first} to {last} are read"


def _padded(a: Array, *, first: int, last: int, ties: str = "nan") -> list[Array]:
    """Zeros stand for the other pairs. The compiler drops them along with the slices."""
    edges = first, a.shape[-1] - 1 - last
    pairs = eigh(a, ties=ties, subset_by_index=(first, last))
    return [jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [edges]) for x in pairs]


def _pairs_read(top: Scope) -> dict[Step, list[int]]:
    """For each `eigh`, indices that bound those of the pairs that the program reads."""
    held: dict[Value, tuple[Step, np.ndarray]] = {}
    found: dict[Step, list[int]] = defaultdict(list)

    def read(values: Sequence[Value]) -> None:
        for step, x in filter(None, map(held.get, values)):
            x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
            found[step] += [int(x.min()), int(x.max())] if x.size else []

    for step in walk(top):
        for body in step.bodies:
            read(body.outputs)
        if len(step.operands) == 1 and step.operands[0] in held:
            source, x = held[step.operands[0]]
            try:
                held |= {v: (source, y) for v, y in zip(step.results, _move(step.eqn, [x]))}
            except NotLazy:
                read(step.operands)
        elif held:
            read(step.operands)
        if may_be_eigh(step.eqn):
            index = np.arange(step.results[0].aval.shape[-1])
            held |= {v: (step, np.broadcast_to(index, v.aval.shape)) for v in step.results}
    read(top.outputs)
    return {step: pairs for step, pairs in found.items() if pairs}


def _move(eqn: Equation, xs: list[np.ndarray]) -> list[np.ndarray]:
    def refuse(*_: object) -> np.ndarray:
        raise NotLazy

    if eqn.primitive.name in _MOVES:
        return [_MOVES[eqn.primitive.name](*xs, **eqn.params)]
    if (call := jaxprs.inlined(eqn)) and not call[1]:
        return jaxprs.interpret(call[0], xs, _move, refuse)
    raise NotLazy
