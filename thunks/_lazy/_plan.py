"""Decides which arrays are formed, and which results take a shortcut past the others."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

from thunks._lazy._analysis import has_product
from thunks._lazy._expressions import NotLazy
from thunks._lazy._graph import Scope, Step, Value, walk
from thunks._lazy._primitives import SHRINKING
from thunks._lazy._shortcut import Shortcut

MARGIN = 1.25  # the cost model is rough, and the program as written has the benefit of the doubt


class Plan(NamedTuple):
    shortcuts: Mapping[Value, Shortcut]
    spared: set[Value]  # never formed
    readers: Mapping[Value, Value | Step | None]  # for each formed value, what first needs it


def factors(shortcut: Shortcut) -> list[Value]:
    return cast(list[Value], shortcut.sources)


def plan(top: Scope) -> Plan:
    """Tries every shortcut, and gives up each group of them that does not pay for itself.

    Shortcuts are in one group if they pass the same array, which one loser would have formed.
    """
    steps = list(walk(top))
    known: dict[Value, Shortcut | None] = {}
    costs: dict[Value, float] = {}

    def shortcut(value: Value) -> Shortcut | None:
        if value not in known:
            known[value] = None
            if value.form and value.step and value.step.name in SHRINKING:
                read = {leaf.source for leaf in value.form.leaves}
                if any(v not in read and has_product(v.form) for v in value.sources):
                    with contextlib.suppress(NotLazy):
                        known[value] = Shortcut(value.form, value.aval)
        return known[value]

    while True:
        readers: dict[Value, Value | Step | None] = dict.fromkeys(top.outputs)
        for step in steps:
            if step.eqn.effects:
                inner = (v for body in step.bodies for v in body.outputs)
                readers |= dict.fromkeys((*step.operands, *step.results, *inner), step)
        pending, chosen = list(readers), {}
        while pending:
            if way := shortcut(value := pending.pop()):
                chosen[value] = way
            for source in factors(way) if way else value.sources:
                if source not in readers:
                    readers[source] = value
                    pending.append(source)

        spared, losers = set(), []
        for results, passed in _groups(chosen, readers):
            as_written = sum(
                v.step.cost() for v in (*results, *passed) if v.step and not v.step.bodies
            )
            spared.update(passed)
            losers += _losers({v: chosen[v] for v in results}, as_written / MARGIN, costs)
        if not losers:
            return Plan(chosen, spared, readers)
        known.update(dict.fromkeys(losers))


def _losers(
    group: Mapping[Value, Shortcut], budget: float, costs: dict[Value, float]
) -> list[Value]:
    """All of them if they cost too much, or else one that turns out to be impossible, or none."""
    for value, way in group.items():
        repeats = value.step.scope.repeats if value.step else 1
        if value not in costs:
            try:
                for cost in itertools.accumulate(way.costs()):
                    if cost * repeats >= budget:
                        return list(group)
            except NotLazy:
                return [value]
            costs[value] = cost * repeats
        if (budget := budget - costs[value]) <= 0:
            return list(group)
    return []


def _groups(
    results: Iterable[Value], formed: Mapping[Value, object]
) -> Iterable[tuple[list[Value], list[Value]]]:
    """The connected groups of results, each with the values that only it would need."""
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    pending = list(results := dict.fromkeys(results))
    seen = set(pending)
    while pending:
        for source in (value := pending.pop()).sources:
            if source not in formed and source.step:
                neighbours[value].append(source)
                neighbours[source].append(value)
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
    for first in results:
        if first in seen:
            seen.remove(first)
            group = [first]
            for value in group:
                group += (new := [v for v in dict.fromkeys(neighbours[value]) if v in seen])
                seen.difference_update(new)
            yield [v for v in group if v in results], [v for v in group if v not in results]
