"""The square root of a Hermitian matrix and its pseudo-inverse, at a fixed rank.

Unlike other functions of a matrix, they solve polynomial equations. So their derivatives of every
order divide only by sums of roots, and by the gaps between the zeros and the other eigenvalues.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import identity_like
from thunks._ops.computed import computed_root
from thunks._ops.op import Pullback
from thunks._rules import custom_vjp
from thunks._thunk import Thunk
from thunks.linalg import _ties
from thunks.linalg._common import add_to_diagonal
from thunks.linalg._divided_differences import through
from thunks.linalg._eigh import Basis
from thunks.linalg._funmh import compose, from_basis, in_basis, pull_into_basis


class Spectrum(NamedTuple):
    basis: Basis
    is_zero: Array  # which eigenvalues are left out

    def roots(self, inverse: bool = False) -> Array:
        w = jnp.where(self.is_zero, 1, self.basis[0])
        return jnp.where(self.is_zero, 0, lax.rsqrt(w) if inverse else jnp.sqrt(w))


@custom_vjp(name="sqrtmh")
def root(a: Array, *, spectrum: Spectrum, inverse: bool) -> Array:
    return compose(spectrum.basis[1], spectrum.roots(inverse))


@root.defrule
def _root_rule(a: Array, *, spectrum: Spectrum, inverse: bool) -> tuple[Array, Pullback]:
    y = root(a, spectrum=spectrum, inverse=inverse)
    return y, lambda dy: (_pull(a, dy, spectrum=spectrum, inverse=inverse),)


# The Daleckii-Krein formula of `_funmh`. With x = √w, the divided differences are 1 / (xᵢ + xⱼ) for
# the root and -1 / xᵢ xⱼ (xᵢ + xⱼ) for its inverse. Next to a zero, the plain quotient is accurate.
@custom_vjp(name="sqrtmh")
def _pull(a: Array, dy: Array, *, spectrum: Spectrum, inverse: bool) -> Array:
    (w, v), is_kept = spectrum.basis, _ties.among(~spectrum.is_zero)
    x, y = spectrum.roots(), spectrum.roots(inverse)
    rise = jnp.where(is_kept, -y[..., None] * y[..., None, :] if inverse else 1, _ties.gaps(y))
    run = jnp.where(is_kept, _ties.sums(x), _ties.gaps(w))
    differences = rise / jnp.where(run == 0, jnp.inf, run)
    return from_basis(v, differences.astype(v.dtype) * pull_into_basis(v, dy))


# That map is its own adjoint. Its change with A comes from the equations below.
@_pull.defrule
def _pull_rule(a: Array, dy: Array, *, spectrum: Spectrum, inverse: bool) -> tuple[Array, Pullback]:
    v, pull = spectrum.basis[1], functools.partial(_pull, spectrum=spectrum, inverse=inverse)

    def by_equations(a: Array) -> Array:
        _, pullback = jax.vjp(lambda b: _solution(b, spectrum, inverse), in_basis(v, a))
        return from_basis(v, *pullback(pull_into_basis(v, dy)))

    return pull(a, dy), lambda e: (
        Thunk(lambda: through(by_equations, a, e)),
        Thunk(lambda: pull(a, e.conj()).conj()),
    )


# Let B = Vᴴ A V, let P project on its range, and let Q = I - P. For any c > 0,
#   P² = P  and  B P = P B,      X² + c Q X Q = B P,      (X + c Q) Y = P
# define P, the root X and its pseudo-inverse Y. Here all are diagonal, so each equation's Jacobian
# only scales the entries of its unknown.
def _solution(b: Array, spectrum: Spectrum, inverse: bool) -> Array:
    (w, _), is_zero, roots = *spectrum, spectrum.roots()
    top = roots.max(-1, keepdims=True, initial=0)
    c, kept = jnp.where(top > 0, top, 1), (~is_zero).astype(w.dtype)

    def diagonal_matrix(d: Array) -> Array:
        return add_to_diagonal(jnp.zeros_like(b), d.astype(b.dtype))

    is_across = _ties.gaps(kept) != 0
    slopes = jnp.where(is_across, -_ties.gaps(w), _ties.sums(kept) - 1)
    factors = _ties.reciprocal(slopes, slopes == 0)
    p = _projector(diagonal_matrix(kept), b, factors=factors, is_across=is_across)

    shift = c[..., None].astype(b.dtype)
    factors = 1 / jnp.where(_ties.among(is_zero), c[..., None], _ties.sums(roots))
    x = _root(diagonal_matrix(roots), b, p, factors=factors, c=shift)
    if not inverse:
        return x
    factors = 1 / jnp.where(is_zero, c, roots)[..., None]
    return _inverse(diagonal_matrix(spectrum.roots(inverse)), x, p, factors=factors, c=shift)


def _dot(x: Array, y: Array) -> Array:
    """XLA takes minutes to fuse a long chain of the unrolled products that `matmul` makes."""
    return jnp.matmul(x, y, precision=lax.Precision.HIGHEST)


@computed_root(_ties.by_factors)
def _projector(p: Array, b: Array, *, is_across: Array) -> Array:
    return jnp.where(is_across, _dot(b, p) - _dot(p, b), _dot(p, p) - p)


@computed_root(_ties.by_factors)
def _root(x: Array, b: Array, p: Array, *, c: Array) -> Array:
    q = identity_like(p) - p
    return _dot(x, x) + c * _dot(_dot(q, x), q) - _dot(b, p)


@computed_root(_ties.by_factors)
def _inverse(y: Array, x: Array, p: Array, *, c: Array) -> Array:
    return _dot(x + c * (identity_like(p) - p), y) - p
