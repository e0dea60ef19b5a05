"""LU factors, with their solves and their inverse."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.matrices import identity_like, shared_axes, with_shared_as_rows
from thunks._kernels.native.products import is_small
from thunks._kernels.portable import lu as portable
from thunks._kernels.portable import products as by_xla
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul
from thunks._kernels.substitution import solve_triangular
from thunks._kernels.target import target


class LUFactors(NamedTuple):
    """A[permutation] = L U, with the same pivots as LAPACK's."""

    columns: Array  # the transpose of `packed`
    diagonal: Array  # of U
    pivots: Array
    permutation: Array

    @staticmethod
    def of(a: Array) -> "LUFactors":
        return LUFactors(*getrf(a))

    @property
    def packed(self) -> Array:
        """L under the diagonal, and U."""
        return self.columns.mT

    def solve(self, b: Array, *, transpose: bool = False) -> Array:
        """A⁻¹ b or A⁻ᵀ b."""
        return getrs(self.columns, self.pivots, self.permutation, b, transpose=transpose)

    def inverse(self, *, transpose: bool = False) -> Array:
        """A⁻¹ or A⁻ᵀ."""
        return getri(self.columns, self.pivots, self.permutation, transpose=transpose)

    def signed_diagonal(self) -> Array:
        """Numbers whose product is the determinant."""
        rows = lax.broadcasted_iota(self.pivots.dtype, self.pivots.shape, self.pivots.ndim - 1)
        return jnp.where(self.pivots == rows, self.diagonal, -self.diagonal)

    def slogdet(self) -> tuple[Array, Array]:
        d = self.signed_diagonal()
        is_singular = (d == 0).any(-1)
        sign, logarithm = jnp.sign(d).prod(-1), jnp.log(abs(d)).sum(-1)
        return jnp.where(is_singular, 0, sign), logarithm


class RankRevealingFactors(NamedTuple):
    """A[rows][:, columns] = L D U, where L and U have a unit diagonal and no entry above 1.

    So the small entries of D come last, at any rank. Call that A = X D Y.
    """

    packed: Array
    rows: Array
    columns: Array
    sign: Array  # det(X Y)

    @staticmethod
    def of(a: Array) -> "RankRevealingFactors":
        return RankRevealingFactors(*getc2(a))

    @property
    def diagonal(self) -> Array:
        return jnp.diagonal(self.packed, axis1=-2, axis2=-1)

    def reduce(self, b: Array) -> Array:
        """X⁻¹ b Y⁻¹."""
        b = self._divide(portable.take_rows(b, self.rows), lower=True, transpose=False)
        return self._divide(portable.take_rows(b.mT, self.columns), lower=False, transpose=True).mT

    def reduce_transposed(self, b: Array) -> Array:
        """X⁻ᵀ b Y⁻ᵀ."""
        b = self._divide(b.mT, lower=False, transpose=False)
        b = self._divide(portable.take_rows(b, self.columns, undo=True).mT, True, True)
        return portable.take_rows(b, self.rows, undo=True)

    def _divide(self, b: Array, lower: bool, transpose: bool) -> Array:
        return solve_triangular(self.packed, b, lower, transpose=transpose, unit_diagonal=True)


def inverse_pullback(z: Array, dz: Array) -> Array:
    """-Zᵀ dZ Zᵀ. For small matrices, the passes over memory cost more than the products."""
    return getri_pullback(z, dz) if is_small(z, dz) else -matmul(matmul(z.mT, dz), z.mT)


def _indices(a: Array) -> Array:
    return jnp.zeros(a.shape[:-1], "int32")


@kernel("nn", like=lambda a: (a, a.sum(-1), _indices(a), _indices(a)), tiny=2)
def getrf(a: Array) -> tuple[Array, Array, Array, Array]:
    return portable.factor(a)


@getrf.defnative
def _(a: Array) -> native.Result:
    if native.is_better_unrolled(a):
        return NotImplemented
    n = a.shape[-1]
    indices = (n,), jnp.dtype("int32")
    results = [((n, n), a.dtype), ((n,), a.dtype), indices, indices]
    return native.call("getrf", [a], results, overwrite={0: 0})


@kernel("nn,n,n,nk", linear_in=((3,),), like=lambda *operands, transpose: operands[3], tiny=2)
def getrs(columns: Array, pivots: Array, permutation: Array, b: Array, *, transpose: bool) -> Array:
    return portable.solve(columns, permutation, b, transpose=transpose)


@getrs.defnative
def _(
    columns: Array, pivots: Array, permutation: Array, b: Array, *, transpose: bool
) -> native.Result:
    def solve(b: Array, rows: bool) -> Array:
        operands, results = [columns, pivots, b], [(b.shape[-2:], b.dtype)]
        return native.call(
            "getrs", operands, results, overwrite={2: 0}, rows=rows, transpose=transpose
        )[0]

    if native.is_better_unrolled(columns) or (shared_axes(columns, b) and target().is_partitioned):
        return NotImplemented
    if shared_axes(columns, b):
        return with_shared_as_rows(lambda b: solve(b, True), columns, b.mT).mT
    return solve(b, False)


@getrs.deftranspose(3)
def _(dx: Array, *operands: Array, transpose: bool) -> Array:
    return getrs(*operands[:3], dx, transpose=not transpose)


@kernel("nn,n,n", like=lambda columns, *_, transpose: columns, tiny=2)
def getri(columns: Array, pivots: Array, permutation: Array, *, transpose: bool) -> Array:
    eye = identity_like(columns) + jnp.zeros_like(columns)
    z = portable.solve(columns, permutation, eye, transpose=False)
    return z.mT if transpose else z


@getri.defnative
def _(columns: Array, pivots: Array, permutation: Array, *, transpose: bool) -> native.Result:
    if native.is_better_unrolled(columns):
        return NotImplemented
    results = [(columns.shape[-2:], columns.dtype)]
    return native.call("getri", [columns, pivots], results, overwrite={0: 0}, transpose=transpose)


@kernel("nn,nn", linear_in=((1,),), like=lambda z, dz: dz)
def getri_pullback(z: Array, dz: Array) -> Array:
    return -by_xla.matmul(by_xla.matmul(z.mT, dz), z.mT)


@getri_pullback.defnative
def _(z: Array, dz: Array) -> native.Result:
    return native.call("getri_pullback", [z, dz], [(z.shape[-2:], z.dtype)], overwrite={1: 0})


getri_pullback.deftranspose(1)(lambda dw, z, _: getri_pullback(z.mT, dw))


@kernel("nn", like=lambda a: (a, _indices(a), _indices(a), a.sum((-2, -1))))
def getc2(a: Array) -> tuple[Array, Array, Array, Array]:
    """There is no native one: LAPACK's perturbs the small pivots, which matter most."""
    return portable.pivot_completely(a)  # type: ignore[no-any-return]
