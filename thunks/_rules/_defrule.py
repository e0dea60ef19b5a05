"""Rules that return `(value, pullback)`.

The pullback is traced during the forward pass, with just the wanted thunks forced. What that
trace closes over are the residuals; the closure itself, and all else that it holds, is dropped.
"""

import functools
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from thunks._base.flat import Arrays, Leaf, Mask, PyTree, TreeDef, present, scatter, select
from thunks._base.functions import Function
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

Pattern = tuple[bool, ...]  # which outputs are used


class PullbackRule(NamedTuple):
    rule: Function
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

        residuals: dict[int, Leaf] = {}  # by id, since the traces read many of the same arrays

        def keeping(arrays: Arrays, pull: Map) -> Map:
            """`pull`, which takes `arrays`, as a function of all the residuals."""
            residuals.update(zip(map(id, arrays), arrays))
            places = {key: i for i, key in enumerate(residuals)}
            own = [places[key] for key in map(id, arrays)]
            return lambda xs, dys: pull([xs[i] for i in own], dys)

        pulls: dict[Pattern, Map] = {}
        for used in self._patterns(len(avals)):
            if traced := _trace(functools.partial(run, pullback), avals, used):
                pulls[used] = keeping(*traced)

        # What could not be traced keeps the closure, or, since tracers in it would die, the
        # operands to make it anew.
        is_traced = len(pulls) >= (2 ** len(avals) - 1 if self.symbolic_zeros else 1)
        if is_traced:
            untraced = None
        elif holds_tracers(pullback):
            untraced = keeping(
                operands, lambda xs, dys: run(self._invoke(call, xs, wanted)[1], dys)
            )
        else:
            untraced = functools.partial(lambda kept, _, dys: run(kept, dys), pullback)

        def pull(residuals: Arrays, dys: Arrays) -> Arrays:
            used = tuple(present(dys)) if self.symbolic_zeros else (True,) * len(dys)
            if self.symbolic_zeros and not any(used):  # it is never called with nothing but None
                return [None] * sum(wanted)
            chosen = pulls.get(used, untraced)
            assert chosen is not None
            return chosen(residuals, dys)

        return ForwardPass(outputs, ys, [*residuals.values()], pull, is_traced)

    def _patterns(self, count: int) -> list[Pattern]:
        """Those that get a trace each."""
        if self.symbolic_zeros and count <= _MOST_OUTPUTS:
            return [used for used in itertools.product((True, False), repeat=count) if any(used)]
        return [(True,) * count]

    def _invoke(self, call: BoundCall, operands: Arrays, wanted: Mask) -> tuple[PyTree, Pullback]:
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


def _trace(
    run: Callable[[Arrays], Arrays], avals: Sequence[Aval], used: Mask
) -> tuple[Arrays, Map] | None:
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


def _with_zeros(tree: TreeDef, leaves: Sequence[tuple[Leaf, Aval]]) -> PyTree:
    """An integer output gets integer zeros."""
    return tree.unflatten(
        zeros(cotangent_type(a) if has_tangent(a) else a) if dy is None else dy for dy, a in leaves
    )


def _with_nones(tree: TreeDef, leaves: Sequence[tuple[Leaf, Aval]]) -> PyTree:
    """A user's pytree class may reject `None` as a leaf, so it is zero as a whole or not at all."""
    node = tree.node_data()
    if node is None or not issubclass(node[0], tuple | list | dict):
        return None if all(dy is None for dy, _ in leaves) else _with_zeros(tree, leaves)
    rest = iter(leaves)
    children = [_with_nones(t, list(itertools.islice(rest, t.num_leaves))) for t in tree.children()]
    return with_children(tree, children)
