"""The principal logarithm of a general matrix."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels import native
from thunks._kernels.branches import repair
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import identity_like, largest, one_norm, power_of_two, with_diagonal
from thunks._kernels.native.dense import suits_dense
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul
from thunks._kernels.schur import Schur, eigenvalues, trsqrt, trsyl
from thunks._ops.computed import computed_root
from thunks._ops.op import op
from thunks.linalg._common import matrices
from thunks.linalg._expm import expm

State = tuple[Array, Array, Array | None, Array]

# The logarithm follows Al-Mohy and Higham, "Improved inverse scaling and squaring algorithms for
# the matrix logarithm" (2012), and its derivative Al-Mohy, Higham and Relton (2013). With s roots,
#   log T = 2ˢ log(I + Z) = 2ˢ⁺¹ (Y + Y³ / 3 + Y⁵ / 5 + ...),   where Y = (2 I + Z)⁻¹ Z
# and I + Z is the last root. That is Gregory's series (Higham, "Functions of matrices", 11.3). With
# ‖Z‖ ≤ 1 and ‖Z⁴‖ ≤ 1 / 4⁴, the powers of Y fall as those of 1/7: each term gives over five bits.


def _logs(t: Array) -> Array:
    values = eigenvalues(t)
    return jnp.log(lax.complex(values.real, jnp.where(values.imag == 0, 0, values.imag)))


def _take_roots(t: Array, e: Array | None) -> tuple[Array, Array, Array | None]:
    """Z and s, and 2ˢ times the change in Z along E."""
    logs = _logs(t)

    def minus_identity(r: Array, count: Array) -> Array:
        """Subtracting from the diagonal would cancel."""
        return with_diagonal(r, jnp.expm1(logs * power_of_two(-count)[..., 0].astype(logs.dtype)))

    def is_far(r: Array, count: Array) -> Array:
        z = minus_identity(r, count)
        is_large = one_norm(z) > 1
        return repair(is_large, ~is_large, lambda: one_norm(matmul(z2 := matmul(z, z), z2)) > 4**-4)

    def step(state: State) -> State:
        r, count, e, goes_on = state
        root = trsqrt(r)
        if e is not None:
            e = jnp.where(goes_on, trsyl(root, root, 2 * e, discrete=False), e)
        r, count = jnp.where(goes_on, root, r), jnp.where(goes_on, count + 1, count)
        return r, count, e, is_far(r, count)

    t = jnp.where(jnp.isfinite(logs).all(-1)[..., None, None], t, jnp.nan)
    count = jnp.zeros_like(one_norm(t))
    start = t, count, None if e is None else e + jnp.zeros_like(t), is_far(t, count)
    r, count, e, _ = lax.while_loop(lambda state: state[3].any(), step, start)
    return minus_identity(r, count), count, e


def _series(y: Array) -> Array:
    """2 (Y + Y³ / 3 + ...), three terms at a time."""
    y2 = matmul(y, y)
    y4 = matmul(y2, y2)
    y6, count = matmul(y4, y2), 4 if jnp.finfo(y.dtype).bits == 64 else 2
    total = y6 / (6 * count + 1)
    for k in range(6 * count - 5, 0, -6):
        total += identity_like(y) / k + y2 / (k + 2) + y4 / (k + 4)
        total = matmul(y6 if k > 1 else 2 * y, total)
    return total


def _cayley(z: Array) -> tuple[Array, Array]:
    """Y, and (2 I + Z)⁻¹."""
    inverse = LUFactors.of(2 * identity_like(z) + z).inverse()
    return matmul(inverse, z), inverse


@kernel("nn", like=lambda t: t, tiny=0)
def trlog(t: Array) -> Array:
    """The principal logarithm of a Schur form, or NaN if it has none in its own dtype."""
    z, count, _ = _take_roots(t, None)
    log = _series(_cayley(z)[0]) * power_of_two(count).astype(t.dtype)
    return jnp.where(jnp.isfinite(largest(log)), with_diagonal(log, _logs(t)), jnp.nan)


@trlog.defnative
def _(t: Array) -> native.Result:
    return (
        native.call("trlog", [t], [(t.shape[-2:], t.dtype)]) if suits_dense(t) else NotImplemented
    )


@kernel("nn,nn", like=lambda t, e: e, tiny=0)
def trlog_derivative(t: Array, e: Array) -> Array:
    """The change in `trlog(t)` along any E."""
    z, _, change = _take_roots(t, e)
    assert change is not None
    y, inverse = _cayley(z)
    dy = 2 * matmul(matmul(inverse, change), inverse)
    return jax.jvp(_series, (jnp.broadcast_to(y, dy.shape),), (dy,))[1]  # type: ignore[no-any-return]


@trlog_derivative.defnative
def _(t: Array, e: Array) -> native.Result:
    if not suits_dense(t, e):
        return NotImplemented
    return native.call("trlog_derivative", [t, e], [(e.shape[-2:], e.dtype)])


# exp X = A, and the inverse of exp's derivative is log's, L(A, .). Its transpose is G ↦ L(A, Gᵀ)ᵀ.
def _derivative(_: object, e: Array, *, form: Schur, transpose: bool) -> Array:
    change = form.from_basis(trlog_derivative(form.t, form.to_basis(e.mT if transpose else e)))
    return change.mT if transpose else change


@computed_root(_derivative)
def _logm(x: Array, A: Array) -> Array:
    return expm(x) - A


def _unless_singular(a: Array) -> Array:
    """NaN if rounding one row could make A singular. The logarithm would be that of the noise.

    det A changes by the fraction Σ (A⁻ᵀ)ᵢⱼ Ȧᵢⱼ, which no scaling of rows or columns alters.
    """
    change = jnp.finfo(a.dtype).eps * abs(LUFactors.of(a).inverse(transpose=True) * a).sum(-1)
    return jnp.where((change < 1 / 8).all(-1)[..., None, None], a, jnp.nan)


@op
def logm(A: ArrayLike) -> Array:
    """The principal logarithm of a square matrix. That of a real matrix is real.

    The result is NaN if `A` is singular to within rounding. It is also NaN if `A` is real and has a
    negative eigenvalue: pass such a matrix as complex.

    Args:
        A: Matrices of shape (..., n, n). For a positive definite matrix, `logmh` is faster.

    >>> print(thunks.linalg.logm(jnp.array([[1.0, 3.0], [0.0, 1.0]])).round(3)[0])
    [0. 3.]
    """
    (a,) = matrices("logm", A=(A, "nn"))
    if a.size == 0:
        return a
    form = Schur.of(_unless_singular(lax.stop_gradient(a)))
    return _logm(form.from_basis(trlog(form.t)), a, form=form)
