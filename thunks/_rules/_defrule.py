"""Runs a rule that returns `(value, pullback)`.

The pullback is traced during the forward pass, with just the wanted thunks forced. The arrays that
this trace reads are the residuals. The closure itself is dropped, with all else that it holds.
"""

import functools
import itertools
import traceback
from collections.abc import Callable, Sequence

import jax

from thunks._base.flat import Arrays, Leaf, Mask, PyTree, TreeDef, present, scatter, select
from thunks._base.functions import Function
from thunks._base.slot import holds_tracers
from thunks._compat import Aval, cotangent_type, has_tangent, with_children, zeros
from thunks._compat.traces import sharing_dispatch_entries
from thunks._rules._call import BoundCall, ForwardPass, Outputs
from thunks._rules._cotangents import Pullback, run_pullback
from thunks._rules.linear._derivative import Map
from thunks._rules.linear._record import collect_notes, note
from thunks._rules.linear._traced import TracedMap

# With symbolic zeros, a pullback with up to this many outputs is traced for each subset of them.
_MOST_OUTPUTS = 4


def run_defrule(
    rule: Function,
    symbolic_zeros: bool,
    takes_wanted: bool,
    call: BoundCall,
    operands: Arrays,
    wanted: Mask,
) -> ForwardPass:
    invoke = functools.partial(_invoke, rule, takes_wanted, call, wanted)
    outputs, ys, pullback = invoke(operands)
    avals = [*map(cotangent_type, select(outputs.avals, outputs.inexact))]
    residuals: dict[int, Leaf] = {}  # by id, since the traces read many of the same arrays

    def run(pullback: Pullback, dys: Arrays) -> Arrays:
        leaves = [*zip(scatter(dys, outputs.inexact), outputs.avals)]
        dy = (_with_nones if symbolic_zeros else _with_zeros)(outputs.tree, leaves)
        return run_pullback(call, wanted, pullback, dy)

    def keeping(arrays: Arrays, pull: Map) -> Map:
        """Turns `pull`, which takes `arrays`, into a function of all the residuals."""
        residuals.update(zip(map(id, arrays), arrays))
        places = {key: i for i, key in enumerate(residuals)}
        own = [places[key] for key in map(id, arrays)]
        return lambda xs, dys: pull([xs[i] for i in own], dys)

    # Each key says which outputs are used.
    pulls: dict[tuple[bool, ...], Map] = {}
    choices = (True, False) if symbolic_zeros and len(avals) <= _MOST_OUTPUTS else (True,)
    for used in filter(any, itertools.product(choices, repeat=len(avals))):
        if traced := _trace(functools.partial(run, pullback), avals, used):
            pulls[used] = keeping(*traced)

    # What could not be traced keeps the closure, or, since tracers in it would die, the
    # operands to make it anew.
    if is_traced := len(pulls) >= (2 ** len(avals) - 1 if symbolic_zeros else 1):
        untraced = None
    elif holds_tracers(pullback):
        untraced = keeping(operands, lambda xs, dys: run(invoke(xs)[2], dys))
    else:
        untraced = functools.partial(lambda kept, _, dys: run(kept, dys), pullback)

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        used = tuple(present(dys)) if symbolic_zeros else (True,) * len(dys)
        chosen = pulls.get(used, untraced) if any(used) else None  # never nothing but None
        return chosen(residuals, dys) if chosen else [None] * sum(wanted)

    return ForwardPass(outputs, ys, [*residuals.values()], pull, is_traced)


def _invoke(
    rule: Function, takes_wanted: bool, call: BoundCall, wanted: Mask, operands: Arrays
) -> tuple[Outputs, Arrays, Pullback]:
    args = call.positional(operands)
    if takes_wanted:
        flags = (
            jax.tree.map(lambda _: False, x) if a.is_static else a.fill(wanted, lambda _: False)
            for a, x in zip(call.arguments, args)
        )
        args = [tuple(flags), *args]
    outputs, ys, pullback = call.unpack(call.invoke(rule, args, operands), "the rule", "pullback")
    if not callable(pullback):
        raise TypeError(
            f"{call.name}: the rule must return a function as its pullback, but returned a "
            f"{type(pullback).__name__}. End it with `return value, pullback`, or use defvjp "
            "for a rule that returns residuals."
        )
    return outputs, ys, pullback


def _trace(
    run: Callable[[Arrays], Arrays], avals: Sequence[Aval], used: Mask
) -> tuple[Arrays, Map] | None:
    """Returns the arrays that `run` reads and its replay, or `None` if it may need real values."""

    def of_used(dys: Arrays) -> Arrays:
        with sharing_dispatch_entries():
            return run(scatter(dys, used))

    try:
        with collect_notes() as notes:
            traced, consts = TracedMap.trace(of_used, select(avals, used))
    except (NameError, NotImplementedError) as error:
        # Its frames would keep the closure alive, so they become text.
        error.add_note("Traced at:\n" + "".join(traceback.format_tb(error.__traceback__)[-3:]))
        error.__cause__ = error.__context__ = None
        return [], functools.partial(_fail, error.with_traceback(None))
    except Exception:  # the backward pass meets it again, on real values, if it comes this way
        return None

    def replay(consts: Arrays, dys: Arrays) -> Arrays:
        note(notes[-1])
        return traced(consts, select(dys, used))

    return consts, replay


def _fail(error: Exception, *_: Arrays) -> Arrays:
    raise error.with_traceback(None)


def _with_zeros(tree: TreeDef, leaves: Sequence[tuple[Leaf, Aval]]) -> PyTree:
    """Fills in the missing cotangents. An integer output gets integer zeros."""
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
