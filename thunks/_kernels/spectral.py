"""The Hermitian eigendecomposition and the SVD. A matrix with a non-finite entry gives NaN.

Vectors have LAPACK's signs on a CPU, except in large batches of 2 x 2 and 3 x 3 matrices, and where
rounding decides them. There LAPACK's own builds differ too.
"""

import math
from collections.abc import Sequence
from types import NotImplementedType

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.branches import repair
from thunks._kernels.matrices import adjoint
from thunks._kernels.portable import jacobi
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul
from thunks._kernels.target import compiling_for, target

FEWEST_FOR_JACOBI = 256  # matrices in a batch

Results = Sequence[Array] | NotImplementedType  # of a native kernel, which may decline


def eigh(a: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues and the eigenvectors of the Hermitian part of `a`."""
    return heevd(a, vectors=True)


def eigvalsh(a: Array) -> Array:
    return heevd(a, vectors=False)[0]


def svd(a: Array, *, full: bool = False) -> tuple[Array, Array, Array]:
    """`(u, s, vh)` with descending `s`."""
    s, u, vh = gesdd(a, job="A" if full else "S")
    return u, s, vh


def svdvals(a: Array) -> Array:
    return gesdd(a, job="N")[0]


def _like_heevd(a: Array, *, vectors: bool) -> tuple[Array, ...]:
    return (jnp.zeros(a.shape[:-1], a.real.dtype), a)[: 1 + vectors]


@kernel("nn", like=_like_heevd, tiny=0)
def heevd(a: Array, *, vectors: bool) -> tuple[Array, ...]:
    a, is_finite = _finite(a)
    a = a / 2 + adjoint(a) / 2
    w, v = jacobi.eigh(a) if _is_many_tiny(a) else lax.linalg.eigh(a, symmetrize_input=False)[::-1]
    return _spoil(is_finite, w, v)[: 1 + vectors]


@heevd.defnative
def _(a: Array, *, vectors: bool) -> Results:
    n = a.shape[-1]
    if _is_many_tiny(a):
        return _native_jacobi(a, symmetric=True, count=1 + vectors)
    if 3 * n * n >= 2**31:  # LAPACK counts its workspace in 32 bits
        return NotImplemented
    results = [((n,), a.real.dtype), ((n, n), a.dtype)][: 1 + vectors]
    return native.call("heevd", [a], results, vectors=vectors)


def _by_xla(a: Array, *, job: str) -> tuple[Array, ...]:
    if job == "N":
        return (lax.linalg.svd(a, full_matrices=False, compute_uv=False),)
    u, s, vh = lax.linalg.svd(a, full_matrices=job == "A")
    return s, u, vh


@kernel("mn", like=_by_xla, tiny=0)
def gesdd(a: Array, *, job: str) -> tuple[Array, ...]:
    """`s`, and then `u` and `vh`: all of them if `job` is "A", some if "S", and none if "N"."""
    a, is_finite = _finite(a)
    if not _is_many_tiny(a):
        return _spoil(is_finite, *_by_xla(a, job=job))
    u, s, vh = jacobi.svd(a)
    return _spoil(is_finite, s, u, vh)[: 1 if job == "N" else 3]


@gesdd.defnative
def _(a: Array, *, job: str) -> Results:
    m, n = a.shape[-2:]
    k = min(m, n)
    if _is_many_tiny(a):
        return _native_jacobi(a, symmetric=False, count=1 if job == "N" else 3)
    if k * (5 * k + 2 * max(m, n)) >= 2**31:
        return NotImplemented
    shapes = {"N": [], "S": [(k, m), (n, k)], "A": [(m, m), (n, n)]}[job]
    results = [((k,), a.real.dtype), *((shape, a.dtype) for shape in shapes)]
    s, *vectors = native.call("gesdd", [a], results, job=job)
    return s, *(x if x.shape[-2] == x.shape[-1] else x.mT for x in vectors)


def _native_jacobi(a: Array, *, symmetric: bool, count: int) -> Results:
    """The first `count` results. The kernel vectorizes over the batch, so it gets groups."""
    if jnp.iscomplexobj(a) or target().is_partitioned or a.size >= 2**31:
        return NotImplemented
    n, total = a.shape[-1], math.prod(a.shape[:-2])
    size = math.gcd(total, 64)  # small groups are spread over XLA's threads
    groups = a.reshape(-1, size if size >= 16 else total, n * n)
    results = [((groups.shape[1], k), a.dtype) for k in (n, n * n, n * n)[: 3 - symmetric]]
    with compiling_for(target()._replace(batch_rank=1)):
        values, *vectors = native.call("jacobi", [groups], results, symmetric=symmetric)
    return (values.reshape(a.shape[:-1]), *(x.reshape(a.shape) for x in vectors))[:count]


@kernel("mn,mk,k,nk,", like=lambda a, u, values, v, is_needed: values, tiny=0)
def value_errors(a: Array, u: Array, values: Array, v: Array, is_needed: Array) -> Array:
    """How far each value uᴴ A v is off, and how far it moves if the entries of A are rounded.

    Ties and zeros are found at a multiple of this, which suits the second part, an estimate. The
    first is measured, so unless it accounts for the value itself, it is scaled down to match.

    For a matrix where that is not needed, zeros, which cost nothing.
    """

    def errors() -> Array:
        sensitivity = (abs(u) * matmul(jnp.finfo(a.dtype).eps * abs(a), abs(v))).sum(-2)
        off = abs((u.conj() * matmul(a, v)).sum(-2).real - values)
        return sensitivity + jnp.where(abs(values) <= 1.25 * off, off, off / 12)

    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in (a, u, v)), values.shape[:-1])
    zeros = jnp.zeros_like(values, shape=(*batch, values.shape[-1]))
    return repair(jnp.where(is_needed[..., None], zeros, 0), is_needed[..., None], errors)


@value_errors.defnative
def _(a: Array, u: Array, values: Array, v: Array, is_needed: Array) -> Array:
    v, transposed = native.as_stored(v, 3)
    results = [(values.shape[-1:], values.dtype)]
    return native.call(
        "value_errors", [a, u, values, v, is_needed], results, transposed=transposed
    )[0]


def _is_many_tiny(a: Array) -> bool:
    count = math.prod(a.shape[:-2])
    return (
        isinstance(count, int) and count >= FEWEST_FOR_JACOBI and a.shape[-2:] in [(2, 2), (3, 3)]
    )


def _finite(a: Array) -> tuple[Array, Array]:
    """`a` with zeros for each matrix that LAPACK might loop on, and which are the others."""
    is_finite = jnp.isfinite(a).all((-2, -1), keepdims=True)
    return jnp.where(is_finite, a, 0), is_finite


def _spoil(is_finite: Array, values: Array, *vectors: Array) -> tuple[Array, ...]:
    return (
        jnp.where(is_finite[..., 0], values, jnp.nan),
        *(jnp.where(is_finite, x, jnp.nan) for x in vectors),
    )
