"""The derivative of the reduced QR factors, from the factors alone.

With B = Qᴴ Ȧ, the skew-Hermitian Ω = Qᴴ Q̇ is what keeps Ṙ = B - Ω R triangular with a real
diagonal. So Ω = L - Lᴴ, where L is the lower triangle of B R₁⁻¹ with half its diagonal, and R₁ is
the leading square of R. Also Q̇ = Q Ω + (Ȧ - Q B) R⁻¹, whose second term needs a tall A.

Let G and H be the gradients for R and Q, and let skew(N) be the same triangle of Nᴴ - N. Then

    G_A = Q G + Q E R₁⁻ᴴ + (H - Q S) R₁⁻ᴴ,    E = skew(G Rᴴ),

where S mirrors the upper triangle of Qᴴ H. If Q is square, H - Q S = -Q skew(Qᴴ H).

G keeps its lower triangle. A loss of Rᴴ R then has a Hermitian G Rᴴ, so E = 0 and no pivot is
divided by. The same holds for a trailing block of R, which is how a square-root filter reads it.
`rank` counts the leading columns of A that are independent. From there on a derivative exists only
for such a loss: E and H must vanish, and G must lie in the range of R.
"""

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.branches import any_in_batch
from thunks._kernels.matrices import adjoint, fold, identity_like, mirror
from thunks._kernels.portable.products import matmul, pad_columns
from thunks._kernels.portable.qr import magnitude, pivots_that_matter, positions
from thunks._kernels.portable.substitution import solve_triangular


def _skew(n: Array) -> Array:
    return fold(adjoint(n) - n, lower=True)


def rank_of(ranks: Array) -> Array:
    """From the result of `qr_with_rank`."""
    return jnp.maximum(ranks[..., 0], ~ranks[..., 0])


def _is_regular(r: Array, rank: Array) -> Array:
    """For each column of R₁, as a row."""
    return positions(r[..., :1, : r.shape[-2]]) < rank[..., None, None]


def _divisor(q: Array, r: Array, rank: Array) -> Array:
    """R₁, with those columns of the identity whose pivots are not divided by."""
    square = r[..., : r.shape[-2]]
    count = jnp.minimum(rank, pivots_that_matter(q.shape[-2], r.shape[-1], r.dtype))
    return jnp.where(_is_regular(r, count), square, identity_like(square))


def _sizes(a: Array) -> Array:
    return magnitude(a).max(-2, keepdims=True)


def _is_quiet(e: Array, r: Array, noise: Array) -> Array:
    """For each column of E, whether errors of `noise` in the columns of G explain it."""
    underflow = r.shape[-1] * float(jnp.finfo(r.dtype).tiny)
    bound = (magnitude(r) * noise).sum(-1, keepdims=True) + underflow
    return (magnitude(e) <= bound + bound.mT).all(-2, keepdims=True)


def _is_in_range(r: Array, g: Array, rank: Array, noise: Array) -> Array:
    """Whether the block of G from `rank` on is in the range of that of R, to within `noise`.

    With Tᴴ T = R Rᴴ + δ² I, the matrix δ T⁻ᴴ keeps the directions in which R is under δ, the size
    of the first pivot that is noise. Each column is measured in its own unit.
    """
    sizes = _sizes(r)
    top = sizes.max(-1, keepdims=True)
    top = jnp.where(top > 0, top, 1)
    sizes = jnp.where(sizes > 0, sizes, top)
    corner = jnp.minimum(positions(r), positions(r.mT).mT) - rank[..., None, None]
    block = jnp.where(corner >= 0, r / sizes.astype(r.dtype), 0)
    is_pivot = (corner == 0) & (positions(r) == positions(r.mT).mT)
    delta = jnp.where(is_pivot, magnitude(block), 0).max((-2, -1), keepdims=True)
    eps = jnp.finfo(r.dtype).eps
    delta = jnp.clip(delta, eps, jnp.sqrt(eps))
    stacked = jnp.concatenate([adjoint(block), delta.astype(r.dtype) * identity_like(r.mT)], -2)
    weighted = jnp.where(corner >= 0, g * (delta * (sizes / top)).astype(g.dtype), 0)
    outside = solve_triangular(adjoint(jnp.linalg.qr(stacked, mode="r")), weighted, True)
    limit = (noise * (sizes / top)).max(-1, keepdims=True)
    return (magnitude(outside) <= limit).all((-2, -1), keepdims=True)


def _settled(e: Array, r: Array, g: Array, rank: Array) -> tuple[Array, Array]:
    """E without the trailing columns that are rounding noise, and whether there is a derivative."""
    eps, is_regular = jnp.finfo(r.dtype).eps, _is_regular(r, rank)
    is_loud = is_regular & ~_is_quiet(e, r, 16 * eps * _sizes(g))
    last = jnp.where(is_loud, positions(is_loud), -1).max(-1, keepdims=True)
    is_full = is_regular[..., -1:] & jnp.ones_like(is_loud[..., :1])

    def has_derivative() -> Array:
        # G has the errors of all that came after R. The second term is for a G that is only noise,
        # as from the square of a pivot that is.
        noise = jnp.cbrt(eps) * _sizes(g) + 1024 * eps * _sizes(r)
        is_hermitian = (is_regular | _is_quiet(e, r, noise)).all(-1, keepdims=True)
        return is_full | (is_hermitian & _is_in_range(r, g, rank, noise))

    exists = lax.cond(any_in_batch(~is_full), has_derivative, lambda: is_full)
    return jnp.where(positions(e) <= last, e, 0), exists


def _assemble(q: Array, r: Array, rank: Array, e: Array, g: Array, h: Array | None) -> Array:
    (m, k), n = q.shape[-2:], r.shape[-1]

    def divide(x: Array) -> Array:
        return adjoint(solve_triangular(_divisor(q, r, rank), adjoint(x), False))

    if h is not None:
        c = matmul(adjoint(q), h)
        e -= mirror(c, lower=False) if m > n else _skew(c)
    da = matmul(q, g + pad_columns(divide(e), 0, n - k))
    return da + divide(h) if h is not None and m > n else da


def formula(q: Array, r: Array, rank: Array, g: Array, h: Array | None = None) -> Array:
    """G_A at full rank, as a smooth function of everything."""
    return _assemble(q, r, rank, _skew(matmul(g, adjoint(r))), g, h)


def pullback(q: Array, r: Array, ranks: Array, g: Array, h: Array | None = None) -> Array:
    """G_A at any rank, or NaN."""
    rank = rank_of(ranks)
    e, exists = _settled(_skew(matmul(g, adjoint(r))), r, g, rank)
    da = _assemble(q, r, rank, e, g, h)
    if h is None:  # noise in a row of zeros would look like a loss to the factorization before
        da = jnp.where(ranks[..., None] >= 0, da, 0)
    else:
        exists &= (_is_regular(r, rank) | (h == 0)).all((-2, -1), keepdims=True)
    return jnp.where(exists, da, jnp.nan)


def pushforward(q: Array, r: Array, rank: Array, da: Array) -> tuple[Array, Array]:
    """Q̇ and Ṙ. From `rank` on, Q̇ is NaN, and Ṙ is not triangular but gives Rᴴ R its tangent."""
    (m, k), n, is_regular = q.shape[-2:], r.shape[-1], _is_regular(r, rank)

    def divide(x: Array) -> Array:
        return solve_triangular(_divisor(q, r, rank), x.mT, False, transpose=True).mT

    b = matmul(adjoint(q), da)
    l = jnp.where(is_regular, fold(divide(b[..., :k]), lower=True), 0)
    omega = l - adjoint(l)
    dq, dr = matmul(q, omega), b - matmul(omega, r)
    if m > n:
        dq += divide(da - matmul(q, b))
    below = positions(dr.mT).mT - positions(dr)
    exact = jnp.where(below == 0, dr.real.astype(dr.dtype), jnp.triu(dr))
    dr = jnp.where(positions(dr) < rank[..., None, None], exact, dr)
    return dq * jnp.where(is_regular, 1, jnp.nan).astype(dq.dtype), dr
