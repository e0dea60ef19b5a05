"""`ties="nan"`: given a decomposition that drops the terms within ties, is anything missing?

In the basis of the vectors, the gradient's entry for a pair of values is (Kᵢⱼ - K̄ⱼᵢ) / 2 gap, where
K holds the vectors' cotangents. For a tied pair there are three outcomes.

- The pair is unused: Kᵢⱼ and Kⱼᵢ are rounding noise. The term is dropped.
- The quotient is accurate enough all the same, as among the small values of an ill-conditioned
  matrix, whose cotangents vary on their own scale. The term is restored.
- Otherwise the gradient is NaN.

Forward mode cannot see the loss. The vectors of a tie get NaN tangents, which a loss that does not
use them slices away, unless the change of the matrix leaves the tie closed.

Second derivatives are NaN if a tied value or vector is used at all, and so are all third ones.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from thunks._compat import zeros
from thunks._kernels import native
from thunks._kernels.branches import any_in_batch
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul
from thunks._ops.op import Pullback
from thunks._rules import custom_vjp
from thunks.linalg import _ties
from thunks.linalg._common import diagonal, hermitian_part
from thunks.linalg._ties import TIE, weighted

X = TypeVar("X")
Y = TypeVar("Y")

Arrays = list[Array]
Outputs = tuple[Array, Arrays]  # the values, and each set of vectors as columns
Changes = tuple[Array | None, Sequence[Array | None]]  # their tangents or cotangents
Inputs = tuple[Changes, Arrays | None]  # and those of the matrices


class Ties(NamedTuple):
    """What is known of a decomposition. `restore` and `opened` run only if it may have a tie."""

    suspected: Array  # which matrices may have a tie
    values: Array  # which have no second derivative
    vectors: Arrays  # for each set of vectors, which are not unique
    restore: Partial | None  # from the outputs' cotangents to what the matrices' lack, or to NaN
    opened: Partial  # from the matrices' tangents to the part of `vectors` that has no tangent

    # `with_rules` also watches near ties. These take the outputs' cotangents, with None for zeros.
    alarm: Partial | None = None  # NaN or zero, to add to the cotangent of each matrix
    blurred: Partial | None = None  # more vectors without second derivatives, given any cotangents


# From what is known, the factors and the values' errors, to what the guard is to use instead.
Amend = Callable[[Ties, Sequence[Array], Array], Ties]


def unamended(ties: Ties, factors: Sequence[Array], errors: Array) -> Ties:
    return ties


@custom_vjp(name='ties="nan"')
def guard(outputs: Outputs, matrices: Arrays, *, ties: Ties, second: bool = False) -> Outputs:
    return outputs


@functools.partial(guard.defrule, symbolic_zeros=True)
def _guard_rule(
    outputs: Outputs, matrices: Arrays, *, ties: Ties, second: bool = False
) -> tuple[Outputs, Pullback]:
    held = lax.stop_gradient((outputs, matrices))

    def pullback(dy: Changes) -> Inputs:
        def used(x: Outputs) -> Changes:
            return jax.tree.map(lambda d, x: None if d is None else x, dy, x, is_leaf=_is_none)

        like = used(held[0]), held[1] if any(dv is not None for dv in dy[1]) else None
        pull = Partial(_pull_again if second else _pull, ties, outputs[0], held)
        push = Partial(_push_again if second else _push, ties, outputs[0])
        return as_linear(pull, push, dy, like)

    return guard(outputs, matrices, ties=ties, second=True), pullback


@guard.defjvp
def _guard_jvp(
    primals: tuple[Outputs, Arrays], tangents: Inputs, *, ties: Ties, second: bool = False
) -> tuple[Outputs, Changes]:
    push = _push_again if second else _push
    return guard(*primals, ties=ties, second=True), push(ties, primals[0][0], tangents)


def _pull(ties: Ties, values: Array, held: tuple[Outputs, Arrays], dy: Changes) -> Inputs:
    (dvalues, dvectors), (outputs, _) = dy, held
    if all(dv is None for dv in dvectors):
        return _spoil(dy, ties, values, False, []), None

    def restore() -> Arrays:
        assert ties.restore is not None
        full = jax.tree.map(
            lambda d, x: jnp.zeros_like(x) if d is None else d, given, outputs, is_leaf=_is_none
        )
        # XLA would spend seconds on folding the reductions of a large batch of zeros.
        return [*ties.restore(*lax.optimization_barrier(full))]

    given = lax.stop_gradient(dy)
    missing = if_any(ties.suspected, restore) if ties.restore else [*map(jnp.zeros_like, held[1])]
    if ties.alarm is not None:
        nan = ties.alarm(*given)
        missing = [x + nan.astype(x.dtype) for x in missing]
    masks = _used(ties, dvectors)
    if ties.blurred is not None:
        masks = [*map(jnp.logical_or, masks, ties.blurred(*given))]
    return _spoil((dvalues, dvectors), ties, values, False, masks, order=1), missing


def _pull_again(ties: Ties, values: Array, held: tuple[Outputs, Arrays], dy: Changes) -> Inputs:
    is_used = dy[0] is not None and ties.values & (dy[0] != 0)
    missing = None if all(dv is None for dv in dy[1]) else [*map(jnp.zeros_like, held[1])]
    return _spoil(dy, ties, values, is_used, _used(ties, dy[1])), missing


def _push(ties: Ties, values: Array, dx: Inputs) -> Changes:
    changes, dmatrices = dx
    if dmatrices is None:
        return _spoil(changes, ties, values, False, [])
    opened = if_any(ties.suspected, lambda: ties.opened(*lax.stop_gradient(dmatrices)))
    masks = ties.vectors
    if ties.blurred is not None:
        masks = [*map(jnp.logical_or, masks, ties.blurred())]
    dvalues, dvectors = _spoil(changes, ties, values, False, masks, order=1)
    return dvalues, _times(dvectors, [_nan_at(mask, values) for mask in opened])


def _push_again(ties: Ties, values: Array, dx: Inputs) -> Changes:
    return _spoil(dx[0], ties, values, ties.values, ties.vectors)


def if_any(flags: Array, f: Callable[[], Arrays]) -> Arrays:
    """`f()` if any flag is set, and else zeros."""
    likes = jax.make_jaxpr(f)().out_avals
    return lax.cond(any_in_batch(flags), f, lambda: [*map(zeros, likes)])


def _used(ties: Ties, dvectors: Sequence[Array | None]) -> Arrays:
    return [m if dv is None else m & (dv != 0).any(-2) for dv, m in zip(dvectors, ties.vectors)]


def _spoil(
    changes: Changes, ties: Ties, x: Array, values: Array | bool, vectors: Arrays, order: int = 0
) -> Changes:
    """NaN for `values`, and in the derivative of `order` for `vectors`, which are masks."""
    dvalues, dvectors = changes
    if dvalues is not None:
        dvalues *= _nan_at(values, x) + flat(x, at=ties.values, order=2)
    if not vectors:
        return dvalues, dvectors

    def factor(mask: Array) -> Array:
        # The extra vectors of a full SVD belong with the last value.
        like = jnp.concatenate([x, jnp.repeat(x[..., -1:], mask.shape[-1] - x.shape[-1], -1)], -1)
        return 1 + flat(like, at=mask, order=order) if order else _nan_at(mask, x)

    return dvalues, _times(dvectors, [*map(factor, vectors)])


def _times(dvectors: Sequence[Array | None], factors: Arrays) -> list[Array | None]:
    return [None if dv is None else weighted(dv, factor) for dv, factor in zip(dvectors, factors)]


def _is_none(x: object) -> bool:
    return x is None


def _nan_at(mask: Array | bool, like: Array) -> Array:
    return jnp.where(mask, jnp.nan, 1).astype(like.dtype)


@custom_vjp
def flat(x: Array, *, at: Array, order: int) -> Array:
    """Zero, and so are its derivatives below `order`. That one is NaN `at` the mask."""
    return jnp.zeros_like(x)


@flat.defrule
def _flat_rule(x: Array, *, at: Array, order: int) -> tuple[Array, Pullback]:
    slope = _nan_at(at, x) - 1 if order == 1 else flat(x, at=at, order=order - 1)
    return flat(x, at=at, order=order), lambda dy: (dy * slope,)


def as_linear(f: Callable[[X], Y], transposed: Callable[[Y], X], x: X, like: Y) -> Y:
    """`f(x)`, as the tangent of a rule. JAX can transpose that, although `f` tests its argument,
    and `implicit` and the iterative solvers transpose pullbacks."""

    def level(x: X) -> Y:
        return _level(x, like=like, f=f, transposed=transposed)  # type: ignore[no-any-return]

    return jax.jvp(level, (jax.tree.map(jnp.zeros_like, x),), (x,))[1]  # type: ignore[no-any-return]


_level = custom_vjp(lambda x, *, like, f, transposed: like, name='ties="nan"')
_level.defrule(lambda x, *, like, f, transposed: (like, lambda dy: (transposed(dy),)))
_level.defjvp(lambda xs, dxs, *, like, f, transposed: (like, f(dxs[0])))


def is_small(values: Array) -> bool:
    """Whether a branch round the tests for ties pays. Otherwise it only takes time to compile."""
    return not isinstance(values.shape[-1], int) or values.shape[-1] < 16


def examine(
    rounding: _ties.Rounding, vectors: Array, is_tied: Callable[[Array], Array]
) -> tuple[Array, Array, Array]:
    """Which matrices may have a tie, the values' errors, and the vectors for the rule to use.

    A pair without cotangents counts as unused. But `(v * log(w)) @ v.T` gives none to `v` at the
    identity, and its entries off the diagonal would give none to `w` either. So the vectors for
    which `is_tied(errors)` are moved by eps², which takes away their exact zeros.
    """
    suspected = rounding.suspected()

    def look_closer(state: tuple[Array, Array]) -> tuple[Array, Array]:
        bound, v = state
        errors = rounding._replace(bound=bound).sharpened(suspected)
        angles = jnp.arange(1, v.shape[-2] + 1).astype(v.dtype)
        pattern = jnp.exp(1j * angles) if jnp.iscomplexobj(v) else jnp.cos(angles)
        size = jnp.where(is_tied(errors), jnp.finfo(v.dtype).eps ** 2, 0).astype(v.dtype)
        return errors, v + lax.expand_dims(pattern[:, None], range(v.ndim - 2)) * size[..., None, :]

    state = rounding.bound, vectors
    if not is_small(rounding.values):
        return suspected, *look_closer(state)
    return suspected, *_ties.update_if(suspected, look_closer, state)


def peaks(x: Array) -> Array:
    """The largest magnitude in each column."""
    return abs(x).max(-2, initial=0)


def blur(values: Array, errors: Array) -> Array:
    """For each pair, a bound on how far rounding has turned one vector towards the other. Within a
    tie any basis will do, so that counts only as far as it is not orthogonal."""
    eps = jnp.finfo(values.dtype).eps
    angles = _ties.sums(errors) * abs(
        _ties.reciprocal(_ties.gaps(values), _ties.are_tied(values, errors))
    )
    return TIE * jnp.maximum(angles, eps)


def noise(k: Array, blur: Array) -> Array:
    """The rounding noise in each entry of `k`, the magnitudes of columns in the vectors' basis.
    Where the vectors have lost over half their digits, nothing more is put down to noise."""
    return jnp.minimum(matmul(blur, k), jnp.sqrt(jnp.finfo(k.dtype).eps) * peaks(k)[..., None, :])


def opens(p: Array, floor: Array, blur: Array, tied: Array) -> tuple[Array, Array]:
    """Which values the change `p` parts from one that they are `tied` with, and the noise in `p`.

    `floor` is the noise that `p` would have if the vectors were exact.
    """
    level = floor + noise(abs(p), blur) + noise(abs(p).mT, blur).mT
    slopes, slope_level = diagonal(p), diagonal(level)
    mixes = (abs(p) > level) & (identity_like(p) == 0)
    parts = tied & (mixes | mixes.mT | (abs(_ties.gaps(slopes)) > _ties.sums(slope_level)))
    return parts.any(-1), level


def doubt_if_dropped(
    term: Array, gap: Array, is_noise: Array, is_faint: Array, slope: Array
) -> Array:
    """How far off the gradient may be without a `term`, whose cotangents may be noise.

    If they are faint as a whole while the values have a `slope`, the loss may be passing through
    zero there, as `log(w)` does at 1. Then the term is as large as any, and has no digits.
    """
    hidden = jnp.where(gap == 0, jnp.inf, abs(term))
    return jnp.where(is_faint, jnp.where(slope == 0, 0, hidden), jnp.where(is_noise, 0, jnp.inf))


def is_faint(sizes: Array) -> Array:
    """Which of the cotangents with these sizes are rounding noise beside the largest."""
    return sizes <= TIE * jnp.finfo(sizes.dtype).eps * sizes.max(-1, keepdims=True, initial=0)


def _like_within_ties(k: Array, *_: Array) -> tuple[Array, Array, Array]:
    return k, k, k.real


@kernel("nn,nn,n,n,n,n", like=_like_within_ties, tiny=0)
def within_ties(
    k: Array, is_noise: Array, sizes: Array, dvalues: Array, values: Array, errors: Array
) -> tuple[Array, Array, Array]:
    """In the vectors' basis: the terms between ties, those to restore within them, and how far
    off each entry may then be. `sizes` are those of the vectors' cotangents."""
    eps, gaps = jnp.finfo(values.dtype).eps, _ties.gaps(values)
    terms = (k - adjoint(k)) / 2 * _ties.reciprocal(gaps, gaps == 0).astype(k.dtype)
    faint, slopes = _ties.among(is_faint(sizes)), _ties.sums(abs(dvalues))
    is_zero = _ties.is_zero(values, errors)

    # Within a tie, the gradient's diagonal is `dvalues`, in a basis that rounding chose. So unless
    # that is constant, the rest of the block is as large as its differences. A loss that reads only
    # these values may still vary as their powers do.
    scales = _ties.reciprocal(abs(values), is_zero | (sizes != 0))
    uneven = jnp.maximum(abs(_ties.gaps(dvalues)) - slopes * abs(gaps) * _ties.sums(scales), 0)
    # A loss that reads just one of two tied vectors uses the tie, even where it is stationary.
    is_noise &= is_noise.mT & (_ties.gaps(jnp.sign(sizes)) == 0)
    dropped = uneven + doubt_if_dropped(terms, gaps, is_noise, faint, slopes)

    # A term that dwarfs all others is of a loss that tells the tied vectors apart.
    rounding = eps * _ties.sums(sizes + abs(dvalues * values))
    least = rounding * abs(_ties.reciprocal(gaps, gaps == 0)) + jnp.sqrt(eps) * abs(terms)
    kept = least + _cancellation(k, terms, sizes, dvalues, values)
    kept = jnp.where(faint | _ties.among(is_zero), jnp.inf, kept)
    kept = jnp.where(
        gaps == 0, jnp.inf, jnp.where(_is_linear(k, sizes, dvalues, values), least, kept)
    )

    tied = _ties.are_tied(values, errors)
    is_pair = tied & (identity_like(k) == 0)
    return (
        jnp.where(tied, 0, terms),
        jnp.where(is_pair & (kept < dropped), terms, 0),
        jnp.where(is_pair, jnp.minimum(kept, dropped), 0),
    )


@within_ties.defnative
def _(k: Array, *others: Array) -> Sequence[Array]:
    results = [(k.shape[-2:], dtype) for dtype in (k.dtype, k.dtype, k.real.dtype)]
    return native.call("within_ties", [k, *others], results)


def _is_linear(k: Array, sizes: Array, dvalues: Array, values: Array) -> Array:
    """For each pair, whether the cotangents are those of `(v * w) @ vᴴ`. Each is then its
    value times a number with all its digits, however much noise the value is."""
    level = 4 * TIE * jnp.finfo(values.dtype).eps * sizes
    fits = (abs(diagonal(k).real - 2 * values * dvalues) <= level) & (sizes != 0)
    scaled = weighted(k, _ties.reciprocal(values, values == 0))
    slack = _ties.sums(level * abs(_ties.reciprocal(values, values == 0)))
    return _ties.among(fits) & (abs(scaled - adjoint(scaled)) <= slack)


def _cancellation(k: Array, terms: Array, sizes: Array, dvalues: Array, values: Array) -> Array:
    """The terms' errors if small cotangents are differences of large numbers, as for log(1 + w).

    That is ruled out where the loss is too steep to have such a shift, or where a term is what the
    diagonal predicts for a function f of the matrix: K's entry, times f' / f.
    """
    peak = sizes.max(-1, keepdims=True, initial=0)[..., None]
    reach = _ties.sums(abs(dvalues) * _ties.largest(values))
    large = jnp.where(reach <= peak, reach, peak * (peak * _ties.reciprocal(reach, reach == 0)))
    gaps = abs(_ties.gaps(values))
    bound = jnp.finfo(values.dtype).eps * large * _ties.reciprocal(gaps, gaps == 0)

    heights = diagonal(k).real
    total = _ties.sums(abs(heights))
    rate = _ties.sums(dvalues * jnp.sign(heights)) * _ties.reciprocal(total, total == 0)
    return jnp.minimum(bound, abs(terms - rate.astype(k.dtype) * hermitian_part(k)))


@kernel("mn", like=lambda x: x.real.sum((-2, -1), keepdims=True), tiny=0)
def safe_norm(x: Array) -> Array:
    """Frobenius's, without overflow or underflow."""
    sizes = lax.optimization_barrier(abs(x))  # as in `_pull`: it may be constant
    peak = sizes.max((-2, -1), keepdims=True, initial=jnp.finfo(sizes.dtype).tiny)
    return peak * jnp.sqrt(((sizes / peak) ** 2).sum((-2, -1), keepdims=True))  # type: ignore[no-any-return]


@safe_norm.defnative
def _(x: Array) -> Array:
    return native.call("safe_norm", [x], [((1, 1), x.real.dtype)])[0]


def unless_doubtful(x: Array, doubts: Arrays, known: Arrays) -> Array:
    """`x`, or NaN if the `doubts` would leave under about half the digits of what is `known`."""

    def norm(parts: Arrays) -> Array:
        rows = (p if p.ndim == x.ndim else p[..., None, :] for p in parts)
        return functools.reduce(jnp.hypot, map(safe_norm, rows))  # type: ignore[no-any-return]

    return jnp.where(norm(doubts) <= TIE * jnp.finfo(x.dtype).eps ** 0.5 * norm(known), x, jnp.nan)
