"""Evaluating a jaxpr with some of its equations replaced, at any depth.

Only a jaxpr that holds a replacement is traced again, and the equation around it keeps all its
other parameters: shardings, names, policies. The result is cached, so `jit` compiles it once.

A function with a rule of its own keeps it. The shipped replacements go into both the function and
the rule. The caller's do not: one that changes a value would leave the rule behind.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array

from thunks import _jaxprs as jaxprs
from thunks._base.registry import register
from thunks._compat import Jaxpr, as_weak_as, vary_as, with_spec
from thunks._compat.linalg import LINEAR_ALGEBRA
from thunks._jaxprs import Atom, Equation, Function, Program, TracedCall
from thunks._kernels import is_native
from thunks._rewrite._rule import Producers, Rule, Trait, Verdict
from thunks._rewrite.fusion import fusion_of
from thunks._rules.linear._record import Replacement, note

Log = list[Replacement]

# It marks a program as changed, although what changes in a rule is known only when JAX calls it.
_ENTERED = Replacement("", True, "")
_FUSED = "its small matrices take one call for each step, and one for its gradient"
_TOO_LATE = (
    "its derivative was taken inside the wrapped function, by JAX's rules. Wrap the function that "
    "is differentiated, such as the loss or the log-density"
)


class Plan(NamedTuple):
    """What can be said of a jaxpr without tracing anything."""

    steps: dict[Equation, Verdict | None]  # try a replacement, or else look inside
    left: Log  # all that stays, but for what the steps will find
    has_given: bool  # whether one of the caller's own rules applies
    algebra: set[str]  # the names of JAX's factorizations and solves in it
    rewired: Jaxpr | None  # the jaxpr to run, if a replacement reads other operands


class Rewriter:
    def __init__(self, given: Sequence[Rule], shipped: Rule, barred: Trait = Trait.NONE) -> None:
        self._given, self._shipped, self._barred = given, shipped, barred
        self._variants = {} if given else {barred: self}
        self._plans: weakref.WeakKeyDictionary[Jaxpr, Plan] = weakref.WeakKeyDictionary()
        self._retraced: weakref.WeakKeyDictionary[Program, tuple[Program | None, Log]]
        self._retraced = weakref.WeakKeyDictionary()
        self._fused: weakref.WeakKeyDictionary[Program, tuple[Program | None, Log]]
        self._fused = weakref.WeakKeyDictionary()
        register(self)

    def __reduce__(self) -> tuple[type["Rewriter"], tuple[Sequence[Rule], Rule]]:
        return Rewriter, (self._given, self._shipped)

    def clear_cache(self) -> None:
        self._plans.clear()
        self._retraced.clear()
        self._fused.clear()

    def run(self, jaxpr: Jaxpr, args: Sequence[Array]) -> tuple[list[Array], Log]:
        log: Log = []
        return self._evaluate(jaxpr, log, *args), [x for x in log if x is not _ENTERED]

    def claims(self, eqn: Equation) -> bool:
        """Whether `lazy` must leave it whole, because its replacement may give another answer."""
        if any(rule(eqn, {}) for rule in self._given):
            return True
        verdict = self._shipped(eqn, {}) if jaxprs.callee(eqn) else None
        return bool(verdict and verdict.find and verdict.name != "diagonal")

    def _without(self, trait: Trait) -> "Rewriter":
        """One that lacks the caller's rules, and the shipped replacements with this trait."""
        if (barred := self._barred | trait) not in self._variants:
            self._variants[barred] = Rewriter([], self._shipped, barred)
        return self._variants[barred]

    def _verdict(self, eqn: Equation, producers: Producers) -> Verdict | None:
        verdict = self._shipped(eqn, producers)
        return verdict.otherwise if verdict and verdict.traits & self._barred else verdict

    def _plan(self, program: Program) -> Plan:
        jaxpr = jaxprs.opened(program)[0]
        if (known := self._plans.get(jaxpr)) is not None:
            return known
        producers: dict[Atom, Equation] = {}
        steps: dict[Equation, Verdict | None] = {}
        left: Log = []
        eqns: list[Equation] = list(jaxpr.eqns)
        has_given, algebra = False, set[str]()
        for i, eqn in enumerate(eqns):
            inner = [*map(self._plan, jaxprs.programs(eqn))]
            enters = jaxprs.is_open(eqn.primitive)
            given = next(filter(None, (rule(eqn, producers) for rule in self._given)), None)
            holds_given = enters and any(plan.has_given for plan in inner)
            has_given |= holds_given or given is not None
            verdict = given or (None if holds_given else self._verdict(eqn, producers))
            if given is None:  # no pattern may see through the caller's rule
                producers |= dict.fromkeys(eqn.outvars, eqn)

            names = {*(name for plan in inner if enters for name in plan.algebra)}
            names |= {eqn.primitive.name} & LINEAR_ALGEBRA
            if names and jaxprs.is_differentiated(eqn):
                left += [Replacement(f"{name}'s rule", False, _TOO_LATE) for name in sorted(names)]
            algebra |= names

            holds_steps = any(plan.steps for plan in inner)
            if verdict and not verdict.find:
                left.append(Replacement(verdict.name, False, verdict.reason))
            elif verdict or (enters and holds_steps) or _has_rules_to_enter(eqn, holds_steps):
                if verdict and verdict.operands:
                    eqns[i] = eqn.replace(invars=list(verdict.operands))
                steps[eqns[i]] = verdict
            elif enters:
                left += [entry for plan in inner for entry in plan.left]
            elif any(plan.steps or plan.left for plan in inner):
                left.append(_sealed(eqn))
            if jaxprs.has_own_rule(eqn) and eqns[i] in steps and inner[0].has_given:
                left.append(_sealed(eqn, "your rules do not go in, since it has one of its own"))
        is_rewired = any(verdict and verdict.operands for verdict in steps.values())
        rewired = jaxpr.replace(eqns=_without_bypassed(jaxpr, eqns)) if is_rewired else None
        self._plans[jaxpr] = plan = Plan(steps, left, has_given, algebra, rewired)
        return plan

    def _evaluate(self, program: Program, log: Log, *args: Array) -> list[Array]:
        plan = self._plan(program)
        log += plan.left

        def step(eqn: Equation, operands: list[Array]) -> list[Array]:
            if eqn not in plan.steps:
                return jaxprs.apply(eqn, operands)
            return self._rewrite(eqn, plan.steps[eqn], operands, log)

        jaxpr, consts = jaxprs.opened(program)
        return jaxprs.interpret(plan.rewired or jaxpr, args, step, consts=consts)

    def _rewrite(
        self, eqn: Equation, verdict: Verdict | None, operands: list[Array], log: Log
    ) -> list[Array]:
        if verdict and verdict.find:
            with jaxprs.context(eqn):
                if callable(found := verdict.find()):
                    log.append(Replacement(verdict.name, True, verdict.reason))
                    return _replace(eqn, verdict.name, found, operands)
            if found:
                log.append(Replacement(verdict.name, False, found))
        if _has_rules_to_enter(eqn, holds_steps=True):
            return self._enter_rules(eqn, operands, log)
        return self._enter(eqn, operands, log)

    def _enter_rules(self, eqn: Equation, operands: list[Array], log: Log) -> list[Array]:
        def run(call: TracedCall[object]) -> list[Array]:
            results, found = self._without(Trait.NOT_TRANSPOSABLE).run(call.jaxpr, call.operands)
            for entry in found:
                if entry.reason != _TOO_LATE:
                    note(entry)
            return results

        log.append(_ENTERED)
        with jaxprs.context(eqn):
            body = self._without(Trait.NONE)._retrace(jaxprs.programs(eqn)[0], log)
        return jaxprs.apply_with_rules(eqn, operands, body, run)

    def _enter(self, eqn: Equation, operands: list[Array], log: Log) -> list[Array]:
        bodies = jaxprs.bodies(eqn)
        if jaxprs.is_traced_when_bound(eqn):
            return jaxprs.apply(eqn, operands, [functools.partial(self._evaluate, bodies[0], log)])
        with jaxprs.context(eqn):
            rewritten = [self._fuse(eqn, body, log) or self._retrace(body, log) for body in bodies]
        return jaxprs.apply(eqn, operands, rewritten or None)

    def _fuse(self, eqn: Equation, program: Program, log: Log) -> Program | None:
        """The program as one call, if it is the body of a loop and gains by that."""
        loop = jaxprs.wiring(eqn)
        if not (isinstance(loop, jaxprs.Loop) and program is loop.body and is_native()):
            return None
        if self._plan(program).has_given:
            return None
        if program not in self._fused:
            inner: Log = []

            def evaluate(body: Program, *xs: Array) -> list[Array]:
                inner.append(Replacement(eqn.primitive.name, True, _FUSED))
                return self._without(Trait.FUSIBLE)._evaluate(body, inner, *xs)

            fused = fusion_of(program, len(eqn.invars[loop.consts]), evaluate)
            self._fused[program] = jaxprs.retrace(program, fused) if fused else None, inner
        new, found = self._fused[program]
        log += found
        return new

    def _retrace(self, program: Program, log: Log) -> Program:
        if not (plan := self._plan(program)).steps:
            log += plan.left
            return program
        if program not in self._retraced:
            found: Log = []
            try:
                traced = jaxprs.retrace(program, functools.partial(self._evaluate, program, found))
            except jaxprs.ClosesOverTracer:
                raise TypeError(
                    "with_rules: a replacement closes over a traced value, which cannot follow it "
                    "into jit or control flow. Make the value an argument of the function that is "
                    "replaced."
                ) from None
            self._retraced[program] = traced if any(r.replaced for r in found) else None, found
        new, found = self._retraced[program]
        log += found
        return program if new is None else new


def _without_bypassed(jaxpr: Jaxpr, eqns: Sequence[Equation]) -> list[Equation]:
    """The rewired equations, without those that only the original ones read."""
    was_read = {id(v) for eqn in jaxpr.eqns for v in eqn.invars}
    read, kept = {*map(id, jaxpr.outvars)}, []
    for eqn in reversed(eqns):
        results = {*map(id, eqn.outvars)}
        if eqn.effects or results & read or not results & was_read:
            kept.append(eqn)
            read.update(map(id, eqn.invars))
    return kept[::-1]


def _has_rules_to_enter(eqn: Equation, holds_steps: bool) -> bool:
    """A rule may solve where its function only iterates. Those of `relu` and its kin do not."""
    if not (jaxprs.has_own_rule(eqn) and (body := jaxprs.called(eqn))):
        return False
    library = jaxprs.library_of(jaxprs.opened(body)[0])
    return holds_steps if library == "jax" else library != "thunks"


def _sealed(eqn: Equation, reason: str = "it has a derivative rule of its own") -> Replacement:
    body = jaxprs.opened(jaxprs.programs(eqn)[0])[0]
    name = jaxprs.source(body).partition(" at ")[0] or eqn.primitive.name
    if jaxprs.has_own_rule(eqn):
        return Replacement(name, False, reason)
    return Replacement(name, False, f"with_rules does not look inside {eqn.primitive.name}")


def _replace(eqn: Equation, name: str, f: Function, operands: Sequence[Array]) -> list[Array]:
    results = jax.tree.leaves(f(*operands))
    wanted, got = [v.aval for v in eqn.outvars], [*map(jax.typeof, results)]
    if [(a.shape, a.dtype) for a in wanted] != [(a.shape, a.dtype) for a in got]:
        ours, theirs = (", ".join(f"{a.dtype}{list(a.shape)}" for a in xs) for xs in (got, wanted))
        raise TypeError(
            f"with_rules: the replacement for {name} returns ({ours}), but {name} returns "
            f"({theirs}). Return the same shapes and dtypes."
        )
    return [
        vary_as(with_spec(as_weak_as(y, a), *a.sharding.spec), a) for y, a in zip(results, wanted)
    ]
