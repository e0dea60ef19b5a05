"""Equations in Schur form and invariant subspaces, for one matrix at a time.

JAX has no generalized Schur form, and no solver or root that keeps a real Schur form real.
"""

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import adjoint
from thunks._kernels.portable.products import matmul
from thunks._kernels.portable.schur import split_blocks


def complex_form(t: Array) -> tuple[Array, Array]:
    """A triangular S and a unitary G with T = G S Gᴴ."""
    return split_blocks(t.astype(jnp.complex64 if t.real.dtype == jnp.float32 else jnp.complex128))


def _sandwich(g: Array, x: Array, h: Array) -> Array:
    return matmul(matmul(g, x), adjoint(h))


def _back_substitute(a: Array, b: Array) -> Array:
    return lax.linalg.triangular_solve(a, b, left_side=True, lower=False)


def sylvester(s: Array, t: Array, c: Array, *, discrete: bool) -> Array:
    """Column j of the solution needs only the columns before it (Bartels and Stewart, 1972)."""
    if not jnp.iscomplexobj(c):
        (s, g), (t, h) = complex_form(s), complex_form(t)
        y = sylvester(s, t, _sandwich(adjoint(g), c.astype(g.dtype), adjoint(h)), discrete=discrete)
        return _sandwich(g, y, h).real
    eye = jnp.eye(len(s), dtype=s.dtype)

    def column(j: Array, y: Array) -> Array:
        known = matmul(y, t[:, j, None])
        system, known = (
            (t[j, j] * s - eye, matmul(s, known)) if discrete else (s + t[j, j] * eye, known)
        )
        solved = _back_substitute(system, c[:, j, None] - known)
        return lax.dynamic_update_index_in_dim(y, solved, j, 1)

    return lax.fori_loop(0, len(t), column, jnp.zeros_like(c))


def root(t: Array) -> Array:
    """A column at a time: above the diagonal, (R + rⱼⱼ I) rⱼ = tⱼ."""
    if not jnp.iscomplexobj(t):
        s, g = complex_form(t)
        r = _sandwich(g, root(s), g).real
        w = jnp.diagonal(s)
        return jnp.where(((w.real < 0) & (w.imag == 0)).any(), jnp.nan, r)
    rows, on_diagonal = jnp.arange(len(t))[:, None], jnp.eye(len(t), dtype=bool)
    w = jnp.diagonal(t)
    roots = jnp.sqrt(lax.complex(w.real, jnp.where(w.imag == 0, 0, w.imag)))[:, None]
    size = jnp.sqrt(jnp.maximum(abs(t).max(), jnp.finfo(t.dtype).tiny))
    noise = len(t) * jnp.finfo(t.dtype).eps * size

    def column(j: Array, r: Array) -> Array:
        pivots = roots + roots[j, 0]
        system = jnp.where(on_diagonal, jnp.where(pivots == 0, size.astype(t.dtype), pivots), r)
        above = _back_substitute(system, jnp.where(rows < j, t[:, j, None], 0))
        above = jnp.where((pivots == 0) & (abs(above) > noise), jnp.nan, above)
        return lax.dynamic_update_index_in_dim(r, jnp.where(rows == j, roots, above), j, 1)

    r = lax.fori_loop(0, len(t), column, jnp.zeros_like(t))
    return jnp.where(jnp.isfinite(r).all(), r, jnp.nan)


def stable_subspace(h: Array, j: Array, *, discrete: bool) -> Array:
    """By repeated squaring of the pencil without inverses (Malyshev; Bai, Demmel and Gu).

    If the rows of [C D] span the left null space of [J; -H], then C H - λ D J has the squares of
    the eigenvalues of H - λ J. In the limit, H annihilates the vectors of those inside the circle.
    """
    n, info = len(h), jnp.finfo(h.dtype)
    if not discrete:  # the Cayley transform takes the left half-plane into the unit disc
        h, j = h / abs(h).max().astype(h.dtype), j / abs(j).max().astype(j.dtype)
        h, j = h + j, h - j
    scale = jnp.maximum(abs(h), abs(j)).max(1, keepdims=True).astype(h.dtype)

    def square(state: tuple[Array, ...]) -> tuple[Array, ...]:
        h, j, pivots, _, count = state
        q, r = jnp.linalg.qr(jnp.vstack([j, -h]), "complete")
        null, new = adjoint(q[:, n:]), abs(jnp.diagonal(r))
        is_moving = (abs(new - pivots) > 8 * n * info.eps * new).any()
        return matmul(null[:, :n], h), matmul(null[:, n:], j), new, is_moving, count + 1

    # So many squarings part any two eigenvalues that rounding has not put on the circle.
    zeros = jnp.zeros_like(h[0].real)
    start: tuple[Array, ...] = h / scale, j / scale, zeros, jnp.array(True), jnp.array(0)
    h, j, *_ = lax.while_loop(lambda s: s[3] & (s[4] < info.nmant + 4), square, start)
    projector = jnp.linalg.solve(h + j, j)
    u, s, _ = jnp.linalg.svd(jnp.nan_to_num(projector, posinf=0, neginf=0))
    # A projector's singular values are 0 or at least 1.
    return jnp.where((s > 0.5).sum() == n // 2, u[:, : n // 2], jnp.nan)
