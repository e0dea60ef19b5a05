"""The one loop over a program's equations. Its values may be arrays, or facts about arrays."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jax import Array

from thunks._compat import Jaxpr, Literal
from thunks._compat.programs import Atom, Equation, Program, opened
from thunks._jaxprs._table import Branches, Call, Loop, wiring

T = TypeVar("T")
Fact = TypeVar("Fact")

_last_reads: weakref.WeakKeyDictionary[Jaxpr, list[list[Atom]]] = weakref.WeakKeyDictionary()


def interpret(
    program: Program,
    args: Sequence[T],
    step: Callable[[Equation, list[T]], Sequence[T]],
    constant: Callable[[Atom, Any], T] = lambda _, value: value,
    consts: Sequence[Array] = (),
) -> list[T]:
    """The program's results, with `step(equation, operands)` for each equation.

    `constant(atom, value)` stands for each literal and constant. With `apply` as the step, this
    evaluates the program. `consts` are for a jaxpr that does not carry its own.
    """
    jaxpr, own = opened(program)
    values: dict[Atom, T] = {v: constant(v, x) for v, x in zip(jaxpr.constvars, consts or own)}
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: Atom) -> T:
        return constant(atom, atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn, finished in zip(jaxpr.eqns, _last_read(jaxpr)):
        values.update(zip(eqn.outvars, step(eqn, [*map(read, eqn.invars)]), strict=True))
        for v in finished:  # or an eager run would hold every intermediate array to the end
            del values[v]
    return [*map(read, jaxpr.outvars)]


def _last_read(jaxpr: Jaxpr) -> list[list[Atom]]:
    """For each equation, the variables that nothing reads after it."""
    if (finished := _last_reads.get(jaxpr)) is None:
        eqns = enumerate(jaxpr.eqns)
        last = {v: i for i, eqn in eqns for v in eqn.invars if not isinstance(v, Literal)}
        results = {v for v in jaxpr.outvars if not isinstance(v, Literal)}
        finished = [[] for _ in jaxpr.eqns]
        for v in last.keys() - results:
            finished[last[v]].append(v)
        _last_reads[jaxpr] = finished
    return finished


@dataclass(frozen=True)
class Flow(Generic[Fact]):
    """Follows facts about values through a program, into its calls, branches and loops."""

    start: Callable[[Atom], Fact]  # for a literal or a constant
    step: Callable[[Equation, list[Fact]], list[Fact]]  # for any other equation than those
    choose: Callable[[Fact, Fact], Fact] = lambda _, x: x  # for a result that a predicate picked
    join: Callable[[Fact, Fact], Fact] = operator.or_  # for a value that is either of two

    def __call__(self, program: Program, xs: Sequence[Fact]) -> list[Fact]:
        """The facts about the results, from those about the inputs."""
        return interpret(program, xs, self._through, lambda atom, _: self.start(atom))

    def _through(self, eqn: Equation, xs: list[Fact]) -> list[Fact]:
        match wiring(eqn):
            case Call(program):
                return self(program, xs)
            case Branches(programs):
                results = zip(*(self(branch, xs[1:]) for branch in programs))
                return [self.choose(xs[0], functools.reduce(self.join, ys)) for ys in results]
            case Loop() as loop:
                return self._loop(loop, xs)
        return self.step(eqn, xs)

    def _loop(self, loop: Loop, xs: list[Fact]) -> list[Fact]:
        """Runs the body until the facts about the carry hold after any number of steps."""
        carry = xs[loop.carry]
        while True:
            ys = self(loop.body, [*xs[loop.consts], *carry, *xs[loop.rows]])
            if (wider := [*map(self.join, carry, ys)]) == carry:
                break
            carry = wider
        if loop.test is None:
            return ys
        (goes_on,) = self(loop.test, [*xs[: loop.consts.start], *carry])
        return [self.choose(goes_on, x) for x in carry]
