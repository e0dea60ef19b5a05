"""The reduction A = Q T Qᴴ of a Hermitian matrix to a real tridiagonal one, and its uses."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.matrices import adjoint
from thunks._kernels.primitive import kernel


class Tridiagonal(NamedTuple):
    reflectors: Array  # of Q, one in each row, and otherwise as LAPACK stores them
    taus: Array
    diagonal: Array
    beside: Array

    @classmethod
    def of(cls, a: Array) -> Self:
        """For the Hermitian part of `a`, which is at least 2 x 2."""
        return cls(*hetrd(a))

    def norm(self) -> Array:
        """Between the largest magnitude of an eigenvalue and three times that."""
        return abs(self.diagonal).max(-1) + 2 * abs(self.beside).max(-1)

    def eigenpairs(self, first: int, count: int) -> tuple[Array, Array]:
        """Of A, from index `first` on, or NaN where inverse iteration fails."""
        w, z = stevx(self.diagonal, self.beside, first=first, count=count)
        return w, self._turn(z.astype(self.taus.dtype), inverse=False).mT

    def solve_shifted(self, shifts: Array, b: Array) -> Array:
        """Column j solves (A - shifts[j]) x = b[:, j], where b has no part in the null space.

        A shift may be an eigenvalue. An imaginary part η as small as rounding keeps the pivots
        from zero, and the real part of 1 / (gap - iη) is 1 / gap but for a share of (η / gap)².
        """
        rows, norm = self._turn(b.mT, inverse=True), self.norm()[..., None, None]
        parts = [rows.real, rows.imag] if jnp.iscomplexobj(b) else [rows]
        d = (self.diagonal[..., None, :] - shifts[..., None]) / norm
        d = lax.complex(d, jnp.full_like(d, jnp.finfo(d.dtype).eps / 2))
        e = jnp.broadcast_to(self.beside[..., None, :] / norm, d[..., 1:].shape).astype(d.dtype)
        zero, sides = jnp.zeros_like(d[..., :1]), jnp.stack(parts, -1).astype(d.dtype)
        below, above = jnp.concatenate([zero, e], -1), jnp.concatenate([e, zero], -1)
        y = lax.linalg.tridiagonal_solve(below, d, above, sides).real / norm[..., None]
        rows = lax.complex(y[..., 0], y[..., 1]) if jnp.iscomplexobj(b) else y[..., 0]
        return self._turn(rows, inverse=False).mT

    def _turn(self, rows: Array, *, inverse: bool) -> Array:
        return ormtr(self.reflectors, self.taus, rows, inverse=inverse)


@kernel("nn", tiny=0)
def hetrd(a: Array) -> tuple[Array, ...]:
    reflectors, diagonal, beside, taus = lax.linalg.tridiagonal(a / 2 + adjoint(a) / 2)
    return reflectors.mT, taus, diagonal, beside


@hetrd.defnative
def _(a: Array) -> Sequence[Array]:
    n, real = a.shape[-1], a.real.dtype
    results = [((n, n), a.dtype), ((n - 1,), a.dtype), ((n,), real), ((n - 1,), real)]
    return native.call("hetrd", [a], results)


@kernel("n,m", tiny=0)
def stevx(diagonal: Array, beside: Array, *, first: int, count: int) -> tuple[Array, Array]:
    """JAX has no inverse iteration on every platform, so this finds all the pairs."""
    n = diagonal.shape[-1]
    is_finite = jnp.isfinite(diagonal.sum(-1) + beside.sum(-1))[..., None, None]  # or it may hang
    t = jnp.zeros_like(diagonal, shape=(*is_finite.shape[:-2], n, n))
    i = jnp.arange(n)
    t = t.at[..., i, i].set(diagonal).at[..., i[1:], i[:-1]].set(beside)
    z, w = lax.linalg.eigh(jnp.where(is_finite, t, 0), symmetrize_input=False)
    w, z = jnp.where(is_finite[..., 0], w, jnp.nan), jnp.where(is_finite, z.mT, jnp.nan)
    return w[..., first : first + count], z[..., first : first + count, :]


@stevx.defnative
def _(diagonal: Array, beside: Array, *, first: int, count: int) -> Sequence[Array]:
    n, dtype = diagonal.shape[-1], diagonal.dtype
    assert beside.shape[-1] == n - 1 and 0 <= first < first + count <= n
    results = [((count,), dtype), ((count, n), dtype)]
    return native.call("stevx", [diagonal, beside], results, first=first)


@kernel("nn,m,kn", tiny=0)
def ormtr(reflectors: Array, taus: Array, rows: Array, *, inverse: bool) -> Array:
    """Each row, as a column, times Q or with `inverse` Qᴴ. Q leaves the first entry alone."""
    q = lax.linalg.householder_product(reflectors.mT[..., 1:, :-1], taus)
    rest = jnp.matmul(rows[..., 1:], q.conj() if inverse else q.mT, precision="highest")
    return jnp.concatenate([jnp.broadcast_to(rows[..., :1], (*rest.shape[:-1], 1)), rest], -1)


@ormtr.defnative
def _(reflectors: Array, taus: Array, rows: Array, *, inverse: bool) -> Array:
    assert taus.shape[-1] == rows.shape[-1] - 1
    results = [(rows.shape[-2:], rows.dtype)]
    return native.call("ormtr", [reflectors, taus, rows], results, inverse=inverse)[0]
