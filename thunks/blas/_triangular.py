"""Products and solves with a triangular matrix. T is the triangle of A that is read."""

from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from thunks._base.flags import boolean, letter
from thunks._kernels.matrices import triangular
from thunks._kernels.products import HIGHEST, Precision, triangle_of_product, triangular_product
from thunks._kernels.substitution import solve_triangular
from thunks._ops.op import op, operands
from thunks._thunk import CachedThunk, Thunk
from thunks.blas._general import gemv_rule
from thunks.blas._shared import Ruled, from_rule


class _Case(NamedTuple):
    """Reduces the flags to T B, by B T = (Tᵀ Bᵀ)ᵀ. A transpose costs nothing beside a kernel."""

    left: bool
    transpose: bool  # whether T is a triangle of Aᵀ
    lower: bool  # of T
    unit: bool

    def t(self, a: Array) -> Array:
        return a.mT if self.transpose else a

    def turn(self, b: Array) -> Array:
        return b if self.left else b.mT

    def cotangent(self, x: Array, y: Array, a: Array, precision: Precision) -> Array:
        """dA, given that dT is the triangle of X Yᵀ."""
        x, y = (y, x) if self.transpose else (x, y)
        lower = self.lower != self.transpose
        return triangle_of_product(x, y.mT, lower, self.unit, precision, like=a)


# Y = α T B is gemm, where only a triangle of dT exists and half of T is zero:
#   dα = Σ dY ∘ TB    dT = triangle of (α dY) Bᵀ    dB = Tᵀ (α dY).
@from_rule
def _trmm(alpha: Array, a: Array, b: Array, *, case: _Case, precision: Precision) -> Ruled:
    _, _, lower, unit = case
    tb = case.turn(triangular_product(case.t(a), case.turn(b), lower, unit, precision))

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        scaled = CachedThunk(lambda: case.turn(alpha * dy))

        @Thunk
        def db() -> Array:
            t = case.t(a).mT
            return case.turn(triangular_product(t, scaled(), not lower, unit, precision, like=b))

        da = Thunk(lambda: case.cotangent(scaled(), case.turn(b), a, precision))
        return Thunk(lambda: dy * tb), da, db

    return alpha * tb, pullback


# Y = α X with T X = B, so T Ẋ = Ḃ - Ṫ X. One adjoint solve, G = T⁻ᵀ (α dY), serves T and B:
#   dα = Σ dY ∘ X    dT = -triangle of G Xᵀ    dB = G.
def _trsm_rule(alpha: Array | int, a: Array, b: Array, *, case: _Case) -> Ruled:
    def solve(b: Array, transpose: bool) -> Array:
        flags = {"transpose": transpose, "unit_diagonal": case.unit}
        return case.turn(solve_triangular(case.t(a), case.turn(b), case.lower, **flags))

    x = solve(b, False)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        g = CachedThunk(lambda: solve(alpha * dy, True))
        da = Thunk(lambda: -case.cotangent(case.turn(g()), case.turn(x), a, HIGHEST))
        return Thunk(lambda: dy * x), da, g

    return alpha * x, pullback


_trsm = from_rule(_trsm_rule)


# The vector ops are those with α = 1 and one column.
@from_rule
def _trmv(a: Array, x: Array, *, transpose: bool, precision: Precision) -> Ruled:
    y, pullback = gemv_rule(1, a, x, None, None, transpose=transpose, precision=precision)
    return y, lambda dy: pullback(dy)[1:3]


@from_rule
def _trsv(a: Array, x: Array, *, case: _Case) -> Ruled:
    y, pullback = _trsm_rule(1, a, x, case=case)
    return y, lambda dy: pullback(dy)[1:]


def _read(
    name: str,
    side: str,
    lower: bool,
    trans: str,
    unit_diagonal: bool,
    **given: tuple[ArrayLike, str],
) -> tuple[_Case, list[Array]]:
    left, trans = letter(name, "side", side, "LR") == "L", letter(name, "trans", trans)
    transpose, unit = (trans == "N") != left, boolean(name, "unit_diagonal", unit_diagonal)
    given["a"] = given["a"][0], "mm" if left else "nn"
    checked = operands(name, inexact=name.startswith("trs"), **given)
    arrays = [x.conj() if (key, trans) == ("a", "C") else x for key, x in zip(given, checked)]
    return _Case(left, transpose, boolean(name, "lower", lower) != transpose, unit), arrays


@op
def trmm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    side: str = "L",
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
    precision: Precision = None,
) -> Array:
    """Multiplies a triangular matrix by another matrix: `alpha * op(a) @ b`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: The triangular matrix, of shape (..., m, m), or (..., n, n) if `side` is "R".
        b: A matrix of shape (..., m, n).
        side: "L" for the product `op(a) @ b`, or "R" for `b @ op(a)`.
        lower: Whether the lower triangle of `a` is read, or the upper.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
        unit_diagonal: Whether to use ones in place of the diagonal of `a`.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.trmm(2.0, jnp.ones((2, 2)), jnp.ones((1, 2)), side="R"))
    [[4. 2.]]
    """
    given = {"alpha": (alpha, "11"), "a": (a, ""), "b": (b, "mn")}
    case, arrays = _read("trmm", side, lower, trans, unit_diagonal, **given)
    return _trmm(*arrays, case=case, precision=precision)


@op
def trsm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    side: str = "L",
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
) -> Array:
    """Solves the triangular system `op(a) @ x = alpha * b` for the matrix `x`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        a: The triangular matrix, of shape (..., m, m), or (..., n, n) if `side` is "R".
        b: The right-hand side, of shape (..., m, n).
        side: "L" for the system above, or "R" for `x @ op(a) = alpha * b`.
        lower: Whether the lower triangle of `a` is read, or the upper.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
        unit_diagonal: Whether to use ones in place of the diagonal of `a`.

    >>> print(thunks.blas.trsm(1.0, jnp.ones((2, 2)), jnp.array([[4.0, 1.0]]), side="R"))
    [[3. 1.]]
    """
    given = {"alpha": (alpha, "11"), "a": (a, ""), "b": (b, "mn")}
    case, arrays = _read("trsm", side, lower, trans, unit_diagonal, **given)
    return _trsm(*arrays, case=case)


@op
def trmv(
    a: ArrayLike,
    x: ArrayLike,
    *,
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
    precision: Precision = None,
) -> Array:
    """Multiplies a triangular matrix by a vector: `op(a) @ x`.

    Args:
        a: The triangular matrix, of shape (..., n, n).
        x: A vector of shape (..., n).
        lower: Whether the lower triangle of `a` is read, or the upper.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
        unit_diagonal: Whether to use ones in place of the diagonal of `a`.
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.trmv(jnp.ones((2, 2)), jnp.array([1.0, 2.0])))
    [1. 3.]
    """
    case, (t, vector) = _read("trmv", "L", lower, trans, unit_diagonal, a=(a, ""), x=(x, "m"))
    full = triangular(t, case.lower != case.transpose, case.unit)
    return _trmv(full, vector[..., None], transpose=case.transpose, precision=precision)[..., 0]


@op
def trsv(
    a: ArrayLike, x: ArrayLike, *, lower: bool = True, trans: str = "N", unit_diagonal: bool = False
) -> Array:
    """Solves the triangular system `op(a) @ y = x` for the vector `y`.

    Args:
        a: The triangular matrix, of shape (..., n, n).
        x: The right-hand side, of shape (..., n).
        lower: Whether the lower triangle of `a` is read, or the upper.
        trans: op(a) is `a` for "N", its transpose for "T", and its conjugate transpose for "C".
        unit_diagonal: Whether to use ones in place of the diagonal of `a`.

    >>> print(thunks.blas.trsv(jnp.ones((2, 2)), jnp.array([1.0, 3.0])))
    [1. 2.]
    """
    case, (t, vector) = _read("trsv", "L", lower, trans, unit_diagonal, a=(a, ""), x=(x, "m"))
    return _trsv(t, vector[..., None], case=case)[..., 0]
