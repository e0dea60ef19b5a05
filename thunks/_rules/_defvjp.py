"""Rules in JAX's form: `fwd` names the residuals, and `bwd` runs in the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from thunks._compat import Aval, CustomVJPPrimal, SymbolicZero, valid_jaxtype, zeros
from thunks._flat import Arrays, Template, scatter, select
from thunks._functions import accepted
from thunks._linear._record import Record
from thunks._rules._call import Call
from thunks._rules._cotangents import run_pullback
from thunks._rules._remat import forward_or_plain
from thunks._rules._reverse import Forward, Outputs, deferred, pair
from thunks._rules._shard_map import summed_over_devices
from thunks._slot import arrays_in


@dataclass(frozen=True)
class VJPRule:
    fwd: Callable[..., Any]
    bwd: Callable[..., Any]
    symbolic_zeros: bool
    optimize_remat: bool

    def __call__(self, call: Call, operands: Arrays, wanted: Sequence[bool]) -> Forward:
        static = [a.is_static for a in call.arguments for _ in range(a.start, a.stop)]
        layouts: list[tuple[Outputs, Template]] = []

        def forward(*operands: Any) -> Arrays:
            inputs: Arrays = operands
            if self.symbolic_zeros:
                inputs = [
                    x if s else CustomVJPPrimal(x, w) for x, s, w in zip(operands, static, wanted)
                ]
            value, saved = pair(call, call.invoke(self.fwd, inputs), "fwd", "residuals")
            template, residuals = Template.split(saved, valid_jaxtype)
            if arrays_in(template.leaves):
                raise TypeError(
                    f"{call.name}: fwd's residuals hide arrays in a closure or object that is no "
                    "pytree. Return the arrays themselves, or use defrule, whose pullback may "
                    "close over anything."
                )
            layouts.append((Outputs.of(call, value), template))
            return [*jax.tree.leaves(value), *residuals]

        if self.optimize_remat:
            results = forward_or_plain(forward, call.evaluate, operands)
        else:
            results = forward(*operands)
        outputs, template = layouts[0]
        value = outputs.tree.unflatten(results[: len(outputs.avals)])
        residuals = results[len(outputs.avals) :]
        count = len(residuals)

        def run(residuals: Arrays, dys: Arrays) -> tuple[Arrays, Record]:
            given = scatter(residuals[count:], static)
            args = *call.statics(given), template.fill(iter(residuals))
            options = accepted(self.bwd, call.defaults | call.options(given))
            dy = self._cotangent(outputs, dys)
            return run_pullback(call, wanted, lambda dy: self.bwd(*args, dy, **options), dy)

        return deferred(value, outputs, [*residuals, *select(operands, static)], run)

    def apply_with_refs(self, call: Call, operands: Arrays) -> Any:
        """Only `jax.custom_vjp` can carry a mutable reference to a backward pass."""
        passes = []

        def fwd(*primals: CustomVJPPrimal) -> tuple[Any, Arrays]:
            wanted = [
                p.perturbed and not isinstance(a, jax.ref.AbstractRef)
                for p, a in zip(primals, call.avals)
            ]
            forward = self(call, [p.value for p in primals], wanted)
            forward = summed_over_devices(call, wanted, forward)
            passes.append((forward.pull, forward.outputs.inexact, wanted))
            return forward.value, forward.residuals

        def bwd(residuals: Arrays, dy: Any) -> tuple[Any, ...]:
            pull, inexact, wanted = passes[-1]
            dys = [None if type(x) is SymbolicZero else x for x in jax.tree.leaves(dy)]
            return tuple(scatter(pull(residuals, select(dys, inexact)), wanted))

        function = jax.custom_vjp(lambda *operands: call.invoke(call.fun, operands))
        function.defvjp(fwd, bwd, symbolic_zeros=True)
        return function(*operands)

    def _cotangent(self, outputs: Outputs, dys: Arrays) -> Any:
        """The cotangent of the whole value, with zeros spelled as `jax.custom_vjp` spells them."""

        def zero(aval: Aval) -> Any:
            if self.symbolic_zeros:
                return SymbolicZero(aval)
            if aval.dtype == jax.dtypes.float0:
                return np.zeros(aval.shape, aval.dtype)
            return zeros(aval)

        leaves = zip(scatter(dys, outputs.inexact), outputs.avals)
        return outputs.tree.unflatten(
            zero(a.to_ct_aval()) if dy is None else dy for dy, a in leaves
        )
