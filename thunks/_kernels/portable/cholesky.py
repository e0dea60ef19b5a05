"""The Cholesky factor, and the two blocked sweeps that run backward over it.

The factorization is JAX's. Only a tiny matrix is unrolled, which the benchmarks' small matrices
show to be 9 to 16 times as fast. JAX has neither an inverse nor a pullback from the factor.

Split A = L Lᴴ after its first panel:

    A = [A₁₁  A₂₁ᴴ]    L = [L₁₁    0 ]    L₂₁ = A₂₁ L₁₁⁻ᴴ,  L₂₂ L₂₂ᴴ = A₂₂ - L₂₁ L₂₁ᴴ.
        [A₂₁  A₂₂ ]        [L₂₁  L₂₂]

Both the inverse and the pullback get their first block row from their finished 22 block by matrix
products, in 2n³/3 flops. Triangular solves with full matrices take 2n³ and more.
"""

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import adjoint, identity_like, mirror
from thunks._kernels.portable.products import fill_symmetric, is_tiny, matmul, panels, plus_adjoint
from thunks._kernels.portable.substitution import quotient, solve_triangular


def factor(a: Array) -> tuple[Array, Array]:
    """The factor of the Hermitian part of `a`, and its diagonal."""
    if is_tiny(a):
        return _unrolled(a)
    l = lax.linalg.cholesky(a)
    return l, jnp.diagonal(l, axis1=-2, axis2=-1)


def _unrolled(a: Array) -> tuple[Array, Array]:
    """XLA compiles a whole `scan` of these into one kernel, which a call to LAPACK prevents."""
    n = a.shape[-1]
    l: dict[tuple[int, int], Array] = {}
    for i in range(n):
        for j in range(i + 1):
            x = a[..., i, i] if i == j else (a[..., i, j] + a[..., j, i].conj()) / 2
            x -= sum(l[i, k] * l[j, k].conj() for k in range(j))
            l[i, j] = jnp.sqrt(x.real).astype(a.dtype) if i == j else quotient(x, l[j, j])
    last = l[n - 1, n - 1]  # a pivot that is not positive spoils every later one
    l = {key: jnp.where(last.real > 0, x, jnp.nan) for key, x in l.items()}
    rows = [[l.get((i, j), jnp.zeros_like(last)) for j in range(n)] for i in range(n)]
    diagonal = jnp.stack([l[i, i] for i in range(n)], -1)
    return jnp.stack([jnp.stack(row, -1) for row in rows], -2), diagonal


def divide(l: Array, b: Array, *, by_adjoint: bool = False) -> Array:
    """L⁻¹ b or L⁻ᴴ b."""
    if by_adjoint:
        return solve_triangular(l, b.conj(), lower=True, transpose=True).conj()
    return solve_triangular(l, b, lower=True)


def solve(l: Array, b: Array) -> Array:
    return divide(l, divide(l, b), by_adjoint=True)


def inverse(l: Array) -> Array:
    """A⁻¹ from L. With U = L₁₁⁻ᴴ L₂₁ᴴ:  Z₁₂ = -U Z₂₂  and  Z₁₁ = L₁₁⁻ᴴ L₁₁⁻¹ - Z₁₂ Uᴴ."""
    if len(parts := panels(l.shape[-1])) == 1:
        w = divide(l, identity_like(l))
        return matmul(adjoint(w), w) if is_tiny(l) else mirror(matmul(adjoint(w), w), True)
    inverses = _block_inverses(l, parts)

    def row(p: slice, z22: Array) -> tuple[Array, Array]:
        w = inverses[parts.index(p)]
        z11, u = matmul(adjoint(w), w), adjoint(l[..., p.stop :, p])
        if p == parts[-1]:
            return z11, u
        u = matmul(adjoint(w), u)
        z12 = -matmul(u, adjoint(z22))  # the faster layout of the same matrix
        return z11 - matmul(z12, adjoint(u)), z12

    return fill_symmetric(jnp.zeros_like(l), parts, row)


def half_inverse_pullback(z: Array, dz: Array) -> Array:
    return matmul(z, plus_adjoint(dz, True) / -2)


# Run the split backward, with R = (Gᴸ₂₁ᴴ / 2 - L₂₁ᴴ G₂₂) the gradient that reaches L₂₁, halved:
#   G₁₂ = L₁₁⁻ᴴ R    G₁₁ = L₁₁⁻ᴴ S L₁₁⁻¹,
# where S mirrors the lower triangle of L₁₁ᴴ (Gᴸ₁₁ / 2 - G₁₂ L₂₁). This is the blocked form in
# Murray, "Differentiation of the Cholesky decomposition" (2016), on full Hermitian blocks.
def pullback(l: Array, gradient: Array) -> Array:
    """The gradient G for A, from the gradient Gᴸ for L."""
    half, parts = gradient / 2 + jnp.zeros_like(l), panels(l.shape[-1])

    def row(p: slice, g22: Array) -> tuple[Array, Array]:
        l11, l21 = l[..., p, p], l[..., p.stop :, p]
        g11, g12 = jnp.tril(half[..., p, p]), adjoint(half[..., p.stop :, p])
        if p != parts[-1]:
            g12 = divide(l11, g12 - matmul(adjoint(l21), g22), by_adjoint=True)
            g11 -= matmul(g12, l21)
        s = mirror(matmul(adjoint(l11), g11), lower=True)
        return divide(l11, adjoint(divide(l11, s, by_adjoint=True)), by_adjoint=True), g12

    return fill_symmetric(jnp.zeros_like(half), parts, row)


def _block_inverses(l: Array, parts: list[slice]) -> list[Array]:
    """The inverse of each diagonal block, from one batched solve."""
    sizes = [p.stop - p.start for p in parts]
    first = l[..., parts[0], parts[0]]
    eye = identity_like(first) + jnp.zeros_like(first)
    blocks = [lax.dynamic_update_slice(eye, l[..., p, p], (0,) * l.ndim) for p in parts]
    inverses = divide(jnp.stack(blocks, -3), identity_like(first)[None])
    return [inverses[..., i, :size, :size] for i, size in enumerate(sizes)]
