"""`eigh` and `svd` in one form: a gradient is made of numerators divided by gaps.

In the basis of the vectors, with K = Vᴴ Gᵥ, the gradient of `eigh` has the terms (K - Kᴴ) / 2 over
the gaps wⱼ - wᵢ. That of `svd` has three such tables, over sⱼ - sᵢ, sⱼ + sᵢ and sⱼ. Each gap is
linear in the values, and a tie is a gap that vanishes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul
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

    def turned(self, q: Array) -> "Eigh":
        return Eigh(self.values, matmul(self.v, q))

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

    def turned(self, q: Array) -> "SVD":
        u = jnp.concatenate([matmul(self._thin, q), self.u[..., q.shape[-1] :]], -1)
        return SVD(self.values, u, matmul(adjoint(q), self.vh))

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
