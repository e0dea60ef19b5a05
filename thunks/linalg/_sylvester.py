"""Solvers for A X + X B = C, or for A X B - X = C if `discrete`. They hold only constants.

Each also solves the transposed equation, which has Aᵀ and Bᵀ, from the same factors. The use of
Schur forms is that of Bartels and Stewart, "Solution of the matrix equation AX + XB = C" (1972).
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.kronecker import as_one_column, is_singular, kronecker_solve, left_side
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import adjoint, identity_like, largest, orient
from thunks._kernels.native.dense import suits_dense
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul
from thunks._kernels.schur import Schur, trsyl
from thunks.linalg._doubling import Series, exceeds_rounding, row_sums

MOST_UNKNOWNS_DIRECT = 49  # up to here, one LU factorization of the Kronecker form is faster


class Kronecker(NamedTuple):
    """One linear system for all the entries of X."""

    lu: LUFactors

    @staticmethod
    def of(a: Array, b: Array, discrete: bool) -> "Kronecker":
        def kron(x: Array, y: Array) -> Array:
            product = x[..., :, None, :, None] * y.mT[..., None, :, None, :]
            return product.reshape(*product.shape[:-4], size, size)

        i, j, size = identity_like(a), identity_like(b), a.shape[-1] * b.shape[-1]
        system = kron(a, b) - kron(i, j) if discrete else kron(a, j) + kron(i, b)
        return Kronecker(LUFactors.of(system))

    def solve(self, c: Array, transpose: bool = False) -> Array:
        return as_one_column(partial(self.lu.solve, transpose=transpose), c)


def by_schur(a: Schur, b: Schur, c: Array, discrete: bool) -> Array:
    y = trsyl(a.t, b.t, matmul(matmul(a.w, c), b.v), discrete=discrete)
    return matmul(matmul(a.v, y), b.w)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SeriesOrSchur:
    """Sums a series if that converges quickly, and else uses the Schur forms. Then it refines.

    A discrete equation gives X = -Σ Aᵏ C Bᵏ. A continuous one becomes discrete under any shifts:
    with F = (p + q) (A + q)⁻¹ and G = (p + q) (B + p)⁻¹,

        X - (I - F) X (I - G) = F C G / (p + q).

    The shifts p and q are the mean eigenvalues of A and B.
    """

    a: Array
    b: Array
    series: Series
    shifted: tuple[tuple[Array, ...], Array] | None  # F and G, or F alone; and p + q
    forms: tuple[Schur, Schur]  # zeros unless `has_forms`
    has_forms: Array
    discrete: bool = field(metadata={"static": True})
    twin: str = field(metadata={"static": True})  # "N" if B is A, "C" if it is Aᴴ, or ""

    @staticmethod
    def by_series(
        a: Array, b: Array, discrete: bool, twin: str, limit: Array | int
    ) -> "SeriesOrSchur":
        """With blank forms, which the caller must fill in if `has_forms`."""
        sides: tuple[Array, ...] = (a,) if twin else (a, b)
        shifted = None
        if not discrete:
            p, q = (jnp.trace(x, 0, -2, -1)[..., None, None] / x.shape[-1] for x in (a, b))
            moved = ((x + s * identity_like(x)) / (p + q) for x, s in zip(sides, (q, p)))
            shifted = tuple(LUFactors.of(x).inverse() for x in moved), p + q
            sides = tuple(identity_like(f) - f for f in shifted[0])
        series, failed = Series.of(sides, twin, limit)
        forms = Schur.blank(a), Schur.blank(b)
        return SeriesOrSchur(a, b, series, shifted, forms, failed, discrete, twin)

    @staticmethod
    def of(
        a: Array, b: Array, discrete: bool, twin: str, known: tuple[Array, Schur] | None = None
    ) -> "SeriesOrSchur":
        """`known` says whether the Schur form of A is at hand, and gives it or a blank."""
        is_known, form = known or (False, Schur.blank(a))
        limit = lax.platform_dependent(cpu=lambda: jnp.int32(10), default=lambda: jnp.int32(20))
        solver = SeriesOrSchur.by_series(a, b, discrete, twin, jnp.where(is_known, 0, limit))
        has_forms = solver.has_forms | is_known

        def decompose() -> tuple[Schur, Schur]:
            left = Schur.of(a)
            return left, left if twin == "N" else left.adjoint() if twin else Schur.of(b)

        at_hand = form, form if twin else Schur.blank(b)
        forms = lax.cond(has_forms ^ is_known, decompose, lambda: at_hand)
        return replace(solver, forms=forms, has_forms=has_forms)

    def solve(self, c: Array, transpose: bool = False) -> Array:
        # The transposed equation is the same one for Xᵀ, with A and B swapped.
        return _refined(self.swapped(), c.mT).mT if transpose else _refined(self, c)

    def swapped(self) -> "SeriesOrSchur":
        def swap(sides: tuple[Array, ...]) -> tuple[Array, ...]:
            return (orient(sides[0], self.twin),) if self.twin else sides[::-1]

        series = self.series._replace(ratios=swap(self.series.ratios))
        shifted = self.shifted and (swap(self.shifted[0]), self.shifted[1])
        forms = self.forms[1], self.forms[0]
        return SeriesOrSchur(
            self.b, self.a, series, shifted, forms, self.has_forms, self.discrete, self.twin
        )

    def summed(self, c: Array) -> Array:
        if self.shifted is None:
            return self.series.sum(-c, self.twin)
        inverses, total = self.shifted
        first = matmul(matmul(inverses[0], c), orient(inverses[-1], self.twin or "N"))
        return self.series.sum(first / total, self.twin)


def _refined(solver: SeriesOrSchur, c: Array) -> Array:
    (ratios, steps), (left, right) = solver.series, solver.forms
    inverses, total = solver.shifted or ((solver.a, solver.b), c[..., :1, :1])  # then unread
    operands = solver.a, solver.b, c, ratios[0], ratios[-1], steps, inverses[0], inverses[-1], total
    flags = {"discrete": solver.discrete, "twin": solver.twin}
    return refined_solve(*operands, solver.has_forms, *left, *right, **flags)  # type: ignore[no-any-return]


@kernel("mm,nn,mn,kmm,knn,,mm,nn,ij,,mm,mm,mm,nn,nn,nn", like=lambda a, b, c, *_, **__: c)
def refined_solve(a: Array, b: Array, c: Array, *rest: Array, discrete: bool, twin: str) -> Array:
    """Solves, and corrects for the residual until that is rounding error.

    A small residual can hide an error in a slow mode: k steps of a shifted series amplify rounding
    2ᵏ⁻⁵ times, and a Schur form is only as accurate as the largest entry allows. So a long series
    and a Schur form are always corrected once.
    """
    p, q, steps, f, g, total, has_forms, *forms = rest
    has_forms, sides = has_forms.any(), 1 if twin else 2
    series, shifted = Series((p, q)[:sides], steps), None if discrete else ((f, g)[:sides], total)
    left, right = Schur(*forms[:3]), Schur(*forms[3:])
    solver = SeriesOrSchur(a, b, series, shifted, (left, right), has_forms, discrete, twin)
    is_doubtful = has_forms if discrete else has_forms | (steps > 6).any()

    def correct(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, _, passes = state
        by_forms = partial(by_schur, left, right, discrete=discrete)
        change = lax.cond(has_forms, by_forms, solver.summed, residual)
        x += jnp.where((passes == 0) | jnp.isfinite(change), change, 0)  # the terms may overflow
        residual = c - left_side(a, b, x, discrete)
        terms = row_sums(a, x, b) + row_sums(x) if discrete else row_sums(a, x) + row_sums(x, b)
        return x, residual, exceeds_rounding(residual, terms), passes + 1

    c += jnp.zeros_like(a[..., :1]) + jnp.zeros_like(b[..., :1, :])  # with every batch axis
    start: tuple[Array, ...] = jnp.zeros_like(c), c, jnp.ones_like(c, bool, ()), jnp.int32(0)
    return lax.while_loop(
        lambda s: s[3] < jnp.where(s[2], 3, jnp.where(is_doubtful, 2, 1)), correct, start
    )[0]


@refined_solve.defnative
def _(a: Array, b: Array, c: Array, *rest: Array, discrete: bool, twin: str) -> native.Result:
    if not suits_dense(c):
        return NotImplemented
    results = [(c.shape[-2:], c.dtype)]
    return native.call(
        "refined_solve", [a, b, c, *rest], results, discrete=discrete, twin=twin or 0
    )


Solver = Kronecker | SeriesOrSchur


def solve_equation(a: Array, b: Array | None, c: Array, discrete: bool) -> tuple[Array, Solver]:
    """X, which is NaN if the equation is singular, and the solver. A `b` of None is Aᴴ."""
    b, twin = (adjoint(a), "C") if b is None else (b, "")
    if a.shape[-1] * b.shape[-1] <= MOST_UNKNOWNS_DIRECT:
        direct = Kronecker.of(a, b, discrete)
        return kronecker_solve(a, b, c, *direct.lu, discrete=discrete), direct

    solver = SeriesOrSchur.of(a, b, discrete, twin)
    x, (left, right) = solver.solve(c), solver.forms
    failed = lax.cond(  # a series that converges proves that it is not
        solver.has_forms,
        lambda: is_singular(
            a, b, c, x, discrete, lambda c: by_schur(right, left, c.mT, discrete).mT
        ),
        lambda: ~jnp.isfinite(largest(x)),
    )
    return jnp.where(failed, jnp.nan, x), solver
