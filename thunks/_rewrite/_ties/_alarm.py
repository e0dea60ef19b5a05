"""The rule of a covered decomposition: the usual derivative, or NaN wherever that may lose digits.

It is cheap, and safe by itself. `_gates` finds the NaN and computes the derivative again.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from thunks._base.flat import PyTree
from thunks._kernels import native
from thunks._kernels.primitive import kernel
from thunks._rewrite._ties import _limits
from thunks._rewrite._ties._kinds import (
    SVD,
    Arrays,
    Factors,
    Tables,
    factors,
    padded,
    sizes,
    stand_in,
)
from thunks._rewrite._ties._limits import over
from thunks._rewrite._ties._sites import LEAVING, VECTORS
from thunks.linalg import _eigh, _guard, _svd, _ties
from thunks.linalg._decomposed import RULES

_WIDTH = 2  # in units of √eps. At a wider gap, the quotient has half the digits


def _watch(kind: str, is_covered: bool, matrices: Arrays, basis: Arrays) -> Arrays:
    """If nothing will repair the NaN, `_guard` keeps the ties, and the alarm waits longer."""

    def amend(known: _guard.Ties, basis: Arrays, errors: Array) -> _guard.Ties:
        f = factors(kind, basis)
        alarm = Partial(functools.partial(_alarm, lenient=not is_covered), f, errors)
        known = known._replace(alarm=alarm, blurred=Partial(_blurred, f, errors))
        if not is_covered:
            return known
        widths = _widths(f, errors)
        return known._replace(
            suspected=_limits.is_crowded(f, widths), restore=None, opened=Partial(_near, f, widths)
        )

    return (_eigh.guarded if kind == "eigh" else _svd.guarded)(matrices, basis, amend)


def _coordinates(f: Factors, dvalues: Array | None, dvectors: PyTree) -> tuple[Array, Arrays]:
    """The pullback forms the same products, so XLA shares them."""
    rows: PyTree = [dv if dv is None else dv.mT for dv in dvectors[1:]]
    dvalues = jnp.zeros_like(f.values) if dvalues is None else dvalues
    return dvalues, f.coordinates([dvectors[0], *rows])


def _noises(
    f: Factors, errors: Array, dvalues: Array, coordinates: Arrays
) -> tuple[Tables, Tables, Array]:
    """For each pair, the size of the cotangents and the quotient; and the gradient's norm."""
    floor = jnp.finfo(errors.dtype).tiny ** 0.5  # a zero's cotangent counts too
    weights = sizes(coordinates) + abs(dvalues) * jnp.maximum(abs(f.values), floor)
    tables = zip(f.numerators(coordinates), f.gaps(f.values), f.ties(errors))
    terms = [jnp.where(tied, 0, over(abs(n), abs(gap))) for n, gap, tied in tables]
    return f.sums(weights), terms, _limits.norm([*terms, dvalues[..., None]])


def _alarm(f: Factors, errors: Array, *cotangents: PyTree, lenient: bool) -> Array:
    def look() -> list[Array]:
        dvalues, coordinates = _coordinates(f, *cotangents)
        operands = *padded(coordinates), f.values, errors, dvalues
        return [tie_alarm(*operands, tables=len(coordinates), lenient=lenient)]

    is_crowded = _limits.is_crowded(f, _widths(f, errors))
    (nan,) = _guard.if_any(is_crowded, look) if _guard.is_small(errors) else look()
    return nan[..., None]


def _widths(f: Factors, errors: Array) -> Array:
    return jnp.maximum(_limits.widths(f.values, _WIDTH), errors)


@kernel("nn,nn,mn,n,n,n", like=lambda *xs, **_: xs[3][..., :1], tiny=0)
def tie_alarm(*operands: Array, tables: int, lenient: bool = False) -> Array:
    """NaN for a matrix with a tie that is used, or with a quotient whose noise would show."""
    coordinates, (w, errors, dvalues) = operands[:tables], operands[3:]
    f = stand_in(w, coordinates)
    is_crowded = _limits.is_crowded(f, _widths(f, errors))

    def look() -> Array:
        weights, _, norm = _noises(f, errors, *lax.optimization_barrier((dvalues, coordinates)))
        most = norm * (_ties.TIE if lenient else 0.5) / _limits.eps_of(w) ** 0.5
        rings = [
            jnp.where(tied, (weight > 0) & (not lenient), (weight > abs(gap) * most) & (gap != 0))
            for weight, gap, tied in zip(weights, f.gaps(w), f.ties(errors))
        ]
        return jnp.where(is_crowded & _limits.members(rings).any(-1), jnp.nan, quiet)

    batch = jnp.broadcast_shapes(*(x.shape[: w.ndim - 1] for x in operands))
    quiet = jnp.zeros_like(w, shape=batch)
    return lax.cond(is_crowded.any(), look, lambda: quiet)[..., None]  # type: ignore[no-any-return]


@tie_alarm.defnative
def _(*operands: Array, tables: int, lenient: bool = False) -> Array:
    results = [((1,), operands[3].dtype)]
    return native.call(
        "tie_alarm", operands, results, tables=tables, lenient=lenient, width=_WIDTH
    )[0]


@jax.jit
def _blurred(f: Factors, errors: Array, *cotangents: PyTree) -> Arrays:
    """Where the gap's square would leave a second derivative under a third of the digits."""
    eps, w = _limits.eps_of(errors), f.values
    if not cotangents:
        return _near(f, eps ** (1 / 3) / (2 * _ties.TIE * w.shape[-1] ** 0.5) * abs(w))
    dvalues, coordinates = _coordinates(f, *cotangents)
    weights, terms, norm = _noises(f, errors, dvalues, coordinates)
    most, rings = eps ** (-2 / 3) * w.shape[-1] * norm, []
    for weight, term, slope, gap in zip(weights, terms, f.sums(abs(dvalues)), f.gaps(w)):
        length = jnp.minimum(over(weight, term + slope), _limits.reach(w)[..., None, :])
        rings += [over(weight, abs(gap)) * over(length, abs(gap)) > most]
    return _of_vectors(f, _limits.members(rings), jnp.zeros_like(w, bool))


def _near(f: Factors, widths: Array, *_: Array) -> Arrays:
    """Forward mode cannot see the loss, so the vectors of all near values lose their tangents."""
    return _of_vectors(f, _limits.members(f.ties(widths)), _ties.is_zero(f.values, widths))


def _of_vectors(f: Factors, mask: Array, is_zero: Array) -> Arrays:
    """The extra columns of a full U share their span with those of the zeros."""
    if not isinstance(f, SVD):
        return [mask]
    extra = jnp.repeat(is_zero[..., -1:], f.u.shape[-1] - mask.shape[-1], -1)
    return [jnp.concatenate([mask, extra], -1), mask]


for _kind in "eigh", "svd":
    RULES[_kind, VECTORS] = functools.partial(_watch, _kind, True)
    RULES[_kind, LEAVING] = functools.partial(_watch, _kind, False)
