"""The two ways in which a rule meets JAX, with the guards that JAX's quirks call for."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import set_current_trace
from jax.extend.core.primitives import custom_jvp_call_p, remat_p

from thunks._base.flat import Arrays, Mask, restrict, select
from thunks._compat import (
    Jaxpr,
    Primitive,
    SymbolicZero,
    ad,
    apply_equation,
    eval_jaxpr,
    has_io,
    interpret,
    jaxprs_in_params,
    pe,
    trace,
    uses_refs,
    wrapped,
)
from thunks._compat.traces import current_trace, is_staging, named_batch_axes

Function = Callable[..., Arrays]
# (operands, their tangents, whether the call was staged) -> (results, their tangents)
JVP = Callable[[Arrays, Arrays, bool], tuple[Arrays, Arrays]]
# (operands, which of them move) -> (results, the map from those operands' tangents to theirs)
Linearize = Callable[[Arrays, Mask], tuple[Arrays, Callable[[Arrays], Arrays]]]

JAXCustomVJP = jax.custom_vjp  # as it is now: a program may rebind that name to our class

# Before 0.12, partial evaluation (which `scan` uses under `grad`) inlines a `custom_jvp`.
PARTIAL_EVAL_DROPS_RULES = jax.__version_info__ < (0, 12)


def with_jvp(name: str, fn: Function, jvp: JVP, operands: Arrays) -> Arrays:
    """`fn(*operands)` as a `jax.custom_jvp` call, in which a zero tangent is `None`."""
    count, has_run = len(operands), False

    def primal(*operands: Any) -> Arrays:
        nonlocal has_run
        has_run = True
        if PARTIAL_EVAL_DROPS_RULES and is_staging():
            return _shielded(functools.partial(bind, fn), operands)
        return fn(*operands)

    def rule(*xs: Any) -> Arrays:
        dxs = [dx if _moves(dx) else None for dx in xs[count:]]
        run = functools.partial(jvp, xs[:count], dxs, has_run)
        ys, dys = _with_axes(run) if has_run and named_batch_axes() else run()
        return [*ys, *(SymbolicZero(_tangent_type(y)) if d is None else d for y, d in zip(ys, dys))]

    def bind(fn: Function, *operands: Any) -> Arrays:
        functions = wrapped(fn, name), wrapped(rule, name)
        return custom_jvp_call_p.bind(*operands, subfuns=functions, symbolic_zeros=True)

    return bind(primal, *operands)


def _tangent_type(x: Any) -> Any:
    return jax.typeof(x).to_tangent_aval()


def _moves(tangent: Any) -> bool:
    is_zero = type(tangent) in (SymbolicZero, ad.Zero)
    return not is_zero and jax.typeof(tangent).dtype != jax.dtypes.float0


def _with_axes(fn: Callable[[], Any]) -> Any:
    """JAX runs a staged rule after its `vmap` has ended, and with the axis names unbound."""
    jaxpr, shapes = jax.make_jaxpr(fn, axis_env=named_batch_axes(), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), eval_jaxpr(jaxpr.jaxpr, jaxpr.consts))


def _shielded(fn: Function, operands: Arrays) -> Arrays:
    """Calls a `custom_jvp` from inside something that partial evaluation leaves intact.

    Otherwise a second derivative through `scan` would silently ignore the rule.
    """
    jaxpr, consts = trace(fn, [*map(jax.typeof, operands)], prune=False)
    if not has_io(jaxpr):
        keep = jax.checkpoint_policies.everything_saveable
        return remat_p.bind(
            *consts, *operands, jaxpr=jaxpr, prevent_cse=False, differentiated=False, policy=keep
        )

    def staged(*args: Any) -> Arrays:
        return eval_jaxpr(jaxpr, (), *args)

    shield: Any = JAXCustomVJP(staged)  # since `checkpoint` refuses these effects
    shield.defvjp(functools.partial(jax.vjp, staged), lambda vjp, dys: vjp(dys))
    return shield(*consts, *operands)


def allow_refs(jaxpr: Jaxpr) -> None:
    """To be called from a `custom_jvp` function that runs this jaxpr.

    JAX cannot turn the references inside such a call into arrays. This mark has it inline the call
    first, once all transformations are done.
    """
    if uses_refs(jaxpr):
        _mark_p.bind()


def has_loop(jaxpr: Jaxpr) -> bool:
    return any(map(_loops, jaxpr.eqns))


def _loops(eqn: Any) -> bool:
    return eqn.primitive.name == "scan" or any(map(has_loop, jaxprs_in_params(eqn.params)))


def with_whole_loops(fn: Function, operands: Arrays) -> Arrays:
    """`fn(*operands)`, in a staged rule, with each `scan` inside a call that is never split.

    Before 0.12, JAX hoists what it can out of a `custom_jvp` rule's loops, at a cost in memory.
    """
    if not PARTIAL_EVAL_DROPS_RULES:
        return fn(*operands)
    jaxpr, consts = trace(fn, [*map(jax.typeof, operands)], prune=False)

    def whole(eqn: Any, xs: Arrays) -> Arrays:
        run = functools.partial(apply_equation, eqn)
        if eqn.effects or not _loops(eqn):
            return run(xs)
        call: Any = jax.custom_jvp(run)

        @functools.partial(call.defjvp, symbolic_zeros=True)
        def jvp(primals: Any, tangents: Any) -> Any:
            moving = [*map(_moves, tangents[0])]
            of_moving = restrict(lambda *xs: run(xs), primals[0], moving)
            return jax.jvp(of_moving, select(primals[0], moving), select(tangents[0], moving))

        return call(xs)

    return interpret(jaxpr, [*consts, *operands], whole)


def tangents_under_vjp(operands: Arrays) -> list[bool]:
    """Which operands move, if the innermost transformation is `jax.vjp`. Otherwise, none."""
    trace = current_trace()
    if not getattr(trace, "is_vjp", False):
        return [False] * len(operands)
    return [_moves(trace.to_primal_tangent_pair(x)[1]) for x in operands]


def with_linearization(linearize: Linearize, operands: Arrays) -> Arrays:
    """A call directly under `jax.vjp`, in which some operand moves.

    `with_jvp` would have JAX split the rule into its two passes by partial evaluation. That takes
    longer than a small rule does, and hoists work out of the rule's loops, at a cost in memory.
    """
    return _linearize_p.bind(*operands, linearize=linearize)


class _LinearizePrimitive(Primitive):
    """It is never part of a jaxpr. Binding it checks and converts the operands as JAX does."""

    multiple_results = True
    skip_canonicalization = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Arrays:
        xs, dxs = zip(*map(trace.to_primal_tangent_pair, args))
        moving = [*map(_moves, dxs)]
        with set_current_trace(trace.parent_trace):
            ys, linear = params["linearize"](xs, moving)
        with set_current_trace(trace.tangent_trace):
            dys = linear([dx for dx, moves in zip(dxs, moving) if moves])
        tracer = type(args[moving.index(True)])
        return [y if dy is None else tracer(trace, y, dy) for y, dy in zip(ys, dys)]


_linearize_p = _LinearizePrimitive("thunks_linearize")

_mark_p: Any = Primitive("thunks_uses_refs")
_mark_p.multiple_results = True
_mark_p.is_high = lambda: True
_mark_p.to_lojax = list
_mark_p.def_impl(list)
_mark_p.def_abstract_eval(list)
pe.dce_rules[_mark_p] = lambda used, *context: ([], context[-1])
