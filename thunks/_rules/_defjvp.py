"""Runs a forward rule, which has the form that `jax.custom_jvp.defjvp` takes."""

import jax
import jax.numpy as jnp

from thunks._base.flat import Arrays, Leaf
from thunks._base.functions import Function
from thunks._compat import SymbolicZero, zeros
from thunks._rules._call import BoundCall


def run_defjvp(
    rule: Function, symbolic_zeros: bool, call: BoundCall, operands: Arrays, dxs: Arrays
) -> tuple[Arrays, Arrays]:
    zero = SymbolicZero if symbolic_zeros else zeros
    dxs = [zero(a.to_tangent_aval()) if dx is None else dx for dx, a in zip(dxs, call.avals)]

    def of_static(x: object) -> Leaf:
        return zero(jax.typeof(x).to_tangent_aval()) if isinstance(x, int) else None

    primals = tuple(a.fill(operands) for a in call.differentiable)
    tangents = tuple(a.fill(dxs, of_static) for a in call.differentiable)
    result = call.invoke(rule, [*call.statics(operands), primals, tangents], operands)
    outputs, ys, tangent = call.unpack(result, "the defjvp rule", "tangent")
    dys, tree = jax.tree.flatten(tangent)
    got, shapes = [getattr(dy, "shape", ()) for dy in dys], [a.shape for a in outputs.avals]
    if tree != outputs.tree or got != shapes:
        raise TypeError(
            f"{call.name}: the defjvp rule's tangent has structure {tree} and shapes {got}. "
            f"Give it the value's: {outputs.tree} and {shapes}."
        )
    return ys, [
        jnp.asarray(dy, a.to_tangent_aval().dtype)
        if is_inexact and type(dy) is not SymbolicZero
        else None
        for dy, a, is_inexact in zip(dys, outputs.avals, outputs.inexact)
    ]
