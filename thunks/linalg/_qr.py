"""The QR factors, in each of the forms that `jax.numpy.linalg.qr` returns.

Only the reduced factors have a rule of their own, which `_kernels/portable/qr_pullback.py` derives.
The rest of a square Q and LAPACK's reflectors Y are functions of the reduced Q₁, because
Q = I - Y T Yᴴ. Below, Y₁ and Q₁₁ are the top squares of Y and Q₁, and Y₂ and Q₂₁ are the rest.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.matrices import identity_like
from thunks._kernels.products import matmul
from thunks._kernels.qr import QRFactors, orgqr, ormqr, qr_with_rank
from thunks._kernels.qr_pullback import factors_pullback
from thunks._kernels.substitution import solve_triangular
from thunks._ops.computed import computed
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import add_to_diagonal, diagonal, matrices
from thunks.linalg._solve import factorize, solution

MODES = "reduced", "r", "complete", "raw"

Pair = tuple[Array, Array]


class QRResult(NamedTuple):
    Q: Array
    R: Array


@custom_vjp(name="qr")
def _reduced(a: Array) -> Pair:
    """With no derivative, Q is a call of its own, which XLA drops if only R is used."""
    factors = QRFactors.of(a)
    return orgqr(*factors), factors.r


@_reduced.defrule(symbolic_zeros=True)
def _reduced_rule(a: Array) -> tuple[Pair, Pullback]:
    return _known_rule(a, known=qr_with_rank(lax.stop_gradient(a)))


@custom_vjp(name="qr")
def _known(a: Array, *, known: tuple[Array, Array, Array]) -> Pair:
    return known[:2]


def _known_rule(a: Array, *, known: tuple[Array, Array, Array]) -> tuple[Pair, Pullback]:
    q, r = _known(a, known=known)
    return (q, r), lambda dy: (factors_pullback(q, r, known[2], *dy),)


_known.defrule(_known_rule, symbolic_zeros=True)


# Z = Y₂ Y₁⁻¹ solves Z (Q₁₁ - I) = Q₂₁. Only second derivatives need this rule.
@computed
def _slope(z: Array, q1: Array) -> Pullback:
    def pullback(dz: Array) -> tuple[Array]:
        shifted = q1[..., : z.shape[-1], :] - identity_like(q1)
        below = solution(shifted, dz.mT, factors=factorize(shifted)).mT
        return (jnp.concatenate([-matmul(z.mT, below), below], -2),)

    return pullback


# Q̇₂ = Q̇₁ Zᴴ - (Q₁ + Q₂ Z) (Q̇₂₁ - Z Q̇₁₁)ᴴ, which is equation 32 of arXiv:2409.13374.
@computed
def _complement(q2: Array, q1: Array, *, slope: Array) -> Pullback:
    def pullback(dq2: Array) -> tuple[Array]:
        z = _slope(slope, q1)
        b = matmul(dq2.mT, q1 + matmul(q2, z)).conj()
        return (matmul(dq2, z.conj()) + jnp.concatenate([matmul(z.mT, b), -b], -2),)

    return pullback


def _upper_factor(y: Array, q1: Array) -> Array:
    """U = T Y₁ᴴ. Its diagonal is τ, and Y U are the LU factors of I - Q₁."""
    k = q1.shape[-1]
    top = identity_like(q1) - q1[..., :k, :]
    return solve_triangular(y[..., :k, :], top, lower=True, unit_diagonal=True)


# With F = -Q̇₁ U⁻¹ and F₁ its top square, Ẏ = F - Y upper(Y₁⁻¹ F₁).
@computed
def _reflectors(y: Array, q1: Array) -> Pullback:
    def pullback(dy: Array) -> tuple[Array]:
        (m, k), u = y.shape[-2:], _upper_factor(y, q1)
        if m == k:  # the last reflector has no entries, and its τ may be 0
            u = add_to_diagonal(u, jnp.zeros_like(u[..., 0]).at[..., -1].set(4))
        top = jnp.triu(matmul(y.mT, dy))
        top = solve_triangular(y[..., :k, :], top, True, transpose=True, unit_diagonal=True)
        return (solve_triangular(u, (_pad_rows(top, m) - dy).mT, lower=False).mT,)

    return pullback


def _pad_rows(x: Array, m: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, m - x.shape[-2]), (0, 0)])


def _unit_lower(factors: QRFactors) -> Array:
    """Y."""
    y = factors.columns[..., : factors.tau.shape[-1], :].mT
    return jnp.tril(y, -1) + _pad_rows(identity_like(y), y.shape[-2])


def _complete(factors: QRFactors, q1: Array, r: Array) -> QRResult:
    (m, n), y = q1.shape[-2:], _unit_lower(factors).mT
    slope = solve_triangular(y[..., :n], y[..., n:], lower=False, unit_diagonal=True).mT
    q2 = ormqr(*factors, jnp.eye(m, m - n, -n, r.dtype), adjoint=False)
    return QRResult(jnp.concatenate([q1, _complement(q2, q1, slope=slope)], -1), _pad_rows(r, m))


def _raw(factors: QRFactors, q1: Array, r: Array) -> QRResult:
    m, n = q1.shape[-2], r.shape[-1]
    y = _reflectors(_unit_lower(factors), q1)
    tau = diagonal(_upper_factor(y, q1))
    packed = jnp.triu(_pad_rows(r, m)) + _pad_rows(jnp.tril(y, -1).mT, n).mT
    return QRResult(packed.mT, _moving_as(factors.tau, tau))


@computed
def _moving_as(value: Array, formula: Array) -> Pullback:
    """`value`, with the derivative of a formula that gives it to rounding."""
    return lambda dy: (dy,)


@op
def qr(a: ArrayLike, mode: str = "reduced") -> QRResult | Array:
    """The QR decomposition `a = q @ r`, where `q` is orthonormal and `r` is upper triangular.

    If the columns of `a` are dependent, the factors are not unique from the first dependent column
    on. The derivative is still right for a loss that reads only `r^H @ r`. The loss may also read
    the earlier columns of `q` and rows of `r`, if it reads the last block of `r` only through such
    a product. The gradient of any other loss is NaN there, and so are second derivatives.

    Args:
        a: Matrices of shape (..., m, n).
        mode: With k = min(m, n), "reduced" returns the named pair `(Q, R)` with the shapes
            (..., m, k) and (..., k, n), and "r" returns only `R`. "complete" makes `Q` square.
            "raw" returns LAPACK's packed reflectors, of shape (..., n, m), and their scales.

    >>> a = jnp.array([[0.0, 1.0], [0.0, 1.0], [0.0, 1.0]])
    >>> gram = lambda r: (r.T @ r).sum()
    >>> print(f"{jax.grad(lambda t: gram(thunks.linalg.qr(t * a, mode='r')))(1.0):.3f}")
    6.000
    """
    chosen = str(mode).lower()
    if chosen not in (*MODES, "full"):  # which JAX still takes for "reduced"
        raise ValueError(f"qr: mode is {mode!r}. Choose from {', '.join(map(repr, MODES))}.")
    (matrix,) = matrices("qr", a=(a, "mn"))
    *batch, m, n = matrix.shape
    if not matrix.size:
        k = m if chosen == "complete" else min(m, n)
        q = jnp.broadcast_to(jnp.eye(m, k, dtype=matrix.dtype), (*batch, m, k))
        pair = QRResult(q, matrix[..., :k, :])
        if chosen == "raw":
            return QRResult(matrix.mT, diagonal(matrix))
    elif chosen == "raw" or (chosen == "complete" and m > n):
        finish = _raw if chosen == "raw" else _complete
        pair = finish(QRFactors.of(lax.stop_gradient(matrix)), *_reduced(matrix))
    else:
        pair = QRResult(*_reduced(matrix))
    return pair.R if chosen == "r" else pair
