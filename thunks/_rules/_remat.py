"""`optimize_remat`: a forward pass that turns into the plain function once its residuals die."""

import functools

import jax
from jax.extend.core import JaxprEqn

from thunks._base.flat import Arrays, Flat, Mask, jvp_along, present, select
from thunks._compat import Jaxpr, Primitive, ad, batching, eval_jaxpr, mlir, pe, trace
from thunks._compat.traces import BatchAxis
from thunks._rules.linear._batching import map_rows

_forward_p = Primitive("thunks_forward")
_forward_p.multiple_results = True


def forward_or_plain(forward: Flat, plain: Flat, operands: Arrays) -> Arrays:
    """`forward(*operands)`, whose leading results are those of `plain(*operands)`."""
    avals = [jax.typeof(x) for x in operands]
    (full, consts), (lean, lean_consts) = trace(forward, avals), trace(plain, avals)
    if full.effects or lean.effects:
        return eval_jaxpr(full, (), *consts, *operands)
    return _forward_p.bind(*consts, *operands, *lean_consts, *operands, full=full, lean=lean)


def _evaluate(*args: jax.Array, full: Jaxpr, lean: Jaxpr) -> Arrays:
    """The operands are those of `full`, and then those of `lean`."""
    return eval_jaxpr(full, (), *args[: len(full.invars)])


def _jvp(args: Arrays, tangents: Arrays, **params: Jaxpr) -> tuple[Arrays, Arrays]:
    moving = [type(t) is not ad.Zero for t in tangents]
    return jvp_along(functools.partial(_evaluate, **params), args, moving, select(tangents, moving))


def _batch(
    axis: BatchAxis, args: Arrays, dims: Arrays, *, full: Jaxpr, lean: Jaxpr
) -> tuple[Arrays, list[int | None]]:
    args = [x if d is None else batching.bdim_at_front(x, d, 1) for x, d in zip(args, dims)]
    mask, split, out_mask = present(dims), len(full.invars), [False] * len(full.outvars)

    def mapped(jaxpr: Jaxpr, part: slice, *args: jax.Array) -> Arrays:
        """`full` is mapped first, so `lean` batches the same results as it does."""
        operands, masks = (args[part], ()), (mask[part], ())
        ys, batched = map_rows(
            lambda xs, _: eval_jaxpr(jaxpr, (), *xs), axis, operands, masks, out_mask
        )
        if jaxpr is full:
            out_mask[:] = batched
        return ys

    forward = functools.partial(mapped, full, slice(split))
    plain = functools.partial(mapped, lean, slice(split, None))
    return forward_or_plain(forward, plain, args), [0 if m else None for m in out_mask]


def _eliminate_dead_code(used: Mask, *context: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    eqn = context[-1]
    full, lean = eqn.params["full"], eqn.params["lean"]
    split, count = len(full.invars), len(lean.outvars)
    if not any(used):
        return [False] * len(eqn.invars), None
    if any(used[count:]):
        return [True] * len(eqn.invars), eqn
    plain = eqn.replace(
        invars=eqn.invars[split:] * 2,
        outvars=eqn.outvars[:count],
        params={"full": lean, "lean": lean},
    )
    return [False] * split + [True] * len(lean.invars), plain


_forward_p.def_impl(_evaluate)
_forward_p.def_abstract_eval(lambda *avals, full, lean: [v.aval for v in full.outvars])
mlir.register_lowering(_forward_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_forward_p] = _jvp
batching.fancy_primitive_batchers[_forward_p] = _batch
pe.dce_rules[_forward_p] = _eliminate_dead_code
