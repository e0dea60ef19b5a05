"""Flattening a program without effects, and dividing it by what depends on which inputs."""

import collections
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jax import Array

from thunks._base.flat import Arrays, Flat, Mask, select
from thunks._compat import Aval, Jaxpr, Literal, Tracer, pe, trace
from thunks._compat.programs import Atom, Equation, Params, Program
from thunks._jaxprs._building import apply
from thunks._jaxprs._interpreter import interpret
from thunks._jaxprs._table import inlined

# For an equation, a program that takes its place, and which of the operands that program takes.
Inliner = Callable[[Equation], tuple[Program, Sequence[int]] | None]


def plain_call(eqn: Equation) -> tuple[Program, Sequence[int]] | None:
    """The inliner that loses nothing."""
    found = inlined(eqn)
    return (found[0], range(found[1], len(eqn.invars))) if found else None


def flattened(
    f: Flat, avals: Sequence[Aval], inline: Inliner = plain_call
) -> tuple[Jaxpr, list[Array]]:
    """As `trace`, with calls inlined, and with what is computed twice computed once."""
    jaxpr, consts = trace(f, avals)
    # By primitive and operands: the parameters, the operands again to keep their ids, the results.
    done: dict[Hashable, list[tuple[Params, Arrays, list[Array]]]] = collections.defaultdict(list)

    def step(eqn: Equation, xs: list[Array]) -> list[Array]:
        if found := inline(eqn):
            return interpret(found[0], [xs[i] for i in found[1]], step)
        earlier = done[eqn.primitive, *((v.aval, _identity(x)) for v, x in zip(eqn.invars, xs))]
        for params, _, ys in earlier:
            if params == eqn.params:
                return ys
        earlier.append((eqn.params, xs, ys := apply(eqn, xs)))
        return ys

    return trace(lambda *xs: interpret(jaxpr, [*consts, *xs], step), avals)


def _identity(x: Array) -> Hashable:
    return id(x) if isinstance(x, Tracer) or np.ndim(x) else np.asarray(x).tobytes()


def reached(jaxpr: Jaxpr, inputs: Mask) -> set[Atom]:
    """These inputs, and the variables that depend on them."""
    found: set[Atom] = set(select(jaxpr.invars, inputs))
    for eqn in jaxpr.eqns:
        if any(among(eqn.invars, found)):
            found.update(eqn.outvars)
    return found


def among(atoms: Sequence[Atom], variables: set[Atom]) -> list[bool]:
    return [not isinstance(v, Literal) and v in variables for v in atoms]


def only(jaxpr: Jaxpr, results: Mask) -> tuple[Jaxpr, list[bool]]:
    """What gives these results, and which of the inputs it keeps."""
    return pe.dce_jaxpr(jaxpr, list(results))


def divided(
    jaxpr: Jaxpr, late: Mask, goes_first: Callable[[Equation], bool]
) -> tuple[Jaxpr, Jaxpr]:
    """A head that reads no `late` input, and a tail. Each takes all the inputs.

    Of the equations that could, those that `goes_first` chooses are in the head alone. The tail
    takes the head's results before the inputs.
    """
    after = reached(jaxpr, late)
    first = {e for e in jaxpr.eqns if not any(among(e.invars, after)) and goes_first(e)}
    rest = [eqn for eqn in jaxpr.eqns if eqn not in first]
    atoms = [*jaxpr.outvars, *(v for eqn in rest for v in eqn.invars)]
    read = {v for v in atoms if not isinstance(v, Literal)}
    passed: list[Atom] = [v for e in jaxpr.eqns if e in first for v in e.outvars if v in read]
    tail = jaxpr.replace(invars=[*passed, *jaxpr.invars], eqns=rest)
    return jaxpr.replace(outvars=passed), tail
