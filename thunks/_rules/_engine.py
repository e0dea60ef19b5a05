"""Attaching rules to a call, through `jax.custom_jvp` and the derivative primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from thunks._compat import (
    PARTIAL_EVAL_DROPS_RULES,
    SymbolicZero,
    Tracer,
    communicates,
    eval_jaxpr,
    is_staging,
    named_batch_axes,
    stages_next,
    trace,
    zeros,
)
from thunks._flat import Arrays, scatter, select
from thunks._functions import accepted
from thunks._linear._derivative import Derivative, derive_push
from thunks._linear._primitive import derivative_p
from thunks._rules._call import Call
from thunks._rules._reverse import Forward, Outputs, pair
from thunks._rules._shard_map import summed_over_devices

ReverseRule = Callable[[Call, Arrays, Sequence[bool]], Forward]
ForwardRule = Callable[..., Any]


def apply(
    call: Call, operands: Arrays, reverse: ReverseRule | None, forward: ForwardRule | None
) -> Any:
    """The function's value, with the rules attached."""
    trees: list[Any] = []

    def flatten(value: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(value)
        if trees and tree != trees[0]:
            raise TypeError(
                f"{call.name}: the rule's value has structure {tree}, but the function's has "
                f"{trees[0]}. Return the same value from both."
            )
        trees.append(tree)
        return leaves

    def primal(*operands: Any) -> list[Any]:
        return flatten(call.invoke(call.fun, operands))

    closed_over: Arrays = []
    if stages_next():
        # A staged `custom_jvp` silently ignores the tangents of what it closes over. As operands,
        # they reach `jvp`, which can object.
        jaxpr, closed_over = trace(primal, call.avals, prune=False)
        primal = functools.partial(eval_jaxpr, jaxpr, ())
    extra = len(closed_over)

    def jvp(operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        if any(map(_moves, tangents[:extra])) or all(type(t) is SymbolicZero for t in tangents):
            raise TypeError(
                f"{call.name} closes over a value that is being differentiated, and its rule "
                "cannot give that a cotangent. Pass the value as an argument."
            )

        is_staged = bool(trees)

        def differentiate() -> tuple[Arrays, Arrays]:
            value, dys = _differentiate(
                call, operands[extra:], tangents[extra:], reverse, forward, is_staged
            )
            return flatten(value), dys

        # JAX runs a staged rule after its `vmap` has ended, and with the axis names unbound.
        ys, dys = _with_axes(differentiate) if is_staged and named_batch_axes() else differentiate()
        return ys, [
            SymbolicZero(jax.typeof(y).to_tangent_aval()) if dy is None else dy
            for y, dy in zip(ys, dys)
        ]

    def with_rule(fn: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def named(*operands: Any) -> list[Any]:
            return fn(*operands)

        named.__name__ = named.__qualname__ = call.name
        function: Any = jax.custom_jvp(named)
        function.defjvp(jvp, symbolic_zeros=True)
        return function

    def guarded(*operands: Any) -> list[Any]:
        return _shield(with_rule(primal), operands) if is_staging() else primal(*operands)

    leaves = with_rule(guarded if PARTIAL_EVAL_DROPS_RULES else primal)(*closed_over, *operands)
    return jax.tree.unflatten(trees[0], leaves)


def _with_axes(fn: Callable[[], Any]) -> Any:
    jaxpr, shapes = jax.make_jaxpr(fn, axis_env=named_batch_axes(), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), eval_jaxpr(jaxpr.jaxpr, jaxpr.consts))


def _shield(function: Callable[..., list[Any]], operands: Arrays) -> list[Any]:
    """Calls a `custom_jvp` from inside something that partial evaluation leaves intact.

    Otherwise a second derivative through `scan` would silently ignore the rule.
    """
    jaxpr, consts = trace(function, [jax.typeof(x) for x in operands], prune=False)

    def staged(*args: Any) -> list[Any]:
        return eval_jaxpr(jaxpr, (), *args)

    if any("IOEffect" in type(effect).__name__ for effect in jaxpr.effects):
        shield: Any = jax.custom_vjp(staged)  # `checkpoint` refuses these effects
        shield.defvjp(functools.partial(jax.vjp, staged), lambda vjp, dys: vjp(dys))
    else:
        policy = jax.checkpoint_policies.everything_saveable
        shield = jax.checkpoint(staged, policy=policy, prevent_cse=False)
    return shield(*consts, *operands)


def _differentiate(
    call: Call,
    operands: Arrays,
    tangents: Arrays,
    reverse: ReverseRule | None,
    forward: ForwardRule | None,
    is_staged: bool,
) -> tuple[Any, Arrays]:
    wanted = _wanted(call, tangents)
    dxs = select(tangents, wanted)
    # Tangents that are plain arrays cannot be on their way to a backward pass.
    if forward and (reverse is None or not any(isinstance(dx, Tracer) for dx in dxs)):
        value, outputs, dys = _run_jvp(call, forward, operands, scatter(dxs, wanted))
    else:
        assert reverse is not None
        result = summed_over_devices(call, wanted, reverse(call, operands, wanted))
        value, outputs = result.value, result.outputs
        pullback = _pullback(call, wanted, result, forward, is_staged)
        ys = select(jax.tree.leaves(value), outputs.inexact)
        residuals = [*result.residuals, *(operands if forward else ())]
        dys = [None] * len(ys)
        if dxs and ys:
            dys = derivative_p.bind(*residuals, *dxs, *ys, *operands, pullback=pullback)
    return value, scatter(dys, outputs.inexact)


def _moves(tangent: Any) -> bool:
    return type(tangent) is not SymbolicZero and jax.typeof(tangent).dtype != jax.dtypes.float0


def _wanted(call: Call, tangents: Arrays) -> list[bool]:
    """Which operands are being differentiated."""
    wanted = [_moves(t) for t in tangents]
    for argument in call.arguments:
        if argument.is_static and any(wanted[argument.start : argument.stop]):
            raise TypeError(
                f"{call.name}: `{argument.name}` is being differentiated, but is keyword-only or "
                "in nondiff_argnums, so it has no cotangent. Make it a differentiable positional "
                "argument, or pass it through jax.lax.stop_gradient."
            )
    return wanted


def _pullback(
    call: Call,
    wanted: Sequence[bool],
    result: Forward,
    forward: ForwardRule | None,
    is_staged: bool,
) -> Derivative:
    count, pull = len(result.residuals), result.pull
    out_avals = [a.to_tangent_aval() for a in select(result.outputs.avals, result.outputs.inexact)]

    def push(residuals: Arrays, dxs: Arrays) -> Arrays:
        assert forward is not None
        return _run_jvp(call, forward, residuals[count:], scatter(dxs, wanted))[2]

    axes = named_batch_axes()

    def is_collective(axis: Any) -> bool:
        if type(axis.name) is object:  # it has no name
            return False
        axis_env = [*axes, (axis.name, axis.size)]
        jaxpr = jax.make_jaxpr(lambda: call.evaluate(*map(zeros, call.avals)), axis_env=axis_env)()
        return communicates(jaxpr, axis.name)

    return Derivative(
        name=call.name,
        residual_avals=[*map(jax.typeof, result.residuals), *(call.avals if forward else ())],
        in_avals=[a.to_tangent_aval() for a in select(call.avals, wanted)],
        out_avals=out_avals,
        pull=lambda residuals, dys: pull(residuals[:count], dys),
        push=push if forward else derive_push(call.name, pull, out_avals),
        has_jvp=forward is not None,
        record=result.record,
        is_homogeneous=result.is_homogeneous,
        wanted=select(range(len(wanted)), wanted),
        is_staged=is_staged,
        is_collective=is_collective,
    )


def _run_jvp(
    call: Call, rule: ForwardRule, operands: Arrays, dxs: Arrays
) -> tuple[Any, Outputs, Arrays]:
    """Runs a `defjvp` rule, and returns the tangents of the inexact outputs."""
    dxs = [zeros(a.to_tangent_aval()) if dx is None else dx for dx, a in zip(dxs, call.avals)]
    primals, tangents = (tuple(call.values(xs, call.differentiable)) for xs in (operands, dxs))
    options = accepted(rule, call.defaults) | call.options(operands)
    result = rule(*call.statics(operands), primals, tangents, **options)
    value, tangent = pair(call, result, "the defjvp rule", "tangent")
    outputs = Outputs.of(call, value)
    dys, tree = jax.tree.flatten(tangent)
    shapes = [a.shape for a in outputs.avals]
    if tree != outputs.tree or [jnp.shape(dy) for dy in dys] != shapes:
        raise TypeError(
            f"{call.name}: the defjvp rule's tangent has structure {tree} and shapes "
            f"{[jnp.shape(dy) for dy in dys]}. Give it the value's: {outputs.tree} and {shapes}."
        )
    leaves = select(list(zip(dys, outputs.avals)), outputs.inexact)
    return value, outputs, [jnp.asarray(dy, a.dtype) for dy, a in leaves]
