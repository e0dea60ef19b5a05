"""The pseudo-inverse of a tall matrix, in factors. It holds only constants."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.branches import repair
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul, pad_columns, panels
from thunks._kernels.substitution import solve_triangular
from thunks.linalg._common import peak

LARGEST_SVD = 16  # with more columns than this, a QR factorization comes first


class _Reflectors(NamedTuple):
    """Q, as a product of one I - Y T Yᴴ for each panel of its columns. It is never formed."""

    panels: list[tuple[Array, Array]]  # Yᵀ and T

    @staticmethod
    def of(packed: Array, tau: Array) -> "_Reflectors":
        """From LAPACK's vectors: T = (I + diag(τ) strict_upper(Yᴴ Y))⁻¹ diag(τ)."""

        def panel(p: slice) -> tuple[Array, Array]:
            rows, scale = packed[..., p, :], tau[..., p, None]
            ones = jnp.eye(rows.shape[-2], rows.shape[-1], p.start, rows.dtype)
            y = jnp.triu(rows, p.start + 1) + jnp.broadcast_to(ones, rows.shape)
            coupling = scale * matmul(y.conj(), y.mT)
            diagonal = scale * identity_like(coupling)
            return y, solve_triangular(coupling, diagonal, False, unit_diagonal=True)

        return _Reflectors([*map(panel, panels(tau.shape[-1]))])

    def project(self, b: Array) -> Array:
        """The first n rows of Qᴴ b."""
        for y, t in self.panels:
            b -= matmul(y.mT, matmul(adjoint(t), matmul(y.conj(), b)))
        return b[..., : sum(t.shape[-1] for _, t in self.panels), :]

    def embed(self, x: Array) -> Array:
        """Q times x, padded with zeros."""
        x = pad_columns(x.mT, 0, self.panels[0][0].shape[-1] - x.shape[-2]).mT
        for y, t in reversed(self.panels):
            x -= matmul(y.mT, matmul(t, matmul(y.conj(), x)))
        return x


class _Columns(NamedTuple):
    """The same for a Q that is at hand."""

    qh: Array

    def project(self, b: Array) -> Array:
        return matmul(self.qh, b)

    def embed(self, x: Array) -> Array:
        return matmul(adjoint(self.qh), x)


class _Cut(NamedTuple):
    """Qᴴ A = U S Vᴴ, and the ratio of each dropped singular value to each kept one, both ways."""

    u: Array
    ratios: Array
    vh: Array


class Pseudoinverse(NamedTuple):
    """A⁺ = left @ Qᴴ."""

    left: Array
    q: _Reflectors | _Columns
    cut: _Cut | None

    @staticmethod
    def of(a: Array, rcond: Array) -> "Pseudoinverse":
        """R⁻¹ serves when it proves that no singular value is under the cutoff; else R's SVD."""
        if (n := a.shape[-1]) <= LARGEST_SVD:
            left, cut = _by_svd(a, rcond)
            eye = identity_like(left) + jnp.zeros_like(left)
            return Pseudoinverse(left, _Columns(adjoint(cut.u)), cut._replace(u=eye))
        packed, tau = jnp.linalg.qr(a, mode="raw")
        r = jnp.triu(packed[..., :n].mT)
        r_inverse, scale = solve_triangular(r, identity_like(r), lower=False), peak(r)
        norms = (
            jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) for x in (r / scale, r_inverse * scale)
        )
        doubtful = ~(next(norms) * next(norms) * rcond < 1)

        def by_svd() -> tuple[Array, _Cut]:
            left, cut = _by_svd(r, rcond)
            return matmul(left, adjoint(cut.u)), cut

        no_cut = jax.tree.map(jnp.zeros_like, _Cut(r, r.real, r))
        left, cut = repair((r_inverse, no_cut), doubtful, by_svd)
        return Pseudoinverse(left, _Reflectors.of(packed, tau), cut)

    def apply(self, b: Array, transposed: bool) -> Array:
        """A⁺ b, or (A⁺)ᵀ b."""
        if transposed:
            return self.q.embed(matmul(self.left.mT, b).conj()).conj()
        return matmul(self.left, self.q.project(b))

    def across_cut(self, g: Array, transposed: bool) -> Array:
        """Solves X - E Xᴴ A⁺ᴴ - A⁺ᴴ Xᴴ E = G, where E is the part of A that was dropped.

        In the singular bases, each pair of entries is on its own: xᵢₖ - ratioᵢₖ conj(xₖᵢ) = gᵢₖ.
        """
        assert self.cut is not None
        if transposed:
            return self.across_cut(g.mT, False).mT
        u, ratios, vh = self.cut

        def solve() -> Array:
            c = matmul(matmul(adjoint(u), self.q.project(g)), adjoint(vh))
            change = ratios * (ratios * c + adjoint(c)) / (1 - ratios**2)
            return g + self.q.embed(matmul(matmul(u, change), vh))

        return repair(g, ratios.any((-2, -1), keepdims=True), solve)


def _by_svd(a: Array, rcond: Array) -> tuple[Array, _Cut]:
    """V S⁺, and the cut."""
    u, s, vh = lax.linalg.svd(a, full_matrices=False)
    is_kept = ((s > 0) & (s >= rcond * s[..., :1])) | jnp.isnan(s)
    kept = jnp.where(is_kept, s, jnp.inf)[..., None, :]
    ratios = jnp.where(is_kept, 0, s)[..., None] / kept
    return adjoint(vh) / kept, _Cut(u, ratios + ratios.mT, vh)
