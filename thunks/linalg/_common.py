"""Small pieces that the linear-algebra ops share.

JAX's cotangent of a complex array is the conjugate of the gradient G that textbooks derive, for
which a change in the loss is Re tr(Gᴴ Ẋ). Derivations here write G for the one and d for the other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._base.flat import PyTree
from thunks._compat import vary_as
from thunks._kernels.matrices import identity_like
from thunks._kernels.products import plus_adjoint
from thunks._ops.op import operands


def matrices(name: str, **arguments: tuple[ArrayLike | None, str]) -> list[Any]:
    """`operands`, in a dtype that LAPACK has."""
    arrays = operands(name, inexact=True, **arguments)
    if jnp.finfo(arrays[0].dtype).bits < 32:
        raise TypeError(
            f"{name}: {', '.join(arguments)} in {arrays[0].dtype} cannot be factorized. Convert "
            "with .astype('float32')."
        )
    return arrays


def square(name: str, a: ArrayLike) -> Array:
    if a is None:
        raise TypeError(f"{name}: a is None. Pass an array.")
    return matrices(name, a=(a, "nn"))[0]


def solve_for(
    name: str, solver: Callable[[Array, Array], Array], a: ArrayLike, axes: str, b: ArrayLike
) -> Array:
    """Applies `solver(a, b)` to a `b` that is a vector if it has one axis, and else matrices."""
    if jnp.asarray(b).ndim == 1:
        matrix, vector = matrices(name, a=(a, axes), b=(b, axes[0]))
        return solver(matrix, vector[..., None])[..., 0]
    return solver(*matrices(name, a=(a, axes), b=(b, axes[0] + "k")))


def linear_solve(
    times: Callable[[Array, Array], Array],
    substitute: Callable[..., Array],
    a: Array,
    b: Array,
    factors: PyTree,
) -> Array:
    """The x with `times(a, x) = b`, by a `substitute` that suits `implicit` too.

    `jax.linear_transpose` drops a function's rule, and sees only the constant factors that it
    divides by. A linear solve of JAX's keeps its derivative in `a` even then.
    """
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    types = jax.typeof(a), jax.typeof(b)  # in shard_map, all its operands must vary alike
    a, b, factors = jax.tree.map(lambda x: vary_as(x, *types), (a, b, factors))
    return lax.custom_linear_solve(
        lambda x: times(a, x),
        jnp.broadcast_to(b, batch + b.shape[-2:]),
        partial(substitute, factors=factors, transpose=False),
        partial(substitute, factors=factors, transpose=True),
    )


def hermitian_part(a: Array) -> Array:
    return plus_adjoint(a) / 2


def diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def add_to_diagonal(a: Array, d: Array) -> Array:
    return a + jnp.where(identity_like(a) != 0, d[..., None], 0)


def unread(vectors: Array, a: Array) -> Array:
    """A free stand-in. `vmap` must find it batched wherever the vectors of `a` are."""
    return jnp.zeros_like(vectors) + a[..., :1, :1]
