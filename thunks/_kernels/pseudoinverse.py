"""The pseudo-inverse of a tall matrix, in factors. It holds only constants."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thunks._kernels.branches import repair
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul
from thunks._kernels.qr import QRFactors
from thunks._kernels.spectral import svd
from thunks._kernels.substitution import solve_triangular

LARGEST_SVD = 16  # with more columns than this, a QR factorization comes first


class _Columns(NamedTuple):
    """What `QRFactors` does, for a Q that is at hand."""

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
    q: QRFactors | _Columns
    cut: _Cut | None
    rank: Array  # of shape (..., 1, 1)

    @staticmethod
    def of(a: Array, rcond: Array, *, with_cut: bool) -> "Pseudoinverse":
        """Drops the singular values under `rcond`, of shape (..., 1, 1), times the largest.

        R⁻¹ serves when it proves that there is none; else R's SVD. Only `across_cut` needs the cut.
        """
        if a.shape[-1] in range(LARGEST_SVD + 1):
            left, cut, rank = _by_svd(a, rcond)
            reduced = cut._replace(u=identity_like(left) + jnp.zeros_like(left))
            return Pseudoinverse(
                left, _Columns(adjoint(cut.u)), reduced if with_cut else None, rank
            )
        q = QRFactors.of(a)
        r = q.r
        r_inverse = solve_triangular(r, identity_like(r), lower=False)
        scale = abs(r).max((-2, -1), keepdims=True).astype(a.dtype)
        size, inverse_size = (
            jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) for x in (r / scale, r_inverse * scale)
        )

        def by_svd() -> tuple[Array, _Cut | None, Array]:
            left, cut, rank = _by_svd(r, rcond)
            return matmul(left, adjoint(cut.u)), cut if with_cut else None, rank

        no_cut = jax.tree.map(jnp.zeros_like, _Cut(r, r, r)) if with_cut else None
        full = r_inverse, no_cut, jnp.full_like(size, r.shape[-1], "int32")
        left, held, rank = repair(full, ~(size * inverse_size * rcond < 1), by_svd)
        return Pseudoinverse(left, q, held, rank)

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
            change = ratios * (ratios * c + adjoint(c)) / (1 - ratios * ratios)
            return g + self.q.embed(matmul(matmul(u, change), vh))

        return repair(g, (ratios != 0).any((-2, -1), keepdims=True), solve)


def _by_svd(a: Array, rcond: Array) -> tuple[Array, _Cut, Array]:
    """V S⁺, the cut and the rank."""
    u, s, vh = svd(a)
    is_kept = ((s > 0) & (s >= rcond[..., 0] * s[..., :1])) | jnp.isnan(s)
    kept = jnp.where(is_kept, s, jnp.inf)[..., None, :]
    ratios = jnp.where(is_kept, 0, s)[..., None] / kept
    left = adjoint(vh) * (1 / kept).astype(a.dtype)
    rank = is_kept.sum(-1, dtype="int32")[..., None, None]
    return left, _Cut(u, (ratios + ratios.mT).astype(a.dtype), vh), rank
