"""The native back end: C++ on XLA's FFI, with its own copy of OpenBLAS."""

import math
from collections.abc import Mapping, Sequence
from types import NotImplementedType

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from thunks._compat import Primitive, mlir
from thunks._compat.lowering import array_type, foreign_call
from thunks._kernels.native.loader import PREFIX
from thunks._kernels.target import target

Layout = tuple[tuple[int, ...], DTypeLike]  # a shape without the batch axes, and a dtype
Result = Array | Sequence[Array] | NotImplementedType  # of a function given to `defnative`


def call(
    kernel: str,
    operands: Sequence[Array],
    results: Sequence[Layout],
    *,
    overwrite: Mapping[int, int] | None = None,
    **flags: bool | int | str,
) -> list[Array]:
    """Runs a C++ kernel on each element of the batch. Only for a function given to `defnative`.

    Args:
        kernel: The name in `THUNKS_KERNEL`.
        operands: Arrays with the batch axes of the enclosing kernel. An axis of size 1 is shared.
        results: The shape, without batch axes, and the dtype of each result.
        overwrite: For an operand, the result that may take its memory. XLA copies the operand if
            it is needed later.
        flags: Booleans, integers and letters, for `call.flag(name)`.
    """
    rank = target().batch_rank
    batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in operands))
    if target().is_partitioned:  # XLA splits a call only if all its operands have the batch
        operands = [jnp.broadcast_to(x, batch + x.shape[rank:]) for x in operands]
    types = tuple((batch + tuple(shape), np.dtype(dtype)) for shape, dtype in results)
    aliases = tuple(
        (i, j)
        for i, j in (overwrite or {}).items()
        if types[j] == (operands[i].shape, operands[i].dtype)
    )
    numbers = tuple((k, ord(v) if isinstance(v, str) else int(v)) for k, v in flags.items())
    return _call_p.bind(
        *operands, kernel=kernel, types=types, rank=rank, aliases=aliases, flags=numbers
    )


def is_better_unrolled(a: Array) -> bool:
    """For a factor: whether its portable code, which XLA fuses, beats a call. In a large batch it
    does not, because XLA computes many entries several times over."""
    fewest = math.inf if jnp.iscomplexobj(a) else {3: 1024, 4: 64}.get(a.shape[-1], math.inf)
    return a.shape[-1] <= 4 and math.prod(a.shape[:-2]) < fewest


def as_stored(x: Array, position: int) -> tuple[Array, bool]:
    """The operand at `position` or else its transpose, whichever needs no copy, and which it is."""
    by_columns = target().by_columns[position]
    return x.mT if by_columns else x, by_columns


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: object,
    kernel: str,
    types: Sequence[Layout],
    rank: int,
    aliases: Sequence[tuple[int, int]],
    flags: Sequence[tuple[str, int]],
) -> Sequence[mlir.ir.Value]:
    numbers = {key: np.int32(value) for key, value in (*flags, ("batch_rank", rank))}
    rule = foreign_call(PREFIX + kernel, ctx, rank, dict(aliases))
    return rule(ctx, *operands, kernel=kernel, **numbers)


_call_p = Primitive("thunks_native")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda x, *_, types, **__: [array_type(x, *t) for t in types])
mlir.register_lowering(_call_p, _lower, platform="cpu")
