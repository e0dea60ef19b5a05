"""Runs a rule in JAX's form: `fwd` names the residuals, and `bwd` runs in the backward pass."""

from typing import NamedTuple

import numpy as np
from jax.dtypes import float0

from thunks._base.flat import Arrays, Leaf, Mask, PyTree, Template, scatter, select
from thunks._base.functions import Function, accepted
from thunks._base.slot import arrays_in
from thunks._compat import Aval, CustomVJPPrimal, SymbolicZero, cotangent_type, valid_jaxtype, zeros
from thunks._compat.rules import forward_or_plain
from thunks._rules._call import BoundCall, ForwardPass, Outputs
from thunks._rules._cotangents import run_pullback


class VJPRule(NamedTuple):
    fwd: Function
    bwd: Function
    symbolic_zeros: bool
    optimize_remat: bool

    def __call__(self, call: BoundCall, operands: Arrays, wanted: Mask) -> ForwardPass:
        def forward(*operands: Leaf) -> PyTree:
            return call.invoke(self.fwd, self._arguments(call, operands, wanted), operands)

        if self.optimize_remat:
            result = forward_or_plain(forward, call.evaluate, operands)
        else:
            result = forward(*operands)
        outputs, ys, saved = call.unpack(result, "fwd", "residuals")
        template, residuals = Template.split(saved, valid_jaxtype)
        if template.rest and arrays_in(template.rest):
            raise TypeError(
                f"{call.name}: fwd's residuals hide arrays in a closure or object that is no "
                "pytree. Return the arrays themselves, or use defrule, whose pullback may close "
                "over anything."
            )
        count = len(residuals)

        def pull(residuals: Arrays, dys: Arrays) -> Arrays:
            statics = scatter(residuals[count:], call.is_static)
            options = accepted(self.bwd, call.defaults | call.options(statics))
            bwd, args, options = call.reopened((self.bwd, call.statics(statics), options), statics)
            saved, dy = template.fill(iter(residuals)), self._cotangent(outputs, dys)
            return run_pullback(call, wanted, lambda dy: bwd(*args, saved, dy, **options), dy)

        return ForwardPass(outputs, ys, [*residuals, *select(operands, call.is_static)], pull)

    def _arguments(self, call: BoundCall, operands: Arrays, wanted: Mask) -> list[PyTree]:
        if not self.symbolic_zeros:
            return call.positional(operands)
        marked = [*map(CustomVJPPrimal, operands, wanted)]
        return [
            a.fill(operands) if a.is_static else a.fill(marked, lambda x: CustomVJPPrimal(x, False))
            for a in call.arguments
            if not a.is_keyword
        ]

    def _cotangent(self, outputs: Outputs, dys: Arrays) -> PyTree:
        """The cotangent of the whole value, with zeros spelled as `jax.custom_vjp` spells them."""

        def zero(aval: Aval) -> Leaf:
            if self.symbolic_zeros:
                return SymbolicZero(aval)
            return np.zeros(aval.shape, float0) if aval.dtype == float0 else zeros(aval)

        leaves = zip(scatter(dys, outputs.inexact), outputs.avals)
        return outputs.tree.unflatten(
            zero(cotangent_type(a)) if dy is None else dy for dy, a in leaves
        )
