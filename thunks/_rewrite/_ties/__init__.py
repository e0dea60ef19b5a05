"""Exact derivatives at tied eigenvalues and singular values, from the rest of the loss.

This pass runs on the rewritten program, in which each decomposition is one equation. It changes
their rules, and puts gates around the part of the program that follows them.

| File | Job |
|---|---|
| `_kinds` | `eigh` and `svd` as tables of numerators over gaps |
| `_limits` | Choosing, for each pair of values, between the quotient and its limit |
| `_sites` | Finding the decompositions, and running a program with others in their place |
| `_sweep` | The backward pass that gives the cotangents and their rates of change |
| `_alarm`, `_gates`, `_gradient` | First derivatives: when to look closer, where, and how |
| `_rereading` | Finding the losses that the sweep cannot be trusted with |
| `_suspects`, `_kinks` | NaN for a kink in the values: which losses may have one, and the test |
| `_values`, `_hessian` | Second derivatives of a loss of the values alone |
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence

import jax
from jax import Array, lax

from thunks import _jaxprs as jaxprs
from thunks._base.flat import Arrays, select
from thunks._compat import Aval, Jaxpr, Literal, eval_jaxpr, has_tangent, trace
from thunks._jaxprs import Atom, Equation, Program
from thunks._rewrite._ties import _alarm as _alarm  # for its rules
from thunks._rewrite._ties import _gates, _sites
from thunks._rewrite._ties._gates import Rest
from thunks._rewrite._ties._hessian import with_curvature
from thunks._rewrite._ties._kinks import Watch, checked
from thunks._rewrite._ties._rereading import needs_inputs
from thunks._rewrite._ties._sites import LEAVING, VALUES, VECTORS, holds_decomposition
from thunks._rewrite._ties._suspects import suspects
from thunks._rules.linear._record import Decomposition, is_collecting, note
from thunks.linalg._decomposed import decomposed_p

Labels = dict[Equation, str]  # what each decomposition's rule is to do at ties

_PRIMITIVES = lax.linalg.eigh_p, lax.linalg.svd_p, decomposed_p
_may_decompose = _sites.holding(lambda eqn: eqn.primitive in _PRIMITIVES)
_has_effects = _sites.holding(lambda e: bool(e.effects and e.outvars) and not jaxprs.programs(e))


def decomposes(jaxpr: Jaxpr) -> bool:
    return any(map(_may_decompose, jaxpr.eqns))


def exact_at_ties(f: Callable[[], list[Array]]) -> list[Array]:
    """`f()`, with derivatives that have the terms within ties."""
    jaxpr, operands = trace(f, [], prune=False)
    if not any(map(holds_decomposition, jaxpr.eqns)):
        return eval_jaxpr(jaxpr, (), *operands)  # type: ignore[no-any-return]
    return _cover(jaxpr, *operands)


_covered: weakref.WeakKeyDictionary[Program, Program] = weakref.WeakKeyDictionary()


def _cover(program: Program, *args: Array) -> list[Array]:
    jaxpr = jaxprs.opened(program)[0]
    if (call := _whole_call(jaxpr)) is not None:  # it stays one call, which is compiled once

        def step(eqn: Equation, xs: list[Array]) -> list[Array]:
            if eqn is not call:
                return jaxprs.apply(eqn, xs)
            (body,) = jaxprs.programs(eqn)
            if body not in _covered or is_collecting():
                with jaxprs.context(eqn):
                    _covered[body] = jaxprs.retrace(body, functools.partial(_cover, body))
            return jaxprs.apply(eqn, xs, [_covered[body]])

        return jaxprs.interpret(program, args, step)

    flat, operands = trace(lambda: jaxprs.interpret(program, args, _opening), [], prune=False)
    labels, reasons = _judge(flat)
    relabel = functools.partial(_relabel, labels)
    if covered := [eqn for eqn, label in labels.items() if label != LEAVING]:
        labelled, xs = trace(lambda: jaxprs.interpret(flat, operands, relabel), [], prune=False)
        rests: list[Rest] = []
        run = functools.partial(_run, labelled, rests)
        results = checked(labelled, xs, run) if suspects(labelled) else run(xs)[0]
        if is_collecting() and not rests[0].has_second_derivatives():
            reason = "the rest of the function has no second derivative in reverse mode"
            reasons |= dict.fromkeys(covered, (False, reason))
    else:
        results = jaxprs.interpret(flat, operands, relabel)
    if is_collecting():
        _report(flat.eqns, reasons, "")
    return [*results]


def _whole_call(jaxpr: Jaxpr) -> Equation | None:
    """A last `jit` that holds every decomposition and gives every result."""
    *others, last = jaxpr.eqns
    is_whole = last.primitive.name == "jit" and list(last.outvars) == list(jaxpr.outvars)
    if not is_whole or any(map(holds_decomposition, others)):
        return None
    is_split = others and (needs_inputs(jaxpr, _has_size) or suspects(jaxpr, _has_size))
    return None if is_split else last


def _has_size(eqn: Equation) -> bool:
    return all(isinstance(n, int) and n for v in eqn.outvars for n in v.aval.shape)


def _is_gate(eqn: Equation) -> bool:
    body = jaxprs.callee(eqn)
    return eqn.primitive is _gates.before_p or (
        body is not None and jaxprs.source(body) == _gates.NAME
    )


_holds_gate = _sites.holding(_is_gate)


def _opening(eqn: Equation, xs: list[Array]) -> list[Array]:
    """Opens the calls around decompositions, so that what comes before those stays outside."""
    if (holds_decomposition(eqn) or _holds_gate(eqn)) and (inlined := jaxprs.inlined(eqn)):
        with jaxprs.context(eqn):
            return jaxprs.interpret(inlined[0], xs[inlined[1] :], _opening)
    return _relabel({}, eqn, xs)


_relabelled: weakref.WeakKeyDictionary[Program, dict[tuple[str, ...], Program]]
_relabelled = weakref.WeakKeyDictionary()


def _relabel(labels: Labels, eqn: Equation, xs: list[Array]) -> list[Array]:
    """Gives the decompositions their rules, and removes the gates of an inner `with_rules`."""
    if eqn.primitive is decomposed_p:
        return jaxprs.apply(eqn.replace(params=eqn.params | {"ties": labels.get(eqn, "nan")}), xs)
    if eqn.primitive is _gates.before_p:
        return _gates.before_p.impl(*xs, **eqn.params)  # type: ignore[no-any-return]
    if _is_gate(eqn):
        return jaxprs.interpret(jaxprs.programs(eqn)[0], xs, functools.partial(_relabel, labels))

    def body(program: Program) -> Program:
        eqns = jaxprs.opened(program)[0].eqns
        key = tuple(labels.get(e, "nan") for e in _sites.decompositions(eqns))
        old = tuple(e.params["ties"] for e in _sites.decompositions(eqns))
        if key == old and not any(map(_holds_gate, eqns)):
            return program
        if key not in (known := _relabelled.setdefault(program, {})):
            step = functools.partial(_relabel, labels)
            known[key] = jaxprs.retrace(program, lambda *xs: jaxprs.interpret(program, xs, step))
        return known[key]

    with jaxprs.context(eqn):
        bodies = [*map(body, _sites.entered(eqn))]
    return jaxprs.apply(eqn, xs, bodies or None)


def _following(jaxpr: Jaxpr, sites: Collection[Equation], is_whole: bool) -> list[Equation]:
    """The equations between the gates. Only the whole program shows which ties are closed."""
    if is_whole:
        return [*jaxpr.eqns]
    eqns: list[Equation] = []
    made: set[Atom] = set()
    for eqn in jaxpr.eqns:
        reads = any(v in made for v in eqn.invars if not isinstance(v, Literal))
        if reads or (eqns and eqn.effects) or any(e in sites for e in _sites.decompositions([eqn])):
            eqns.append(eqn)
            made.update(eqn.outvars)
    return eqns


def _judge(jaxpr: Jaxpr) -> tuple[Labels, dict[Equation, tuple[bool, str]]]:
    """The rules to change, and for each decomposition whether it is covered and why."""
    found = dict.fromkeys(_sites.decompositions(jaxpr.eqns))
    reach = _sites.reach(jaxpr, found.__contains__)
    read = {source for group in (*reach.results, *reach.matrices.values()) for source in group}
    tested = suspects(jaxpr, _has_size)
    labels: Labels = {}
    leaving: Labels = {}
    reasons: dict[Equation, tuple[bool, str]] = {}
    for eqn in found:
        uses = {(source.part, source.is_bare) for source in read if source.origin is eqn}
        if not _has_size(eqn):
            reasons[eqn] = False, "its matrices have no known, positive size"
        elif (VECTORS, False) in uses:
            labels[eqn], reasons[eqn] = VECTORS, (True, "first derivatives are exact")
        elif (VECTORS, True) in uses:
            leaving[eqn], reasons[eqn] = LEAVING, (False, "its vectors leave the wrapped function")
        elif (VALUES, False) in uses or eqn in tested:
            labels[eqn], reasons[eqn] = VALUES, (True, "first and second derivatives are exact")
        elif uses:
            reasons[eqn] = False, "its values leave the wrapped function"
    avals: list[Aval] = [v.aval for eqn in jaxpr.eqns for v in eqn.outvars]
    if any(a.sharding.mesh.explicit_axes for a in avals if hasattr(a, "sharding")):
        return {}, reasons | dict.fromkeys(labels, (False, "the function has explicit sharding"))
    is_whole = bool(tested) or needs_inputs(jaxpr, labels.__contains__)
    if any(map(_has_effects, _following(jaxpr, labels, is_whole))):
        return {}, reasons | dict.fromkeys(labels, (False, "the rest of the function has effects"))
    return labels | leaving, reasons


def _report(
    eqns: Sequence[Equation], reasons: dict[Equation, tuple[bool, str]], inside: str
) -> None:
    for eqn in filter(holds_decomposition, eqns):
        if eqn.primitive is decomposed_p and (inside or eqn in reasons):
            verdict = (False, f"it is inside {inside}") if inside else reasons[eqn]
            note(Decomposition(eqn.params["kind"], *verdict))
        name = "a function with its own rule" if jaxprs.has_own_rule(eqn) else eqn.primitive.name
        for program in jaxprs.programs(eqn):
            _report(
                jaxprs.opened(program)[0].eqns,
                reasons,
                inside or ("" if _sites.entered(eqn) else name),
            )


def _run(
    jaxpr: Jaxpr, rests: list[Rest], operands: Arrays, watch: Watch | None = None
) -> tuple[Arrays, Arrays]:
    """Runs what comes before the sites, and then the rest between its gates. Also gives the flags
    from `watch`."""
    sites = _sites.sites(jaxpr)
    inside = _following(jaxpr, sites, needs_inputs(jaxpr))
    skipped = set(inside)
    values: dict[Atom, Array] = dict(zip(jaxpr.invars, operands))

    def run(eqns: Sequence[Equation], values: dict[Atom, Array], wanted: Sequence[Atom]) -> Arrays:
        def read(v: Atom) -> Array:
            return v.val if isinstance(v, Literal) else values[v]  # type: ignore[no-any-return]

        for eqn in eqns:
            values.update(zip(eqn.outvars, jaxprs.apply(eqn, [*map(read, eqn.invars)])))
        return [*map(read, wanted)]

    run([eqn for eqn in jaxpr.eqns if eqn not in skipped], values, [])
    made = {v for eqn in inside for v in eqn.outvars}
    atoms = (v for eqn in inside for v in eqn.invars if not isinstance(v, Literal))
    inputs = [v for v in dict.fromkeys(atoms) if v not in made]
    atoms = (v for v in jaxpr.outvars if not isinstance(v, Literal))
    outputs = [v for v in dict.fromkeys(atoms) if v in made]
    gated = [has_tangent(v.aval) for v in outputs]

    def following(*xs: Array) -> Arrays:
        return run(inside, dict(zip(inputs, xs)), outputs)

    whole, consts = trace(following, [v.aval for v in inputs], prune=False)
    xs = [*consts, *(values[v] for v in inputs)]
    part = whole.replace(
        outvars=select(whole.outvars, gated), debug_info=whole.debug_info.with_unknown_names()
    )
    origins = {s.origin for group in _sites.reach(part).matrices.values() for s in group}
    rest = Rest(part, [i in origins and has_tangent(jax.typeof(x)) for i, x in enumerate(xs)])
    rests.append(rest)

    def keep(eqn: Equation, xs: Arrays, _: None) -> tuple[Arrays, tuple[Arrays, Arrays]]:
        values, *vectors = jaxprs.apply(eqn, xs)
        values, flags = watch(order[eqn], values) if watch else (values, ())
        return [values, *vectors], (_sites.basis_of(eqn, xs), flags)

    order = {eqn: i for i, eqn in enumerate(_sites.sites(whole))}
    uses = {eqn.params["ties"] for eqn in sites}
    passed, blanks = _gates.before(rest, xs) if VECTORS in uses else (xs, [])
    if VALUES in uses or watch:
        results, tape = _sites.walk(whole, passed, keep, again=False)
    else:
        results, tape = eval_jaxpr(whole, (), *passed), []
    ys = select(results, gated)
    if VALUES in uses:
        ys = [*with_curvature(rest, passed, [basis for basis, _ in tape], ys)]
    if VECTORS in uses:
        ys = [*_gates.after(rest, xs, [*map(_gates.plus, ys, blanks)])]
    values.update(zip(outputs, results))
    values.update(zip(select(outputs, gated), ys))
    return run([], values, jaxpr.outvars), [flags for _, flags in tape]
