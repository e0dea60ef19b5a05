"""The Cholesky factor, with its solves, its inverse and its pullback."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from thunks._kernels import native
from thunks._kernels.branches import any_in_batch
from thunks._kernels.matrices import shared_axes, with_shared_as_rows
from thunks._kernels.portable import cholesky as portable
from thunks._kernels.portable.products import is_tiny
from thunks._kernels.primitive import kernel
from thunks._kernels.products import is_large, matmul, plus_adjoint, symmetric_product
from thunks._kernels.substitution import solve_triangular
from thunks._kernels.target import target


class CholeskyFactors(NamedTuple):
    """(A + Aᴴ) / 2 = L Lᴴ. If that is not positive definite, the triangle is NaN.

    The diagonal is kept apart so that reading it does not stop the inverse from overwriting L.
    """

    l: Array
    diagonal: Array

    @staticmethod
    def of(a: Array) -> "CholeskyFactors":
        return CholeskyFactors(*potrf(a))

    def divide(self, b: Array, *, by_adjoint: bool = False) -> Array:
        """L⁻¹ b or L⁻ᴴ b."""
        if by_adjoint:
            return solve_triangular(self.l, b.conj(), lower=True, transpose=True).conj()
        return solve_triangular(self.l, b, lower=True)

    def solve(self, b: Array, *, transpose: bool = False) -> Array:
        """A⁻¹ b or A⁻ᵀ b."""
        return potrs(self.l, b.conj()).conj() if transpose else potrs(self.l, b)

    def inverse(self, after: Array | None = None) -> Array:
        """A⁻¹. XLA copies L first, unless every other use of it leads to `after`."""
        if after is None or is_tiny(self.l):
            return potri(self.l, jnp.zeros(1, bool))
        return potri(self.l, any_in_batch(jnp.isnan(after[..., :1, :1]))[None])

    def logdet(self) -> Array:
        return 2 * jnp.log(self.diagonal.real).sum(-1)


def cholesky_pullback(l: Array, dl: Array) -> Array:
    """The Hermitian cotangent of A. Only the lower triangle of `dl` is read."""
    return potrf_pullback(l, dl.conj()).conj()


def inverse_pullback(z: Array, dz: Array) -> Array:
    """-Zᵀ H Zᵀ, where H is the Hermitian part of `dz`. The last product is only half made."""
    if is_large(*[z.shape[-1]] * 3):
        return symmetric_product(potri_pullback(z.conj(), dz), z.conj())
    return symmetric_product(matmul(z.conj(), plus_adjoint(dz) / -2), z.conj())


@kernel("nn", like=lambda a: (a, a.sum(-1)), tiny=2)
def potrf(a: Array) -> tuple[Array, Array]:
    return portable.factor(a)


@potrf.defnative
def _(a: Array) -> native.Result:
    if native.is_better_unrolled(a):
        return NotImplemented
    results = [(a.shape[-2:], a.dtype), (a.shape[-1:], a.dtype)]
    return native.call("potrf", [a], results, overwrite={0: 0})


@kernel("nn,k", like=lambda l, after: l, tiny=2)
def potri(l: Array, after: Array) -> Array:
    return portable.inverse(l)


@potri.defnative
def _(l: Array, after: Array) -> native.Result:
    if native.is_better_unrolled(l):
        return NotImplemented
    return native.call("potri", [l, after], [(l.shape[-2:], l.dtype)], overwrite={0: 0})


@kernel("nn,nk", linear_in=((1,),), like=lambda l, b: b, tiny=2)
def potrs(l: Array, b: Array) -> Array:
    return portable.solve(l, b)


@potrs.defnative
def _(l: Array, b: Array) -> native.Result:
    def solve(b: Array, rows: bool) -> Array:
        results = [(b.shape[-2:], b.dtype)]
        return native.call("potrs", [l, b], results, overwrite={1: 0}, rows=rows)[0]

    if native.is_better_unrolled(l) or (shared_axes(l, b) and target().is_partitioned):
        return NotImplemented
    if shared_axes(l, b):
        return with_shared_as_rows(lambda b: solve(b, True), l, b.mT).mT
    return solve(b, False)


potrs.deftranspose(1)(lambda dx, l, _: potrs(l, dx.conj()).conj())


@kernel("nn,nn", linear_in=((1,),), like=lambda l, gradient: l, tiny=2)
def potrf_pullback(l: Array, gradient: Array) -> Array:
    return portable.pullback(l, gradient)


@potrf_pullback.defnative
def _(l: Array, gradient: Array) -> native.Result:
    if native.is_better_unrolled(l):
        return NotImplemented
    results = [(l.shape[-2:], l.dtype)]
    return native.call("potrf_pullback", [l, gradient], results, overwrite={1: 0})


@kernel("nn,nn", linear_in=((0,), (1,)), like=lambda z, dz: dz)
def potri_pullback(z: Array, dz: Array) -> Array:
    """-Z H. Natively it takes n² steps if H is diagonal, as when a loss reads only variances."""
    return portable.half_inverse_pullback(z, dz)


@potri_pullback.defnative
def _(z: Array, dz: Array) -> native.Result:
    if target().is_partitioned:
        return NotImplemented
    return native.call("potri_pullback", [z, dz], [(z.shape[-2:], z.dtype)] * 2)[0]


potri_pullback.deftranspose(0)(lambda dw, z, dz: matmul(dw, plus_adjoint(dz).mT / -2, like=z))
potri_pullback.deftranspose(1)(lambda dw, z, dz: plus_adjoint(matmul(z.mT, dw, like=dz)) / -2)
