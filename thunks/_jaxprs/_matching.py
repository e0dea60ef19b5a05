"""Recognizing a call to a function.

A name proves nothing, and neither does a source line: a function's batched or differentiated forms
keep both. So the function is traced at the call's types, and must give the very same equation.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from thunks._compat import Aval, Jaxpr, Literal, Tracer, is_wrapped, trace
from thunks._compat.programs import Atom, Equation, Program, opened, source
from thunks._jaxprs._table import callee, programs

Function = Callable[..., Any]
Nest = list[tuple[int | None, ...]]  # the `in_axes` of each `vmap`, from the outermost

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
            if twin and twin.primitive is eqn.primitive and same(programs(twin), programs(eqn)):
                return _mapped(replacement, nest)
    return None


def is_call_of(eqn: Equation, function: Function, rank: int = 0) -> bool:
    """Whether `eqn` calls this jitted function, perhaps under `vmap`. `rank` is as for `match`."""
    return callee(eqn) is not None and match(eqn, [(function, function)], rank) is not None


def is_wrapper(eqn: Equation) -> bool:
    """Whether it has its name from a function that it calls, as `jit(vmap(f))` does."""
    body = opened(programs(eqn)[0])[0]
    inner = filter(None, map(callee, body.eqns))
    return source(body) in map(source, inner)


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
    return eqn if is_whole and callee(eqn) else None


def _mapped(f: Function, nest: Nest) -> Function:
    for axes in reversed(nest):
        f = jax.vmap(f, axes)
    return f


def _batchings(shapes: Sequence[tuple[int, ...]], depth: int) -> Iterator[Nest]:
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


def same(x: object, y: object) -> bool:
    """Whether two jaxprs, or two parameters, do the same. Python functions are not compared."""
    if x is y:
        return True
    if isinstance(x, Program) and isinstance(y, Program):
        (p, p_consts), (q, q_consts) = opened(x), opened(y)
        return _same_equations(p, q) and same([*p_consts], [*q_consts])
    if isinstance(x, dict) and isinstance(y, dict):
        return x.keys() == y.keys() and all(same(x[key], y[key]) for key in x)
    if isinstance(x, tuple | list) and isinstance(y, tuple | list):
        return len(x) == len(y) and all(map(same, x, y))
    if isinstance(x, Tracer) or isinstance(y, Tracer):
        return False
    if hasattr(x, "__array__") or isinstance(x, float | complex):
        return (a := np.asarray(x)).shape == (
            b := np.asarray(y)
        ).shape and a.tobytes() == b.tobytes()
    return is_wrapped(x) or (callable(x) and callable(y)) or bool(x == y)


def _same_equations(p: Jaxpr, q: Jaxpr) -> bool:
    twin: dict[Atom, Atom] = {}

    def define(xs: Sequence[Atom], ys: Sequence[Atom]) -> bool:
        twin.update(zip(xs, ys))
        return [x.aval for x in xs] == [y.aval for y in ys]

    def read(xs: Sequence[Atom], ys: Sequence[Atom]) -> bool:
        return len(xs) == len(ys) and all(
            isinstance(y, Literal) and same(x.val, y.val)
            if isinstance(x, Literal)
            else twin[x] is y
            for x, y in zip(xs, ys)
        )

    return (
        len(p.eqns) == len(q.eqns)
        and define([*p.constvars, *p.invars], [*q.constvars, *q.invars])
        and all(
            e.primitive is f.primitive
            and read(e.invars, f.invars)
            and same(e.params, f.params)
            and define(e.outvars, f.outvars)
            for e, f in zip(p.eqns, q.eqns)
        )
        and read(p.outvars, q.outvars)
    )
