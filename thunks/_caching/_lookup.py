"""The primitive that looks a computation up at run time.

It takes the references that the store keeps, if any, and then the arguments. It stays whole under
every transformation, so none of them sees a callback or a write to a reference.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from thunks._base.flat import Arrays, Mask, restrict, scatter, select
from thunks._caching._computation import Computation
from thunks._caching._derivatives import Direction, ForwardPass
from thunks._compat import (
    Aval,
    Primitive,
    ad,
    batching,
    communicates,
    expand_before_lowering,
    mlir,
    outward_effects,
    with_spec,
)
from thunks._compat.settings import settings
from thunks._rules.linear import Derivative, derivative_p

_lookup_p = Primitive("thunks_memoize")
_lookup_p.multiple_results = True


def lookup(c: Computation, *args: jax.Array) -> Arrays:
    return _lookup_p.bind(*c.state, *args, computation=c)


def _split(operands: Arrays, c: Computation) -> tuple[Arrays, Arrays]:
    return operands[: len(c.state)], operands[len(c.state) :]


def _step(*operands: jax.Array, computation: Computation) -> Arrays:
    return computation.store.step(computation, *_split(operands, computation))


def _impl(*operands: jax.Array, computation: Computation) -> Arrays:
    return computation.store.eager(computation, settings(), _split(operands, computation)[1])


def _abstract_eval(*avals: Aval, computation: Computation) -> tuple[list[Aval], set[object]]:
    return computation.out_avals, outward_effects(computation.jaxpr)


def _rows(c: Computation, mask: Mask, *operands: jax.Array) -> Arrays:
    """One row after another, so that each hits or misses alone and equal rows compute once."""
    row = restrict(functools.partial(_lookup_p.bind, computation=c), operands, mask)
    rows = select(operands, mask)
    ys = lax.map(lambda xs: row(*xs), [_leading_axis_on(None, x) for x in rows])
    return [_leading_axis_on(jax.typeof(rows[0]).sharding.spec[0], y) for y in ys]


def _leading_axis_on(mesh_axis: object, x: jax.Array) -> jax.Array:
    return with_spec(x, mesh_axis, *jax.typeof(x).sharding.spec[1:])


def _batch(
    axis: object, operands: Arrays, dims: Sequence[int | None], *, computation: Computation
) -> tuple[Arrays, Sequence[int | None]]:
    if not any(mask := tuple(d is not None for d in dims)):
        results = _lookup_p.bind(*operands, computation=computation)
        return results, [None] * len(results)
    operands = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims)]
    rows = computation.once(mask, lambda: jax.jit(functools.partial(_rows, computation, mask)))
    return rows(*operands), [0] * len(computation.out_avals)


def _jvp(operands: Arrays, tangents: Arrays, *, computation: Computation) -> tuple[Arrays, Arrays]:
    """The derivative in each mode is another memoized computation, keyed on its direction too."""
    c = computation
    (state, args), dxs = _split(operands, c), _split(tangents, c)[1]
    wanted = tuple(type(t) is not ad.Zero and jax.typeof(t).dtype != jax.dtypes.float0 for t in dxs)
    maps = Direction(c, wanted)
    is_moving = bool(maps.in_avals and maps.out_avals)
    if c.keeps_residuals and is_moving:
        maps = c.once(("pass", wanted), lambda: ForwardPass(c, wanted))
        results, point = maps.split(args, _lookup_p.bind(*operands, computation=maps.forward))
    else:
        results, point = _lookup_p.bind(*operands, computation=c), args

    def apply(linear: Computation, *operands: jax.Array) -> Arrays:
        if communicates(linear.jaxpr):  # it sums over devices, so no one key determines it
            return linear(*_split(operands, linear)[1])
        return _lookup_p.bind(*operands, computation=linear)

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        used = tuple(dy is not None for dy in dys)
        return apply(maps.vjp(used), *residuals, *select(dys, used))

    def push(residuals: Arrays, dxs: Arrays) -> Arrays:
        return apply(maps.jvp(), *residuals, *dxs)

    dys: Arrays = [None] * len(maps.out_avals)
    if is_moving:
        residuals = [*state, *point]
        derivative = Derivative(
            name=c.name,
            residual_avals=[*map(jax.typeof, residuals)],
            in_avals=maps.in_avals,
            out_avals=maps.out_avals,
            pull=pull,
            push=push,
            has_jvp=True,
        )
        dys = derivative_p.bind(*residuals, *select(dxs, wanted), pullback=derivative)
    return results, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if dy is None else dy
        for y, dy in zip(results, scatter(dys, maps.inexact))
    ]


_lookup_p.def_impl(_impl)
_lookup_p.def_effectful_abstract_eval(_abstract_eval)
expand_before_lowering(_lookup_p, _step)
mlir.register_lowering(_lookup_p, mlir.lower_fun(_step))
ad.primitive_jvps[_lookup_p] = _jvp
batching.fancy_primitive_batchers[_lookup_p] = _batch
