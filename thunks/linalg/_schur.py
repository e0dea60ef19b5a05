"""The complex Schur decomposition A = U T Uᴴ, and the matrix equations that it makes triangular."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul
from thunks._kernels.substitution import solve_triangular
from thunks.linalg._common import peak


class Schur(NamedTuple):
    t: Array
    u: Array

    @staticmethod
    @jax.jit  # so that a rule's two passes share one trace
    def of(a: Array) -> "Schur":
        a = a.astype(jnp.promote_types(a.dtype, jnp.complex64))
        by_qr = jnp.vectorize(by_qr_iteration, signature="(n,n)->(n,n),(n,n)")
        return Schur(
            *lax.platform_dependent(a, cpu=lambda a: tuple(lax.linalg.schur(a)), default=by_qr)
        )

    @staticmethod
    def blank(a: Array) -> "Schur":
        """Zeros of the factors' type, for the branch of a `cond` that does not need them."""
        zeros = jnp.zeros_like(a, jnp.promote_types(a.dtype, jnp.complex64))
        return Schur(zeros, zeros)

    def adjoint(self) -> "Schur":
        """The factors of Aᴴ. Reversing the basis makes Tᴴ upper triangular again."""
        return Schur(adjoint(self.t)[..., ::-1, ::-1], self.u[..., ::-1])


def by_qr_iteration(a: Array) -> tuple[Array, Array]:
    """For backends without a Schur routine: shifted QR steps clear the rows from the last up.

    Each step is a dense QR factorization, so this takes O(n⁴) flops. NaN if it does not converge.
    """
    n, scale = len(a), peak(a)
    eye, index = identity_like(a), jnp.arange(n)
    tolerance = jnp.finfo(a.dtype).eps * jnp.linalg.norm(a / scale)

    def deflate(state: Any) -> Any:
        t, u, last, tries = state
        return t, u, last - 1, 0 * tries

    def iterate(state: Any) -> Any:
        t, u, last, tries = state
        (p, q), (r, s) = lax.dynamic_slice(t, (last - 1, last - 1), (2, 2))
        half = (p - s) / 2
        root = jnp.sqrt(half**2 + q * r)
        shift = s + half - jnp.where((half.conj() * root).real >= 0, root, -root)  # Wilkinson's
        stuck = jnp.exp(1j * tries.astype(a.real.dtype)) * leftover(t, last)
        shift += jnp.where(tries % 10 == 9, stuck, 0)
        active = (index[:, None] <= last) & (index[None] <= last)
        rotation = jnp.linalg.qr(jnp.where(active, t - shift * eye, eye))[0]
        return matmul(matmul(adjoint(rotation), t), rotation), matmul(u, rotation), last, tries + 1

    def leftover(t: Array, last: Array) -> Array:
        return jnp.linalg.norm(jnp.where(index < last, t[last], 0))

    def step(state: Any) -> Any:
        return lax.cond(leftover(state[0], state[2]) <= tolerance, deflate, iterate, state)

    if n < 2:
        return a, eye
    zero = jnp.zeros_like(a, int, shape=())
    start = a / scale, eye + jnp.zeros_like(a), zero + n - 1, zero
    t, u, last, _ = lax.while_loop(lambda s: (s[2] > 0) & (s[3] < 300), step, start)
    return jnp.where(last > 0, jnp.nan, jnp.triu(t) * scale), u


def solve(a: Schur, b: Schur, c: Array, discrete: bool) -> Array:
    """Solves A X + X B = C, or A X B - X = C if `discrete` (Bartels and Stewart, 1972).

    In the Schur bases, column j of the solution needs only the columns before it.
    """
    rotated, eye = matmul(matmul(adjoint(a.u), c), b.u), identity_like(a.t)

    def column(j: Array, y: Array) -> Array:
        weights = b.t[..., j, None]
        known, pivot = matmul(y, weights), weights[..., j, None, :]
        if discrete:
            system, known = pivot * a.t - eye, matmul(a.t, known)
        else:
            system = a.t + pivot * eye
        solved = solve_triangular(system, rotated[..., j, None] - known, lower=False)
        return lax.dynamic_update_index_in_dim(y, solved, j, -1)

    y = lax.fori_loop(0, c.shape[-1], column, jnp.zeros_like(rotated))
    x = matmul(matmul(a.u, y), adjoint(b.u))
    return x if jnp.iscomplexobj(c) else x.real
