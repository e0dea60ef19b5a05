"""The Schur form, and what is computed in it. These are constants: none has a derivative.

A Schur form T is upper triangular. If it is real, each pair of complex eigenvalues has a block
[[a, b], [c, a]] on the diagonal.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.matrices import adjoint
from thunks._kernels.portable import schur as portable
from thunks._kernels.portable import schur_solvers
from thunks._kernels.primitive import Implementation, Results, kernel
from thunks._kernels.products import matmul
from thunks._kernels.target import target


class Schur(NamedTuple):
    """A = V T W, where W = V⁻¹. V is unitary but for the powers of two that balance A."""

    t: Array
    v: Array
    w: Array

    @staticmethod
    def of(a: Array) -> "Schur":
        return Schur(*gees(a))

    @staticmethod
    def blank(a: Array) -> "Schur":
        """For the branch of a `cond` that needs no Schur form."""
        return Schur(*[jnp.zeros_like(a)] * 3)

    def adjoint(self) -> "Schur":
        """That of Aᴴ. Reversing the basis makes Tᴴ upper triangular again."""
        t, v, w = map(adjoint, self)
        return Schur(t[..., ::-1, ::-1], w[..., ::-1], v[..., ::-1, :])

    def to_basis(self, x: Array) -> Array:
        return matmul(matmul(self.w, x), self.v)

    def from_basis(self, y: Array) -> Array:
        return matmul(matmul(self.v, y), self.w)


def eigenvalues(t: Array) -> Array:
    """Those of a Schur form, except that both of a real block's have a positive imaginary part."""
    on, above, below = (jnp.diagonal(t, k, -2, -1) for k in (0, 1, -1))
    if jnp.iscomplexobj(on):
        return on
    parts = jnp.sqrt(abs(above)) * jnp.sqrt(abs(below))
    first, second = (jnp.pad(parts, [(0, 0)] * (on.ndim - 1) + [p]) for p in [(0, 1), (1, 0)])
    return lax.complex(on, first + second)


def _each(f: Implementation, signature: str, *matrices: Array) -> Results:
    """`f` on each element of the batch. One that is not finite gives NaN, and `f` never sees it."""

    def guarded(*matrices: Array) -> Results:
        is_finite = jnp.stack([jnp.isfinite(a).all() for a in matrices]).all()
        result = f(*(jnp.where(is_finite, a, 0) for a in matrices))
        spoil = partial(jnp.where, ~is_finite, jnp.nan)
        return tuple(map(spoil, result)) if isinstance(result, tuple) else spoil(result)

    return jnp.vectorize(guarded, signature=signature)(*matrices)


def _layout(a: Array) -> native.Layout:
    return a.shape[-2:], a.dtype


def to_complex(a: Array) -> Array:
    return a if jnp.iscomplexobj(a) else lax.complex(a, jnp.zeros_like(a))


@kernel("nn", like=lambda a: a.real[..., 0], tiny=0)
def gebal(a: Array) -> Array:
    """Powers of two d, for which each row of D⁻¹ A D is about as large as its column."""
    return _each(portable.balance, "(n,n)->(n)", a)


@gebal.defnative
def _(a: Array) -> Array:
    return native.call("gebal", [a], [(a.shape[-1:], jnp.finfo(a.dtype).dtype)])[0]


def _schur_of_one(a: Array) -> tuple[Array, Array, Array]:
    # Reversed, a lower triangular matrix is its own Schur form, whatever its diagonal.
    is_lower, is_upper = ~jnp.triu(a, 1).any(), ~jnp.tril(a, -1).any()
    d = jnp.where(is_lower | is_upper, 1, portable.balance(a)).astype(a.dtype)
    a *= d[None] / d[:, None]
    a = jnp.where(is_lower, a[::-1, ::-1], a)
    t, u = lax.linalg.schur(a) if target().is_cpu else portable.by_qr_iteration(a)
    u = jnp.where(is_lower, u[::-1], u)
    return t, u * d[:, None], adjoint(u) / d[None]


@kernel("nn", like=lambda a: (a, a, a), tiny=0)
def gees(a: Array) -> tuple[Array, Array, Array]:
    """The fields of `Schur`."""
    return _each(_schur_of_one, "(n,n)->(n,n),(n,n),(n,n)", a)


@gees.defnative
def _(a: Array) -> list[Array]:
    return native.call("gees", [a], [_layout(a)] * 3, overwrite={0: 0})


@kernel("mm,nn,mn", like=lambda s, t, c, **_: c, tiny=0)
def trsyl(s: Array, t: Array, c: Array, *, discrete: bool) -> Array:
    """For Schur forms S and T, solves S X + X T = C, or S X T - X = C if `discrete`."""
    solve = partial(schur_solvers.sylvester, discrete=discrete)
    return _each(solve, "(m,m),(n,n),(m,n)->(m,n)", s, t, c)


@trsyl.defnative
def _(s: Array, t: Array, c: Array, *, discrete: bool) -> Array:
    return native.call("trsyl", [s, t, c], [_layout(c)], overwrite={2: 0}, discrete=discrete)[0]


@kernel("nn", like=lambda t: t, tiny=0)
def trsqrt(t: Array) -> Array:
    """The principal root of a Schur form, or NaN if it has none in its own dtype."""
    return _each(schur_solvers.root, "(n,n)->(n,n)", t)


@trsqrt.defnative
def _(t: Array) -> Array:
    return native.call("trsqrt", [t], [_layout(t)], overwrite={0: 0})[0]


@kernel("nn,nn", like=lambda h, j, **_: h[..., : h.shape[-1] // 2], tiny=0)
def gges(h: Array, j: Array, *, discrete: bool) -> Array:
    """An orthonormal basis for the stable eigenvectors of H - λ J. NaN unless they are half.

    Stable is inside the unit circle if `discrete`, and else in the left half-plane.
    """
    return _each(
        partial(schur_solvers.stable_subspace, discrete=discrete), "(n,n),(n,n)->(n,k)", h, j
    )


@gges.defnative
def _(h: Array, j: Array, *, discrete: bool) -> Array:
    n = h.shape[-1]
    return native.call("gges", [h, j], [((n, n // 2), h.dtype)], discrete=discrete)[0]


def eig_by_schur(a: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of one matrix, without LAPACK."""
    t, v, _ = _schur_of_one(a)
    s, g = (t, None) if jnp.iscomplexobj(a) else schur_solvers.complex_form(t)
    y = portable.triangular_eigenvectors(s)
    vectors = matmul(to_complex(v), y if g is None else matmul(g, y))
    return jnp.diagonal(s), portable.normalize_eigenvectors(vectors)


def _eig_like(a: Array, *, vectors: bool) -> tuple[Array, ...]:
    return (to_complex(a)[..., 0], to_complex(a))[: 1 + vectors]


@kernel("nn", like=_eig_like)
def geev(a: Array, *, vectors: bool) -> tuple[Array, ...]:
    """The eigenvalues and, if asked for, the right eigenvectors, in LAPACK's normalization."""

    def one(a: Array) -> tuple[Array, ...]:
        if not target().is_cpu:
            return eig_by_schur(a)[: 1 + vectors]
        flags = {"compute_left_eigenvectors": False, "compute_right_eigenvectors": vectors}
        return tuple(lax.linalg.eig(a, **flags))  # type: ignore[arg-type]

    if vectors:
        return _each(one, "(n,n)->(n),(n,n)", a)
    return (_each(lambda a: one(a)[0], "(n,n)->(n)", a),)
