"""Maps a derivative over a batch. A mask says which arrays have the batch axis, in front."""

import contextlib
import dataclasses
from collections.abc import Sequence

from thunks._base.flat import Arrays, Flat, Mask, present, scatter, select
from thunks._compat import Aval, cotangent_type, unmapped_aval
from thunks._compat.rules import batched_results, vmap_along
from thunks._compat.traces import BatchAxis, is_named
from thunks._rules.linear._derivative import Derivative, Map
from thunks._rules.linear._traced import transpose


def batch(
    base: Derivative, axis: BatchAxis, res_mask: Mask, in_mask: Mask, call_mask: Mask
) -> tuple[Derivative, Mask]:
    """Returns `base` for a batch, and which of its output tangents are batched.

    The masks cover the residuals, the input tangents and, where they are known, the function's
    outputs and operands.
    """
    count, origin = len(base.out_avals), base.origin
    value_mask, operand_mask = call_mask[:count], call_mask[count:]

    def widen(avals: Sequence[Aval], mask: Mask) -> list[Aval]:
        mesh_axis = axis.explicit_mesh_axis
        return [unmapped_aval(axis.size, 0, a, mesh_axis) if m else a for a, m in zip(avals, mask)]

    def flat(fn: Map) -> Flat:
        return lambda *xs: fn(xs[: base.residual_count], xs[base.residual_count :])

    def mapped(fn: Map, x_mask: Mask, y_mask: Mask) -> Map:
        """Maps `fn` over the rows, and sums its results outside `y_mask` over them."""
        rows = vmap_along(axis, flat(fn), _dims(res_mask, x_mask), _dims(y_mask))
        return lambda residuals, xs: rows(*residuals, *xs)

    def transposed_pull(used: Mask, evidently: bool = False) -> Map:
        avals = [cotangent_type(a) for a in select(base.out_avals, used)]
        return lambda residuals, dxs: transpose(
            lambda dys: base.pull(residuals, scatter(dys, used)), avals, dxs, evidently
        )

    # Each row has its own output tangents, as in a loop. But when it is the call that is batched,
    # JAX expects an output that all rows share to have a shared tangent. Allow that if it is sound.
    residual_avals, in_avals = widen(base.residual_avals, res_mask), widen(base.in_avals, in_mask)
    out_mask, partly_shared = [any([*res_mask, *in_mask, *value_mask])] * count, False
    by_transposing = transposed_pull([True] * count)
    is_call = origin and any(operand_mask) and in_mask == [operand_mask[i] for i in origin.wanted]
    if origin and is_call and out_mask != value_mask:
        if is_named(axis) and origin.is_collective(axis):
            out_mask = list(value_mask)
        else:
            dims, avals = _dims(res_mask, in_mask), [*residual_avals, *in_avals]
            with contextlib.suppress(Exception):  # the pullback is not linear
                found = batched_results(axis, flat(by_transposing), dims, avals)
                out_mask = [a or b for a, b in zip(value_mask, found)]
            partly_shared = not all(out_mask)
        if origin.is_staged and out_mask != value_mask:
            raise TypeError(
                f"{base.name}: under vmap, an output is the same for all rows but its derivative "
                "may not be, and a compiled function has room for only one cotangent. Broadcast "
                "the shared arguments along the mapped axis first."
            )

    def pull_summing_early(residuals: Arrays, dys: Arrays) -> Arrays:
        """Turns a batch of outer products, summed for a shared matrix, into one matrix product.

        JAX sums as early as it can when it transposes a batched linear map, so transpose twice.
        That also counts the cotangent of a shared output once, rather than once a row.
        """
        used = present(dys)
        push = mapped(transposed_pull(used, not partly_shared), in_mask, select(out_mask, used))
        return transpose(lambda dxs: push(residuals, dxs), in_avals, select(dys, used))

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        if any(present(dys)) and partly_shared:
            return pull_summing_early(residuals, dys)
        if any(present(dys)) and all(out_mask) and not all(in_mask) and origin and origin.is_traced:
            with contextlib.suppress(Exception):  # likewise
                return pull_summing_early(residuals, dys)
        return mapped(base.pull, out_mask, in_mask)(residuals, dys)

    batched = dataclasses.replace(
        base,
        residual_avals=residual_avals,
        in_avals=in_avals,
        out_avals=widen(base.out_avals, out_mask),
        pull=pull,
        push=mapped(by_transposing if partly_shared else base.push, in_mask, out_mask),
    )
    return batched, out_mask


def _dims(*masks: Mask) -> list[int | None]:
    return [0 if m else None for mask in masks for m in mask]
