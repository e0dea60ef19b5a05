"""`eigh` and `svd` in one form: a gradient is made of numerators divided by gaps.

In the basis of the vectors, with K = Vᴴ Gᵥ, the gradient of `eigh` has the terms (K - Kᴴ) / 2 over
the gaps wⱼ - wᵢ. That of `svd` has three such tables, over sⱼ - sᵢ, sⱼ + sᵢ and sⱼ. Each gap is
linear in the values, and a tie is a gap that vanishes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul, symmetric_product
from thunks.linalg import _eigh, _svd, _ties
from thunks.linalg._common import add_to_diagonal, hermitian_part
from thunks.linalg._guard import peaks

Arrays = Sequence[Array]
Tables = list[Array]  # one array for each kind of gap


def _skew(x: Array) -> Array:
    return (x - adjoint(x)) / 2


def _off_diagonal(mask: Array) -> Array:
    return mask & ~identity_like(mask)


class Eigh(NamedTuple):
    values: Array
    v: Array

    def errors(self, matrices: Arrays) -> Array:
        return _eigh.eigenvalue_rounding(*_pencil(matrices), self).errors(always_own=True)

    def dropping(self, matrices: Arrays, errors: Array) -> list[Array]:
        return [*_eigh.dropping(*_pencil(matrices), (self.values, self.v), errors)]

    def from_diagonal(self, dvalues: Array) -> Array:
        return symmetric_product(_ties.weighted(self.v.conj(), dvalues), self.v.mT)

    def in_general_position(self) -> "Eigh":
        return Eigh(self.values, tie_reflection(self.v, self.values, conjugate=False))

    def gaps(self, x: Array) -> Tables:
        return [_ties.gaps(x)]

    def sums(self, x: Array) -> Tables:
        """Over the values that each gap is made of."""
        return [_ties.sums(x)]

    def ties(self, errors: Array) -> Tables:
        return [_off_diagonal(_ties.are_tied(self.values, errors))]

    def coordinates(self, dvectors: Arrays) -> Arrays:
        return [matmul(adjoint(self.v), dvectors[0].conj())]

    def numerators(self, coordinates: Arrays) -> Tables:
        return [_skew(coordinates[0])]

    def changes(self, dmatrices: Arrays) -> Tables:
        """The matrices' tangents in the basis, laid out as the terms that they pair with."""
        p, *q = (matmul(adjoint(self.v), matmul(da, self.v)) for da in dmatrices)
        return [p - sum(x * (_ties.sums(self.values) / 2).astype(x.dtype) for x in q)]

    def gradients(self, terms: Tables, dvalues: Array, coordinates: Arrays, count: int) -> Arrays:
        """Of the `count` matrices. That of B is as in `_eigh_rule`, with Hermitian parts taken."""
        core = add_to_diagonal(terms[0], dvalues.astype(self.v.dtype))
        cores = [core]
        if count == 2:
            mean = (_ties.sums(self.values) / 2).astype(core.dtype)
            cores += [-core * mean - sum(k / 2 for k in coordinates)]
        return [matmul(matmul(self.v, hermitian_part(x)), adjoint(self.v)).conj() for x in cores]


class SVD(NamedTuple):
    """Of a tall or square matrix. `u` may have extra columns."""

    values: Array
    u: Array
    vh: Array

    @property
    def _factors(self) -> _svd.Factors:
        return self.u, self.values, self.vh

    @property
    def _thin(self) -> Array:
        return self.u[..., : self.values.shape[-1]]

    def _kept(self, tables: Tables) -> Tables:
        """A square matrix has nothing outside the span of U."""
        return tables if self.u.shape[-2] > self.values.shape[-1] else tables[:2]

    def errors(self, matrices: Arrays) -> Array:
        return _svd.singular_value_rounding(matrices[0], self._factors).errors(always_own=True)

    def dropping(self, matrices: Arrays, errors: Array) -> list[Array]:
        u, s, vh = _svd.dropping(matrices[0], self._factors, errors)
        return [s, u, vh]

    def from_diagonal(self, dvalues: Array) -> Array:
        return matmul(_ties.weighted(self._thin, dvalues), self.vh).conj()

    def in_general_position(self) -> "SVD":
        s, u, vh = self
        v = tie_reflection(vh.mT, s, conjugate=True)
        return SVD(s, tie_reflection(u, s, conjugate=False), v.mT)

    def gaps(self, x: Array) -> Tables:
        return self._kept([_ties.gaps(x), _ties.sums(x), x[..., None, :]])

    def sums(self, x: Array) -> Tables:
        return self._kept([_ties.sums(x), _ties.sums(x), x[..., None, :]])

    def ties(self, errors: Array) -> Tables:
        s = self.values
        zeros = _ties.sums(s) <= _ties.ZERO * _ties.sums(errors)
        return self._kept(
            [
                _off_diagonal(_ties.are_tied(s, errors)),
                zeros if jnp.iscomplexobj(self.u) else _off_diagonal(zeros),
                _ties.is_zero(s, errors)[..., None, :],
            ]
        )

    def coordinates(self, dvectors: Arrays) -> Arrays:
        return self._kept([*_svd.coordinates(self.u, self.vh, *dvectors)])

    def numerators(self, coordinates: Arrays) -> Tables:
        j, k, *outside = coordinates
        return [_skew(j + k), _skew(j - k), *outside]

    def changes(self, dmatrices: Arrays) -> Tables:
        image = matmul(dmatrices[0], adjoint(self.vh))
        p = matmul(adjoint(self._thin), image)
        return self._kept([p, p, image])

    def gradients(self, terms: Tables, dvalues: Array, coordinates: Arrays, count: int) -> Arrays:
        (plus, minus, *outside), u = terms, self._thin
        core = add_to_diagonal(hermitian_part(plus) + _skew(minus), dvalues.astype(u.dtype))
        core -= sum(matmul(adjoint(u), z) for z in outside)
        return [matmul(sum(outside, matmul(u, core)), self.vh).conj()]


Factors = Eigh | SVD


def factors(kind: str, basis: Arrays) -> Factors:
    return (Eigh if kind == "eigh" else SVD)(*lax.stop_gradient(basis))


def _pencil(matrices: Arrays) -> tuple[Array, Array | None]:
    return matrices[0], matrices[1] if len(matrices) > 1 else None


def sizes(coordinates: Arrays) -> Array:
    """For each value, the size of its vectors' cotangents."""
    return sum(map(peaks, coordinates[1:]), peaks(coordinates[0]))


def padded(coordinates: Arrays) -> Arrays:
    """Three arrays, as a kernel takes them beside the number of tables."""
    return [*coordinates, *[coordinates[0]] * (3 - len(coordinates))]


def stand_in(values: Array, coordinates: Arrays) -> Factors:
    """Factors that have these values and these tables, but not the vectors."""
    j, *others = coordinates
    return SVD(values, others[-1], j) if others else Eigh(values, j)


@kernel("mk,n", like=lambda v, values, conjugate: v, tiny=0)
def tie_reflection(v: Array, w: Array, *, conjugate: bool) -> Array:
    """The columns of each exact tie, reflected in a plane that has nothing special about it.

    In the basis that LAPACK gives for the identity, a loss that tells tied vectors apart is often
    stationary, and would pass for one that does not.
    """
    parts = abs(jnp.diff(w, prepend=w[..., :1])) > _ties.TIE * jnp.finfo(w.dtype).eps * abs(w)
    same = _ties.gaps(jnp.cumsum(parts, -1)) == 0
    k = lax.broadcasted_iota(w.dtype, w.shape, w.ndim - 1)
    normal = 1.5 + jnp.cos(2 * k + 1)
    lengths = jnp.where(same, normal[..., None, :] ** 2, 0).sum(-1)
    normal = jnp.where(same.sum(-1) > 1, normal * jnp.sqrt(2 / lengths), 0).astype(v.dtype)
    if jnp.iscomplexobj(v):
        normal *= lax.complex(jnp.cos(k * k), jnp.sin(k * k) * (-1 if conjugate else 1))
    outer = jnp.where(same, normal[..., None] * normal[..., None, :].conj(), 0)
    change = matmul(v[..., : w.shape[-1]], outer)
    return v - jnp.pad(change, [(0, 0)] * (v.ndim - 1) + [(0, v.shape[-1] - w.shape[-1])])


@tie_reflection.defnative
def _(v: Array, w: Array, *, conjugate: bool) -> Array:
    return native.call("tie_reflection", [v, w], [(v.shape[-2:], v.dtype)], conjugate=conjugate)[0]
