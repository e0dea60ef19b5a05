"""Gives `optimize_remat` a forward pass that turns into the plain function once its residuals die.

JAX's own primitive for this cannot be differentiated twice. It also crashes if the function has an
unused output, or if `vmap` batches the value of only one of the two functions.
"""

import functools
import itertools

import jax
from jax.extend.core import JaxprEqn

from thunks._base.flat import Arrays, Flat, Mask, PyTree, Template, jvp_along, select
from thunks._compat import (
    Jaxpr,
    Primitive,
    ad,
    batching,
    eval_jaxpr,
    mlir,
    pe,
    trace,
    valid_jaxtype,
)
from thunks._compat.rules import batched_results, vmap_along
from thunks._compat.traces import BatchAxis

_forward_p = Primitive("thunks_forward")
_forward_p.multiple_results = True


def forward_or_plain(forward: Flat, plain: Flat, *operands: jax.Array) -> PyTree:
    """Returns `forward(*operands)`, whose leading arrays are the results of `plain(*operands)`."""
    templates = []

    def flat(*xs: jax.Array) -> Arrays:
        template, arrays = Template.split(forward(*xs), valid_jaxtype)
        templates.append(template)
        return arrays

    avals = [*map(jax.typeof, operands)]
    (full, consts), (lean, lean_consts) = trace(flat, avals), trace(plain, avals)
    run = _evaluate if full.effects or lean.effects else _forward_p.bind
    ys = run(*consts, *operands, *lean_consts, *operands, full=full, lean=lean)
    return templates[0].fill(iter(ys))


def _evaluate(*args: jax.Array, full: Jaxpr, lean: Jaxpr) -> Arrays:
    """The operands are those of `full`, and then those of `lean`."""
    return eval_jaxpr(full, (), *args[: len(full.invars)])


def _jvp(args: Arrays, tangents: Arrays, **params: Jaxpr) -> tuple[Arrays, Arrays]:
    moving = [type(t) is not ad.Zero for t in tangents]
    return jvp_along(functools.partial(_evaluate, **params), args, moving, select(tangents, moving))


def _batch(
    axis: BatchAxis, args: Arrays, dims: Arrays, *, full: Jaxpr, lean: Jaxpr
) -> tuple[Arrays, Arrays]:
    forward, count = functools.partial(_evaluate, full=full, lean=lean), len(lean.outvars)

    def plain(*xs: jax.Array) -> Arrays:
        return eval_jaxpr(lean, (), *xs[len(full.invars) :])

    avals = [*map(jax.typeof, args)]
    masks = (batched_results(axis, fn, dims, avals) for fn in (forward, plain))
    out = [0 if any(pair) else None for pair in itertools.zip_longest(*masks)]
    mapped = vmap_along(axis, forward, dims, out), vmap_along(axis, plain, dims, out[:count])
    return forward_or_plain(*mapped, *args), out


def _eliminate_dead_code(used: Mask, *context: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    eqn = context[-1]
    full, lean = eqn.params["full"], eqn.params["lean"]
    split, count = len(full.invars), len(lean.outvars)
    if not any(used) or any(used[count:]):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    params = {"full": lean, "lean": lean}
    plain = eqn.replace(invars=eqn.invars[split:] * 2, outvars=eqn.outvars[:count], params=params)
    return [False] * split + [True] * len(lean.invars), plain


_forward_p.def_impl(_evaluate)
_forward_p.def_abstract_eval(lambda *avals, full, lean: [v.aval for v in full.outvars])
mlir.register_lowering(_forward_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_forward_p] = _jvp
batching.fancy_primitive_batchers[_forward_p] = _batch
pe.dce_rules[_forward_p] = _eliminate_dead_code
