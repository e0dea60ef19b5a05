"""The principal square root and logarithm of a general matrix, as constants."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thunks._kernels.exponential import one_norm, power_of_two
from thunks._kernels.iterations import square_root
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import identity_like, largest
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul
from thunks._kernels.schur import Schur, eigenvalues, trsqrt, trsyl
from thunks._kernels.sylvester import Kronecker, SeriesOrSchur, Solver

LARGEST_DIRECT = 5  # up to here, the Kronecker form gives a root's derivatives fastest


def _with_diagonal(a: Array, d: Array) -> Array:
    """A real matrix takes the real parts."""
    return jnp.where(identity_like(a) != 0, (d if jnp.iscomplexobj(a) else d.real)[..., None], a)


def _root_by_schur(a: Array) -> tuple[Array, Schur]:
    t, v, w = Schur.of(a)
    if not jnp.iscomplexobj(a):  # rounding alone can make a zero eigenvalue negative
        values, noise = eigenvalues(t), 32 * jnp.finfo(t.dtype).eps * largest(t)[..., 0]
        drift = abs((w.mT * matmul(a, v)).sum(-2) - values.real)  # the Schur form's own error
        is_zero = (values.imag == 0) & (abs(values.real) <= noise + 2 * drift)
        t = _with_diagonal(t, jnp.where(is_zero, abs(values.real), values.real))
    form = Schur(trsqrt(t), v, w)
    return form.from_basis(form.t), form


def principal_root(a: Array) -> tuple[Array, Solver]:
    """The root X, by iteration if that proves accurate, and a solver for X Y + Y X = C."""
    if a.shape[-1] in (0, 1):
        x = jnp.where(jnp.isfinite(a), jnp.sqrt(a), jnp.nan)
        return x, Kronecker.of(x, x, discrete=False)
    guess, failed = square_root(a)
    x, form = lax.cond(failed, lambda: _root_by_schur(a), lambda: (guess, Schur.blank(a)))
    if a.shape[-1] in range(LARGEST_DIRECT + 1):
        return x, Kronecker.of(x, x, discrete=False)
    return x, SeriesOrSchur.of(x, x, discrete=False, twin="N", known=(failed, form))


# The logarithm follows Al-Mohy and Higham, "Improved inverse scaling and squaring algorithms for
# the matrix logarithm" (2012), and its derivative Al-Mohy, Higham and Relton (2013). With s roots,
#   log T = 2ˢ log(I + Z) = 2ˢ ∫₀¹ (I + x Z)⁻¹ Z dx,   where I + Z is the last root.
# For ‖Z‖ ≤ 1/4, each node of Gauss's rule gives more than seven bits of the integral.


def _logs(t: Array) -> Array:
    values = eigenvalues(t)
    return jnp.log(lax.complex(values.real, jnp.where(values.imag == 0, 0, values.imag)))


def _take_roots(t: Array, e: Array | None) -> tuple[Array, Array, Array | None]:
    """Z and s, and 2ˢ times the change in Z along E."""
    logs = _logs(t)

    def minus_identity(r: Array, count: Array) -> Array:
        """Subtracting from the diagonal would cancel."""
        return _with_diagonal(r, jnp.expm1(logs * power_of_two(-count)[..., 0].astype(logs.dtype)))

    def is_far(r: Array, count: Array) -> Array:
        return one_norm(minus_identity(r, count)) > 0.25

    def step(state: tuple[Array, Array, Array | None]) -> tuple[Array, Array, Array | None]:
        r, count, e = state
        root, goes_on = trsqrt(r), is_far(r, count)
        if e is not None:
            e = jnp.where(goes_on, trsyl(root, root, 2 * e, discrete=False), e)
        return jnp.where(goes_on, root, r), jnp.where(goes_on, count + 1, count), e

    t = jnp.where(jnp.isfinite(logs).all(-1)[..., None, None], t, jnp.nan)
    start = t, jnp.zeros_like(one_norm(t)), None if e is None else e + jnp.zeros_like(t)
    r, count, e = lax.while_loop(lambda state: is_far(*state[:2]).any(), step, start)
    return minus_identity(r, count), count, e


def _integrate(z: Array, f: Callable[[Array], Array], like: Array) -> Array:
    """∫₀¹ f((I + x Z)⁻¹) dx."""
    nodes, weights = np.polynomial.legendre.leggauss(math.ceil(jnp.finfo(z.dtype).nmant / 7))

    def add(total: Array, point: Array) -> tuple[Array, None]:
        return total + point[1] * f(LUFactors.of(identity_like(z) + point[0] * z).inverse()), None

    points = np.stack([nodes + 1, weights], 1).astype(z.dtype) / 2
    return lax.scan(add, jnp.zeros_like(like), points)[0]


@kernel("nn", like=lambda t: t)
def trlog(t: Array) -> Array:
    """The principal logarithm of a Schur form, or NaN if it has none in its own dtype."""
    z, count, _ = _take_roots(t, None)
    log = _integrate(z, lambda inverse: matmul(inverse, z), z) * power_of_two(count).astype(t.dtype)
    return jnp.where(jnp.isfinite(largest(log)), _with_diagonal(log, _logs(t)), jnp.nan)


@kernel("nn,nn", like=lambda t, e: e)
def trlog_derivative(t: Array, e: Array) -> Array:
    """The change in `trlog(t)` along any E."""
    z, _, change = _take_roots(t, e)
    assert change is not None
    return _integrate(z, lambda inverse: matmul(matmul(inverse, change), inverse), change)
