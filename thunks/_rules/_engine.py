"""Attaching rules to a call.

A reverse rule's forward pass runs as the call is differentiated. The output tangents then come from
one linear primitive, whose transpose is the pullback and whose value is forward mode.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax

from thunks._base.flat import Arrays, Flat, Mask, PyTree, present, scatter, select
from thunks._compat import Tracer, communicates, is_ref, valid_jaxtype, zeros
from thunks._compat.rules import tangents_under_vjp, with_jvp, with_linearization
from thunks._compat.traces import BatchAxis, Fate, fate_of, is_named, named_batch_axes
from thunks._rules._call import BoundCall, ForwardPass, ForwardRule, Outputs
from thunks._rules._capture import capture, closure_error, differentiated_in_closure, stage
from thunks._rules._loops import has_loop_to_guard, with_whole_loops
from thunks._rules._shard_map import summed_over_devices
from thunks._rules.linear import Derivative, derivative_p
from thunks._rules.linear._derivative import Origin, push_from


def apply(call: BoundCall, operands: Arrays) -> PyTree:
    """The function's value, with the rules attached."""
    try:
        return _Attachment(call).run(operands)
    except jax.errors.UnexpectedTracerError as error:
        if (tracer := differentiated_in_closure(call)) is not None:
            raise closure_error(call, tracer) from error
        raise


@dataclasses.dataclass
class _Attachment:
    """One call, which JAX may evaluate, stage and differentiate in any order and more than once."""

    call: BoundCall
    outputs: Outputs | None = None  # as the function or a rule first gave them
    guards_loops: bool = False

    def run(self, operands: Arrays) -> PyTree:
        evaluate: Flat = self._evaluate
        is_direct = _is_directly_under_vjp(self.call, operands)
        fate = Fate.DIFFERENTIATED if is_direct else fate_of(operands)
        if fate is Fate.DIFFERENTIATED:
            self.call = capture(self.call)
        elif fate is Fate.STAGED:
            self.call, evaluate, jaxpr = stage(self.call, evaluate)
            self.guards_loops = has_loop_to_guard(jaxpr)

        operands = [*operands, *self.call.closure]
        if is_direct:
            ys = with_linearization(functools.partial(self._linearize, is_direct=True), operands)
        else:
            ys = with_jvp(self.call.name, evaluate, self._jvp, operands)
        assert self.outputs is not None
        return self.outputs.tree.unflatten(ys)

    def _evaluate(self, *operands: jax.Array) -> Arrays:
        ys, tree = jax.tree.flatten(self.call.value(operands))
        self._expect(Outputs(tree, [jax.typeof(y) if valid_jaxtype(y) else y for y in ys], []))
        return ys

    def _jvp(self, operands: Arrays, tangents: Arrays, is_staged: bool) -> tuple[Arrays, Arrays]:
        call = self.call
        wanted = _wanted(call, present(tangents))
        dxs = select(tangents, wanted)
        if not dxs:  # only what a rule closes over is moving
            ys = with_jvp(call.name, self._evaluate, self._jvp, operands)
            return ys, [None] * len(ys)
        # Tangents that are plain arrays cannot be on their way to a backward pass.
        if call.forward and not (call.reverse and any(isinstance(dx, Tracer) for dx in dxs)):
            outputs, ys, dys = call.forward(call, operands, scatter(dxs, wanted))
            self._expect(outputs)
            return ys, scatter(dys, outputs.inexact)
        ys, linear = self._linearize(operands, wanted, is_staged=is_staged)
        return ys, linear(dxs)

    def _linearize(
        self, operands: Arrays, moving: Mask, is_direct: bool = False, is_staged: bool = False
    ) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
        """The value, and the map from the wanted operands' tangents to its own."""
        call, wanted = self.call, _wanted(self.call, moving)
        assert call.reverse is not None
        run = functools.partial(call.reverse, call, wanted=wanted)
        result = with_whole_loops(run, operands) if self.guards_loops else run(operands)
        result = summed_over_devices(call, wanted, result)
        self._expect(result.outputs)

        # Directly under `jax.vjp` the derivative will only be transposed, never run or batched.
        inexact, forward = result.outputs.inexact, None if is_direct else call.forward
        derivative = _derivative(call, wanted, result, forward, is_staged)
        residuals = [*result.residuals, *(operands if forward else ())]
        unread = [] if is_direct else [*select(result.ys, inexact), *operands]

        def linear(dxs: Arrays) -> Arrays:
            if not any(inexact):
                return [None] * len(inexact)
            dys = derivative_p.bind(*residuals, *dxs, *unread, pullback=derivative)
            return scatter(dys, inexact)

        return result.ys, linear

    def _expect(self, outputs: Outputs) -> None:
        first = self.outputs = self.outputs or outputs
        if first is not outputs and (got := _describe(outputs)) != (want := _describe(first)):
            raise TypeError(
                f"{self.call.name}: the rule's value has structure {got}, but the function's has "
                f"{want}. Return the same value from both."
            )


def _is_directly_under_vjp(call: BoundCall, operands: Arrays) -> bool:
    moving = select(call.avals, tangents_under_vjp(operands))
    return bool(call.reverse and moving) and not any(map(is_ref, moving))


def _wanted(call: BoundCall, moving: Mask) -> list[bool]:
    """The operands that get a cotangent. Of the others, only what a rule closes over may move."""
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


def _describe(outputs: Outputs) -> str:
    return f"{outputs.tree} of {[f'{a.dtype}{list(a.shape)}' for a in outputs.avals]}"


def _derivative(
    call: BoundCall, wanted: Mask, result: ForwardPass, forward: ForwardRule | None, is_staged: bool
) -> Derivative:
    """With a forward rule, the call's operands follow the pullback's own residuals."""
    # The functions below outlive this trace, so they must not hold `result` and its tracers.
    count, pull_own, outputs = len(result.residuals), result.pull, result.outputs
    positions, axes = select(range(len(wanted)), wanted), named_batch_axes()
    out_avals = [a.to_tangent_aval() for a in select(outputs.avals, outputs.inexact)]

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        try:
            return pull_own(residuals[:count], dys)
        except NotImplementedError:
            if any(present(dys)):
                raise
        # A pullback runs on zeros too, as in JAX. But then what it lacks is not missed.
        return [None] * len(positions)

    def push_by_rule(residuals: Arrays, dxs: Arrays) -> Arrays:
        assert forward is not None
        dys = forward(call, residuals[count:], scatter(dxs, wanted))[2]
        return [zeros(a) if dy is None else dy for dy, a in zip(dys, out_avals)]

    def label(i: int) -> str:
        return call.labels[positions[i]]

    def is_collective(axis: BatchAxis) -> bool:
        if not is_named(axis):
            return False
        axis_env = [*axes, (axis.name, axis.size)]
        jaxpr = jax.make_jaxpr(lambda: call.evaluate(*map(zeros, call.avals)), axis_env=axis_env)()
        return communicates(jaxpr, axis.name)

    return Derivative(
        call.name,
        [*map(jax.typeof, result.residuals), *(call.avals if forward else ())],
        [a.to_tangent_aval() for a in select(call.avals, wanted)],
        out_avals,
        pull,
        push_by_rule if forward else push_from(pull_own, call.name, out_avals, label),
        has_jvp=forward is not None,
        origin=Origin(positions, is_staged, result.is_traced, is_collective),
    )
