"""Defines the linear primitive that stands for a rule's derivative.

Its operands are the residuals, the input tangents and, optionally, the function's outputs and
operands. It never reads those last ones: they only tell `vmap` what is batched, and dead-code
elimination removes them before anything is kept for a backward pass.
"""

import dataclasses
import functools

import jax
from jax.extend.core import JaxprEqn

from thunks._base.flat import Arrays, Leaf, Mask, jvp_along, restrict, scatter, select
from thunks._compat import Primitive, ad, batching, expand_before_lowering, mlir, pe, zeros
from thunks._compat.traces import BatchAxis
from thunks._rules.linear._batching import batch
from thunks._rules.linear._derivative import Derivative, Map, push_from

derivative_p = Primitive("thunks_derivative")
derivative_p.multiple_results = True


def _split(operands: Arrays, pullback: Derivative) -> tuple[Arrays, Arrays, Arrays]:
    i = pullback.residual_count
    j = i + len(pullback.in_avals)
    return operands[:i], operands[i:j], operands[j:]


def _evaluate(*operands: Leaf, pullback: Derivative) -> Arrays:
    residuals, dxs, _ = _split(operands, pullback)
    return pullback(*residuals, *dxs)


def _transpose(dys: Arrays, *operands: Leaf, pullback: Derivative) -> Arrays:
    dys = [None if type(dy) is ad.Zero else dy for dy in dys]
    if pullback.origin is None and all(dy is None for dy in dys):
        return [None] * len(operands)
    residuals, dxs, unread = _split(operands, pullback)
    linear = [ad.is_undefined_primal(x) for x in residuals]
    if any(linear):  # these residuals are tangents themselves, in a higher derivative
        pull = restrict(lambda *residuals: pullback.pull(residuals, dys), residuals, linear)
        pulled, vjp = jax.vjp(pull, *(zeros(x.aval) for x in select(residuals, linear)))
        known = [zeros(dx.aval) if ad.is_undefined_primal(dx) else dx for dx in dxs]
        dresiduals = vjp([None if ct is None else dx for ct, dx in zip(pulled, known)])
    else:
        pulled, dresiduals = pullback.pull(residuals, dys), ()
    dxs = [ct if ad.is_undefined_primal(dx) else None for ct, dx in zip(pulled, dxs)]
    return [*scatter(dresiduals, linear), *dxs, *[None] * len(unread)]


def _jvp(operands: Arrays, tangents: Arrays, *, pullback: Derivative) -> tuple[Arrays, Arrays]:
    """Applies the product rule, with a term for moving tangents and one for moving residuals."""
    residuals, dxs, _ = _split(operands, pullback)
    dresiduals, ddxs, _ = _split(tangents, pullback)
    dys = derivative_p.bind(*operands, pullback=pullback)
    ddys = [ad.Zero(aval) for aval in pullback.out_avals]
    if any(type(t) is not ad.Zero for t in ddxs):
        ddxs = [ad.instantiate_zeros(t) for t in ddxs]
        ddys = derivative_p.bind(*residuals, *ddxs, pullback=pullback)
    if any(moving := [type(t) is not ad.Zero for t in dresiduals]):
        dresiduals = select(dresiduals, moving)
        if pullback.has_jvp:
            term = _along(pullback.push, residuals, moving, dresiduals, dxs)
        else:
            second = _differentiated(pullback, moving)
            term = derivative_p.bind(*residuals, *dresiduals, *dxs, pullback=second)
        ddys = [ad.add_tangents(a, b) for a, b in zip(ddys, term)]
    return dys, ddys


def _differentiated(base: Derivative, moving: Mask) -> Derivative:
    """Returns the change in `base` as its residuals move. Their tangents become residuals too.

    Transposing first and differentiating after would drop the rules that the pullback calls.
    """
    count = base.residual_count

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        return _along(base.pull, residuals[:count], moving, residuals[count:], dys)

    labels = ["an argument"] * len(base.in_avals)
    tangent_avals = [a.to_tangent_aval() for a in select(base.residual_avals, moving)]
    return dataclasses.replace(
        base,
        residual_avals=[*base.residual_avals, *tangent_avals],
        pull=pull,
        push=functools.partial(push_from, pull, base.name, base.out_avals, labels),
        origin=None,
    )


def _along(fn: Map, residuals: Arrays, moving: Mask, dresiduals: Arrays, xs: Arrays) -> Arrays:
    return jvp_along(lambda *residuals: fn(residuals, xs), residuals, moving, dresiduals)[1]


def _batch(
    axis: BatchAxis, operands: Arrays, dims: Arrays, *, pullback: Derivative
) -> tuple[Arrays, list[int | None]]:
    operands = [x if d is None else batching.bdim_at_front(x, d, 1) for x, d in zip(operands, dims)]
    batched, out_mask = batch(pullback, axis, *_split([d is not None for d in dims], pullback))
    return derivative_p.bind(*operands, pullback=batched), [0 if m else None for m in out_mask]


def _eliminate_dead_code(used: Mask, *context: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    eqn = context[-1]  # JAX 0.12 passes one more argument before it
    residuals, dxs, unread = _split(eqn.invars, eqn.params["pullback"])
    read = [any(used)] * (len(residuals) + len(dxs)) + [False] * len(unread)
    return read, eqn.replace(invars=[*residuals, *dxs]) if any(used) else None


derivative_p.def_impl(_evaluate)
derivative_p.def_abstract_eval(lambda *avals, pullback: pullback.out_avals)
expand_before_lowering(derivative_p, _evaluate)
mlir.register_lowering(derivative_p, mlir.lower_fun(_evaluate))
ad.primitive_transposes[derivative_p] = _transpose
ad.primitive_jvps[derivative_p] = _jvp
batching.fancy_primitive_batchers[derivative_p] = _batch
pe.dce_rules[derivative_p] = _eliminate_dead_code
