"""Following facts about values through a jaxpr, into its calls, branches and loops."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from thunks._compat import CALLS, Jaxpr, Literal, jaxprs_in_params

Fact = TypeVar("Fact")  # `a | b` is what holds of a value that is either of two others


@dataclass(frozen=True)
class Flow(Generic[Fact]):
    start: Callable[[Any], Fact]  # for a literal or a constant
    step: Callable[[Any, list[Fact]], list[Fact]]  # for an equation that holds no program
    choose: Callable[[Fact, Fact], Fact] = lambda _, x: x  # for a result that a predicate picked

    def __call__(self, program: Any, xs: Sequence[Fact]) -> list[Fact]:
        """The facts about a jaxpr's results, from those about its inputs."""
        jaxpr: Jaxpr = getattr(program, "jaxpr", program)
        known = dict(zip(jaxpr.invars, xs, strict=True))

        def read(v: Any) -> Fact:
            return self.start(v) if isinstance(v, Literal) or v not in known else known[v]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._through(eqn, [*map(read, eqn.invars)])))
        return [*map(read, jaxpr.outvars)]

    def _through(self, eqn: Any, xs: list[Fact]) -> list[Fact]:
        name, params = eqn.primitive.name, eqn.params
        if name.startswith((*CALLS, "closed_call")):
            return self(next(iter(jaxprs_in_params(params))), xs)
        if name == "cond":
            results = zip(*(self(branch, xs[1:]) for branch in params["branches"]))
            return [self.choose(xs[0], functools.reduce(operator.or_, ys)) for ys in results]
        if name == "scan":  # what it stacks or slices has one more axis than in the body
            body = params["jaxpr"]
            end = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals))
            count = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals))
            return self._loop(body, xs[: end - count], xs[end - count : end], xs[end:])[1]
        if name == "while":
            start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry, _ = self._loop(params["body_jaxpr"], xs[start:end], xs[end:], [])
            (goes_on,) = self(params["cond_jaxpr"], [*xs[:start], *carry])
            return [self.choose(goes_on, x) for x in carry]
        return self.step(eqn, xs)

    def _loop(
        self, body: Any, consts: list[Fact], carry: list[Any], rows: list[Fact]
    ) -> tuple[list[Fact], list[Fact]]:
        """The facts about the carry, and about the body's results, after any number of steps."""
        while True:
            ys = self(body, [*consts, *carry, *rows])
            if (wider := [*map(operator.or_, carry, ys)]) == carry:
                return carry, ys
            carry = wider
