"""Attaches a function's rules to one call of it.

A reverse rule's forward pass runs when the call is differentiated. The output tangents then come
from one linear primitive. Transposing it runs the pullback, and evaluating it gives forward mode.
"""

import functools
from collections.abc import Callable

import jax

from thunks._base.flat import Arrays, Flat, Mask, PyTree, present, scatter, select
from thunks._compat import Tracer, is_ref, zeros
from thunks._compat.rules import tangents_under_vjp, with_jvp, with_linearization
from thunks._compat.traces import Fate, fate_of, named_batch_axes
from thunks._rules._call import BoundCall, ForwardPass
from thunks._rules._capture import capture, closure_error, refuse_differentiated_closure, stage
from thunks._rules._loops import with_whole_loops
from thunks._rules._shard_map import summed_over_devices
from thunks._rules.linear._derivative import Derivative, Origin, push_from
from thunks._rules.linear._primitive import derivative_p


def apply(call: BoundCall, operands: Arrays) -> PyTree:
    """Returns the function's value, with the rules attached."""
    try:
        ys = _attach(call, operands)
    except jax.errors.UnexpectedTracerError:
        refuse_differentiated_closure(call)
        raise
    assert call.outputs is not None
    return call.outputs.tree.unflatten(ys)


def _attach(call: BoundCall, operands: Arrays) -> Arrays:
    moving = select(call.avals, tangents_under_vjp(operands))
    if call.reverse and moving and not any(map(is_ref, moving)):
        capture(call)
        linearize = functools.partial(_linearize, call, is_direct=True)
        return with_linearization(linearize, [*operands, *call.closure])

    evaluate: Flat = call.evaluate
    if (fate := fate_of(operands)) is Fate.STAGED:
        evaluate = stage(call)
    elif fate is Fate.DIFFERENTIATED:
        capture(call)
    return with_jvp(call.name, evaluate, functools.partial(_jvp, call), [*operands, *call.closure])


def _jvp(
    call: BoundCall, operands: Arrays, tangents: Arrays, is_staged: bool
) -> tuple[Arrays, Arrays]:
    wanted = _wanted(call, present(tangents))
    if not (dxs := select(tangents, wanted)):  # only what a rule closes over is moving
        ys = with_jvp(call.name, call.evaluate, functools.partial(_jvp, call), operands)
        return ys, [None] * len(ys)
    # Tangents that are plain arrays cannot be on their way to a backward pass.
    if call.forward and not (call.reverse and any(isinstance(dx, Tracer) for dx in dxs)):
        return call.forward(call, operands, scatter(dxs, wanted))
    ys, linear = _linearize(call, operands, wanted, is_direct=False, is_staged=is_staged)
    return ys, linear(dxs)


def _linearize(
    call: BoundCall, operands: Arrays, moving: Mask, is_direct: bool, is_staged: bool = False
) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
    """Returns the value, and the map from the wanted operands' tangents to the value's."""
    assert call.reverse is not None
    wanted = _wanted(call, moving)
    result = with_whole_loops(call.jaxpr, functools.partial(call.reverse, call, operands, wanted))
    result = summed_over_devices(call, wanted, result)

    # Directly under `jax.vjp` the derivative will only be transposed, never run or batched.
    inexact, has_jvp = result.outputs.inexact, bool(call.forward) and not is_direct
    derivative = _derivative(call, wanted, result, has_jvp, is_staged)
    residuals = [*result.residuals, *(operands if has_jvp else ())]
    unread = [] if is_direct else [*select(result.ys, inexact), *operands]

    def linear(dxs: Arrays) -> Arrays:
        if not any(inexact):
            return [None] * len(inexact)
        return scatter(derivative_p.bind(*residuals, *dxs, *unread, pullback=derivative), inexact)

    return result.ys, linear


def _wanted(call: BoundCall, moving: Mask) -> list[bool]:
    """Says which operands get a cotangent. Of the rest, only what a rule closes over may move."""
    wanted = [moves and not static for moves, static in zip(moving, call.is_static)]
    if wanted == moving:
        return wanted
    for tracer in select(call.closure[: call.read], moving[-len(call.closure) :]):
        raise closure_error(call, tracer)
    for a in call.arguments:
        if a.is_static and any(moving[a.span]):
            raise TypeError(
                f"{call.name}: `{a.name}` is being differentiated, but is keyword-only or in "
                "nondiff_argnums, so it has no cotangent. Make it a differentiable positional "
                "argument, or pass it through jax.lax.stop_gradient."
            )
    return wanted


def _derivative(
    call: BoundCall, wanted: Mask, result: ForwardPass, has_jvp: bool, is_staged: bool
) -> Derivative:
    """If there is a forward rule, the call's operands follow the pullback's own residuals."""
    # The functions below outlive this trace, so they must not hold `result` and its tracers.
    count, pull_own, inexact = len(result.residuals), result.pull, result.outputs.inexact
    positions = select(range(len(wanted)), wanted)
    out_avals = [a.to_tangent_aval() for a in select(result.outputs.avals, inexact)]

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        try:
            return pull_own(residuals[:count], dys)
        except NotImplementedError:
            if any(present(dys)):
                raise
        # A pullback runs on zeros too, as in JAX. But then what it lacks is not missed.
        return [None] * len(positions)

    def push(residuals: Arrays, dxs: Arrays) -> Arrays:
        if not (has_jvp and call.forward):
            labels = select(call.labels, wanted)
            return push_from(pull_own, call.name, out_avals, labels, residuals, dxs)
        _, dys = call.forward(call, residuals[count:], scatter(dxs, wanted))
        return [zeros(a) if dy is None else dy for dy, a in zip(select(dys, inexact), out_avals)]

    is_collective = functools.partial(call.is_collective, named_batch_axes())
    return Derivative(
        call.name,
        [*map(jax.typeof, result.residuals), *(call.avals if has_jvp else ())],
        [a.to_tangent_aval() for a in select(call.avals, wanted)],
        out_avals,
        pull,
        push,
        has_jvp,
        Origin(positions, is_staged, result.is_traced, is_collective),
    )
