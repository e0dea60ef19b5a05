"""The Hermitian eigendecomposition A V = B V diag(w) with Vᴴ B V = I, where B is I by default."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._base.flags import boolean, letter
from thunks._kernels import spectral
from thunks._kernels.matrices import adjoint, mirror
from thunks._kernels.products import matmul, symmetric_product
from thunks._kernels.substitution import solve_triangular
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp, implicit
from thunks._thunk import CachedThunk, Thunk
from thunks.linalg import _guard, _subset, _ties
from thunks.linalg._cholesky import cholesky
from thunks.linalg._common import add_to_diagonal, hermitian_part, matrices, unread
from thunks.linalg._decomposed import RULES, decomposed
from thunks.linalg._ties import weighted

Basis = tuple[Array, Array]  # eigenvalues and eigenvectors, held constant


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def _gap_equation(x: Array, k: Array, a: Array, w: Array, v: Array, *, has_tie: Array) -> Array:
    """Vᴴ A V stays diagonal except among the tied vectors. Elsewhere its derivative is rounding
    noise of size eps / gap, which would cost second derivatives another factor of 1 / gap."""
    mixed = add_to_diagonal(matmul(adjoint(v), matmul(hermitian_part(a), v)), -w.astype(v.dtype))
    mixed = jnp.where(_ties.among(has_tie), mixed, 0)
    return x * _ties.gaps(w).astype(x.dtype) - matmul(mixed, x) - k


_divide_by_gaps = implicit(
    lambda k, a, w, v, *, factors, has_tie: k * factors,
    _gap_equation,
    linear_solve=_ties.by_factors,
    name="eigh",
    check=False,
)


@custom_vjp(name="eigh")
def _eigh(a: Array, b: Array | None, *, value: Basis, basis: Basis, errors: Array) -> Basis:
    """The decomposition that is `value` when it is not differentiated, and `basis` when it is."""
    return value


# In the eigenbasis, with P = Vᴴ Ȧ V and Q = Vᴴ Ḃ V:  ẇₖ = Pₖₖ - wₖ Qₖₖ,  and  V̇ = V Ω  where
# column k of Ω solves (wₖ - Vᴴ A V) ωₖ = pₖ - wₖ qₖ, by dividing by the gaps. On the diagonal and
# within ties, Ω = -Q / 2 keeps the vectors orthonormal. The system is its own adjoint, so with X
# its solution for K = Vᴴ Gᵥ and Y = X + diag(G_w), the gradients are the Hermitian parts of
#   G_A = V Y Vᴴ  and  G_B = -V (Y diag(w) + K / 2 on the diagonal and within ties) Vᴴ.
# Column k involves no other vector than vₖ, so as an implicit solve it has the right derivative
# even when unused eigenvalues are tied.
@functools.partial(_eigh.defrule, symbolic_zeros=True)
def _eigh_rule(
    a: Array, b: Array | None, *, value: Basis, basis: Basis, errors: Array
) -> tuple[Basis, Pullback]:
    w, v = _eigh(a, b, value=basis, basis=basis, errors=errors)

    def from_diagonal(d: Array) -> Array:
        return symmetric_product(weighted(v.conj(), d), v.mT)

    def from_matrix(y: Array) -> Array:
        return symmetric_product(matmul(v, hermitian_part(y)), adjoint(v)).conj()

    def pullback(cotangents: tuple[Array, Array | None]) -> tuple[Thunk[Array] | None, ...]:
        dw, dv = cotangents
        if dv is None:
            return Thunk(lambda: from_diagonal(dw)), when_b(lambda: from_diagonal(-dw * w))
        k, tied = matmul(adjoint(v), dv.conj()), _ties.are_tied(basis[0], errors)

        @CachedThunk
        def y() -> Array:
            factors = _ties.reciprocal(_ties.gaps(basis[0]), tied).astype(k.dtype)
            x = _divide_by_gaps(
                k, a, w, v, factors=factors, has_tie=_ties.has_tie(basis[0], errors)
            )
            return x if dw is None else add_to_diagonal(x, dw.astype(x.dtype))

        db = when_b(lambda: -from_matrix(weighted(y(), w) + jnp.where(tied, k / 2, 0)))
        return Thunk(lambda: from_matrix(y())), db

    def when_b(db: Callable[[], Array]) -> Thunk[Array] | None:
        return None if b is None else Thunk(db)

    return (w, v), pullback


def eigenvalue_rounding(a: Array, b: Array | None, basis: Basis) -> _ties.Rounding:
    (w, v), (a, b) = basis, lax.stop_gradient((a, b))
    bound = _ties.error_bound(w)
    if b is not None:  # whose small eigenvalues make the vectors long
        size_a, size_b = (abs(x).sum(-1).max(-1, keepdims=True, initial=0) for x in (a, b))
        lengths = jnp.finfo(w.dtype).eps * (abs(v) ** 2).sum(-2)
        bound += lengths * size_a + lengths * size_b * abs(w)

    def own(is_needed: Array) -> Array:
        errors = spectral.value_errors(a, v, w, v, is_needed)
        if b is None:
            return errors
        return errors + abs(w) * spectral.value_errors(b, v, jnp.ones_like(w), v, is_needed)

    return _ties.Rounding(w, bound, own)


@jax.jit
def _restore(
    basis: Basis, errors: Array, b: Array | None, dw: Array, dvectors: list[Array]
) -> list[Array]:
    (w, v), (dv,) = basis, dvectors
    k = matmul(adjoint(v), dv.conj())
    noise = _guard.noise(abs(k), _guard.blur(w, errors))
    between, y, doubts = _guard.within_ties(
        k, abs(k) <= noise + noise.mT, _guard.peaks(k), dw, w, errors
    )
    y = _guard.unless_doubtful(y, [doubts], [between, dw])
    cores = [y] if b is None else [y, -y * (_ties.sums(w) / 2).astype(y.dtype)]
    return [matmul(matmul(v, core), adjoint(v)).conj() for core in cores]


@jax.jit
def _opened(basis: Basis, errors: Array, da: Array, db: Array | None = None) -> list[Array]:
    w, v = basis
    image, size = matmul(hermitian_part(da), v), matmul(abs(da), abs(v))
    if db is not None:
        image -= weighted(matmul(hermitian_part(db), v), w)
        size += weighted(matmul(abs(db), abs(v)), abs(w))
    floor = matmul(abs(v).mT, _ties.TIE * jnp.finfo(w.dtype).eps * size)
    p, tied = matmul(adjoint(v), image), _ties.are_tied(w, errors)
    return [_guard.opens(p, floor, _guard.blur(w, errors), tied)[0]]


def dropping(a: Array, b: Array | None, basis: Basis, errors: Array) -> Basis:
    """`basis` as a function of the matrices, without the terms of the pairs that `errors` tie."""
    return _eigh(a, b, value=basis, basis=basis, errors=errors)  # type: ignore[no-any-return]


def guarded(
    matrices: Sequence[Array], factors: Sequence[Array], amend: _guard.Amend = _guard.unamended
) -> Basis:
    (a, b, *_), (w, v) = [*matrices, None], factors
    assert a is not None
    rounding = eigenvalue_rounding(a, b, (w, v))
    suspected, errors, v = _guard.examine(rounding, v, lambda errors: _ties.has_tie(w, errors))
    basis, tied = (w, v), _ties.has_tie(w, errors)
    restore = Partial(_restore, basis, errors, lax.stop_gradient(b))
    known = _guard.Ties(suspected, tied, [tied], restore, Partial(_opened, basis, errors))
    w, v = dropping(a, b, basis, errors)
    w, (v,) = _guard.guard((w, [v]), [*matrices], ties=amend(known, basis, errors))
    return w, v


RULES["eigh", "nan"] = guarded


def eigenpairs(
    a: Array, b: Array | None, basis: Basis, ties: str, *, value: Basis | None = None
) -> tuple[Array, Array]:
    """`basis`, or a cheaper `value`, as a differentiable function of the matrices."""
    (w, v), value = basis, value or basis
    if ties == "nan":
        w, v = decomposed("eigh", [a] if b is None else [a, b], basis, value)
        return w, v
    rounding = eigenvalue_rounding(a, b, basis)
    if ties == "drop":
        return _eigh(a, b, value=value, basis=basis, errors=rounding.errors())
    shift = _ties.spread(w, rounding.errors(always_own=True))
    bv = v if b is None else matmul(hermitian_part(lax.stop_gradient(b)), v)
    a += symmetric_product(weighted(bv, shift), adjoint(bv))
    return _eigh(a, b, value=value, basis=(w + shift, v), errors=jnp.zeros_like(w))


def decompose(a: Array, b: Array | None, ties: str, *, vectors: bool) -> Basis:
    """Without `vectors`, they are computed only if the result is differentiated."""
    reduced, l = lax.stop_gradient(a), None
    if b is not None:  # with B = L Lᴴ, the matrix L⁻¹ A L⁻ᴴ has the eigenvectors Lᴴ V
        l = cholesky(lax.stop_gradient(b))
        reduced = solve_triangular(l, adjoint(solve_triangular(l, reduced, True)), True)
    w, v = spectral.eigh(reduced)
    if l is not None:
        v = solve_triangular(l.conj(), v, True, transpose=True)
    value = (w, v) if vectors else (spectral.eigvalsh(reduced), unread(v, reduced))
    return eigenpairs(a, b, (w, v), ties, value=value)


def _chosen(
    name: str, a: Array, b: Array | None, ties: str, subset: Sequence[int] | None, *, vectors: bool
) -> Basis:
    ties = _ties.policy(name, ties)
    every_pair = functools.partial(decompose, b=b, ties=ties, vectors=vectors)
    if subset is None:
        return every_pair(a)
    chosen = _subset.indices(name, subset, n := a.shape[-1])
    if b is None and a.size and _subset.are_few(chosen.stop - chosen.start, n):
        return _subset.few_pairs(a, chosen, every_pair, lambda a, x: eigenpairs(a, None, x, ties))
    w, v = every_pair(a)
    return w[..., chosen], v[..., chosen]


def _read(
    name: str, a: ArrayLike, b: ArrayLike | None, uplo: str | None, symmetrize_input: bool
) -> tuple[Array, Array | None]:
    lower = uplo is None or letter(name, "UPLO", uplo, "LU") == "L"
    given = [x for x in matrices(name, a=(a, "nn"), b=(b, "nn")) if x is not None]
    if not boolean(name, "symmetrize_input", symmetrize_input):
        given = [mirror(x, lower) for x in given]
    first, *second = jnp.broadcast_arrays(*given)
    return first, second[0] if second else None


@op
def eigh(
    a: ArrayLike,
    UPLO: str | None = None,
    symmetrize_input: bool = True,
    *,
    b: ArrayLike | None = None,
    ties: str = "nan",
    subset_by_index: Sequence[int] | None = None,
) -> EighResult:
    """The ascending eigenvalues and the eigenvectors of a Hermitian matrix.

    Equal eigenvalues do no harm to the derivative of a loss that does not use their vectors. If it
    does use them, differentiate it with `thunks.grad`, which is exact for every smooth loss. Under
    plain `jax.grad`, such a derivative is NaN.

    Args:
        a: Hermitian matrices.
        UPLO: "L" or "U", the triangle that is read if `symmetrize_input` is off.
        symmetrize_input: Whether the matrices are read as `(a + a^H) / 2`.
        b: Positive definite matrices, for the problem `a v = w b v` with `v^H b v = 1`.
        ties: What a derivative does at equal eigenvalues. With "nan", it is right or NaN. "drop"
            ignores how their vectors mix, which is right only if a symmetry keeps the values
            equal. "split" differentiates at a nearby matrix without ties, which is right for every
            smooth loss to about a third of the digits.
        subset_by_index: `(first, last)`, as in SciPy, for just the pairs from index `first` up to
            and including `last`. A few pairs of a large matrix take far less time than all.

    >>> top = lambda a: thunks.linalg.eigh(a).eigenvectors[:, -1]
    >>> print(jax.grad(lambda a: top(a)[0] * top(a)[2])(jnp.diag(jnp.array([3.0, 3.0, 5.0])))[0, 2])
    0.25
    """
    pencil = _read("eigh", a, b, UPLO, symmetrize_input)
    return EighResult(*_chosen("eigh", *pencil, ties, subset_by_index, vectors=True))


@op
def eigvalsh(
    a: ArrayLike,
    UPLO: str | None = "L",
    *,
    symmetrize_input: bool = True,
    b: ArrayLike | None = None,
    ties: str = "nan",
    subset_by_index: Sequence[int] | None = None,
) -> Array:
    """The ascending eigenvalues of a Hermitian matrix.

    The gradient is right at equal eigenvalues if the loss treats them alike, as a sum does. Wrap
    the loss in `with_rules` for its second derivatives there, which are otherwise NaN. That also
    gives NaN for a loss that has no derivative there, such as the largest of the equal values.

    Args:
        a: Hermitian matrices.
        UPLO: "L" or "U", the triangle that is read if `symmetrize_input` is off.
        symmetrize_input: Whether the matrices are read as `(a + a^H) / 2`.
        b: Positive definite matrices, for the problem `a v = w b v`.
        ties: "nan", "drop" or "split", as in `eigh`.
        subset_by_index: `(first, last)`, as in `eigh`.

    >>> print(thunks.linalg.eigvalsh(jnp.diag(jnp.array([2.0, 1.0])), b=4 * jnp.eye(2)))
    [0.25 0.5 ]
    """
    pencil = _read("eigvalsh", a, b, UPLO, symmetrize_input)
    return _chosen("eigvalsh", *pencil, ties, subset_by_index, vectors=False)[0]
