"""Which eigenvalues or singular values are tied, and what `ties=` does about it.

A pullback cannot see the term that it lacks at a tie, since that is a derivative of the cotangent.
So the term is dropped, or the tie is spread until the term shows, or `_guard` makes it NaN.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.branches import any_in_batch
from thunks._kernels.matrices import identity_like

X = TypeVar("X")

# In units of a value's rounding error. LAPACK splits a tie by about 10 eps at n = 4, and 20 at 64.
TIE, ZERO = 16, 4


def policy(name: str, ties: str) -> str:
    if not isinstance(ties, str) or ties.lower() not in ("drop", "nan", "split"):
        raise ValueError(f"{name}: ties is {ties!r}. Choose from 'drop', 'nan', 'split'.")
    return ties.lower()


def weighted(x: Array, weights: Array) -> Array:
    """`x @ diag(weights)`."""
    return x * weights[..., None, :].astype(x.dtype)


def largest(values: Array) -> Array:
    """The largest magnitude of sorted values, once for each."""
    return jnp.broadcast_to(jnp.maximum(abs(values[..., :1]), abs(values[..., -1:])), values.shape)


def error_bound(values: Array) -> Array:
    return jnp.finfo(values.dtype).eps * largest(values)


class Rounding(NamedTuple):
    """How to find each value's error. The small values of a graded matrix can be far better than
    the `bound` that holds for any matrix, so their `own` errors count if it finds a tie or a zero.
    """

    values: Array
    bound: Array
    own: Callable[[Array], Array]  # for the matrices in a mask, and else zeros

    def suspected(self) -> Array:
        return may_have_ties(self.values, self.bound)

    def sharpened(self, mask: Array) -> Array:
        return jnp.where(mask[..., None], jnp.minimum(self.bound, self.own(mask)), self.bound)

    def errors(self, *, always_own: bool = False) -> Array:
        mask = self.suspected()
        if always_own:
            return self.sharpened(jnp.ones_like(mask))
        return update_if(mask, lambda bound: self._replace(bound=bound).sharpened(mask), self.bound)


def update_if(flags: Array, f: Callable[[X], X], x: X) -> X:
    """`f(x)` if any flag is set, and else `x`. A `cond` alone would copy `x`, and from a loop
    alone XLA would hoist most of `f`."""

    def once(carry: tuple[Array, X]) -> tuple[Array, X]:
        return ~carry[0], lax.cond(carry[0], f, lambda x: x, carry[1])

    return lax.while_loop(lambda carry: carry[0], once, (any_in_batch(flags), x))[1]


def may_have_ties(values: Array, bound: Array) -> Array:
    """For each matrix, whether it has a tie or a zero. If any two sorted values are tied, then some
    neighbours are."""
    is_near = abs(jnp.diff(values)) <= TIE * (bound[..., 1:] + bound[..., :-1])
    return jnp.concatenate([is_near, is_zero(values, bound)], -1).any(-1)


def is_zero(values: Array, errors: Array) -> Array:
    return abs(values) <= 2 * ZERO * errors


def are_tied(values: Array, errors: Array) -> Array:
    """For each pair of values."""
    return abs(gaps(values)) <= TIE * sums(errors)


def has_tie(values: Array, errors: Array) -> Array:
    """For each value, whether another is tied with it."""
    tied = are_tied(values, errors)
    return (tied & ~identity_like(tied)).any(-1)


def among(mask: Array) -> Array:
    """For each pair of values, whether both are in the mask."""
    return mask[..., None, :] & mask[..., None]


def gaps(x: Array) -> Array:
    """xⱼ - xᵢ."""
    return x[..., None, :] - x[..., None]


def sums(x: Array) -> Array:
    return x[..., None, :] + x[..., None]


def reciprocal(x: Array, is_noise: Array, otherwise: float = 0.0) -> Array:
    return jnp.where(is_noise, otherwise, 1 / jnp.where(is_noise, 1, x))


def by_factors(_: object, b: Array, *, factors: Array) -> Array:
    """The `linear_solve` for a Jacobian that only scales entries, which `factors` undo."""
    return b * factors.astype(b.dtype)


def spread(values: Array, errors: Array) -> Array:
    """What to add to ascending `values`, so that they stand well clear of each other and of zero.

    At a distance d, a second derivative has errors of d from the change and eps / d² from rounding.
    So a cluster gets a width of eps^(1/3) times its scale. Values move up, so none turns negative.
    """
    eps, top = jnp.finfo(values.dtype).eps, largest(values)
    vanishes = is_zero(values, errors)
    width = jnp.cbrt(eps) * jnp.where(vanishes, jnp.where(top > 0, top, 1), errors / eps)
    neighbours = (abs(gaps(values)) <= width[..., None]).sum(-1) - 1
    distance = width / jnp.maximum(neighbours, 1).astype(values.dtype)
    floor = jnp.where(vanishes, distance, values)

    def push(lowest: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        place = jnp.maximum(lowest, item[0])
        return place + item[1], place

    # A gap need only suit the smaller scale on its two sides.
    distance = jnp.minimum(distance, jnp.roll(distance, -1, -1))
    items = jnp.moveaxis(floor, -1, 0), jnp.moveaxis(distance, -1, 0)
    _, places = lax.scan(push, floor.min(-1, initial=jnp.inf), items)
    return jnp.moveaxis(places, 0, -1) - values
