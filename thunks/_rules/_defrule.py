"""Rules that return `(value, pullback)`.

The pullback is traced during the forward pass, with just the wanted thunks forced. What that
trace closes over are the residuals; the closure itself, and all else that it holds, is dropped.
"""

import functools
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from thunks._base.flat import Arrays, Mask, present, scatter, select
from thunks._base.slot import holds_tracers
from thunks._compat import Aval, cotangent_type, has_tangent, with_children, zeros
from thunks._compat.traces import sharing_dispatch_entries
from thunks._rules._call import BoundCall, ForwardPass, Outputs, pair
from thunks._rules._cotangents import Pullback, run_pullback
from thunks._rules.linear._derivative import Map
from thunks._rules.linear._record import collect_notes, note
from thunks._rules.linear._traced import TracedMap

# With symbolic zeros, a pullback with up to this many outputs is traced for each subset of them.
_MOST_OUTPUTS = 4

Run = Callable[[Arrays], Arrays]  # a pullback between flat lists


class PullbackRule(NamedTuple):
    rule: Callable[..., Any]
    symbolic_zeros: bool
    takes_wanted: bool

    def __call__(self, call: BoundCall, operands: Arrays, wanted: Mask) -> ForwardPass:
        value, pullback = self._invoke(call, operands, wanted)
        outputs, ys = Outputs.of(call, value)
        avals = outputs.cotangent_avals

        def run(pullback: Pullback, dys: Arrays) -> Arrays:
            leaves = [*zip(scatter(dys, outputs.inexact), outputs.avals)]
            dy = (_with_nones if self.symbolic_zeros else _with_zeros)(outputs.tree, leaves)
            return run_pullback(call, wanted, pullback, dy)

        # Each pattern of used outputs has its own trace. They share one list of residuals.
        everything = (True,) * len(avals)
        patterns = [everything]
        if self.symbolic_zeros and len(avals) <= _MOST_OUTPUTS:
            patterns = [p for p in itertools.product((True, False), repeat=len(avals)) if any(p)]
        kept: dict[int, tuple[int, Any]] = {}
        pulls: dict[tuple[bool, ...], tuple[list[int], Map]] = {}

        def places(arrays: Arrays) -> list[int]:
            return [kept.setdefault(id(x), (len(kept), x))[0] for x in arrays]

        for used in patterns:
            if traced := _trace(functools.partial(run, pullback), avals, used):
                pulls[used] = places(traced[0]), traced[1]

        # What could not be traced keeps the closure, or, since tracers in it would die, the
        # operands to make it anew.
        is_traced = len(pulls) >= (2 ** len(avals) - 1 if self.symbolic_zeros else 1)
        untraced: Any = None
        if not is_traced and holds_tracers(pullback):
            untraced = places(operands), lambda xs, dys: run(self._invoke(call, xs, wanted)[1], dys)
        elif not is_traced:
            untraced = [], functools.partial(lambda kept, _, dys: run(kept, dys), pullback)

        def pull(residuals: Arrays, dys: Arrays) -> Arrays:
            used = tuple(present(dys)) if self.symbolic_zeros else everything
            positions, pull_used = pulls.get(used, untraced)
            return pull_used([residuals[i] for i in positions], dys)

        residuals = [x for _, x in kept.values()]
        return ForwardPass(outputs, ys, residuals, self._guard(pull, wanted), is_traced)

    def _invoke(self, call: BoundCall, operands: Arrays, wanted: Mask) -> tuple[Any, Pullback]:
        args = call.positional(operands)
        if self.takes_wanted:
            flags = (
                jax.tree.map(lambda _: False, x) if a.is_static else a.fill(wanted, lambda _: False)
                for a, x in zip(call.arguments, args)
            )
            args = [tuple(flags), *args]
        value, pullback = pair(call, call.invoke(self.rule, args, operands), "the rule", "pullback")
        if not callable(pullback):
            raise TypeError(
                f"{call.name}: the rule must return a function as its pullback, but returned a "
                f"{type(pullback).__name__}. End it with `return value, pullback`, or use defvjp "
                "for a rule that returns residuals."
            )
        return value, pullback

    def _guard(self, pull: Map, wanted: Mask) -> Map:
        """A pullback that takes symbolic zeros is never called with nothing else."""
        if not self.symbolic_zeros:
            return pull
        return lambda xs, dys: pull(xs, dys) if any(present(dys)) else [None] * sum(wanted)


def _trace(run: Run, avals: Sequence[Aval], used: Mask) -> tuple[Arrays, Map] | None:
    """The arrays that `run` reads, and its replay. `None` if it may need concrete values."""

    def of_used(dys: Arrays) -> Arrays:
        with sharing_dispatch_entries():
            return run(scatter(dys, used))

    try:
        with collect_notes() as notes:
            traced, consts = TracedMap.trace(of_used, select(avals, used))
    except (NameError, NotImplementedError) as error:
        return [], functools.partial(_fail, _without_frames(error))
    except Exception:  # the backward pass meets it again, on real values, if it comes this way
        return None

    def replay(consts: Arrays, dys: Arrays) -> Arrays:
        note(notes[-1])
        return traced(consts, select(dys, used))

    return consts, replay


def _fail(error: Exception, *_: Arrays) -> Arrays:
    raise error.with_traceback(None)


def _without_frames(error: Exception) -> Exception:
    """The frames would keep the closure alive, so they become text."""
    error.add_note("Traced at:\n" + "".join(traceback.format_tb(error.__traceback__)[-3:]))
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _with_zeros(tree: Any, leaves: Sequence[tuple[Any, Aval]]) -> Any:
    """An integer output gets integer zeros."""
    return tree.unflatten(
        zeros(cotangent_type(a) if has_tangent(a) else a) if dy is None else dy for dy, a in leaves
    )


def _with_nones(tree: Any, leaves: Sequence[tuple[Any, Aval]]) -> Any:
    """A user's pytree class may reject `None` as a leaf, so it is zero as a whole or not at all."""
    node = tree.node_data()
    if node is None or not issubclass(node[0], tuple | list | dict):
        return None if all(dy is None for dy, _ in leaves) else _with_zeros(tree, leaves)
    rest = iter(leaves)
    children = [_with_nones(t, list(itertools.islice(rest, t.num_leaves))) for t in tree.children()]
    return with_children(tree, children)
