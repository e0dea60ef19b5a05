"""What the kernels assume about JAX's types and its lowering."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jaxlib._jax import register_custom_call_target

from thunks._compat import Aval


def array_type(like: Aval, shape: Sequence[Any], dtype: Any, spec: Sequence[Any] = ()) -> Aval:
    """A type on the mesh of `like`, which varies over the same axes of a `shard_map`."""
    sharding = like.sharding.update(spec=jax.P(*spec, *[None] * (len(shape) - len(spec))))
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def unvarying(aval: Aval) -> Aval:
    """The type without its `shard_map` axes, which mean nothing once JAX is lowering."""
    return ShapedArray(aval.shape, aval.dtype, sharding=aval.sharding)


def is_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_partitioned(ctx: Any) -> bool:
    """Whether XLA's partitioner may split an operation between devices."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(n > 1 for axis, n in axes.mesh.shape.items() if axis not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1


def is_transpose(value: Any) -> bool:
    """Whether a lowered value is another with its last axis moved, so that undoing it is free."""
    op = value.owner
    if getattr(op, "operation", None) is None or op.operation.name != "stablehlo.transpose":
        return False
    order = list(op.attributes["permutation"])
    return order[-1] == len(order) - 2 and not is_transpose(op.operands[0])


def register_cpu_handler(name: str, handler: Callable[..., object]) -> None:
    """Raises a RuntimeError now if XLA refuses the handler.

    `jax.ffi.register_ffi_target` would wait until JAX starts its CPU client, and then that fails.
    """
    register_custom_call_target(name, jax.ffi.pycapsule(handler), "cpu", api_version=1)
    jax.ffi.register_ffi_target_as_batch_partitionable(name)


def foreign_call(name: str, ctx: Any, rank: int, aliases: dict[int, int]) -> Callable[..., Any]:
    """The lowering rule for a call that XLA may split along its `rank` leading axes."""
    attributes = None
    if rank and is_partitioned(ctx):
        attributes = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(_sharding_rule(ctx, rank)),
        }
    return jax.ffi.ffi_lowering(name, operand_output_aliases=aliases, extra_attributes=attributes)


def _sharding_rule(ctx: Any, rank: int) -> str:
    """In the notation of Shardy, XLA's partitioner, which prescribes the names of the factors."""
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{i}" for i in itertools.count(1)))
    sizes: dict[str, int] = {}

    def factors(shape: Sequence[int]) -> list[str]:
        new = {name: n for n, name in zip(shape, names)}
        sizes.update(new)
        return list(new)

    batch = factors(ctx.avals_out[0].shape[:rank])
    operands, results = (
        ", ".join(f"[{', '.join(batch + factors(a.shape[rank:]))}]" for a in avals)
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    listed = ", ".join(f"{name}={n}" for name, n in sizes.items())
    return f"#sdy.op_sharding_rule<({operands})->({results}) {{{listed}}}, custom>"
