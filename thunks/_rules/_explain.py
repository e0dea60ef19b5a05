"""Reports what each rule in a gradient costs."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from thunks import _jaxprs as jaxprs
from thunks._base.flat import Mask, Template, scatter, select
from thunks._base.functions import name_of
from thunks._compat import Aval, Literal, cotangent_type, trace
from thunks._compat.jitted import afresh
from thunks._rules.linear import Derivative, derivative_p
from thunks._rules.linear._record import (
    OP_NAMES,
    Decomposition,
    LargeArray,
    Record,
    Replacement,
    ThunkUse,
    collect_notes,
)


@dataclass(frozen=True)
class Residual:
    """An array that is kept for the backward pass."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int


@dataclass(frozen=True)
class RuleReport:
    """What one call of a rule does in the gradient.

    Attributes:
        name: The function's name, or that of the shipped op that called it.
        cotangents: What became of the cotangent of each leaf of each argument. A wanted one is
            "forced" if it was a thunk, "eager" if it was an array, or "zero". One that was not
            wanted is "skipped", or "wasted" if the pullback computed it anyway.
        thunks: Each thunk that was forced, with its `site`, whether it is `cached`, and its
            `runs` and `reuses`.
        residuals: The arrays that the pullback reads, for one call.
        repeats: How often enclosing `scan` loops repeat the call.
        recomputed: Whether a `jax.checkpoint` around the call may recompute the residuals.
    """

    name: str
    cotangents: dict[str, str]
    thunks: tuple[ThunkUse, ...]
    residuals: tuple[Residual, ...]
    repeats: int
    recomputed: bool

    @property
    def residual_bytes(self) -> int:
        return sum(r.nbytes for r in self.residuals)

    @property
    def advice(self) -> tuple[str, ...]:
        repeated = [
            f"{self.name}: the Thunk at {t.site} was forced {t.runs} times: cache this"
            for t in self.thunks
            if t.runs > 1 and not t.cached
        ]
        wasted = [
            f"{self.name}: the cotangent of {label} was computed but not wanted: make this a thunk"
            for label, status in self.cotangents.items()
            if status == "wasted"
        ]
        return (*repeated, *wasted)

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        for label, status in self.cotangents.items():
            yield "cotangent", label, status
        for t in self.thunks:
            if t.cached:
                yield "CachedThunk", t.site, f"ran {t.runs}, reused {t.reuses}"
        for r in self.residuals:
            note = ", under checkpoint" if self.recomputed else ""
            yield "residual", f"{r.dtype}{list(r.shape)}", f"{r.nbytes:,} bytes{note}"


@dataclass(frozen=True)
class Report:
    """What a gradient runs.

    Attributes:
        rules: Each call of a rule, in the order of the forward pass.
        replacements: Each operation that `with_rules` considered. It has a `name`, says whether it
            was `replaced`, and gives the `reason`. The list includes linear algebra that has no
            replacement, and calls that `with_rules` does not look inside.
        arrays: Each large product that `lazy` considered, with its `shape`, `dtype` and `nbytes`.
            `made_by` is the operation that defines it. `forced_by` is the operation that needs all
            its entries, or None if it is never formed.
        decompositions: Each `eigh` and `svd` under `with_rules`, with its `name`. If `covered` is
            true, its derivative is exact at ties. The `reason` says why or why not.
    """

    rules: tuple[RuleReport, ...]
    replacements: tuple[Replacement, ...] = ()
    arrays: tuple[LargeArray, ...] = ()
    decompositions: tuple[Decomposition, ...] = ()

    @property
    def saved_bytes(self) -> int:
        """The total size in bytes of the arrays that `lazy` never forms."""
        return sum(x.nbytes for x in self.arrays if x.forced_by is None)

    @property
    def advice(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(line for rule in self.rules for line in rule.advice))

    def __str__(self) -> str:
        rows = [("rule", "item", "which", "outcome")]
        for rule in self.rules:
            title = rule.name + (f" (x{rule.repeats})" if rule.repeats != 1 else "")
            rows += [("" if i else title, *row) for i, row in enumerate(rule._rows())]
        if self.rules:
            parts = [_table(rows)]
        elif any(x.replaced for x in self.replacements):
            parts = ["The replacements only give values here: other rules give the gradient."]
        else:
            parts = [] if self.saved_bytes else ["No thunks rule takes part in this gradient."]
        if self.arrays:
            arrays = [
                (f"{x.dtype}{list(x.shape)}", f"{x.nbytes:,}", x.made_by, _fate(x))
                for x in sorted(self.arrays, key=lambda x: (x.forced_by is not None, -x.nbytes))
            ]
            parts.append(_table([("array", "bytes", "made by", "outcome"), *arrays]))
            parts.append(f"{self.saved_bytes:,} bytes are never formed.")
        if changes := [
            (x.name, "replaced" if x.replaced else "left alone", x.reason)
            for x in dict.fromkeys(self.replacements)
        ]:
            parts.append(_table([("operation", "outcome", "why"), *changes]))
        if ties := [
            (x.name, "covered" if x.covered else "not covered", x.reason)
            for x in self.decompositions
        ]:
            parts.append(_table([("decomposition", "at ties", "why"), *ties]))
        return "\n\n".join(filter(None, [*parts, "\n".join(self.advice)]))


def _fate(array: LargeArray) -> str:
    return "never formed" if array.forced_by is None else f"formed for {array.forced_by}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(
    f: Callable[..., Any], *args: Any, argnums: int | Sequence[int] = 0, **kwargs: Any
) -> Report:
    """Reports what each rule does in the gradient of `f(*args, **kwargs)`, without running it.

    Print the report to see a table, or read its attributes. Nothing is computed, so you may pass a
    `jax.ShapeDtypeStruct` in place of any array.

    If `f` comes from `lazy`, `thunks.grad` or `thunks.value_and_grad`, it is not differentiated
    again, because its derivatives are inside it. Its rules are then listed without residuals.

    Args:
        f: A function that `jit` could trace.
        *args: Its arguments.
        argnums: The positions of the arguments to differentiate.
        **kwargs: Its keyword arguments.

    >>> a = jnp.ones((4, 4))
    >>> report = thunks.explain(lambda a, b: thunks.blas.gemm(2.0, a, b).sum(), a, a)
    >>> report.rules[0].cotangents
    {'alpha': 'skipped', 'a': 'forced', 'b': 'skipped'}
    """
    is_whole = hasattr(inspect.unwrap(f, stop=lambda g: hasattr(g, "is_lazy")), "is_lazy")
    positions = [] if is_whole else [argnums] if isinstance(argnums, int) else list(argnums)
    if any(not -len(args) <= i < len(args) for i in positions):
        raise ValueError(
            f"explain: argnums is {argnums}, but {name_of(f)} was given {len(args)} positional "
            "arguments. Positions count from 0."
        )
    positions = [i % len(args) for i in positions]

    def is_array(x: object) -> bool:
        return hasattr(x, "shape") and hasattr(x, "dtype")

    args = tuple(
        jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float | complex) else x, arg)
        if i in positions
        else arg
        for i, arg in enumerate(args)
    )
    template, arrays = Template.split((args, kwargs), is_array)

    def linearized(*arrays: jax.Array) -> list[jax.Array]:
        args, kwargs = template.fill(iter(arrays))
        if is_whole:
            f(*args, **kwargs)
            return []
        moving, xs = Template.split(
            {i: args[i] for i in positions},
            lambda x: is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact),
        )
        if not xs:
            raise TypeError(
                f"explain: argument {argnums} of {name_of(f)} holds no floating-point value to "
                "differentiate. Pass floats, or choose other argnums."
            )

        def of_moving(*xs: jax.Array) -> object:
            moved = moving.fill(iter(xs))
            return f(*(moved.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        return jax.tree.leaves(jax.linearize(of_moving, *xs)[1](*xs))

    with collect_notes() as notes, afresh():  # `with_rules` reports only while it is traced
        jaxpr, _ = trace(linearized, [jax.api_util.shaped_abstractify(x) for x in arrays])
    replacements = tuple(x for x in notes if isinstance(x, Replacement))
    ties = tuple(x for x in notes if isinstance(x, Decomposition))
    large = [x for x in notes if isinstance(x, LargeArray)]
    # `thunks.grad` sees the forward pass twice.
    large = [x for x in large if not x.forced_by] + [
        *dict.fromkeys(x for x in large if x.forced_by)
    ]
    if is_whole:
        records = (x for x in reversed(notes) if isinstance(x, Record))
        rules = (RuleReport(x.name, dict(x.cotangents), x.thunks, (), 1, False) for x in records)
        return Report(tuple(rules), replacements, tuple(large), ties)
    return Report(tuple(_rules_in(jaxpr, 1, False, None)), replacements, tuple(large), ties)


def _rehearse(derivative: Derivative, used: Mask) -> Record:
    """Traces the pullback for these used outputs. A memoized function leaves no record."""
    split, avals = derivative.residual_count, [cotangent_type(a) for a in derivative.out_avals]

    def pull(*xs: jax.Array) -> list[jax.Array]:
        derivative.pull(xs[:split], scatter(xs[split:], used))
        return []

    with collect_notes() as notes:
        if derivative.origin:
            trace(pull, [*derivative.residual_avals, *select(avals, used)])
    records = (x for x in reversed(notes) if isinstance(x, Record))
    return next(records, Record(derivative.name, {}, ()))


def _rules_in(
    program: jaxprs.Program, repeats: int, recomputed: bool, op: str | None
) -> Iterator[RuleReport]:
    """Yields a report for each rule in the program, in order.

    `op` is the outermost shipped op around the program. It stands in for the name of a rule's
    function, but not for a label such as `ties="nan"`.
    """
    jaxpr = jaxprs.opened(program)[0]
    op = op or OP_NAMES.get(jaxprs.source(jaxpr))
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    read = {atom for atom in atoms if not isinstance(atom, Literal)}
    for eqn in jaxpr.eqns:
        if eqn.primitive is derivative_p:
            pullback = eqn.params["pullback"]
            record = _rehearse(pullback, [v in read for v in eqn.outvars])
            kept: dict[int, Aval] = {
                id(atom): atom.aval for atom in eqn.invars[: pullback.residual_count]
            }
            residuals = tuple(
                Residual(a.shape, str(a.dtype), math.prod(a.shape) * a.dtype.itemsize)
                for a in kept.values()
            )
            yield RuleReport(
                op if op and pullback.name.isidentifier() else pullback.name,
                dict(record.cotangents),
                record.thunks,
                residuals,
                repeats,
                recomputed,
            )
        for body in jaxprs.programs(eqn):
            times, is_redone = repeats * jaxprs.repeats(eqn), jaxprs.is_checkpoint(eqn)
            yield from _rules_in(body, times, recomputed or is_redone, op)
