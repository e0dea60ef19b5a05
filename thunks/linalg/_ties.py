"""Which eigenvalues or singular values are tied, and what `ties=` does about it.

A pullback cannot see the term that it lacks at a tie, since that is a derivative of the cotangent.
So the term is dropped, or the tie is spread until the term shows, or the derivative becomes NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from thunks._op import Pullback
from thunks._rules import custom_vjp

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


def rounding_errors(
    values: Array, bound: Array, own: Callable[[Array], Array], always_own: bool
) -> Array:
    """Each value's error. The small values of a graded matrix can be far better than the `bound`
    that holds for any matrix, so their `own` errors are computed if it finds a tie or a zero."""
    is_near = abs(jnp.diff(values)) <= TIE * (bound[..., 1:] + bound[..., :-1])
    is_doubtful = jnp.concatenate([is_near, is_zero(values, bound)], -1).any(-1) | always_own
    return jnp.where(is_doubtful[..., None], jnp.minimum(bound, own(is_doubtful)), bound)


def is_zero(values: Array, errors: Array) -> Array:
    return abs(values) <= 2 * ZERO * errors


def are_tied(values: Array, errors: Array) -> Array:
    """For each pair of values."""
    return abs(gaps(values)) <= TIE * sums(errors)


def has_tie(values: Array, errors: Array) -> Array:
    """For each value, whether another is tied with it."""
    return are_tied(values, errors).sum(-1) > 1


def gaps(x: Array) -> Array:
    """xⱼ - xᵢ."""
    return x[..., None, :] - x[..., None]


def sums(x: Array) -> Array:
    return x[..., None, :] + x[..., None]


def reciprocal(x: Array, is_noise: Array, otherwise: float = 0.0) -> Array:
    return jnp.where(is_noise, otherwise, 1 / jnp.where(is_noise, 1, x))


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


def nudge(vectors: Array, is_equal: Array) -> Array:
    """Moves the vectors of equal values by eps², which takes away their exact zeros.

    `guard` takes a pair without cotangents for unused. But `(v * log(w)) @ v.T` gives none to `v`
    at the identity, and its entries off the diagonal would give none to `w` either.
    """
    angles = jnp.arange(1, vectors.shape[-2] + 1).astype(vectors.dtype)
    pattern = jnp.exp(1j * angles) if jnp.iscomplexobj(vectors) else jnp.cos(angles)
    size = jnp.where(is_equal, jnp.finfo(vectors.dtype).eps ** 2, 0).astype(vectors.dtype)
    return vectors + lax.expand_dims(pattern[:, None], range(vectors.ndim - 2)) * size[..., None, :]


class Tied(NamedTuple):
    """Masks over the values."""

    values: Array  # which have no second derivative
    vectors: list[Array]  # for each set of vectors, which have no first derivative
    exactly: Array  # which are equal to another, or to zero where that counts as a tie


# Given a decomposition that drops the terms within ties, this makes NaN of what may need them:
#   first derivatives, if a tied vector is used;  second ones, if a tied value is;  all third ones.
# Forward mode spoils the tangents, and a loss that does not use them slices them away. Reverse mode
# has to go by which cotangents are zero, so it is not linear.
@custom_vjp(name='ties="nan"')
def guard(
    values: Array, vectors: list[Array], *, tied: Tied, second: bool = False
) -> tuple[Array, list[Array]]:
    return values, vectors


def _guard_rule(
    values: Array, vectors: list[Array], *, tied: Tied, second: bool = False
) -> tuple[tuple[Array, list[Array]], Pullback]:
    def pullback(cotangents: tuple[Array | None, list[Array | None]]) -> tuple[Any, Any]:
        dvalues, dvectors = cotangents
        if dvalues is not None:
            uses_vectors = any(dv is not None for dv in dvectors)
            suspect = tied.values if second else tied.exactly & uses_vectors
            dvalues *= _nan_at(suspect & (dvalues != 0), values) + _flat(values, at=tied.values)
        return dvalues, [
            None if dv is None else weighted(dv, _nan_at(mask & (dv != 0).any(-2), values))
            for dv, mask in zip(dvectors, tied.vectors)
        ]

    return guard(values, vectors, tied=tied, second=True), pullback


def _guard_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, tied: Tied, second: bool = False
) -> Any:
    (values, vectors), (dvalues, dvectors) = primals, tangents
    return guard(values, vectors, tied=tied, second=True), (
        dvalues * (_nan_at(tied.values & second, values) + _flat(values, at=tied.values)),
        [weighted(dv, _nan_at(mask, values)) for dv, mask in zip(dvectors, tied.vectors)],
    )


guard.defrule(_guard_rule, symbolic_zeros=True)
guard.defjvp(_guard_jvp)


def _nan_at(mask: Array, like: Array) -> Array:
    return jnp.where(mask, jnp.nan, 1).astype(like.dtype)


@custom_vjp
def _flat(x: Array, *, at: Array, order: int = 2) -> Array:
    """Zero, and so are its derivatives below `order`. That one is NaN `at` the mask."""
    return jnp.zeros_like(x)


@_flat.defrule
def _flat_rule(x: Array, *, at: Array, order: int = 2) -> tuple[Array, Pullback]:
    slope = _nan_at(at, x) - 1 if order == 1 else _flat(x, at=at, order=order - 1)
    return _flat(x, at=at, order=order), lambda dy: (dy * slope,)
