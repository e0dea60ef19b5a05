"""The singular value decomposition A = U diag(s) Vᴴ."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._base.flags import boolean
from thunks._kernels import spectral
from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp, implicit
from thunks.linalg import _eigh, _guard, _ties
from thunks.linalg._common import add_to_diagonal, diagonal, matrices, square, unread
from thunks.linalg._decomposed import RULES, decomposed
from thunks.linalg._ties import weighted

Factors = tuple[Array, Array, Array]  # U, s and Vᴴ
Triple = tuple[Array, Array, Array]
Held = tuple[Array, Array]  # the singular values and their errors, held constant


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _system(
    unknowns: Triple, rhs: Triple, a: Array, u: Array, s: Array, v: Array, *, held: Held
) -> Triple:
    """As in `eigh`, S and R are computed only among the tied and zero values, where they move."""
    (x, y, z), is_loose = unknowns, _ties.has_tie(*held) | _ties.is_zero(*held)
    av = matmul(a, v)
    core = matmul(adjoint(u), av)
    r = jnp.where(is_loose[..., None, :], av - matmul(u, core), 0)[..., : z.shape[-2], :]
    mixed = jnp.where(_ties.among(is_loose), add_to_diagonal(core, -s.astype(core.dtype)), 0)
    rows = s[..., None].astype(x.dtype)
    return (
        weighted(x, s) - rows * y - matmul(mixed, y) - rhs[0],
        weighted(y, s) - rows * x - matmul(adjoint(mixed), x) - matmul(adjoint(r), z) - rhs[1],
        weighted(z, s) - matmul(r, y) - rhs[2],
    )


def _divide(rhs: Triple, s: Array, errors: Array) -> Triple:
    j, k, outside = rhs
    by_gaps = _ties.reciprocal(_ties.gaps(s), _ties.are_tied(s, errors))
    by_sums = _ties.reciprocal(_ties.sums(s), _ties.sums(s) <= _ties.ZERO * _ties.sums(errors))
    plus, minus = (j + k) * by_gaps.astype(j.dtype) / 2, (j - k) * by_sums.astype(j.dtype) / 2
    return (
        plus + minus,
        plus - minus,
        weighted(outside, _ties.reciprocal(s, _ties.is_zero(s, errors))),
    )


_solve = implicit(
    lambda rhs, a, u, s, v, *, held: _divide(rhs, *held),
    _system,
    linear_solve=lambda _, rhs, *, held: _divide(rhs, *held),
    name="svd",
    check=False,
)


def coordinates(all_u: Array, vh: Array, du: Array | None, dvh: Array | None) -> Triple:
    """Uᴴ G_U, Vᴴ G_V, and the part of G_U outside the span of U."""
    m, n = all_u.shape[-2], vh.shape[-1]
    u, rest = all_u[..., :n], all_u[..., n:]
    j = k = jnp.zeros_like(vh)
    outside = jnp.zeros_like(u if m > n else u[..., :0, :])
    if du is not None:
        gu = du[..., :n].conj()
        if rest.size:  # the extra columns turn just enough to stay orthogonal to U
            gu -= matmul(rest, matmul(du[..., n:].mT, u))
        j = matmul(adjoint(u), gu)
        outside = gu - matmul(u, j) if m > n else gu[..., :0, :]
    if dvh is not None:
        k = matmul(vh, dvh.mT)
    return j, k, outside


@custom_vjp(name="svd")
def _svd(a: Array, *, value: Factors, basis: Factors, errors: Array) -> Factors:
    """The decomposition that is `value` when it is not differentiated, and `basis` when it is."""
    return value


# For a tall A, differentiate A vₖ = sₖ uₖ and Aᴴ uₖ = sₖ vₖ. Write U̇ = U X + Z, with Z ⟂ U,
# and V̇ = V Y. With S = Uᴴ A V and R = A V - U S, which are diagonal and zero here but not nearby,
#   X s - S Y = Uᴴ Ȧ V     Y s - Sᴴ X - Rᴴ Z = Vᴴ Ȧᴴ U     Z s - R Y = (I - U Uᴴ) Ȧ V.
# That system is its own adjoint. With (X, Y, Z) its solution for the gradients of U and V,
#   G = U (diag(G_s) + X + Yᴴ) Vᴴ + Z Vᴴ.
# X + Y comes from dividing by sₖ - sⱼ and X - Y by sₖ + sⱼ, so nothing is squared. As in `eigh`,
# the implicit solve keeps second derivatives right when unused singular values are tied or zero.
@functools.partial(_svd.defrule, symbolic_zeros=True)
def _svd_rule(
    a: Array, *, value: Factors, basis: Factors, errors: Array
) -> tuple[Factors, Pullback]:
    all_u, s, vh = _svd(a, value=basis, basis=basis, errors=errors)
    m, n = a.shape[-2:]
    u = all_u[..., :n]

    def pullback(cotangents: tuple[Array | None, Array, Array | None]) -> tuple[Array]:
        du, ds, dvh = cotangents
        if du is None and dvh is None:
            return (matmul(weighted(u, ds), vh).conj(),)
        rhs = coordinates(all_u, vh, du, dvh)
        x, y, z = _solve(rhs, a, u, s, adjoint(vh), held=(basis[1], errors))
        core = x + adjoint(y)
        left = matmul(u, core if ds is None else add_to_diagonal(core, ds.astype(core.dtype)))
        return (matmul(left + z if m > n else left, vh).conj(),)

    return (all_u, s, vh), pullback


def singular_value_rounding(a: Array, basis: Factors) -> _ties.Rounding:
    u, s, vh = basis
    a, k = lax.stop_gradient(a), s.shape[-1]

    def own(is_needed: Array) -> Array:
        return spectral.value_errors(a, u[..., :k], s, adjoint(vh[..., :k, :]), is_needed)

    return _ties.Rounding(s, _ties.error_bound(s), own)


def transposed(factors: Factors) -> Factors:
    return factors[2].mT, factors[1], factors[0].mT


def _is_free(u: Array, s: Array, errors: Array) -> Array:
    """A zero is a tie for U alone, and only where its vector is free by more than a sign."""
    return _ties.is_zero(s, errors) & (u.shape[-2] > s.shape[-1] or jnp.iscomplexobj(u))


def _masks(u: Array, tied: Array, free: Array) -> list[Array]:
    """For U and V. The extra columns of a full U share their span with the free ones."""
    extra = jnp.repeat(free.any(-1, keepdims=True), u.shape[-1] - free.shape[-1], -1)
    return [jnp.concatenate([tied | free, extra], -1), tied]


@jax.jit
def _restore(basis: Factors, errors: Array, ds: Array, dvectors: list[Array]) -> list[Array]:
    (u, s, vh), (du, dv) = basis, dvectors
    j, k, outside = rhs = coordinates(u, vh, du, dv.mT)
    left = jnp.maximum(_guard.peaks(j), _guard.peaks(outside))
    sizes, both = jnp.maximum(left, _guard.peaks(k)), abs(j) + abs(k)
    blur = _guard.blur(s, errors)
    noise = _guard.noise(both, blur) + _ties.TIE * jnp.finfo(s.dtype).eps * left[..., None, :]
    _, core, doubts = _guard.within_ties(j + k, both <= noise + noise.mT, sizes, ds, s, errors)
    # Two zeros have a second term, over their sum, which is not restored.
    doubts = jnp.where(_ties.among(_ties.is_zero(s, errors)) & (core != 0), jnp.inf, doubts)

    # The vector of a zero is used if its cotangent would turn it out of the span, or its phase.
    turn = jnp.maximum(_guard.peaks(outside), abs(diagonal(j).imag))
    term, is_noise = turn * _ties.reciprocal(s, s == 0), turn <= diagonal(noise)
    of_zeros = _guard.doubt_if_dropped(term, s, is_noise, _guard.is_faint(left), ds)
    of_zeros = jnp.where(_is_free(u, s, errors), of_zeros, 0)

    x, y, z = _divide(rhs, s, errors)
    core = _guard.unless_doubtful(core, [doubts, of_zeros], [x + adjoint(y), z, ds])
    return [matmul(matmul(u[..., : s.shape[-1]], core), vh).conj()]


@jax.jit
def _opened(basis: Factors, errors: Array, da: Array) -> list[Array]:
    all_u, s, vh = basis
    u, blur = all_u[..., : s.shape[-1]], _guard.blur(s, errors)
    image = matmul(da, adjoint(vh))
    floor = _ties.TIE * jnp.finfo(s.dtype).eps * matmul(abs(da), abs(vh).mT)
    p = matmul(adjoint(u), image)
    tied, level = _guard.opens(p, matmul(abs(u).mT, floor), blur, _ties.are_tied(s, errors))

    # A zero stays one, to first order, unless Ȧ v has a part outside the span of the other vectors.
    outside = image - matmul(u, p)
    level = diagonal(level) + _guard.peaks(floor + _guard.noise(abs(outside).mT, blur).mT)
    rises = jnp.maximum(_guard.peaks(outside), abs(diagonal(p))) > level
    return _masks(all_u, tied, _is_free(u, s, errors) & (rises | tied))


def dropping(a: Array, basis: Factors, errors: Array) -> Factors:
    """`basis` as a function of a tall `a`, without the terms that `errors` make ties or zeros."""
    return _svd(a, value=basis, basis=basis, errors=errors)  # type: ignore[no-any-return]


def guarded(
    matrices: Sequence[Array], factors: Sequence[Array], amend: _guard.Amend = _guard.unamended
) -> Triple:
    """s, U and Vᴴ of a tall matrix."""
    (a,), (s, u, vh) = matrices, factors

    def masks(errors: Array) -> list[Array]:
        return _masks(u, _ties.has_tie(s, errors), _is_free(u, s, errors))

    rounding = singular_value_rounding(a, (u, s, vh))
    suspected, errors, nudged = _guard.examine(rounding, u, lambda errors: masks(errors)[0])
    basis, (left, right) = (nudged, s, vh), masks(errors)
    checks = (Partial(f, basis, errors) for f in (_restore, _opened))
    known = _guard.Ties(suspected, left[..., : s.shape[-1]], [left, right], *checks)
    known = amend(known, (s, nudged, vh), errors)
    u, s, vh = dropping(a, basis, errors)
    s, (u, v) = _guard.guard((s, [u, vh.mT]), [a], ties=known)
    return s, u, v.mT


RULES["svd", "nan"] = guarded


def triples(a: Array, basis: Factors, ties: str, *, value: Factors | None = None) -> Factors:
    """`basis`, or a cheaper `value`, as a differentiable function of `a`."""
    (m, n), value = a.shape[-2:], value or basis
    if m < n:
        return transposed(triples(a.mT, transposed(basis), ties, value=transposed(value)))
    if ties == "nan":
        s, u, vh = decomposed("svd", [a], *((s, u, vh) for u, s, vh in (basis, value)))
        return u, s, vh
    (u, s, vh), rounding = basis, singular_value_rounding(a, basis)
    if ties == "drop":
        return _svd(a, value=value, basis=basis, errors=rounding.errors())
    shift = _ties.spread(s[..., ::-1], rounding.errors(always_own=True)[..., ::-1])[..., ::-1]
    a += matmul(weighted(u[..., :n], shift), vh)
    return _svd(a, value=value, basis=(u, s + shift, vh), errors=jnp.zeros_like(s))


def _decompose(a: Array, ties: str, *, vectors: bool, full: bool = False) -> Factors:
    """Without `vectors`, they are computed only if the result is differentiated."""
    held = lax.stop_gradient(a)
    u, _, vh = basis = spectral.svd(held, full=full and vectors)
    value = basis if vectors else (unread(u, held), spectral.svdvals(held), unread(vh, held))
    return triples(a, basis, ties, value=value)


def _from_eigh(a: Array, ties: str, *, vectors: bool) -> Factors:
    w, v = _eigh.decompose(a, None, ties, vectors=vectors)
    order = jnp.argsort(abs(w), -1)[..., ::-1]
    w, u = jnp.take_along_axis(w, order, -1), jnp.take_along_axis(v, order[..., None, :], -1)
    return u, abs(w), adjoint(jnp.where(w[..., None, :] < 0, -u, u))


@op
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
    *,
    ties: str = "nan",
) -> Any:  # `SVDResult` or an array, by `compute_uv`. A union would make every caller check.
    """The singular value decomposition `(U, S, Vh)`, with `S` in descending order.

    Equal or zero singular values do no harm to the derivative of a loss that does not use their
    vectors. If it does use them, differentiate it with `thunks.grad`, which is exact for every
    smooth loss. Under plain `jax.grad`, such a derivative is NaN.

    Args:
        a: Matrices of any shape.
        full_matrices: Whether `U` and `Vh` are square.
        compute_uv: Whether to compute the vectors. Without them, the result is `S` alone.
        hermitian: Whether `a` is known to be Hermitian, which allows a faster method.
        subset_by_index: `(start, stop)`, to return just that slice of the values and their vectors.
        ties: What a derivative does at equal or zero values. With "nan", it is right or NaN. "drop"
            ignores how their vectors mix, which is right only if a symmetry keeps the values
            equal. "split" differentiates at a nearby matrix without ties or zeros, which is right
            for every smooth loss to about a third of the digits.

    >>> print(jax.grad(lambda a: thunks.linalg.svd(a).S[0])(jnp.array([[2.0], [0.0]]))[0])
    [1.]
    """
    full = boolean("svd", "full_matrices", full_matrices)
    vectors, ties = boolean("svd", "compute_uv", compute_uv), _ties.policy("svd", ties)
    if boolean("svd", "hermitian", hermitian):
        u, s, vh = _from_eigh(square("svd", a), ties, vectors=vectors)
    else:
        (matrix,) = matrices("svd", a=(a, "mn"))
        u, s, vh = _decompose(matrix, ties, vectors=vectors, full=full)
    if subset_by_index not in (None, (0, s.shape[-1])):
        part = _subset(subset_by_index, s.shape[-1])
        u, s, vh = u[..., part], s[..., part], vh[..., part, :]
    return SVDResult(u, s, vh) if vectors else s


def _subset(indices: object, count: int) -> slice:
    if not (
        isinstance(indices, tuple) and len(indices) == 2 and 0 <= indices[0] < indices[1] <= count
    ):
        raise ValueError(
            f"svd: subset_by_index is {indices}, but a has {count} singular values. Pass "
            "(start, stop) within them."
        )
    return slice(*indices)


@op
def svdvals(x: ArrayLike, /, *, ties: str = "nan") -> Array:
    """The singular values, in descending order.

    The gradient is right at equal values if the loss treats them alike, as a sum does. Wrap the
    loss in `with_rules` for its second derivatives there, such as a material's stiffness at rest,
    which are otherwise NaN. That also gives NaN for a loss that has no derivative, such as the
    largest of two equal values, or the sum of the values when one is zero.

    Args:
        x: Matrices of any shape.
        ties: "nan", "drop" or "split", as in `svd`.

    >>> print(thunks.linalg.svdvals(jnp.diag(jnp.array([1.0, -2.0]))))
    [2. 1.]
    """
    (matrix,) = matrices("svdvals", x=(x, "mn"))
    return _decompose(matrix, _ties.policy("svdvals", ties), vectors=False)[1]
