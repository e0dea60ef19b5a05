"""Attaching rules to a call.

A reverse rule's forward pass runs as the call is differentiated. The output tangents then come from
one linear primitive, whose transpose is the pullback and whose value is forward mode.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from thunks._base.flat import Arrays, Mask, present, scatter, select
from thunks._compat import Tracer, communicates, eval_jaxpr, is_ref, trace, valid_jaxtype, zeros
from thunks._compat.rules import (
    allow_refs,
    has_loop,
    tangents_under_vjp,
    with_jvp,
    with_linearization,
    with_whole_loops,
)
from thunks._compat.traces import (
    Fate,
    carries_tangent,
    fate_of,
    is_named,
    is_open,
    named_batch_axes,
)
from thunks._rules._call import BoundCall, ForwardPass, Outputs
from thunks._rules._closures import tracers_in
from thunks._rules._defjvp import JVPRule
from thunks._rules._defrule import PullbackRule
from thunks._rules._defvjp import VJPRule
from thunks._rules._shard_map import summed_over_devices
from thunks._rules.linear import Derivative, derivative_p
from thunks._rules.linear._derivative import Origin, push_from


class Rules(NamedTuple):
    reverse: PullbackRule | VJPRule | None
    forward: JVPRule | None


def apply(call: BoundCall, operands: Arrays, rules: Rules) -> Any:
    """The function's value, with the rules attached."""
    try:
        return _Application(call, rules).run(operands)
    except jax.errors.UnexpectedTracerError as error:
        for name, x in _closed_over(call, rules):
            if is_open(x) and fate_of([x]) is Fate.DIFFERENTIATED:
                raise _closure_error(call, name, x) from error
        raise


@dataclasses.dataclass
class _Application:
    """One call, which JAX may evaluate, stage and differentiate in any order and more than once."""

    call: BoundCall
    rules: Rules
    outputs: Outputs | None = None  # as the function or a rule first gave them
    read: tuple[int, ...] = ()  # the operands in the closure that the function itself reads
    has_loop: bool = False

    def run(self, operands: Arrays) -> Any:
        call, reverse = self.call, self.rules.reverse
        moving, refs = tangents_under_vjp(operands), [*map(is_ref, call.avals)]
        is_direct = reverse is not None and any(moving) and not any(select(refs, moving))

        primal: Callable[..., Arrays] = self._evaluate
        fate = Fate.DIFFERENTIATED if is_direct else fate_of(operands)
        if fate is not Fate.EVALUATED:
            primal, operands = self._open_closure(operands, fate)
        if is_direct:
            ys = with_linearization(functools.partial(self._linearize, is_direct=True), operands)
        else:
            ys = with_jvp(call.name, primal, self._jvp, operands)
        assert self.outputs is not None
        return self.outputs.tree.unflatten(ys)

    def _open_closure(self, operands: Arrays, fate: Fate) -> tuple[Callable[..., Arrays], Arrays]:
        """Makes operands of the tracers that are closed over, since a rule may outlive them.

        A staged `custom_jvp` would also silently ignore their tangents.
        """
        call, count = self.call, len(operands)
        closure = {
            id(x): x
            for _, x in _closed_over(call, self.rules)
            if is_open(x) and not is_ref(jax.typeof(x)) and fate_of([x]) is not Fate.DIFFERENTIATED
        }
        primal: Callable[..., Arrays] = self._evaluate
        if fate is Fate.STAGED:
            jaxpr, consts = trace(primal, call.avals, prune=False)
            self.has_loop = has_loop(jaxpr)
            is_traced = [isinstance(x, Tracer) for x in consts]
            closure |= {id(x): x for x in select(consts, is_traced)}
            self.read = tuple(count + [*closure].index(id(x)) for x in select(consts, is_traced))
            concrete = [None if traced else x for x, traced in zip(consts, is_traced)]
            if stray := [x for x in select(consts, is_traced) if _is_moving_elsewhere(x)]:
                raise self._closure_error(stray[0])

            def primal(*xs: Any) -> Arrays:
                allow_refs(jaxpr)
                read = scatter([xs[i] for i in self.read], is_traced)
                merged = [c if x is None else x for c, x in zip(concrete, read)]
                return eval_jaxpr(jaxpr, (), *merged, *xs[:count])

        if tracers := tuple(closure.values()):
            avals = [*call.avals, *map(jax.typeof, tracers)]
            self.call = dataclasses.replace(call, avals=avals, closure=tracers)
        return primal, [*operands, *tracers]

    def _evaluate(self, *operands: Any) -> Arrays:
        ys, tree = jax.tree.flatten(self.call.value(operands))
        self._expect(Outputs(tree, [jax.typeof(y) if valid_jaxtype(y) else y for y in ys], []))
        return ys

    def _expect(self, outputs: Outputs) -> None:
        first = self.outputs = self.outputs or outputs
        if first is not outputs and (got := _describe(outputs)) != (want := _describe(first)):
            raise TypeError(
                f"{self.call.name}: the rule's value has structure {got}, but the function's has "
                f"{want}. Return the same value from both."
            )

    def _jvp(self, operands: Arrays, tangents: Arrays, is_staged: bool) -> tuple[Arrays, Arrays]:
        reverse, forward = self.rules
        wanted = self._wanted(present(tangents))
        dxs = select(tangents, wanted)
        if not dxs:  # only what a rule closes over is moving
            ys = with_jvp(self.call.name, self._evaluate, self._jvp, operands)
            return ys, [None] * len(ys)
        # Tangents that are plain arrays cannot be on their way to a backward pass.
        if forward and (reverse is None or not any(isinstance(dx, Tracer) for dx in dxs)):
            outputs, ys, dys = forward(self.call, operands, scatter(dxs, wanted))
            self._expect(outputs)
            return ys, scatter(dys, outputs.inexact)
        ys, linear = self._linearize(operands, wanted, is_staged=is_staged)
        return ys, linear(dxs)

    def _linearize(
        self, operands: Arrays, moving: Mask, is_direct: bool = False, is_staged: bool = False
    ) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
        """Directly under `jax.vjp`, the derivative will be transposed and nothing else."""
        call, wanted, (reverse, forward) = self.call, self._wanted(moving), self.rules
        assert reverse is not None

        def run(operands: Arrays) -> ForwardPass:
            return reverse(call, operands, wanted)

        result = _with_whole_loops(run, operands) if self.has_loop else run(operands)
        result = summed_over_devices(call, wanted, result)
        self._expect(outputs := result.outputs)
        forward = None if is_direct else forward
        derivative = _derivative(call, wanted, result, forward, is_staged)
        residuals = [*result.residuals, *(operands if forward else ())]
        unread = [] if is_direct else [*select(result.ys, outputs.inexact), *operands]

        def linear(dxs: Arrays) -> Arrays:
            if not any(outputs.inexact):
                return [None] * len(outputs.inexact)
            dys = derivative_p.bind(*residuals, *dxs, *unread, pullback=derivative)
            return scatter(dys, outputs.inexact)

        return result.ys, linear

    def _wanted(self, moving: Mask) -> list[bool]:
        call = self.call
        for i in self.read:
            if moving[i]:
                raise self._closure_error(call.closure[i - len(moving)])
        for a in call.arguments:
            if a.is_static and any(moving[a.span]):
                raise TypeError(
                    f"{call.name}: `{a.name}` is being differentiated, but is keyword-only or in "
                    "nondiff_argnums, so it has no cotangent. Make it a differentiable positional "
                    "argument, or pass it through jax.lax.stop_gradient."
                )
        return [moves and not static for moves, static in zip(moving, call.is_static)]

    def _closure_error(self, tracer: Any) -> TypeError:
        names = (name for name, x in _closed_over(self.call, self.rules) if x is tracer)
        return _closure_error(self.call, next(names, ""), tracer)


def _with_whole_loops(run: Callable[[Arrays], ForwardPass], operands: Arrays) -> ForwardPass:
    passes: list[ForwardPass] = []

    def flat(*operands: Any) -> Arrays:
        result = run(operands)
        passes.append(result._replace(ys=(), residuals=()))
        return [*result.ys, *result.residuals]

    arrays, count = with_whole_loops(flat, operands), len(passes[0].outputs.avals)
    return passes[0]._replace(ys=arrays[:count], residuals=arrays[count:])


def _describe(outputs: Outputs) -> str:
    return f"{outputs.tree} of {[f'{a.dtype}{list(a.shape)}' for a in outputs.avals]}"


def _closed_over(call: BoundCall, rules: Rules) -> list[tuple[str, Any]]:
    return tracers_in(call.fun, rules, [a.template.leaves for a in call.arguments])


def _is_moving_elsewhere(tracer: Any) -> bool:
    """Whether it belongs to a differentiation that has stepped aside to run an enclosing rule."""
    return not is_open(tracer) and carries_tangent(tracer)


def _closure_error(call: BoundCall, name: str, tracer: Any) -> TypeError:
    value = f"`{name}`" if name else f"a value of type {jax.typeof(tracer).str_short()}"
    return TypeError(
        f"{call.name} closes over {value}, which is being differentiated, and its rule cannot give "
        "that a cotangent. Pass it as an argument, or apply jax.lax.stop_gradient to it first."
    )


def _derivative(
    call: BoundCall, wanted: Mask, result: ForwardPass, forward: JVPRule | None, is_staged: bool
) -> Derivative:
    count, pull, outputs = len(result.residuals), result.pull, result.outputs
    positions, axes = select(range(len(wanted)), wanted), named_batch_axes()
    out_avals = [a.to_tangent_aval() for a in select(outputs.avals, outputs.inexact)]

    def pull_or_zero(residuals: Arrays, dys: Arrays) -> Arrays:
        """A pullback runs on zeros too, as in JAX. But then what it lacks is not missed."""
        with contextlib.suppress(*([] if any(present(dys)) else [NotImplementedError])):
            return pull(residuals[:count], dys)
        return [None] * len(positions)

    def push(residuals: Arrays, dxs: Arrays) -> Arrays:
        assert forward is not None
        dys = forward(call, residuals[count:], scatter(dxs, wanted))[2]
        return [zeros(a) if dy is None else dy for dy, a in zip(dys, out_avals)]

    def is_collective(axis: Any) -> bool:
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
        pull_or_zero,
        push
        if forward
        else push_from(pull, call.name, out_avals, lambda i: call.labels[positions[i]]),
        has_jvp=forward is not None,
        origin=Origin(positions, is_staged, result.is_traced, is_collective),
    )
