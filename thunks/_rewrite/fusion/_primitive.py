"""A primitive that runs a program without effects, and stays one call under each transformation.

Its derivative is the primitive again, with a program that starts from the same operands. So a loop
keeps only its carry for the backward pass.

Under `vmap`, the program is still that of one element. `size` is that of the batch, or None. The
operands that are `batched`, and then all the results, have the batch as their first axis.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from thunks._base.flat import Arrays, Flat, Mask, jvp_along, present, restrict, scatter, select
from thunks._compat import Aval, Jaxpr, Primitive, ad, batching, eval_jaxpr, has_tangent, mlir, pe
from thunks._compat.lowering import array_type, is_export, is_partitioned
from thunks._compat.rules import define_partial_evaluation, nonzero
from thunks._jaxprs.dividing import among, divided, flattened, only, reached
from thunks._kernels.native.loader import is_available
from thunks._rewrite.fusion._choice import is_plain, makes_a_matrix
from thunks._rewrite.fusion._stages import in_stages

fused_p: Any = Primitive("thunks_fused")
fused_p.multiple_results = True


def call(
    jaxpr: Jaxpr, xs: Arrays, batched: Mask, size: int | None, wanted: Mask | None = None
) -> Arrays:
    """The `wanted` results, with None for the others. An operand that they ignore may be None."""
    wanted = [True] * len(jaxpr.outvars) if wanted is None else wanted
    jaxpr, read = only(jaxpr, wanted)
    run = fused_p.bind if jaxpr.eqns else _unfused
    ys = run(*select(xs, read), jaxpr=jaxpr, batched=(*select(batched, read),), size=size)
    return scatter(ys, wanted)


def _unfused(*xs: Array, jaxpr: Jaxpr, batched: Mask, size: int | None) -> Arrays:
    f = functools.partial(eval_jaxpr, jaxpr, ())
    if size is None:
        return f(*xs)
    return jax.vmap(f, tuple(0 if b else None for b in batched), axis_size=size)(*xs)


def _types(*_: Aval, jaxpr: Jaxpr, batched: Mask, size: int | None) -> list[Aval]:
    avals: list[Aval] = [v.aval for v in jaxpr.outvars]
    if size is None:
        return avals
    return [array_type(a, (size, *a.shape), a.dtype).update(weak_type=a.weak_type) for a in avals]


def _linear(
    f: Flat, avals: Sequence[Aval], xs: Arrays, batched: Mask, size: int | None, fixed: int
) -> Arrays:
    """A fused `f`, which is linear in all but its first `fixed` arguments. None stands for zero."""
    jaxpr, consts = flattened(f, avals)
    count = len(consts) + fixed
    moved = reached(jaxpr, [i >= count for i in range(len(jaxpr.invars))])
    batched = [False] * len(consts) + [*batched]
    return call(jaxpr, [*consts, *xs], batched, size, among(jaxpr.outvars, moved))


def _jvp(
    xs: Arrays, tangents: Arrays, *, jaxpr: Jaxpr, batched: Mask, size: int | None
) -> tuple[Arrays, Arrays]:
    moving = present(map(nonzero, tangents))
    inexact = [has_tangent(v.aval) for v in jaxpr.outvars]

    def pushforward(*args: Array) -> Arrays:
        def f(*xs: Array) -> Arrays:
            return select(eval_jaxpr(jaxpr, (), *xs), inexact)

        return jvp_along(f, args[: len(xs)], moving, args[len(xs) :])[1]

    def doubled(items: Sequence[Any]) -> list[Any]:
        return [*items, *select(items, moving)]

    ys = fused_p.bind(*xs, jaxpr=jaxpr, batched=batched, size=size)
    avals, operands = doubled([v.aval for v in jaxpr.invars]), [*xs, *select(tangents, moving)]
    dys = scatter(_linear(pushforward, avals, operands, doubled(batched), size, len(xs)), inexact)
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in ys)
    return ys, [zero if dy is None else dy for zero, dy in zip(zeros, dys)]


def _transpose(dys: Arrays, *xs: Any, jaxpr: Jaxpr, batched: Mask, size: int | None) -> Arrays:
    given, linear = present(map(nonzero, dys)), [*map(ad.is_undefined_primal, xs)]
    known, inputs = [not x for x in linear], [v.aval for v in jaxpr.invars]
    count = sum(known)

    def pullback(*args: Array) -> Arrays:
        def f(*xs: Array) -> Arrays:
            return select(eval_jaxpr(jaxpr, (), *xs), given)

        of_linear = restrict(f, scatter(args[:count], known), linear)
        return jax.linear_transpose(of_linear, *select(inputs, linear))([*args[count:]])

    avals = [*select(inputs, known), *(v.aval for v in select(jaxpr.outvars, given))]
    operands = [*select(xs, known), *select(dys, given)]
    are_batched = [*select(batched, known), *[size is not None] * sum(given)]
    dxs = scatter(_linear(pullback, avals, operands, are_batched, size, count), linear)
    return [dx if dx is None or size is None or b else dx.sum(0) for dx, b in zip(dxs, batched)]


def _batch(
    xs: Arrays, axes: Sequence[int | None], *, jaxpr: Jaxpr, batched: Mask, size: int | None
) -> tuple[Arrays, list[int | None]]:
    """What the batch shares is computed once, as are the covariances of filters with one model."""
    mapped, varying = present(axes), reached(jaxpr, [True] * len(xs))
    head, tail = divided(jaxpr, mapped, lambda eqn: any(among(eqn.invars, varying)))
    passed = call(head, xs, batched, size)
    xs = [*passed, *(x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(xs, axes))]
    mapped, batched = [False] * len(passed) + mapped, [size is not None] * len(passed) + [*batched]

    is_mapped = among(tail.outvars, reached(tail, mapped))
    shared = call(tail, xs, batched, size, [not m for m in is_mapped])
    own = scatter(_over_batch(tail, xs, mapped, batched, size, is_mapped), is_mapped)
    return [y if m else x for x, y, m in zip(shared, own, is_mapped)], [
        0 if m else None for m in is_mapped
    ]


def _over_batch(
    jaxpr: Jaxpr, xs: Arrays, mapped: Mask, batched: Mask, size: int | None, wanted: Mask
) -> Arrays:
    count = len(select(xs, mapped)[0])
    jaxpr, read = only(jaxpr, wanted)
    xs, mapped, batched = (select(items, read) for items in (xs, mapped, batched))
    # XLA applies a shared matrix to a batch of vectors in one product, which is faster.
    if not (any(map(makes_a_matrix, jaxpr.eqns)) and all(is_plain(jax.typeof(x)) for x in xs)):
        f = functools.partial(_unfused, jaxpr=jaxpr, batched=batched, size=size)
        return jax.vmap(f, tuple(0 if m else None for m in mapped), axis_size=count)(*xs)
    if size is None:
        return call(jaxpr, xs, mapped, count)

    def merged(x: Array, is_mapped: bool, is_batched: bool) -> Array:
        if not (is_mapped or is_batched):
            return x
        x = jnp.expand_dims(x, [i for i, has in enumerate([is_mapped, is_batched]) if not has])
        return jnp.broadcast_to(x, (count, size, *x.shape[2:])).reshape(count * size, *x.shape[2:])

    either = [m or b for m, b in zip(mapped, batched)]
    ys = call(jaxpr, [*map(merged, xs, mapped, batched)], either, count * size)
    return [y.reshape(count, size, *y.shape[1:]) for y in ys]


def _known_results(xs: Arrays, *, jaxpr: Jaxpr, batched: Mask, size: int | None) -> Arrays:
    unknown = reached(jaxpr, [x is None for x in xs])
    return call(jaxpr, xs, batched, size, [not u for u in among(jaxpr.outvars, unknown)])


def _prune(used: Mask, *context: Any) -> tuple[list[bool], Any]:
    eqn = context[-1]
    jaxpr, read = only(eqn.params["jaxpr"], used)
    params = {**eqn.params, "jaxpr": jaxpr, "batched": (*select(eqn.params["batched"], read),)}
    lean = eqn.replace(
        invars=select(eqn.invars, read), outvars=select(eqn.outvars, used), params=params
    )
    return read, lean if any(used) else None


def _lower(ctx: mlir.LoweringRuleContext, *values: object, **params: Any) -> Any:
    is_native = is_available() and not (is_export(ctx) or is_partitioned(ctx))
    run = in_stages if is_native and params["size"] != 0 else _unfused
    return mlir.lower_fun(functools.partial(run, **params))(ctx, *values)


fused_p.def_impl(_unfused)
fused_p.def_abstract_eval(_types)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
pe.dce_rules[fused_p] = _prune
define_partial_evaluation(fused_p, _known_results)
mlir.register_lowering(fused_p, mlir.lower_fun(_unfused))
mlir.register_lowering(fused_p, _lower, "cpu")
