"""Recognizing a call to a function.

A name proves nothing, and neither does a source line: a function's batched or differentiated forms
keep both. So the function is traced at the call's types, and must give the very same equation.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from thunks._compat import Aval, rewriting, trace
from thunks._compat.rewriting import Equation

Function = Callable[..., Any]

_DEEPEST_VMAP = 3
_MOST_TRIES = 64  # each is a trace


def match(
    eqn: Equation, pairs: Sequence[tuple[Function, Function]], rank: int = 0
) -> Function | None:
    """The replacement for the first function that `eqn` calls, perhaps under `vmap`.

    The functions are known to need `rank` axes in their first argument.
    """
    avals = [v.aval for v in eqn.invars]
    nests = _batchings([a.shape for a in avals], _DEEPEST_VMAP)
    if len(avals) == 1 and 0 < rank < avals[0].ndim:  # few enough to try each axis
        nests = itertools.chain(nests, ([(axis,)] for axis in range(1, avals[0].ndim)))
    possible = (
        nest
        for nest in nests
        if not nest or avals[0].ndim - [axes[0] for axes in nest].count(0) >= rank
    )
    for nest in itertools.islice(possible, _MOST_TRIES):
        for function, replacement in pairs:
            twin = equation_of(_mapped(function, nest), avals)
            is_alike = twin and twin.primitive is eqn.primitive
            if is_alike and rewriting.same(rewriting.programs(twin), rewriting.programs(eqn)):
                return _mapped(replacement, nest)
    return None


def is_wrapper(eqn: Equation) -> bool:
    """Whether it has its name from a function that it calls, as `jit(vmap(f))` does."""
    body = rewriting.opened(rewriting.programs(eqn)[0])[0]
    inner = filter(None, map(rewriting.callee, body.eqns))
    return rewriting.source(body) in map(rewriting.source, inner)


def equation_of(function: Function, avals: Sequence[Aval]) -> Equation | None:
    """The call that is all that `function` does, if it is."""
    try:
        jaxpr, consts = trace(lambda *xs: jax.tree.leaves(function(*xs)), avals, prune=False)
    except Exception:  # it does not take such arguments, and may say so in any way
        return None
    if consts or len(jaxpr.eqns) != 1:
        return None
    (eqn,) = jaxpr.eqns
    is_whole = (list(eqn.invars), list(eqn.outvars)) == (list(jaxpr.invars), list(jaxpr.outvars))
    return eqn if is_whole and rewriting.callee(eqn) else None


def _mapped(f: Function, nest: Sequence[Sequence[int | None]]) -> Function:
    for axes in reversed(nest):
        f = jax.vmap(f, axes)
    return f


def _batchings(shapes: Sequence[tuple[int, ...]], depth: int) -> Iterator[list[Any]]:
    """The `in_axes` of each nest of `vmap`s over leading axes that could give these shapes."""
    yield []
    if not depth:
        return
    choices = [(0, None) if shape else (None,) for shape in shapes]
    every = itertools.islice(itertools.product(*choices), 32)
    fitting = [
        axes for axes in every if len({s[0] for s, i in zip(shapes, axes) if i is not None}) == 1
    ]
    yield from ([axes] for axes in fitting)
    for axes in fitting:
        rows = [s if i is None else s[1:] for s, i in zip(shapes, axes)]
        yield from ([axes, *nest] for nest in _batchings(rows, depth - 1) if nest)
