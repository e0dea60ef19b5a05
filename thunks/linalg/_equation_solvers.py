"""Solvers for A X + X B = C, or for A X B - X = C if `discrete`. They hold only constants.

Each also solves the transposed equation, which has Aᵀ and Bᵀ, from the same factors.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._compat import vary_as
from thunks._kernels.branches import any_in_batch
from thunks._kernels.matrices import identity_like, orient
from thunks._kernels.products import matmul
from thunks.linalg import _schur
from thunks.linalg._common import diagonal
from thunks.linalg._iterations import is_rounding_error, row_sums, sum_series
from thunks.linalg._schur import Schur
from thunks.linalg._solve import LU


def left_side(a: Array, b: Array, x: Array, discrete: bool) -> Array:
    return matmul(matmul(a, x), b) - x if discrete else matmul(a, x) + matmul(x, b)


class Kronecker(NamedTuple):
    """One linear system for all the entries of X."""

    lu: LU

    @staticmethod
    def of(a: Array, b: Array, discrete: bool) -> "Kronecker":
        def kron(x: Array, y: Array) -> Array:
            product = x[..., :, None, :, None] * y.mT[..., None, :, None, :]
            return product.reshape(*product.shape[:-4], size, size)

        i, j, size = identity_like(a), identity_like(b), a.shape[-1] * b.shape[-1]
        return Kronecker(LU.of(kron(a, b) - kron(i, j) if discrete else kron(a, j) + kron(i, b)))

    def solve(self, c: Array, transpose: bool) -> tuple[Array, "Kronecker"]:
        flat = c.reshape(*c.shape[:-2], c.shape[-2] * c.shape[-1], 1)
        x = self.lu.solve(flat, transpose=transpose)
        return x.reshape(*x.shape[:-2], *c.shape[-2:]), self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SeriesOrSchur:
    """Sums a series, and turns to the Schur forms unless it converges to an accurate solution.

    A discrete equation gives X = -Σ Aᵏ C Bᵏ. A continuous one becomes discrete under any shifts:
    with F = (p + q) (A + q)⁻¹ and G = (p + q) (B + p)⁻¹,

        X - (I - F) X (I - G) = F C G / (p + q).

    The shifts p and q are the mean eigenvalues of A and B.
    """

    a: Array
    b: Array
    shifted: tuple[Array, Array, Array] | None  # F, G and p + q; None if discrete
    forms: tuple[Schur, Schur]  # zeros, until a solve has needed them
    has_forms: Array
    twin: str = field(metadata={"static": True})  # "N" if B is A, and "C" if it is Aᴴ

    @staticmethod
    def of(a: Array, b: Array, discrete: bool, twin: str) -> "SeriesOrSchur":
        def invert(x: Array) -> Array:
            return LU.of(x).solve(identity_like(x) + jnp.zeros_like(x))

        shifted = None
        if not discrete:
            p, q = (diagonal(x).mean(-1)[..., None, None] for x in (a, b))
            f = invert((a + q * identity_like(a)) / (p + q))
            g = orient(f, twin) if twin else invert((b + p * identity_like(b)) / (p + q))
            shifted = f, g, p + q
        return SeriesOrSchur(
            a, b, shifted, (Schur.blank(a), Schur.blank(b)), jnp.array(False), twin
        )

    def solve(self, c: Array, transpose: bool) -> tuple[Array, "SeriesOrSchur"]:
        """X, and this solver with any Schur forms that it computed."""
        x, is_accurate = self._by_series(c, "NT"[transpose])
        failed, discrete = any_in_batch(~is_accurate), self.shifted is None

        def by_schur() -> tuple[Array, tuple[Schur, Schur]]:
            a, b = forms = lax.cond(self.has_forms, lambda: self.forms, self._decompose)
            # The transposed equation is the same one for Xᵀ, with A and B swapped.
            y = (
                _schur.solve(b, a, c.mT, discrete).mT
                if transpose
                else _schur.solve(a, b, c, discrete)
            )
            return jnp.where(is_accurate, x, y), forms

        solution, forms = lax.cond(failed, by_schur, lambda: (x, self.forms))
        return solution, replace(self, forms=forms, has_forms=self.has_forms | failed)

    def _by_series(self, c: Array, trans: str) -> tuple[Array, Array]:
        a, b = orient(self.a, trans), orient(self.b, trans)
        if self.shifted is None:
            x, converged = sum_series(a, b, -c, self.twin, is_shifted=False)
            terms = row_sums(a, x, b) + row_sums(x)
        else:
            f, g, total = (orient(x, trans) for x in self.shifted)
            first = matmul(matmul(f, c), g) / total
            ratios = identity_like(f) - f, identity_like(g) - g
            x, converged = sum_series(*ratios, first, self.twin, is_shifted=True)
            terms = row_sums(a, x) + row_sums(x, b)
        return x, converged & is_rounding_error(left_side(a, b, x, self.shifted is None) - c, terms)

    def _decompose(self) -> tuple[Schur, Schur]:
        a = Schur.of(self.a)
        return a, a if self.twin == "N" else a.adjoint() if self.twin == "C" else Schur.of(self.b)


Solver = Kronecker | SeriesOrSchur


def solve_transposed(a: Array, b: Array, c: Array, solver: Solver, discrete: bool) -> Array:
    """Runs the solver in such a way that JAX differentiates the equation, not the solver."""
    # In shard_map, JAX differentiates this only if all its operands vary along the same axes.
    a, b, solver = jax.tree.map(lambda x: vary_as(x, jax.typeof(c)), (a, b, solver))
    return lax.custom_linear_solve(
        lambda x: left_side(a.mT, b.mT, x, discrete),
        c,
        lambda _, c: solver.solve(c, transpose=True)[0],
        lambda _, c: solver.solve(c, transpose=False)[0],
    )
