"""The singular value decomposition A = U diag(s) Vᴴ."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._flags import boolean
from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import add_to_diagonal, matrices, reciprocal, reciprocal_gaps, square
from thunks.linalg._eigh import decompose


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


@custom_vjp(name="svd")
def _tall(a: Array, *, full: bool) -> tuple[Array, Array, Array]:
    u, s, vh = lax.linalg.svd(a, full_matrices=full)
    return u, s, vh


def _stack(x: Array, y: Array, z: Array) -> Array:
    return jnp.concatenate([x, y, z], -2)


def _unstack(stacked: Array) -> list[Array]:
    return jnp.split(stacked, [stacked.shape[-1], 2 * stacked.shape[-1]], -2)


# Differentiate A vₖ = sₖ uₖ and Aᴴ uₖ = sₖ vₖ. Write U̇ = U X + Z, with Z orthogonal to U, and
# V̇ = V Y. With S = Uᴴ A V and R = A V - U S, which are diagonal and zero here but not nearby,
#   X s - S Y = Uᴴ Ȧ V     Y s - Sᴴ X - Rᴴ Z = Vᴴ Ȧᴴ U     Z s - R Y = (I - U Uᴴ) Ȧ V.
# That system is its own adjoint. With (X, Y, Z) its solution for the gradients of U and V,
#   G = U (diag(G_s) + X + Yᴴ) Vᴴ + Z Vᴴ.
# X + Y comes from dividing by sₖ - sⱼ and X - Y by sₖ + sⱼ, so nothing is squared. As in `eigh`,
# the implicit solve keeps second derivatives right when unused singular values are tied or zero.
def _tall_rule(a: Array, *, full: bool) -> tuple[tuple[Array, Array, Array], Pullback]:
    all_u, s, vh = _tall(a, full=full)
    m, n = a.shape[-2:]
    u, rest, v = all_u[..., :n], all_u[..., n:], adjoint(vh)
    row = s[..., None, :]

    def system(unknowns: Array) -> Array:
        x, y, z = _unstack(unknowns)
        av = matmul(a, v)
        core = matmul(adjoint(u), av)
        r = (av - matmul(u, core))[..., : z.shape[-2], :]
        coupling = matmul(core, y), matmul(adjoint(core), x) + matmul(adjoint(r), z), matmul(r, y)
        return unknowns * row - _stack(*coupling)

    def divide(_: object, stacked: Array) -> Array:
        b = _unstack(stacked)
        plus = (b[0] + b[1]) * reciprocal_gaps(s) / 2
        minus = (b[0] - b[1]) * reciprocal(row + row.mT, s) / 2
        return _stack(plus + minus, plus - minus, b[2] * reciprocal(row, s))

    def pullback(cotangents: tuple[Any, Any, Any]) -> tuple[Array]:
        du, ds, dvh = cotangents
        if du is None and dvh is None:
            return (matmul(u * ds[..., None, :], vh).conj(),)
        j = k = jnp.zeros_like(vh)
        outside = jnp.zeros_like(u if m > n else u[..., :0, :])
        if du is not None:
            gu = du[..., :n].conj()
            if rest.size:  # the extra columns turn just enough to stay orthogonal to U
                gu -= matmul(rest, matmul(du[..., n:].mT, u))
            j = matmul(adjoint(u), gu)
            outside = gu - matmul(u, j) if m > n else outside
        if dvh is not None:
            k = matmul(vh, dvh.mT)
        x, y, z = _unstack(lax.custom_linear_solve(system, _stack(j, k, outside), divide, divide))
        left = matmul(u, x + adjoint(y) if ds is None else add_to_diagonal(x + adjoint(y), ds))
        return (matmul(left + z if m > n else left, vh).conj(),)

    return (all_u, s, vh), pullback


_tall.defrule(_tall_rule, symbolic_zeros=True)


def _decompose(a: Array, full: bool) -> tuple[Array, Array, Array]:
    if a.shape[-2] >= a.shape[-1]:
        return _tall(a, full=full)
    u, s, vh = _tall(a.mT, full=full)
    return vh.mT, s, u.mT


@custom_vjp(name="svdvals")
def _values(a: Array) -> Array:
    return lax.linalg.svd(a, full_matrices=False, compute_uv=False)


# ṡₖ = Re uₖᴴ Ȧ vₖ. The vectors are computed only under differentiation.
@_values.defrule
def _values_rule(a: Array) -> tuple[Array, Pullback]:
    u, s, vh = _decompose(a, full=False)
    return s, lambda ds: (matmul(u * ds[..., None, :], vh).conj(),)


def _from_eigh(a: Array) -> tuple[Array, Array, Array]:
    w, v = decompose(a)
    order = jnp.argsort(abs(w), -1)[..., ::-1]
    w, u = jnp.take_along_axis(w, order, -1), jnp.take_along_axis(v, order[..., None, :], -1)
    return u, abs(w), adjoint(jnp.where(w[..., None, :] < 0, -u, u))


@op
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """`(U, S, Vh)` with descending `S`, as `jax.numpy.linalg.svd`; just `S` without `compute_uv`.

    Derivatives are right as long as ties and zeros lie only among the singular triples that the
    loss does not use. For `U @ Vh`, use `polar`.

    >>> print(jax.grad(lambda a: thunks.linalg.svd(a).S[0])(jnp.array([[2.0], [0.0]]))[0])
    [1.]
    """
    full, with_vectors = (
        boolean("svd", "full_matrices", full_matrices),
        boolean("svd", "compute_uv", compute_uv),
    )
    matrix = (
        square("svd", a)
        if boolean("svd", "hermitian", hermitian)
        else matrices("svd", a=(a, "mn"))[0]
    )
    part = slice(None) if subset_by_index is None else slice(*subset_by_index)
    if subset_by_index is not None and not 0 <= part.start < part.stop <= min(matrix.shape[-2:]):
        raise ValueError(
            f"svd: subset_by_index is {subset_by_index}, but a has shape {matrix.shape}. Pass "
            "(start, stop) within its singular values."
        )
    if not with_vectors and not hermitian:
        return _values(matrix)[..., part]
    u, s, vh = _from_eigh(matrix) if hermitian else _decompose(matrix, full)
    if s[..., part].shape == s.shape:
        part = slice(None)
    return SVDResult(u[..., part], s[..., part], vh[..., part, :]) if with_vectors else s[..., part]


@op
def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, in descending order.

    >>> print(thunks.linalg.svdvals(jnp.diag(jnp.array([1.0, -2.0]))))
    [2. 1.]
    """
    return _values(*matrices("svdvals", x=(x, "mn")))
