"""The linear primitive that stands for a rule's derivative.

Its operands are the residuals, the input tangents and, optionally, the function's outputs. It
never reads those last ones: they only tell `vmap` which outputs are batched, and dead-code
elimination removes them before anything is kept for a backward pass.
"""

from collections.abc import Sequence
from typing import Any

import jax

from thunks._jax import Primitive, ad, batching, mlir, pe
from thunks._rules._batching import batch
from thunks._rules._pullback import Arrays, Pullback, scatter, select

derivative_p = Primitive("thunks_derivative")
derivative_p.multiple_results = True


def _split(operands: Sequence[Any], pullback: Pullback) -> tuple[Arrays, Arrays, Arrays]:
    i = pullback.residual_count
    j = i + len(pullback.in_avals)
    return operands[:i], operands[i:j], operands[j:]


def _evaluate(*operands: Any, pullback: Pullback) -> Arrays:
    residuals, dxs, _ = _split(operands, pullback)
    return pullback(*residuals, *dxs)


def _transpose(dys: Arrays, *operands: Any, pullback: Pullback) -> Arrays:
    residuals, dxs, outputs = _split(operands, pullback)
    if any(map(ad.is_undefined_primal, residuals)):
        raise NotImplementedError(f"{pullback.name}: a derivative is linear only in its tangents.")
    dys = [None if type(dy) is ad.Zero else dy for dy in dys]
    if all(dy is None for dy in dys):
        return [None] * len(operands)
    pulled = zip(pullback.pull(residuals, dys), dxs)
    dxs = [ct if ad.is_undefined_primal(dx) else None for ct, dx in pulled]
    return [*[None] * len(residuals), *dxs, *[None] * len(outputs)]


def _jvp(operands: Arrays, tangents: Arrays, *, pullback: Pullback) -> tuple[Arrays, Arrays]:
    """The product rule: one term for moving tangents, and one for moving residuals."""
    residuals, dxs, outputs = _split(operands, pullback)
    dresiduals, ddxs, _ = _split(tangents, pullback)
    dys = derivative_p.bind(*operands, pullback=pullback)
    ddys = [ad.Zero(aval) for aval in pullback.out_avals]
    if any(type(t) is not ad.Zero for t in ddxs):
        ddxs = [ad.instantiate_zeros(t) for t in ddxs]
        ddys = derivative_p.bind(*residuals, *ddxs, *outputs, pullback=pullback)
    if any(moving := [type(t) is not ad.Zero for t in dresiduals]):

        def push(*moved: Any) -> Arrays:
            merged = [r if m is None else m for r, m in zip(residuals, scatter(moved, moving))]
            return pullback.push(merged, dxs)

        _, term = jax.jvp(push, select(residuals, moving), select(dresiduals, moving))
        ddys = [ad.add_tangents(a, b) for a, b in zip(ddys, term)]
    return dys, ddys


def _batch(axis: Any, operands: Arrays, dims: Arrays, *, pullback: Pullback) -> tuple[Any, Any]:
    operands = [x if d is None else batching.bdim_at_front(x, d, 1) for x, d in zip(operands, dims)]
    batched, out_mask = batch(pullback, axis, *_split([d is not None for d in dims], pullback))
    return derivative_p.bind(*operands, pullback=batched), [0 if m else None for m in out_mask]


def _eliminate_dead_code(used: Sequence[bool], *context: Any) -> tuple[list[bool], Any]:
    eqn = context[-1]  # JAX 0.12 passes one more argument before it
    residuals, dxs, outputs = _split(eqn.invars, eqn.params["pullback"])
    read = [any(used)] * (len(residuals) + len(dxs)) + [False] * len(outputs)
    return read, eqn.replace(invars=[*residuals, *dxs]) if any(used) else None


derivative_p.def_impl(_evaluate)
derivative_p.def_abstract_eval(lambda *avals, pullback: pullback.out_avals)
mlir.register_lowering(derivative_p, mlir.lower_fun(_evaluate))
ad.primitive_transposes[derivative_p] = _transpose
ad.primitive_jvps[derivative_p] = _jvp
batching.fancy_primitive_batchers[derivative_p] = _batch
pe.dce_rules[derivative_p] = _eliminate_dead_code
