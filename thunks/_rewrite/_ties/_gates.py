"""Computing a first derivative again where it came out NaN.

The usual passes run as they would anyway, between two gates that do nothing to values. In reverse
mode the gate before the decompositions sees the gradient, and has the results' cotangents from
zeros that it added to them. In forward mode the gate after the results sees their tangents.

The first derivative that is taken removes both gates, so that none mistakes a second for a first.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks import _jaxprs as jaxprs
from thunks._base.flat import Arrays, Mask, jvp_along, present, restrict, scatter, select
from thunks._compat import (
    Aval,
    Jaxpr,
    Primitive,
    ad,
    as_weak_as,
    batching,
    is_eager,
    mlir,
    zeros,
)
from thunks._compat.rules import nonzero, with_jvp
from thunks._compat.traces import BatchAxis
from thunks._jaxprs.linearity import eval_with_zeros
from thunks._rewrite._ties import _gradient
from thunks._rewrite._ties._sites import walk
from thunks._rules.linear._record import collect_notes
from thunks.linalg._decomposed import decomposed_p

NAME = "exact at ties"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rest:
    """The part of a program that follows its decompositions."""

    jaxpr: Jaxpr
    feeds: Mask  # the inputs that reach a decomposition

    # A check runs if its last operand is not zero, and gives masks of the entries to make NaN.
    is_check: ClassVar[bool] = False

    def guarded(self, used: Mask, *xs: Array) -> Arrays:
        """With `ties="nan"`, for a loss that has no second derivative to take."""

        def visit(eqn: jaxprs.Equation, xs: Arrays, _: None) -> tuple[Arrays, None]:
            return decomposed_p.bind(*xs, **eqn.params | {"ties": "nan"}), None

        return select(walk(self.jaxpr, xs, visit)[0], used)

    def pull(self, moving: Mask, used: Mask, *operands: Array) -> Arrays:
        xs, dys = [*operands[: len(moving)]], [*operands[len(moving) :]]
        guarded = restrict(functools.partial(self.guarded, used), xs, moving)
        return or_else(
            lambda: _gradient.pull(self.jaxpr, moving, used, xs, dys),
            lambda: jax.vjp(guarded, *select(xs, moving))[1](dys),
        )

    def push(self, moving: Mask, used: Mask, *operands: Array) -> Arrays:
        xs, dxs = [*operands[: len(moving)]], [*operands[len(moving) :]]
        return or_else(
            lambda: _gradient.push(self.jaxpr, moving, used, xs, dxs),
            lambda: jvp_along(functools.partial(self.guarded, used), xs, moving, dxs)[1],
        )

    def has_second_derivatives(self) -> bool:
        """Whether `pull` will find the ones that it needs."""
        xs, dys = ([zeros(v.aval) for v in vs] for vs in (self.jaxpr.invars, self.jaxpr.outvars))
        used = [True] * len(dys)
        with collect_notes():  # this trace is no part of the gradient
            found = or_else(lambda: _gradient.pull(self.jaxpr, self.feeds, used, xs, dys), list)
        return len(found) == sum(self.feeds)

    def __repr__(self) -> str:
        return NAME


def or_else(exact: Callable[[], Arrays], guarded: Callable[[], Arrays]) -> Arrays:
    """`exact()`, unless the loss has no second derivative to give it."""
    try:
        with jax.numpy_dtype_promotion("standard"):
            traced = jax.make_jaxpr(exact)()
    except Exception:  # a primitive that lacks a derivative may say so in any way
        return guarded()
    ys = eval_with_zeros(traced, [])  # most of the sweep's tangents are zeros
    return [zeros(a) if y is None else y for y, a in zip(ys, traced.out_avals)]


def before(rest: Rest, xs: Arrays) -> tuple[Arrays, Arrays]:
    """The inputs for `rest` to read, and zeros to add to its results."""
    ys = before_p.bind(*xs, rest=rest)
    count = sum(rest.feeds)
    return restrict(lambda *xs: xs, xs, rest.feeds)(*ys[:count]), ys[count:]


def plus(y: Array, blank: Array) -> Array:
    return as_weak_as(y + blank, jax.typeof(y))


def after(rest: Rest, xs: Arrays, ys: Arrays) -> Arrays:
    """The results again."""
    count = len(ys)

    def jvp(operands: Arrays, tangents: Arrays, _: bool) -> tuple[Arrays, Arrays]:
        dys, dxs = tangents[:count], tangents[count:]
        used, moving = present(dys), present(dxs)
        if any(used) and any(select(moving, rest.feeds)):
            again = functools.partial(rest.push, moving, used)
            flag = [operands[count - 1]] if rest.is_check else []
            given = *operands[count:], *select(dxs, moving), *flag
            dys = scatter(_repair(select(dys, used), again, rest.is_check, *given), used)
        return operands[:count], dys

    return with_jvp(NAME, lambda *operands: operands[:count], jvp, [*ys, *xs])


def _primitive(name: str, types: Callable[..., Arrays], value: Callable[..., Arrays]) -> Primitive:
    p = Primitive(name)
    p.multiple_results = True
    p.def_impl(value)
    p.def_abstract_eval(types)
    mlir.register_lowering(p, mlir.lower_fun(value))
    return p


def _zero_tangents(xs: Arrays) -> Arrays:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in xs]


def _instantiated(xs: Arrays) -> Arrays:
    return [zeros(x.aval) if ad.is_undefined_primal(x) else x for x in xs]


def _result_types(rest: Rest) -> list[Aval]:
    return [v.aval for v in rest.jaxpr.outvars]


# The gate before: from the inputs to those that feed a decomposition, and the zeros.
def _before(*xs: Array, rest: Rest) -> Arrays:
    return [*select(xs, rest.feeds), *map(zeros, _result_types(rest))]


def _before_jvp(xs: Arrays, dxs: Arrays, *, rest: Rest) -> tuple[Arrays, Arrays]:
    ys = _before(*xs, rest=rest)
    moving = [feeds and nonzero(dx) is not None for feeds, dx in zip(rest.feeds, dxs)]
    if not any(moving):
        return ys, _zero_tangents(ys)
    dys = _linear_p.bind(*xs, *select(dxs, moving), rest=rest, moving=tuple(moving))
    passed = restrict(lambda *xs: xs, dxs, moving)(*dys[: sum(moving)])
    return ys, [*select(passed, rest.feeds), *dys[sum(moving) :]]


def _before_batch(
    axis: BatchAxis, xs: Arrays, dims: Arrays, *, rest: Rest
) -> tuple[Arrays, Arrays]:
    """The gate of the batched program, in which a shared matrix is still decomposed once."""
    if all(d is None for d in dims):
        ys = before_p.bind(*xs, rest=rest)
        return ys, [None] * len(ys)
    is_batched = [False] * len(rest.jaxpr.outvars)
    watch = jax.custom_batching.custom_vmap(lambda ys: ys)

    @watch.def_vmap
    def _(size: int, batched: list[list[bool]], ys: Arrays) -> tuple[Arrays, list[bool]]:
        is_batched[:] = batched[0]
        return ys, batched[0]

    def run(*xs: Array) -> Arrays:
        watch(ys := jaxprs.interpret(rest.jaxpr, xs, jaxprs.apply))
        return ys

    def batched(*xs: Array) -> Arrays:
        ys = jax.vmap(run, tuple(dims), spmd_axis_name=axis.spmd_name)(*xs)
        return [y if b else y[0] for y, b in zip(ys, is_batched)]

    jaxpr = jaxprs.retrace(rest.jaxpr, batched, [*map(jax.typeof, xs)])
    ys = before_p.bind(*xs, rest=dataclasses.replace(rest, jaxpr=jaxprs.opened(jaxpr)[0]))
    return ys, [*select(dims, rest.feeds), *(0 if b else None for b in is_batched)]


before_p = _primitive(
    "thunks_before_ties", lambda *xs, rest: [*select(xs, rest.feeds), *_result_types(rest)], _before
)
ad.primitive_jvps[before_p] = _before_jvp
batching.fancy_primitive_batchers[before_p] = _before_batch


# Its derivative: from the inputs and the tangents, to the tangents and zeros. Only its transpose
# does anything, and any other transformation takes it away.
def _linear(*operands: Array, rest: Rest, moving: Mask) -> Arrays:
    return [*operands[len(moving) :], *(zeros(a.to_tangent_aval()) for a in _result_types(rest))]


def _linear_transpose(cotangents: Arrays, *operands: Array, rest: Rest, moving: Mask) -> Arrays:
    given, count = [*map(nonzero, cotangents)], sum(moving)
    dxs, dys = given[:count], given[count:]
    moved = [m and dx is not None for m, dx in zip(moving, scatter(dxs, moving))]
    if any(moved) and any(used := present(dys)):
        again = functools.partial(rest.pull, moved, used)
        known = [*operands[: len(moving)], *select(dys, used)]
        repaired = _repair(select(dxs, present(dxs)), again, rest.is_check, *known)
        dxs = scatter(repaired, present(dxs))
    is_linear = map(ad.is_undefined_primal, operands[len(moving) :])
    return [*[None] * len(moving), *(dx if m else None for dx, m in zip(dxs, is_linear))]


def _linear_jvp(xs: Arrays, dxs: Arrays, *, rest: Rest, moving: Mask) -> tuple[Arrays, Arrays]:
    ys, passed = _linear(*xs, rest=rest, moving=moving), dxs[len(moving) :]
    return ys, [*passed, *_zero_tangents(ys[len(passed) :])]


def _linear_batch(xs: Arrays, dims: Arrays, *, rest: Rest, moving: Mask) -> tuple[Arrays, Arrays]:
    ys = _linear(*xs, rest=rest, moving=moving)
    return ys, [*dims[len(moving) :], *[None] * len(rest.jaxpr.outvars)]


_linear_p = _primitive(
    "thunks_ties_gradient",
    lambda *xs, rest, moving: [
        *xs[len(moving) :],
        *(a.to_tangent_aval() for a in _result_types(rest)),
    ],
    _linear,
)
ad.primitive_transposes[_linear_p] = _linear_transpose
ad.primitive_jvps[_linear_p] = _linear_jvp
batching.primitive_batchers[_linear_p] = _linear_batch


Again = Callable[..., Arrays]


def _repair(usual: Arrays, again: Again, is_check: bool, *operands: Array) -> Arrays:
    """`usual`, with `again(*operands)` for its NaNs. That is traced only when it is compiled."""
    return _repair_p.bind(*usual, *operands, again=again, count=len(usual), is_check=is_check)  # type: ignore[no-any-return]


def _repaired(*operands: Array, again: Again, count: int, is_check: bool) -> Arrays:
    usual = [*operands[:count]]

    def repair() -> Arrays:
        pairs = zip(usual, again(*operands[count:]))
        if is_check:
            return [jnp.where(mask, jnp.nan, x) for x, mask in pairs]
        return [jnp.where(jnp.isnan(x), y, x) for x, y in pairs]

    signs = [operands[-1] != 0] if is_check else map(jnp.isnan, usual)
    is_needed = functools.reduce(jnp.logical_or, (x.any() for x in signs))
    if is_eager():
        return jax.jit(repair)() if is_needed else usual  # type: ignore[no-any-return]
    return lax.cond(is_needed, repair, lambda: usual)  # type: ignore[no-any-return]


def _repair_transpose(cotangents: Arrays, *operands: Array, count: int, **_: object) -> Arrays:
    linear = map(ad.is_undefined_primal, operands)
    return [
        *(dy if m else None for dy, m in zip(cotangents, linear)),
        *[None] * (len(operands) - count),
    ]


def _repair_jvp(xs: Arrays, dxs: Arrays, **params: object) -> tuple[Arrays, Arrays]:
    """What was repaired has no derivative, and nor has what failed a check."""
    ys = _repair_p.bind(*xs, **params)
    return ys, [
        dx if nonzero(dx) is None else dx * jnp.where(jnp.isnan(x), jnp.nan, 1).astype(dx.dtype)
        for x, dx in zip(ys if params["is_check"] else xs[: len(ys)], dxs)
    ]


def _repair_batch(
    xs: Arrays, dims: Arrays, *, again: Again, count: int, is_check: bool
) -> tuple[Arrays, list[int]]:
    size = next(x.shape[d] for x, d in zip(xs, dims) if d is not None)
    usual = [batching.bdim_at_front(x, d, size) for x, d in zip(xs[:count], dims)]
    batched = jax.vmap(again, tuple(dims[count:]), axis_size=size)
    return _repair(usual, batched, is_check, *xs[count:]), [0] * count


_repair_p = _primitive("thunks_ties_repair", lambda *xs, count, **_: xs[:count], _repaired)
ad.primitive_transposes[_repair_p] = _repair_transpose
ad.primitive_jvps[_repair_p] = _repair_jvp
batching.primitive_batchers[_repair_p] = _repair_batch
