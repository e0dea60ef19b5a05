"""The Cholesky factor, and the two blocked sweeps that run backward over it.

Split A = L Lᴴ after its first panel:

    A = [A₁₁  A₂₁ᴴ]    L = [L₁₁    0 ]    L₂₁ = A₂₁ L₁₁⁻ᴴ,  L₂₂ L₂₂ᴴ = A₂₂ - L₂₁ L₂₁ᴴ.
        [A₂₁  A₂₂ ]        [L₂₁  L₂₂]

Both the inverse and the pullback get their first block row from their finished 22 block by matrix
products, in 2n³/3 flops. Triangular solves with full matrices take 2n³ and more.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._flags import boolean
from thunks._kernels.branches import repair
from thunks._kernels.matrices import adjoint, identity_like, mirror
from thunks._kernels.products import (
    fill_symmetric,
    is_tiny,
    lapack_panels,
    matmul,
    pad_columns,
    panels,
)
from thunks._kernels.substitution import solve_triangular, solve_whole
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg import _unrolled
from thunks.linalg._common import diagonal, square


@custom_vjp(name="cholesky")
def factor(a: Array) -> Array:
    if is_tiny(a):
        return _unrolled.cholesky(a)
    n = a.shape[-1]
    if len(parts := lapack_panels(n, n)) > 1:
        return _by_panels(a, parts)
    if len(parts := panels(n)) == 1:
        return lax.linalg.cholesky(a)
    rows = [pad_columns(_upper_row(a, p), p.start, 0) for p in parts]
    return lax.linalg.cholesky(jnp.concatenate(rows, -2).mT, symmetrize_input=False)


def _upper_row(a: Array, p: slice) -> Array:
    """A block row of Aᵀ, symmetrized, from its diagonal on. LAPACK reads no more, by columns."""
    return (a[..., p, p.start :].conj() + a[..., p.start :, p].mT) / 2


def _by_panels(a: Array, parts: list[slice]) -> Array:
    """The split, run forward on U = Lᵀ. As from LAPACK, any failure gives a triangle of NaN."""
    u, failed = jnp.zeros_like(a), jnp.array(False)
    for p in parts:
        size, above = p.stop - p.start, u[..., : p.start, p.start :]
        row = _upper_row(a, p) - matmul(adjoint(above[..., :size]), above)
        l11 = lax.linalg.cholesky(row[..., :size].mT, symmetrize_input=False)
        u12 = solve_whole(l11.conj(), row[..., size:], lower=True, is_factor=True)
        corner = (0,) * (a.ndim - 2) + (p.start, p.start)
        u = lax.dynamic_update_slice(u, jnp.concatenate([l11.mT, u12], -1), corner)
        failed |= jnp.isnan(l11[..., -1:, -1:])
    return repair(u, failed, lambda: jnp.triu(jnp.full_like(u, jnp.nan))).mT


# Run the split backward, with R = (Gᴸ₂₁ᴴ / 2 - L₂₁ᴴ G₂₂) the gradient that reaches L₂₁, halved:
#   G₁₂ = L₁₁⁻ᴴ R    G₁₁ = L₁₁⁻ᴴ S L₁₁⁻¹,
# where S mirrors the lower triangle of L₁₁ᴴ (Gᴸ₁₁ / 2 - G₁₂ L₂₁). This is the blocked form in
# Murray, "Differentiation of the Cholesky decomposition" (2016), on full Hermitian blocks.
@factor.defrule
def _factor_rule(a: Array) -> tuple[Array, Pullback]:
    l = factor(a)

    def pullback(dl: Array) -> tuple[Array]:
        half, parts, divide = dl.conj() / 2, panels(l.shape[-1]), _block_divider(l)

        def row(p: slice, g22: Array) -> tuple[Array, Array]:
            l21_h, g11, g12 = (
                adjoint(l[..., p.stop :, p]),
                jnp.tril(half[..., p, p]),
                adjoint(half[..., p.stop :, p]),
            )
            if p != parts[-1]:
                g12 = divide(p, g12 - matmul(l21_h, g22))
                g11 -= matmul(g12, adjoint(l21_h))
            s = mirror(matmul(adjoint(l[..., p, p]), g11), lower=True)
            return divide(p, adjoint(divide(p, s))), g12

        return (fill_symmetric(jnp.zeros_like(l), parts, row).conj(),)

    return l, pullback


def inverse(l: Array) -> Array:
    """A⁻¹ from L. With U = L₁₁⁻ᴴ L₂₁ᴴ:  Z₁₂ = -U Z₂₂  and  Z₁₁ = L₁₁⁻ᴴ L₁₁⁻¹ - Z₁₂ Uᴴ."""
    if len(parts := panels(l.shape[-1])) == 1:
        w = divide(l, identity_like(l) + jnp.zeros_like(l))
        return matmul(adjoint(w), w) if is_tiny(l) else mirror(divide(l, w, by_adjoint=True), True)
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


def _block_inverses(l: Array, parts: list[slice]) -> list[Array]:
    """The inverse of each diagonal block.

    They come from one call, because each switch between OpenBLAS's threads and XLA's
    leaves the former spinning on the cores that the latter need.
    """
    sizes = [p.stop - p.start for p in parts]
    eye = identity_like(l[..., parts[0], parts[0]])
    corner = (0,) * l.ndim
    blocks = jnp.stack(
        [
            lax.dynamic_update_slice(
                eye + jnp.zeros_like(l[..., parts[0], parts[0]]), l[..., p, p], corner
            )
            for p in parts
        ],
        -3,
    )
    inverses = solve_whole(blocks, eye[..., None, :, :], lower=True)
    return [inverses[..., i, :size, :size] for i, size in enumerate(sizes)]


def _block_divider(l: Array) -> Callable[[slice, Array], Array]:
    """The function that multiplies by L₁₁⁻ᴴ, for any panel."""
    parts = panels(l.shape[-1])
    if len(parts) == 1:
        return lambda p, x: divide(l, x, by_adjoint=True)
    inverses = _block_inverses(l, parts)
    return lambda p, x: matmul(adjoint(inverses[parts.index(p)]), x)


def divide(l: Array, b: Array, *, by_adjoint: bool = False) -> Array:
    """L⁻¹ b or L⁻ᴴ b."""
    return solve_triangular(
        l.conj() if by_adjoint else l, b, lower=True, transpose=by_adjoint, is_factor=True
    )


def log_determinant(l: Array) -> Array:
    if is_tiny(l):
        return 2 * reduce(add, (jnp.log(l[..., i, i].real) for i in range(l.shape[-1])))
    return 2 * jnp.log(diagonal(l).real).sum(-1)


@op
def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower factor `l` of a positive definite `a = l @ l^H`, or `l^H` if `upper`.

    Without `symmetrize_input`, only the lower triangle is read.

    >>> print(thunks.linalg.cholesky(jnp.array([[4.0, 2.0], [2.0, 2.0]]))[1])
    [1. 1.]
    """
    matrix = square("cholesky", a)
    l = factor(
        matrix
        if boolean("cholesky", "symmetrize_input", symmetrize_input)
        else mirror(matrix, lower=True)
    )
    return adjoint(l) if boolean("cholesky", "upper", upper) else l
