"""The QR factors, as reflectors or as matrices."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from thunks._kernels import native
from thunks._kernels.matrices import shared_axes, with_shared_as_rows
from thunks._kernels.portable import qr as portable
from thunks._kernels.primitive import kernel
from thunks._kernels.target import target


class QRFactors(NamedTuple):
    """A = Q R, where Q has min(m, n) columns and is kept as Householder reflectors."""

    columns: Array  # the transpose of the reflectors and R, packed in one matrix
    tau: Array

    @staticmethod
    def of(a: Array) -> "QRFactors":
        return QRFactors(*geqrf(a))

    @property
    def r(self) -> Array:
        return jnp.triu(self.columns[..., : self.tau.shape[-1]].mT)

    def project(self, b: Array) -> Array:
        """Qᴴ b, for a tall A."""
        return ormqr(*self, b, adjoint=True)[..., : self.tau.shape[-1], :]

    def embed(self, x: Array) -> Array:
        """Q x, for a tall A."""
        n, m = self.columns.shape[-2:]
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, m - n), (0, 0)])
        return ormqr(*self, padded, adjoint=False)


@kernel("mn", like=lambda a: (a.mT, jnp.diagonal(a, axis1=-2, axis2=-1)), tiny=0)
def geqrf(a: Array) -> tuple[Array, Array]:
    columns, tau = jnp.linalg.qr(a, mode="raw")
    return columns, tau


@geqrf.defnative
def _(a: Array) -> native.Result:
    m, n = a.shape[-2:]
    return native.call("geqrf", [a], [((n, m), a.dtype), ((min(m, n),), a.dtype)])


@kernel("nm,k", like=lambda columns, tau: columns.mT[..., : tau.shape[-1]], tiny=0)
def orgqr(columns: Array, tau: Array) -> Array:
    """Q as a matrix."""
    return portable.expand(columns, tau)


@orgqr.defnative
def _(columns: Array, tau: Array) -> native.Result:
    shape = columns.shape[-1], tau.shape[-1]
    return native.call("orgqr", [columns, tau], [(shape, tau.dtype)])[0]


def _like_factors(a: Array) -> tuple[Array, Array, Array]:
    k = min(a.shape[-2:])
    return a[..., :k], a[..., :k, :], jnp.zeros(a.shape[:-1], "int32")


@kernel("mn", like=_like_factors, tiny=0)
def qr_with_rank(a: Array) -> tuple[Array, Array, Array]:
    """All that a pullback needs, in one call: Q, R and `ranks`.

    That has, for each row of `a`, the number of its leading columns that are independent. It is
    `~rank` for a row on which R does not depend to first order: one of zeros, unless R has a
    regular row for each row of `a`. As a second array, those would slow a loop of small matrices.
    """
    factors = QRFactors(*geqrf.portable(a))
    rank = portable.independent_columns(factors.columns)[..., None]
    is_read = (a != 0).any(-1) | (rank == a.shape[-2])
    return portable.expand(*factors), factors.r, jnp.where(is_read, rank, ~rank)


@qr_with_rank.defnative
def _(a: Array) -> native.Result:
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    return native.call("qr_with_rank", [a], [((m, k), a.dtype), ((k, n), a.dtype), ((m,), "int32")])


@kernel("nm,n,mk", linear_in=((2,),), like=lambda columns, tau, b, adjoint: b)
def ormqr(columns: Array, tau: Array, b: Array, *, adjoint: bool) -> Array:
    """The product with the square Q, or with its adjoint."""
    return portable.multiply(columns, tau, b, adjoint=adjoint)


@ormqr.defnative
def _(columns: Array, tau: Array, b: Array, *, adjoint: bool) -> native.Result:
    def multiply(rows: Array) -> Array:
        operands, results = [columns, tau, rows], [(rows.shape[-2:], rows.dtype)]
        return native.call("ormqr", operands, results, overwrite={2: 0}, adjoint=adjoint)[0]

    if shared_axes(columns, b) and target().is_partitioned:
        return NotImplemented
    return with_shared_as_rows(multiply, columns, b.mT).mT


@ormqr.deftranspose(2)
def _(dy: Array, columns: Array, tau: Array, _: object, *, adjoint: bool) -> Array:
    return ormqr(columns, tau, dy.conj(), adjoint=not adjoint).conj()
