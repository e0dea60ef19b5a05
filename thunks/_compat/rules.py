"""The two ways in which a rule meets JAX, with the guards that JAX's quirks call for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import set_current_trace
from jax.extend.core.primitives import custom_jvp_call_p, remat_p

from thunks._base.flat import Arrays, Flat, Leaf, Mask, present
from thunks._compat import (
    Aval,
    Jaxpr,
    Primitive,
    SymbolicZero,
    ad,
    eval_jaxpr,
    has_io,
    pe,
    trace,
    uses_refs,
    wrapped,
)
from thunks._compat.traces import BatchAxis, Trace, current_trace, is_staging, named_batch_axes

T = TypeVar("T")

# (operands, their tangents, whether the call was staged) -> (results, their tangents)
JVP = Callable[[Arrays, Arrays, bool], tuple[Arrays, Arrays]]
# (operands, which of them move) -> (results, the map from those operands' tangents to theirs)
Linearize = Callable[[Arrays, Mask], tuple[Arrays, Callable[[Arrays], Arrays]]]

JAXCustomVJP = jax.custom_vjp  # as it is now: a program may rebind that name to our class

# Before 0.12, partial evaluation (which `scan` uses under `grad`) inlines a `custom_jvp`.
PARTIAL_EVAL_DROPS_RULES = jax.__version_info__ < (0, 12)


def with_jvp(name: str, fn: Flat, jvp: JVP, operands: Arrays) -> Arrays:
    """`fn(*operands)` as a `jax.custom_jvp` call, in which a zero tangent is `None`."""
    count, has_run = len(operands), False

    def primal(*operands: jax.Array) -> Arrays:
        nonlocal has_run
        has_run = True
        if PARTIAL_EVAL_DROPS_RULES and is_staging():
            return _shielded(functools.partial(bind, fn), operands)
        return fn(*operands)

    def rule(*xs: Leaf) -> Arrays:
        dxs = [*map(nonzero, xs[count:])]
        run = functools.partial(jvp, xs[:count], dxs, has_run)
        ys, dys = _with_axes(run) if has_run and named_batch_axes() else run()
        return [*ys, *(SymbolicZero(_tangent_type(y)) if d is None else d for y, d in zip(ys, dys))]

    def bind(fn: Flat, *operands: jax.Array) -> Arrays:
        functions = wrapped(fn, name), wrapped(rule, name)
        return custom_jvp_call_p.bind(*operands, subfuns=functions, symbolic_zeros=True)

    return bind(primal, *operands)


def _tangent_type(x: jax.Array) -> Aval:
    return jax.typeof(x).to_tangent_aval()


def nonzero(tangent: Leaf) -> jax.Array | None:
    """The tangent, or `None` if it is any of the things that JAX writes for zero."""
    is_zero = type(tangent) in (SymbolicZero, ad.Zero)
    return None if is_zero or jax.typeof(tangent).dtype == jax.dtypes.float0 else tangent


def _with_axes(fn: Callable[[], T]) -> T:
    """JAX runs a staged rule after its `vmap` has ended, and with the axis names unbound."""
    jaxpr, shapes = jax.make_jaxpr(fn, axis_env=named_batch_axes(), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), eval_jaxpr(jaxpr.jaxpr, jaxpr.consts))


def _shielded(fn: Flat, operands: Arrays) -> Arrays:
    """Calls a `custom_jvp` from inside something that partial evaluation leaves intact.

    Otherwise a second derivative through `scan` would silently ignore the rule.
    """
    jaxpr, consts = trace(fn, [*map(jax.typeof, operands)], prune=False)
    if not has_io(jaxpr):
        keep = jax.checkpoint_policies.everything_saveable
        return remat_p.bind(
            *consts, *operands, jaxpr=jaxpr, prevent_cse=False, differentiated=False, policy=keep
        )

    def staged(*args: jax.Array) -> Arrays:
        return eval_jaxpr(jaxpr, (), *args)

    shield: Any = JAXCustomVJP(staged)  # since `checkpoint` refuses these effects
    shield.defvjp(functools.partial(jax.vjp, staged), lambda vjp, dys: vjp(dys))
    return shield(*consts, *operands)


def vmap_along(axis: BatchAxis, fn: Flat, dims: Arrays, out_dims: Arrays) -> Flat:
    """Maps `fn` as that `vmap` would. A batched result whose axis is None is summed instead."""
    where = tuple(dims), list(out_dims), axis.name, axis.size, axis.spmd_name
    return jax.vmap(lambda *xs: list(fn(*xs)), *where, sum_match=True)


def batched_results(axis: BatchAxis, fn: Flat, dims: Arrays, avals: Sequence[Aval]) -> list[bool]:
    """Which results of `fn` differ between the rows, when it is mapped over such operands."""
    batched: list[bool] = []

    def look(*xs: jax.Array) -> Arrays:
        batched.extend(current_trace().to_batch_info(y)[1] is not None for y in fn(*xs))
        return []

    trace(vmap_along(axis, look, dims, []), avals, prune=False)
    return batched


def allow_refs(jaxpr: Jaxpr) -> None:
    """To be called from a `custom_jvp` function that runs this jaxpr.

    JAX cannot turn the references inside such a call into arrays. This mark has it inline the call
    first, once all transformations are done.
    """
    if uses_refs(jaxpr):
        _mark_p.bind()


def define_partial_evaluation(primitive: Primitive, known_results: Callable[..., Arrays]) -> None:
    """Without it, one unknown operand makes all the results unknown, and so taken for linear.

    `known_results(operands, **params)` has None for each unknown operand, and each unknown result.
    """

    def rule(trace: Trace, *tracers: Any, **params: object) -> Arrays:
        xs = [t.pval.get_known() for t in tracers]
        known = known_results(xs, **params)
        if all(present(known)):
            return known
        unknown = trace.default_process_primitive(primitive, tracers, params)
        return [u if y is None else y for y, u in zip(known, unknown)]

    pe.custom_partial_eval_rules[primitive] = rule


def tangents_under_vjp(operands: Arrays) -> list[bool]:
    """Which operands move, if the innermost transformation is `jax.vjp`. Otherwise, none."""
    trace = current_trace()
    if not getattr(trace, "is_vjp", False):
        return [False] * len(operands)
    return [nonzero(trace.to_primal_tangent_pair(x)[1]) is not None for x in operands]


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

    def bind_with_trace(self, trace: Trace, args: Arrays, avals: object, params: Any, /) -> Arrays:
        xs, dxs = zip(*map(trace.to_primal_tangent_pair, args))
        moving = present(map(nonzero, dxs))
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
