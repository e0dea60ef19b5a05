"""Rules that return `(value, pullback)`.

The pullback is traced during the forward pass, with just the wanted thunks forced. What that
trace closes over are the residuals; the closure itself, and all else that it holds, is dropped.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from thunks._compat import Aval, Jaxpr, eval_jaxpr, trace, zeros
from thunks._flat import Arrays, scatter, select
from thunks._linear._derivative import Used, without_nones
from thunks._linear._record import Record
from thunks._rules._call import Call
from thunks._rules._cotangents import run_pullback
from thunks._rules._reverse import Forward, Outputs, Run, deferred, pair
from thunks._rules._zeros import eval_with_zeros
from thunks._slot import holds_tracers

# With symbolic zeros, a pullback with up to this many outputs is traced for each subset of them.
_MOST_OUTPUTS = 4


@dataclass(frozen=True)
class _Program:
    """A traced function whose results may be `None`."""

    jaxpr: Jaxpr
    present: list[bool]

    @staticmethod
    def trace(fn: Callable[[Arrays], Arrays], avals: Sequence[Aval]) -> tuple["_Program", Arrays]:
        dense, present = without_nones(fn)
        jaxpr, consts = trace(dense, avals)
        return _Program(jaxpr, present), consts

    def __call__(self, *args: Any) -> Arrays:
        if all(x is not None for x in args):
            return scatter(eval_jaxpr(self.jaxpr, (), *args), self.present)
        given = [x is not None for x in args]
        pruned, consts = self.restrict(given)
        return scatter(pruned(*consts, *select(args, given)), self.present)

    def restrict(self, given: Sequence[bool]) -> tuple["_Program", Arrays]:
        """What is left to compute when the inputs that are not given are zero."""
        avals = select([v.aval for v in self.jaxpr.invars], given)
        return _Program.trace(lambda xs: eval_with_zeros(self.jaxpr, scatter(xs, given)), avals)


@dataclass(frozen=True)
class PullbackRule:
    rule: Callable[..., Any]
    symbolic_zeros: bool

    def __call__(self, call: Call, operands: Arrays, wanted: Sequence[bool]) -> Forward:
        value, pullback = self._invoke(call, operands)
        outputs = Outputs.of(call, value)
        count = sum(outputs.inexact)
        everything = (True,) * count
        patterns = [everything]
        if self.symbolic_zeros and count <= _MOST_OUTPUTS:
            patterns = [p for p in itertools.product((True, False), repeat=count) if any(p)]

        def run(pullback: Callable[..., Any], dys: Arrays) -> tuple[Arrays, Record]:
            return run_pullback(call, wanted, pullback, self._cotangent(outputs, dys))

        kept: dict[int, tuple[int, Any]] = {}
        traced: dict[Used, tuple[_Program, list[int], Record]] = {}
        for used in patterns:
            try:
                program, consts, record = _trace(functools.partial(run, pullback), outputs, used)
            except Exception:
                continue  # the backward pass meets it again, on real values, if it comes this way
            places = [kept.setdefault(id(x), (len(kept), x))[0] for x in consts]
            traced[used] = program, places, record
        residuals = [x for _, x in kept.values()]
        first_spare = len(residuals)

        untraced = None
        if len(traced) < (2**count - 1 if self.symbolic_zeros else 1):
            untraced = deferred(None, outputs, *self._untraced(call, operands, pullback, run))
            residuals += untraced.residuals
            untraced = untraced._replace(residuals=())

        def pattern(used: Sequence[bool]) -> Used:
            return tuple(used) if self.symbolic_zeros else everything

        def pull(residuals: Arrays, dys: Arrays) -> Arrays:
            used = pattern([dy is not None for dy in dys])
            if untraced and used not in traced:
                return untraced.pull(residuals[first_spare:], dys)
            program, places, _ = traced[used]
            return program(*(residuals[i] for i in places), *select(dys, used))

        def recorded(used: Used) -> Record:
            if untraced and pattern(used) not in traced:
                return untraced.record(used)
            return traced[pattern(used)][2]

        def is_homogeneous(used: Used) -> bool:
            if pattern(used) not in traced:
                return False
            program, places, _ = traced[pattern(used)]
            at_zero, _ = program.restrict([True] * len(places) + [False] * sum(pattern(used)))
            return not program.jaxpr.effects and not any(at_zero.present)

        return Forward(value, outputs, residuals, pull, recorded, is_homogeneous)

    def _invoke(self, call: Call, operands: Arrays) -> Sequence[Any]:
        value, pullback = pair(call, call.invoke(self.rule, operands), "the rule", "pullback")
        if not callable(pullback):
            raise TypeError(
                f"{call.name}: the rule must return a function as its pullback, but returned a "
                f"{type(pullback).__name__}. End it with `return value, pullback`, or use defvjp "
                "for a rule that returns residuals."
            )
        return value, pullback

    def _untraced(
        self, call: Call, operands: Arrays, pullback: Callable[..., Any], run: Callable[..., Any]
    ) -> tuple[Arrays, Run]:
        """Keeps the closure, or, since tracers in it would die, the operands to make it anew."""
        if holds_tracers(pullback):
            return operands, lambda operands, dys: run(self._invoke(call, operands)[1], dys)
        return [], functools.partial(lambda pullback, _, dys: run(pullback, dys), pullback)

    def _cotangent(self, outputs: Outputs, dys: Arrays) -> Any:
        """The cotangent of the whole value. An integer output gets integer zeros, or `None`."""
        leaves = list(zip(scatter(dys, outputs.inexact), outputs.avals))
        return (
            _with_nones(outputs.tree, leaves)
            if self.symbolic_zeros
            else _with_zeros(outputs.tree, leaves)
        )


def _trace(
    run: Callable[[Arrays], tuple[Arrays, Record]], outputs: Outputs, used: Used
) -> tuple[_Program, Arrays, Record]:
    records: list[Record] = []

    def pull(dys: Arrays) -> Arrays:
        dxs, record = run(scatter(dys, used))
        records.append(record)
        return dxs

    return *_Program.trace(pull, select(outputs.cotangent_avals, used)), records[0]


def _with_zeros(tree: Any, leaves: Sequence[tuple[Any, Aval]]) -> Any:
    return tree.unflatten(zeros(aval) if dy is None else dy for dy, aval in leaves)


def _with_nones(tree: Any, leaves: Sequence[tuple[Any, Aval]]) -> Any:
    """A user's pytree class may reject `None` as a leaf, so it is zero as a whole or not at all."""
    node = tree.node_data()
    if node is None or not issubclass(node[0], tuple | list | dict):
        return None if all(dy is None for dy, _ in leaves) else _with_zeros(tree, leaves)
    rest = iter(leaves)
    children = [_with_nones(t, list(itertools.islice(rest, t.num_leaves))) for t in tree.children()]
    leaf = jax.tree.structure(0)
    registry = jax.tree_util.default_registry
    return tree.from_node_data_and_children(registry, node, [leaf] * len(children)).unflatten(
        children
    )
