"""The principal logarithm of a general matrix."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.lu import LUFactors
from thunks._kernels.roots import trlog, trlog_derivative
from thunks._kernels.schur import Schur
from thunks._ops.op import op
from thunks._rules import implicit
from thunks.linalg._common import matrices
from thunks.linalg._expm import expm


# exp X = A, and the inverse of exp's derivative is log's, L(A, .). Its transpose is G ↦ L(A, Gᵀ)ᵀ.
def _derivative(_: object, e: Array, *, form: Schur, transpose: bool) -> Array:
    change = form.from_basis(trlog_derivative(form.t, form.to_basis(e.mT if transpose else e)))
    return change.mT if transpose else change


_logm = implicit(
    lambda A, *, form: form.from_basis(trlog(form.t)),
    lambda x, a: expm(x) - a,
    linear_solve=_derivative,
    check=False,
    name="logm",
)


def _unless_singular(a: Array) -> Array:
    """NaN if rounding one row could make A singular. The logarithm would be that of the noise.

    det A changes by the fraction Σ (A⁻ᵀ)ᵢⱼ Ȧᵢⱼ, which no scaling of rows or columns alters.
    """
    change = jnp.finfo(a.dtype).eps * abs(LUFactors.of(a).inverse(transpose=True) * a).sum(-1)
    return jnp.where((change < 1 / 8).all(-1)[..., None, None], a, jnp.nan)


@op
def logm(A: ArrayLike) -> Array:
    """The principal logarithm of a square matrix, in the matrix's own dtype.

    For a positive definite matrix, `logmh` is faster.

    Args:
        A: Shape (..., n, n). A matrix that is singular to within rounding gives NaN. So does a real
            one with a negative eigenvalue, whose logarithm is not real: pass it as complex.

    >>> print(thunks.linalg.logm(jnp.array([[1.0, 3.0], [0.0, 1.0]])).round(3)[0])
    [0. 3.]
    """
    (a,) = matrices("logm", A=(A, "nn"))
    return _logm(a, form=Schur.of(_unless_singular(lax.stop_gradient(a)))) if a.size else a
