"""Evaluating a jaxpr with some of its equations replaced, at any depth.

Only a jaxpr that holds a replacement is traced again, and the equation around it keeps all its
other parameters: shardings, names, policies. The result is cached, so `jit` compiles it once.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from thunks._base.registry import register
from thunks._compat import Jaxpr, apply_equation, eval_jaxpr, rewriting, vary_as, with_spec
from thunks._compat.rewriting import Equation, Program
from thunks._rewrite._rule import Rule, Verdict
from thunks._rules.linear._record import Replacement

Log = list[Replacement]


class Plan(NamedTuple):
    """What can be said of a jaxpr without tracing anything."""

    steps: dict[int, Verdict | None]  # by position: try a replacement, or else look inside
    left: Log  # all that stays, but for what the steps will find
    has_given: bool  # whether one of the caller's own rules applies


class Rewriter:
    def __init__(self, given: Sequence[Rule], shipped: Rule) -> None:
        self._given, self._shipped = given, shipped
        self._plans: weakref.WeakKeyDictionary[Jaxpr, Plan] = weakref.WeakKeyDictionary()
        self._retraced: weakref.WeakKeyDictionary[Program, tuple[Program | None, Log]]
        self._retraced = weakref.WeakKeyDictionary()
        register(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rewriter, (self._given, self._shipped)

    def clear_cache(self) -> None:
        self._plans.clear()
        self._retraced.clear()

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> tuple[list[Any], Log]:
        log: Log = []
        return eval_jaxpr(self._edit(jaxpr, log, False), (), *args), log

    def _plan(self, jaxpr: Jaxpr) -> Plan:
        if (known := self._plans.get(jaxpr)) is not None:
            return known
        producers: dict[Any, Equation] = {}
        steps: dict[int, Verdict | None] = {}
        left: Log = []
        has_given = False
        for i, eqn in enumerate(jaxpr.eqns):
            inner = [self._plan(rewriting.opened(p)[0]) for p in rewriting.programs(eqn)]
            enters = eqn.primitive.name in rewriting.TRANSPARENT
            given = next(filter(None, (rule(eqn, producers) for rule in self._given)), None)
            holds_given = enters and any(plan.has_given for plan in inner)
            has_given |= holds_given or given is not None
            verdict = given or (None if holds_given else self._shipped(eqn, producers))
            if given is None:  # no pattern may see through the caller's rule
                producers |= dict.fromkeys(eqn.outvars, eqn)

            if verdict and not verdict.find:
                left.append(Replacement(verdict.name, False, verdict.reason))
            elif verdict or (enters and any(plan.steps for plan in inner)):
                steps[i] = verdict
            elif enters:
                left += [entry for plan in inner for entry in plan.left]
            elif any(plan.steps or plan.left for plan in inner):
                left.append(_sealed(eqn))
        self._plans[jaxpr] = plan = Plan(steps, left, has_given)
        return plan

    def _edit(self, jaxpr: Jaxpr, log: Log, is_nested: bool) -> Jaxpr:
        """A jaxpr that is good only for evaluating. Doing that completes `log`."""
        plan, eqns = self._plan(jaxpr), list(jaxpr.eqns)
        log += plan.left
        for i, verdict in plan.steps.items():
            step = functools.partial(self._step, eqns[i], verdict, log, is_nested)
            eqns[i] = rewriting.calling(
                eqns[i], step, (verdict and verdict.operands) or eqns[i].invars
            )
        return jaxpr.replace(eqns=eqns) if plan.steps else jaxpr

    def _step(
        self, eqn: Equation, verdict: Verdict | None, log: Log, is_nested: bool, *operands: Any
    ) -> Sequence[Any]:
        if verdict and verdict.find:
            found = verdict.find()
            if callable(found):
                log.append(Replacement(verdict.name, True, verdict.reason))
                return _replace(eqn, verdict.name, found, operands, is_nested)
            if found:
                log.append(Replacement(verdict.name, False, found))

        def rewrite(program: Program) -> Program:
            if eqn.primitive.name == rewriting.RETRACES:
                return self._edit(program, log, is_nested)
            return self._retrace(program, log)

        enters = eqn.primitive.name in rewriting.TRANSPARENT
        params = rewriting.map_programs(rewrite, eqn.params) if enters else eqn.params
        return apply_equation(eqn, operands, params)

    def _retrace(self, program: Program, log: Log) -> Program:
        if program not in self._retraced:
            jaxpr, found = rewriting.opened(program)[0], []  # type: tuple[Jaxpr, Log]
            edited = self._edit(jaxpr, found, True)
            new = None if edited is jaxpr else rewriting.retrace(program, edited)
            self._retraced[program] = new if any(r.replaced for r in found) else None, found
        new, found = self._retraced[program]
        log += found
        return program if new is None else new


def _sealed(eqn: Equation) -> Replacement:
    body = rewriting.opened(rewriting.programs(eqn)[0])[0]
    name = rewriting.source(body).partition(" at ")[0] or eqn.primitive.name
    if rewriting.has_own_rule(eqn):
        return Replacement(name, False, "it has a derivative rule of its own")
    return Replacement(name, False, f"with_rules does not look inside {eqn.primitive.name}")


def _replace(
    eqn: Equation, name: str, f: Callable[..., Any], operands: Sequence[Any], is_nested: bool
) -> list[Any]:
    # Under `jit`, its constants stay out of the enclosing jaxpr, which has no place for them.
    results = jax.tree.leaves((jax.jit(f) if is_nested else f)(*operands))
    wanted, got = [v.aval for v in eqn.outvars], [*map(jax.typeof, results)]
    if [(a.shape, a.dtype) for a in wanted] != [(a.shape, a.dtype) for a in got]:
        ours, theirs = (", ".join(f"{a.dtype}{list(a.shape)}" for a in xs) for xs in (got, wanted))
        raise TypeError(
            f"with_rules: the replacement for {name} returns ({ours}), but {name} returns "
            f"({theirs}). Return the same shapes and dtypes."
        )
    return [
        vary_as(with_spec(rewriting.as_weak_as(y, a), *a.sharding.spec), a)
        for y, a in zip(results, wanted)
    ]
