"""Level 1: vectors, along the last axis."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.norms import into_range, norm
from thunks._kernels.products import Precision
from thunks._ops.op import op, operands
from thunks._rules import custom_vjp
from thunks._thunk import Thunk
from thunks.blas._shared import Ruled, from_rule


# z = Σ x y, so dx = dz y and dy = dz x.
@from_rule
def _dot(x: Array, y: Array, *, precision: Precision) -> Ruled:
    def pullback(dz: Array) -> tuple[Thunk[Array], ...]:
        return Thunk(lambda: dz[..., None] * y), Thunk(lambda: dz[..., None] * x)

    return jnp.einsum("...i,...i->...", x, y, precision=precision), pullback


# y = α x, so dα = Σ dy x and dx = α dy.
def _scal_rule(alpha: Array, x: Array) -> Ruled:
    return alpha * x, lambda dy: (Thunk(lambda: dy * x), Thunk(lambda: alpha * dy))


_scal = from_rule(_scal_rule)


# z = α x + y adds dy = dz.
@from_rule
def _axpy(alpha: Array, x: Array, y: Array) -> Ruled:
    scaled, pullback = _scal_rule(alpha, x)
    return scaled + y, lambda dz: (*pullback(dz), Thunk(lambda: dz))


# The zero that a norm has for its gradient at x = 0 is right for the gradient of its square, but
# would make the Hessian of the square zero too. No rule for the norm can give the true one.
@custom_vjp
def _kink(x: Array, *, at: Array) -> Array:
    """Zeros. For the vectors `at` the mask, their derivative is NaN."""
    return jnp.zeros_like(x)


@_kink.defrule
def _kink_rule(x: Array, *, at: Array) -> Ruled:
    return _kink(x, at=at), lambda dy: (dy * jnp.where(at[..., None], jnp.nan, 0).astype(dy.dtype),)


@_kink.defjvp
def _kink_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, at: Array
) -> tuple[Array, Array]:
    """A vector that stays zero, such as the distance from a point to itself, spoils nothing."""
    (x,), (dx,) = primals, tangents
    return _kink(x, at=at), jnp.where(at[..., None] & (dx != 0), jnp.nan, jnp.zeros_like(dx))


@custom_vjp
def _nrm2(x: Array) -> Array:
    return norm(x)


# y² = Σ x̄ x, so y ẏ = Re Σ x̄ ẋ and dx = dy x̄ / y. At x = 0 the smallest subgradient is 0.
@_nrm2.defrule
def _nrm2_rule(x: Array) -> Ruled:
    y = _nrm2(x)

    def pullback(dy: Array) -> tuple[Array]:
        scale = into_range(length := jnp.where(y == 0, jnp.inf, y))
        dy, scale, length = (t[..., None].astype(x.dtype) for t in (dy, scale, length * scale))
        return (dy * (x.conj() * scale / length + _kink(x, at=y == 0)),)

    return y, pullback


@custom_vjp
def _asum(x: Array) -> Array:
    return (abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)).sum(-1)


# y = Σ |Re x| + |Im x|, so dx = dy (sign Re x - i sign Im x), with sign 0 = 0.
@_asum.defrule
def _asum_rule(x: Array) -> Ruled:
    y = _asum(x)

    def pullback(dy: Array) -> tuple[Array]:
        signs = jnp.sign(x.real)
        signs = lax.complex(signs, -jnp.sign(x.imag)) if jnp.iscomplexobj(x) else signs
        return (dy[..., None].astype(x.dtype) * (signs + _kink(x, at=y == 0)),)

    return y, pullback


@op
def dot(x: ArrayLike, y: ArrayLike, *, precision: Precision = None) -> Array:
    """The dot product of two vectors, `sum(x * y)`. Neither is conjugated.

    Args:
        x: A vector of shape (..., n).
        y: A vector of shape (..., n).
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.dot(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    11.0
    """
    u, v = operands("dot", x=(x, "n"), y=(y, "n"))
    return _dot(u, v, precision=precision)


@op
def dotc(x: ArrayLike, y: ArrayLike, *, precision: Precision = None) -> Array:
    """The dot product of two vectors with the first conjugated, `sum(conj(x) * y)`.

    Args:
        x: A vector of shape (..., n).
        y: A vector of shape (..., n).
        precision: As in `jax.numpy.matmul`.

    >>> print(thunks.blas.dotc(jnp.array([1j]), jnp.array([2j])))
    (2+0j)
    """
    u, v = operands("dotc", x=(x, "n"), y=(y, "n"))
    return _dot(u.conj(), v, precision=precision)


@op
def nrm2(x: ArrayLike) -> Array:
    """The Euclidean norm of a vector, computed without overflow or underflow.

    At the zero vector its gradient is zero, and its second derivatives are NaN. For a squared norm
    that is smooth there, use `dotc(x, x)`.

    Args:
        x: A vector of shape (..., n).

    >>> print(jax.grad(thunks.blas.nrm2)(jnp.zeros(2)))
    [0. 0.]
    """
    (u,) = operands("nrm2", inexact=True, x=(x, "n"))
    return _nrm2(u.astype(jnp.float32) if u.dtype.itemsize < 4 else u).astype(u.real.dtype)


@op
def asum(x: ArrayLike) -> Array:
    """The sum of a vector's absolute values. A complex entry counts as `|Re x| + |Im x|`.

    The gradient for an entry that is zero is zero. At the zero vector, second derivatives are NaN.

    Args:
        x: A vector of shape (..., n).

    >>> print(thunks.blas.asum(jnp.array([3 - 4j])))
    7.0
    """
    return _asum(*operands("asum", x=(x, "n")))


@op
def scal(alpha: ArrayLike, x: ArrayLike) -> Array:
    """Scales a vector: `alpha * x`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        x: A vector of shape (..., n).

    >>> print(thunks.blas.scal(2.0, jnp.array([1.0, 2.0])))
    [2. 4.]
    """
    return _scal(*operands("scal", alpha=(alpha, "1"), x=(x, "n")))


@op
def axpy(alpha: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """Adds a multiple of one vector to another: `alpha * x + y`.

    Args:
        alpha: A scalar, or one for each element of the batch.
        x: A vector of shape (..., n).
        y: A vector of shape (..., n).

    >>> print(thunks.blas.axpy(2.0, jnp.array([1.0, 2.0]), jnp.ones(2)))
    [3. 5.]
    """
    return _axpy(*operands("axpy", alpha=(alpha, "1"), x=(x, "n"), y=(y, "n")))
