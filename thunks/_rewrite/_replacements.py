"""Our ops, with the arguments, results and conventions of what they replace.

One that has control flow of its own is jitted, or each eager call would compile it again.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array, lax

from thunks import blas, linalg
from thunks._compat import SymbolicZero
from thunks._kernels.branches import repair
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import identity_like, mirror
from thunks._kernels.portable.lu import take_rows
from thunks._kernels.products import HIGHEST, matmul
from thunks._kernels.substitution import solve_triangular
from thunks._ops.op import Pullback, operands
from thunks._rules import custom_vjp, implicit
from thunks.linalg._eigh import eigenpairs
from thunks.linalg._svd import triples

inv, det, slogdet = linalg.inv, linalg.det, linalg.slogdet
polar = linalg.polar

# Up to this size, our kernels may give a large batch's vectors other signs than JAX does.
_LARGEST_JACOBI = 3


def cholesky(a: Array, *, symmetrize: bool) -> Array:
    return linalg.cholesky(a, symmetrize_input=symmetrize)


def normal_density(cov: Array, r: Array, constant: Array) -> Array:
    """-rᵀ cov⁻¹ r / 2 - log det cov / 2 - constant."""
    y = linalg.gaussian_logpdf(r, 0, cov)
    return y + (r.shape[-1] / 2 * math.log(2 * math.pi) - constant)


def mirrored_cholesky(a: Array) -> Array:
    """JAX's kernel, with a derivative that reads only the triangle that the value reads."""
    return lax.linalg.cholesky(mirror(a, lower=True), symmetrize_input=False)


@custom_vjp
def diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


# JAX scatters into a matrix of zeros, which XLA cannot fuse with the sum that follows.
@diagonal.defrule
def _diagonal_rule(a: Array) -> tuple[Array, Pullback]:
    return diagonal(a), lambda dy: (jnp.where(identity_like(a) != 0, dy[..., None], 0),)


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


solve = linalg.solve


@jax.custom_jvp
def lu(a: Array) -> tuple[Array, Array, Array]:
    factors = LUFactors.of(a)
    return factors.packed, factors.pivots, factors.permutation


# P A = L U, so F = L⁻¹ P Ȧ U⁻¹ = L⁻¹ L̇ + U̇ U⁻¹, which are its strictly lower and its upper part.
@functools.partial(lu.defjvp, symbolic_zeros=True)
def _lu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    packed, pivots, permutation = ys = lu(*primals)
    f = solve_triangular(packed, take_rows(*tangents, permutation), True, unit_diagonal=True)
    f = solve_triangular(packed, f.mT, False, transpose=True).mT
    l, u = jnp.tril(packed, -1) + identity_like(packed), jnp.triu(packed)
    fixed = SymbolicZero(jax.typeof(pivots).to_tangent_aval())
    return ys, (matmul(l, jnp.tril(f, -1)) + matmul(jnp.triu(f), u), fixed, fixed)


def gram(a: Array, *, transpose: bool, conjugate: bool, hermitian: bool, precision: Any) -> Array:
    if isinstance(precision, tuple) and precision[0] == precision[1]:
        precision = precision[0]
    update, a = blas.herk if hermitian else blas.syrk, a.conj() if conjugate else a
    return update(
        1, a, trans="T" if transpose else "N", precision=precision or lax.Precision.DEFAULT
    )


@jax.jit(static_argnames=["lower", "algorithm", "ties"])
def eigh(
    a: Array, *, lower: bool, algorithm: lax.linalg.EighImplementation | None, ties: str
) -> tuple[Array, Array]:
    if lower and algorithm is None and a.shape[-1] > _LARGEST_JACOBI:
        return linalg.eigh(a, ties=ties)[::-1]
    v, w = lax.linalg.eigh(lax.stop_gradient(a), lower=lower, implementation=algorithm)
    return eigenpairs(a, None, (w, v), ties)[::-1]


def mirrored_eigh(a: Array, *, lower: bool, **options: object) -> tuple[Array, Array]:
    return eigh(mirror(a, lower), lower=lower, **options)  # type: ignore[no-any-return]


eigvalsh = linalg.eigvalsh


@jax.jit(static_argnames=["full_matrices", "compute_uv", "algorithm", "ties"])
def svd(
    a: Array,
    *,
    full_matrices: bool,
    compute_uv: bool,
    algorithm: lax.linalg.SvdAlgorithm | None,
    ties: str,
) -> tuple[Array, ...]:
    if algorithm is None and not compute_uv:
        return (linalg.svdvals(a, ties=ties),)
    if algorithm is None and max(a.shape[-2:]) > _LARGEST_JACOBI:
        u, s, vh = linalg.svd(a, full_matrices, ties=ties)
    else:
        held, full = lax.stop_gradient(a), full_matrices and compute_uv
        u, s, vh = lax.linalg.svd(held, full_matrices=full, algorithm=algorithm)
        u, s, vh = triples(a, (u, s, vh), ties)
    return (s, u, vh) if compute_uv else (s,)


# A cut-off is part of what the caller's function computes, so the default stays JAX's.
def lstsq(a: Array, b: Array, rcond: Array | None = None, *, ties: str) -> tuple[Array, ...]:
    a, b = operands("lstsq", inexact=True, a=(a, "mn"), b=(b, "mk"[: b.ndim]))
    eps = jnp.finfo(a.dtype).eps
    cutoff = eps * max(a.shape) if rcond is None else jnp.where(rcond < 0, eps, rcond)
    x, s = linalg.least_squares(a, b, rcond=cutoff), linalg.svdvals(a, ties=ties)
    error = (b - jnp.matmul(a, x, precision=HIGHEST)).reshape(len(b), -1)
    rank = ((s > 0) & (s >= jnp.asarray(cutoff, s.dtype) * s[0])).sum()
    return x, (error * error.conj()).real.sum(0), rank, s


def expm(a: Array) -> Array:
    """JAX gives NaN where it would square more than 16 times, from a norm of θ (Higham, 2005)."""
    y = linalg.expm(a)
    theta = 5.371920351148152 if y.real.dtype == jnp.float64 else 3.925724783138660
    norm = abs(lax.stop_gradient(a).astype(y.dtype)).sum(-2, keepdims=True).max(-1, keepdims=True)
    return jnp.where(norm >= theta * 2**17, jnp.nan, y)


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def _qdwh(a: Array, side: str) -> tuple[Array, Array]:
    return jsl.polar(a, side)


@_qdwh.defjvp
def _qdwh_jvp(side: str, primals: Any, tangents: Any) -> Any:
    return _qdwh(primals[0], side), jax.jvp(lambda a: polar(a, side), primals, tangents)[1]


def polar_by_qdwh(a: Array, side: str) -> tuple[Array, Array]:
    """The value stays JAX's, whose factor of a singular matrix is not unitary."""
    return _qdwh(a, side)


def _by_sylvester(_: object, b: Array, *, root: Array, transpose: bool) -> Array:
    x = root.mT if transpose else root
    return linalg.solve_sylvester(x, x, b)


_root = implicit(
    lambda a, *, root: root,
    lambda x, a: matmul(x, x) - a,
    linear_solve=_by_sylvester,
    name="sqrtm",
    check=False,
)


@jax.jit
def sqrtm(a: Array) -> Array:
    """Rounding picks the branch at a negative eigenvalue, so only a real root can be ours."""
    fixed = lax.stop_gradient(a)
    if jnp.iscomplexobj(a):
        return _root(a, root=jsl.sqrtm(fixed))
    root = linalg.sqrtm(fixed).astype(jax.eval_shape(jsl.sqrtm, a).dtype)
    root = repair(root, ~jnp.isfinite(root).all(), lambda: jsl.sqrtm(fixed))
    return _root(a.astype(root.dtype), root=root)


def solve_sylvester(a: Array, b: Array, c: Array, tol: Any = 1e-8, *, method: str = "") -> Array:
    """JAX gives NaN where an eigenvalue of `a` is within `tol` of one of `-b`."""
    x = linalg.solve_sylvester(a, b, c)
    v, w = (jnp.linalg.eigvals(lax.stop_gradient(m).astype(x.dtype)) for m in (a, b))
    v, w = (lax.expand_dims(z, range(x.ndim - 1 - z.ndim)) for z in (v, w))
    gap = abs(v[..., None] + w[..., None, :]).min((-2, -1), keepdims=True)
    return jnp.where(gap < tol, jnp.nan, x)
