"""Our ops, with the arguments, results and conventions of what they replace."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from thunks import blas, linalg
from thunks._kernels.lu import LUFactors
from thunks._kernels.products import HIGHEST

solve, inv, det, slogdet, pinv = linalg.solve, linalg.inv, linalg.det, linalg.slogdet, linalg.pinv
polar = linalg.polar


def cholesky(a: Array, *, symmetrize: bool) -> Array:
    return linalg.cholesky(a, symmetrize_input=symmetrize)


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    side, trans = "L" if left_side else "R", "T" if transpose_a else "N"
    a = a.conj() if conjugate_a else a
    return blas.trsm(1, a, b, side=side, lower=lower, trans=trans, unit_diagonal=unit_diagonal)


def lu(a: Array) -> tuple[Array, Array, Array]:
    factors = LUFactors.of(a)
    return factors.packed, factors.pivots, factors.permutation


def gram(a: Array, *, transpose: bool, conjugate: bool, hermitian: bool, precision: Any) -> Array:
    if isinstance(precision, tuple) and precision[0] == precision[1]:
        precision = precision[0]
    update, a = blas.herk if hermitian else blas.syrk, a.conj() if conjugate else a
    return update(
        1, a, trans="T" if transpose else "N", precision=precision or lax.Precision.DEFAULT
    )


def eigh(a: Array) -> tuple[Array, Array]:
    w, v = linalg.eigh(a, ties="nan")
    return v, w


def eigvalsh(a: Array) -> Array:
    return linalg.eigvalsh(a, ties="nan")


def svd(a: Array, *, full_matrices: bool, compute_uv: bool) -> tuple[Array, ...]:
    if not compute_uv:
        return (linalg.svdvals(a, ties="nan"),)
    u, s, vh = linalg.svd(a, full_matrices, ties="nan")
    return s, u, vh


def lstsq(a: Array, b: Array, rcond: Array | None = None) -> tuple[Array, ...]:
    x = linalg.least_squares(a, b, rcond=rcond)
    a, b = a.astype(x.dtype), b.astype(x.dtype)
    error = (b - jnp.matmul(a, x, precision=HIGHEST)).reshape(len(b), -1)
    s = linalg.svdvals(a, ties="nan")
    eps = jnp.finfo(s.dtype).eps
    cutoff = eps * max(a.shape) if rcond is None else jnp.where(rcond < 0, eps, rcond)
    rank = ((s > 0) & (s >= jnp.asarray(cutoff, s.dtype) * s[0])).sum()
    return x, (error * error.conj()).real.sum(0), rank, s


def expm(a: Array) -> Array:
    """JAX gives NaN where it would square more than 16 times, from a norm of θ (Higham, 2005)."""
    y = linalg.expm(a)
    theta = 5.371920351148152 if y.real.dtype == jnp.float64 else 3.925724783138660
    norm = abs(lax.stop_gradient(a).astype(y.dtype)).sum(-2, keepdims=True).max(-1, keepdims=True)
    return jnp.where(norm >= theta * 2**17, jnp.nan, y)


def sqrtm(a: Array) -> Array:
    """JAX's is always complex."""
    return linalg.sqrtm(a.astype(jnp.complex128 if a.real.dtype.itemsize == 8 else jnp.complex64))


def solve_sylvester(a: Array, b: Array, c: Array, tol: Any = 1e-8, *, method: str = "") -> Array:
    """JAX gives NaN where an eigenvalue of `a` is within `tol` of one of `-b`."""
    x = linalg.solve_sylvester(a, b, c)
    v, w = (jnp.linalg.eigvals(lax.stop_gradient(m).astype(x.dtype)) for m in (a, b))
    v, w = (lax.expand_dims(z, range(x.ndim - 1 - z.ndim)) for z in (v, w))
    gap = abs(v[..., None] + w[..., None, :]).min((-2, -1), keepdims=True)
    return jnp.where(gap < tol, jnp.nan, x)
