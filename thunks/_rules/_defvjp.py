"""Runs a rule in JAX's form: `fwd` names the residuals, and `bwd` runs in the backward pass."""

from functools import partial

import numpy as np
from jax.dtypes import float0

from thunks._base.flat import Arrays, Leaf, Mask, PyTree, Template, scatter, select
from thunks._base.functions import Function, accepted
from thunks._base.slot import arrays_in
from thunks._compat import Aval, CustomVJPPrimal, SymbolicZero, cotangent_type, valid_jaxtype, zeros
from thunks._rules._call import BoundCall, ForwardPass
from thunks._rules._cotangents import run_pullback
from thunks._rules._remat import forward_or_plain


def run_defvjp(
    fwd: Function,
    bwd: Function,
    symbolic_zeros: bool,
    optimize_remat: bool,
    call: BoundCall,
    operands: Arrays,
    wanted: Mask,
) -> ForwardPass:
    def forward(*xs: Leaf) -> PyTree:
        args = _marked(call, xs, wanted) if symbolic_zeros else call.positional(xs)
        return call.invoke(fwd, args, xs)

    run = partial(forward_or_plain, forward, call.evaluate) if optimize_remat else forward
    outputs, ys, saved = call.unpack(run(*operands), "fwd", "residuals")
    template, residuals = Template.split(saved, valid_jaxtype)
    if template.rest and arrays_in(template.rest):
        raise TypeError(
            f"{call.name}: fwd's residuals hide arrays in a closure or object that is no pytree. "
            "Return the arrays themselves, or use defrule, whose pullback may close over anything."
        )
    count, zero = len(residuals), SymbolicZero if symbolic_zeros else _zeros

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        statics = scatter(residuals[count:], call.is_static)
        options = accepted(bwd, call.defaults | call.options(statics))
        fn, args, options = call.reopened((bwd, call.statics(statics), options), statics)
        leaves = zip(scatter(dys, outputs.inexact), outputs.avals)
        dy = outputs.tree.unflatten(zero(cotangent_type(a)) if d is None else d for d, a in leaves)
        saved = template.fill(iter(residuals))
        return run_pullback(call, wanted, lambda dy: fn(*args, saved, dy, **options), dy)

    return ForwardPass(outputs, ys, [*residuals, *select(operands, call.is_static)], pull)


def _marked(call: BoundCall, operands: Arrays, wanted: Mask) -> list[PyTree]:
    """Returns the positional arguments, in which each leaf says whether it is `perturbed`."""
    marked = [*map(CustomVJPPrimal, operands, wanted)]
    return [
        a.fill(operands) if a.is_static else a.fill(marked, lambda x: CustomVJPPrimal(x, False))
        for a in call.arguments
        if not a.is_keyword
    ]


def _zeros(aval: Aval) -> Leaf:
    return np.zeros(aval.shape, float0) if aval.dtype == float0 else zeros(aval)
