"""The pseudo-inverse of a tall matrix, in factors. It holds only constants."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thunks._kernels.branches import repair
from thunks._kernels.matrices import adjoint, identity_like, largest, power_of_two
from thunks._kernels.portable.lu import take_rows
from thunks._kernels.products import matmul
from thunks._kernels.qr import QRFactors
from thunks._kernels.spectral import svd
from thunks._kernels.substitution import solve_triangular
from thunks.linalg._common import diagonal
from thunks.linalg._null import is_remainder, largest_remainder

LARGEST_SVD = 16  # with more columns than this, a QR factorization comes first
FEWEST_ROWS_PADDED = 256
ROUNDINGS = 8  # how many eps the entries of a singular matrix may be off, as those of a product are


class _Columns(NamedTuple):
    """What `QRFactors` does, for a Q that is at hand."""

    qh: Array

    def project(self, b: Array) -> Array:
        return matmul(self.qh, b)

    def embed(self, x: Array) -> Array:
        return matmul(adjoint(self.qh), x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Padded:
    """The Q of A, from that of A below `rows` rows of zeros."""

    q: "Basis"
    rows: int = field(metadata={"static": True})

    def project(self, b: Array) -> Array:
        return self.q.project(_below_zeros(b, self.rows))

    def embed(self, x: Array) -> Array:
        return self.q.embed(x)[..., self.rows :, :]


def _below_zeros(a: Array, rows: int) -> Array:
    return jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(rows, 0), (0, 0)])


class _Sorted(NamedTuple):
    """The Q of A, from that of its rows in this order."""

    q: QRFactors
    order: Array

    def project(self, b: Array) -> Array:
        return self.q.project(take_rows(b, self.order))

    def embed(self, x: Array) -> Array:
        return take_rows(self.q.embed(x), self.order, undo=True)


Basis = QRFactors | _Columns | _Padded | _Sorted


class _Cut(NamedTuple):
    """Qᴴ A = U S Vᴴ, and the ratio of each dropped singular value to each kept one, both ways."""

    u: Array
    ratios: Array
    vh: Array


class Pseudoinverse(NamedTuple):
    """A⁺ = left @ Qᴴ."""

    left: Array
    q: Basis
    cut: _Cut | None
    rank: Array  # of shape (..., 1, 1)

    @staticmethod
    def of(a: Array, rcond: Array | None) -> "Pseudoinverse":
        """Drops the singular values under `rcond`, of shape (..., 1, 1), times the largest.

        Without `rcond` it drops those that are within their own rounding error. They turn no
        singular vector, so then there is no cut.
        """
        m, n = a.shape[-2:]
        if not (isinstance(m + n, int) and m >= max(FEWEST_ROWS_PADDED, 8 * n)):
            return Pseudoinverse._of(a, rcond)
        # Householder's method leaves the errors of its long sums in the first n rows, where they
        # are √m times too large for the entries. Rows of zeros take them instead, and are dropped.
        padded = Pseudoinverse._of(_below_zeros(a, n), rcond)
        return padded._replace(q=_Padded(padded.q, n))

    @staticmethod
    def _of(a: Array, rcond: Array | None) -> "Pseudoinverse":
        is_small = a.shape[-1] in range(LARGEST_SVD + 1)
        if rcond is None:
            return _without_noise_by_svd(a) if is_small else _without_noise(a)
        if is_small:
            left, cut, rank = _truncated(a, rcond)
            reduced = cut._replace(u=identity_like(left) + jnp.zeros_like(left))
            return Pseudoinverse(left, _Columns(adjoint(cut.u)), reduced, rank)
        q, r, r_inverse = _by_qr(a)

        def by_svd() -> tuple[Array, _Cut, Array]:
            left, cut, rank = _truncated(r, rcond)
            return matmul(left, adjoint(cut.u)), cut, rank

        full = r_inverse, jax.tree.map(jnp.zeros_like, _Cut(r, r, r)), _full_rank(r)
        may_drop = ~(_condition(r, r_inverse, largest(r)) * rcond < 1)
        left, cut, rank = repair(full, may_drop, by_svd)
        return Pseudoinverse(left, q, cut, rank)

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


def _by_qr(a: Array) -> tuple[QRFactors | _Sorted, Array, Array]:
    """Q, R and R⁻¹.

    In a square matrix even the shortest row counts, and it keeps its digits if the longest come
    first (Cox and Higham, "Stability of Householder QR factorization for weighted least squares
    problems", 1998).
    """
    q: QRFactors | _Sorted
    if a.shape[-2] == a.shape[-1]:
        order = jnp.argsort(-abs(a).max(-1, initial=0)).astype("int32")
        q = _Sorted(QRFactors.of(take_rows(a, order)), order)
        r = q.q.r
    else:
        q = QRFactors.of(a)
        r = q.r
    return q, r, solve_triangular(r, identity_like(r), lower=False)


def _full_rank(r: Array) -> Array:
    return jnp.full_like(r.real.sum((-2, -1), keepdims=True), r.shape[-1], "int32")


def _lengths(x: Array) -> Array:
    return jnp.linalg.norm(x, axis=-2, keepdims=True)


def _condition(r: Array, r_inverse: Array, scales: Array) -> Array:
    """A bound on the condition number of R, once its columns are divided by this row of scales."""
    scales = scales.astype(r.dtype)
    size, inverse_size = (
        jnp.linalg.norm(x, axis=(-2, -1), keepdims=True)
        for x in (r / scales, r_inverse * scales.mT)
    )
    return size * inverse_size


def _worst_error(a: Array) -> float:
    """Of a singular value, relative to the largest. It says when to measure, not what to drop."""
    return (ROUNDINGS + largest_remainder(a) + a.shape[-2]) * jnp.finfo(a.dtype).eps


def _truncated(a: Array, rcond: Array) -> tuple[Array, _Cut, Array]:
    """V S⁺, the cut and the rank."""
    u, s, vh = svd(a)
    is_kept = ((s > 0) & (s >= rcond[..., 0] * s[..., :1])) | jnp.isnan(s)
    kept = jnp.where(is_kept, s, jnp.inf)[..., None, :]
    ratios = jnp.where(is_kept, 0, s)[..., None] / kept
    left = adjoint(vh) * (1 / kept).astype(a.dtype)
    rank = is_kept.sum(-1, dtype="int32")[..., None, None]
    return left, _Cut(u, (ratios + ratios.mT).astype(a.dtype), vh), rank


def _without_noise_by_svd(a: Array) -> Pseudoinverse:
    """One SVD serves if no value is near the worst error."""
    u, s, vh = svd(a)
    left, s = adjoint(vh) / s[..., None, :].astype(a.dtype), s[..., None, :]

    def measured() -> tuple[Array, Array, Array]:
        left, q, _, rank = _without_noise(a)
        return left, adjoint(q.embed(identity_like(left))), rank

    factors = left, adjoint(u), _full_rank(left)
    if a.size != 0:
        factors = repair(factors, s[..., -1:] <= _worst_error(a) * s[..., :1], measured)
    return Pseudoinverse(factors[0], _Columns(factors[1]), None, factors[2])


def _may_be_a_difference(a: Array) -> Array:
    """Whether a square A could be like I - Q Qᴴ or I - P, rather than graded by rows or columns.

    It is Hermitian, or its small diagonal entries end at the same bit as large ones would.
    """
    eps, size = jnp.finfo(a.dtype).eps, largest(a)
    is_hermitian = abs(a - adjoint(a)) <= jnp.sqrt(eps) * abs(a)
    bits = a.real / (eps / 4 * power_of_two(jnp.floor(jnp.log2(size))))
    is_whole, is_small = bits == bits.round(), (a != 0) & (16 * abs(a) < size)
    is_short = diagonal(is_whole).all(-1) & diagonal(is_small).any(-1) & ~is_whole.all((-2, -1))
    return (is_hermitian.all((-2, -1)) | is_short)[..., None, None]


# Take a column x of the inverse, and the unit vector u that A should map it to. If the factors'
# own errors made that direction, u is outside the range of A, so that |A x - u| ≥ 1. If the
# errors in the entries of A made it, rounding them again can change uᴴ A x by all of its 1.
def _without_noise(a: Array) -> Pseudoinverse:
    """R⁻¹ serves if the worst error or the measured one leaves A its full rank; else R's SVD.

    Neither depends on the units of the columns, and nor does the accuracy of R⁻¹. But in a square
    matrix, a value near eps ‖A‖ may be a remainder.
    """
    q, r, r_inverse = _by_qr(a)
    scales = abs(r).max(-2, keepdims=True)
    full, eps = (r_inverse, _full_rank(r)), ROUNDINGS * jnp.finfo(a.dtype).eps
    is_square = a.shape[-2] == a.shape[-1]
    remainder = largest_remainder(a) * jnp.finfo(a.dtype).eps
    is_near_noise = is_square and _condition(r, r_inverse, largest(r)) * remainder >= 1

    def is_mapped(a: Array, x: Array, u: Array) -> Array:
        return _lengths(matmul(a, x) - u) < 0.5

    def sensitivity(x: Array, u: Array) -> Array:
        return (abs(u) * matmul(abs(a), abs(x))).sum(-2, keepdims=True)

    def by_svd(basis: Array) -> tuple[Array, Array]:
        # With the longest columns first, the short ones lose less.
        order = jnp.argsort(-scales[..., 0, :]).astype("int32")
        w, s, vh = svd(take_rows(r.mT, order).mT)
        u, v, s = matmul(basis, w), take_rows(adjoint(vh), order, undo=True), s[..., None, :]
        x = v / s.astype(a.dtype)
        # A value that is small because some rows are shows its accuracy from the other side.
        is_real = is_mapped(a, x, u) | is_mapped(adjoint(a), u / s.astype(a.dtype), v)
        is_real &= eps * jnp.minimum(sensitivity(x, u), s[..., :1] / s) < 1
        if is_square:
            terms = (abs(u) * matmul(abs(a), abs(v))).sum(-2)
            is_real &= ~(
                _may_be_a_difference(a) & is_remainder(a, s[..., 0, :], terms)[..., None, :]
            )
        is_kept = is_real | jnp.isnan(s)
        left = matmul(jnp.where(is_kept, x, 0), adjoint(w))
        return left, is_kept.sum(-1, "int32", keepdims=True)

    def measured() -> tuple[Array, Array]:
        basis = q.embed(identity_like(r))
        is_real = is_mapped(a, r_inverse, basis) & (eps * sensitivity(r_inverse, basis) < 1)
        is_regular = is_real.all(-1, keepdims=True)
        is_suspect = is_square and is_near_noise & _may_be_a_difference(a)
        left, rank = repair(full, ~is_regular | is_suspect, lambda: by_svd(basis))
        return jnp.where(is_regular & (rank == full[1]), r_inverse, left), rank

    is_safe = _condition(r, r_inverse, scales) * _worst_error(a) < 1
    left, rank = repair(full, ~is_safe | is_near_noise, measured)
    return Pseudoinverse(left, q, None, rank)
