"""A derivative under `vmap`. A mask says which arrays have the batch axis, in front."""

import contextlib
import dataclasses
from collections.abc import Sequence

import jax

from thunks._base.flat import Arrays, Mask, present, scatter, select
from thunks._compat import Aval, Primitive, batching, cotangent_type, trace, unmapped_aval
from thunks._compat.traces import BatchAxis
from thunks._rules.linear._derivative import NOT_LINEAR, Derivative, Map
from thunks._rules.linear._traced import TracedMap, transpose

Operands = tuple[Arrays, Arrays]  # of a linear map: its residuals, and what it is linear in
Masks = tuple[Mask, Mask]


def batch(
    base: Derivative, axis: BatchAxis, res_mask: Mask, in_mask: Mask, call_mask: Mask
) -> tuple[Derivative, Mask]:
    """`base` for a batch, and which of its output tangents are batched.

    The masks cover the residuals, the input tangents and, where they are known, the function's
    outputs and operands.
    """
    count, origin = len(base.out_avals), base.origin
    value_mask, operand_mask = call_mask[:count], call_mask[count:]

    def widen(avals: Sequence[Aval], mask: Mask) -> list[Aval]:
        mesh_axis = axis.explicit_mesh_axis
        return [unmapped_aval(axis.size, 0, a, mesh_axis) if m else a for a, m in zip(avals, mask)]

    def transposed_pull(used: Mask) -> Map:
        avals = [cotangent_type(a) for a in select(base.out_avals, used)]

        def push(residuals: Arrays, dxs: Arrays) -> Arrays:
            return transpose(lambda dys: base.pull(residuals, scatter(dys, used)), avals, dxs)

        return push

    def find_batched(*xs: jax.Array) -> Arrays:
        operands, push = (xs[: len(res_mask)], xs[len(res_mask) :]), transposed_pull([True] * count)
        out_mask[:] = map_rows(push, axis, operands, (res_mask, in_mask), value_mask)[1]
        return []

    # Each row has its own output tangents, as in a loop. But when it is the call that is batched,
    # JAX expects an output that all rows share to have a shared tangent. Allow that if it is sound.
    residual_avals, in_avals = widen(base.residual_avals, res_mask), widen(base.in_avals, in_mask)
    out_mask = [any([*res_mask, *in_mask, *value_mask])] * count
    partly_shared = False
    if (
        origin
        and any(operand_mask)
        and in_mask == [operand_mask[i] for i in origin.wanted]
        and out_mask != value_mask
    ):
        if origin.is_collective(axis):
            out_mask = list(value_mask)
        else:
            with contextlib.suppress(*NOT_LINEAR):
                trace(find_batched, [*residual_avals, *in_avals])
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
        push, mask = transposed_pull(used), select(out_mask, used)
        return transpose(
            lambda dxs: _map_and_sum(push, axis, (residuals, dxs), (res_mask, in_mask), mask),
            in_avals,
            select(dys, used),
        )

    def is_homogeneous(used: Mask) -> bool:
        """Whether a row's pullback is evidently zero at zero, and calls no other rule."""
        if not origin or not origin.is_traced:
            return False
        split, avals = (
            base.residual_count,
            [cotangent_type(a) for a in select(base.out_avals, used)],
        )
        traced, consts = TracedMap.trace(
            lambda xs: base.pull(xs[:split], scatter(xs[split:], used)),
            [*base.residual_avals, *avals],
        )
        return traced.is_zero_at_zero(len(consts) + split)

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        if partly_shared and any(present(dys)):
            return pull_summing_early(residuals, dys)
        if (
            all(out_mask)
            and not all(in_mask)
            and any(present(dys))
            and is_homogeneous(present(dys))
        ):
            with contextlib.suppress(*NOT_LINEAR):
                return pull_summing_early(residuals, dys)
        return _map_and_sum(base.pull, axis, (residuals, dys), (res_mask, out_mask), in_mask)

    def push(residuals: Arrays, dxs: Arrays) -> Arrays:
        fn = transposed_pull([True] * count) if partly_shared else base.push
        return _map_and_sum(fn, axis, (residuals, dxs), (res_mask, in_mask), out_mask)

    batched = dataclasses.replace(
        base,
        residual_avals=residual_avals,
        in_avals=in_avals,
        out_avals=widen(base.out_avals, out_mask),
        pull=pull,
        push=push,
    )
    return batched, out_mask


def map_rows(
    fn: Map, axis: BatchAxis, operands: Operands, masks: Masks, out_mask: Mask
) -> tuple[Arrays, Mask]:
    """Maps `fn`, and tells which results are batched: those in `out_mask`, and any that vary."""
    batched: list[bool] = []

    def sort_by_batching(*args: Arrays) -> tuple[Arrays, Arrays]:
        ys = fn(*args)
        nonzero = present(ys)
        dims: list[int | None] = []
        _probe_p.bind(*select(ys, nonzero), into=dims)
        batched.extend(m or dim is not None for m, dim in zip(out_mask, scatter(dims, nonzero)))
        return select(ys, batched), select(ys, [not b for b in batched])

    mapped, shared = map(
        iter,
        jax.vmap(
            sort_by_batching,
            in_axes=tuple([0 if m else None for m in mask] for mask in masks),
            out_axes=(0, None),
            axis_name=axis.name,
            axis_size=axis.size,
            spmd_axis_name=axis.spmd_name,
        )(*map(list, operands)),
    )
    return [next(mapped if b else shared) for b in batched], batched


def _map_and_sum(
    fn: Map, axis: BatchAxis, operands: Operands, masks: Masks, out_mask: Mask
) -> Arrays:
    """Maps `fn`, and sums the results outside `out_mask` over the batch."""
    ys, batched = map_rows(fn, axis, operands, masks, out_mask)
    return [y.sum(0) if b and not m else y for y, b, m in zip(ys, batched, out_mask)]


def _report_dims(
    axis: BatchAxis, xs: Arrays, dims: Arrays, *, into: list[int | None]
) -> tuple[Arrays, Arrays]:
    into.extend(dims)
    return xs, dims


# Bound directly inside a `vmap`, it reports which of its operands that `vmap` batches.
_probe_p = Primitive("thunks_probe")
_probe_p.multiple_results = True
batching.fancy_primitive_batchers[_probe_p] = _report_dims
