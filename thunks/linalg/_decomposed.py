"""The primitive that stands for a finished decomposition, so that `with_rules` can find it.

Its operands are the matrices, their factors, and what to return if nothing differentiates it. For a
loss of the values alone, that last is cheaper than the factors. Values come before vectors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array, lax

from thunks._base.flat import Arrays, jvp_along, present, select
from thunks._compat import Primitive, ad, batching, mlir
from thunks._compat.rules import nonzero

T = TypeVar("T")

# From the matrices and the constant factors to the factors as a function of the matrices.
Rule = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]

RULES: dict[tuple[str, str], Rule] = {}  # by the kind of decomposition, and what to do at ties
_FACTORS = {"eigh": 2, "svd": 3}

decomposed_p = Primitive("thunks_decomposed")
decomposed_p.multiple_results = True


def decomposed(kind: str, matrices: Arrays, basis: Arrays, value: Arrays) -> list[Array]:
    """`value`, with the derivatives that `ties="nan"` gives to `basis`."""
    return decomposed_p.bind(*matrices, *basis, *value, kind=kind, ties="nan")  # type: ignore[no-any-return]


def parts(operands: Sequence[T], kind: str) -> tuple[list[T], list[T], list[T]]:
    """The matrices, the basis and the value."""
    n = _FACTORS[kind]
    return [*operands[: -2 * n]], [*operands[-2 * n : -n]], [*operands[-n:]]


def _value(*operands: T, kind: str, ties: str) -> list[T]:
    return parts(operands, kind)[2]


@functools.partial(jax.jit, static_argnames=["kind", "ties"])
def _moving(basis: Arrays, *matrices: Array, kind: str, ties: str) -> list[Array]:
    return [*RULES[kind, ties](matrices, lax.stop_gradient(basis))]


def _jvp(operands: Arrays, tangents: Arrays, *, kind: str, ties: str) -> tuple[Arrays, Arrays]:
    (matrices, basis, _), dxs = parts(operands, kind), [*map(nonzero, parts(tangents, kind)[0])]
    if not any(moves := present(dxs)):
        ys = decomposed_p.bind(*operands, kind=kind, ties=ties)
        return ys, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in ys]
    factors = functools.partial(_moving, basis, kind=kind, ties=ties)
    return jvp_along(factors, matrices, moves, select(dxs, moves))


def _batch(operands: Arrays, dims: Arrays, **params: str) -> tuple[Arrays, list[int]]:
    size = next(x.shape[d] for x, d in zip(operands, dims) if d is not None)
    ys = decomposed_p.bind(
        *(batching.bdim_at_front(x, d, size) for x, d in zip(operands, dims)), **params
    )
    return ys, [0] * len(ys)


decomposed_p.def_impl(_value)
decomposed_p.def_abstract_eval(_value)
mlir.register_lowering(decomposed_p, mlir.lower_fun(_value))
ad.primitive_jvps[decomposed_p] = _jvp
batching.primitive_batchers[decomposed_p] = _batch
