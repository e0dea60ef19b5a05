"""Level 1: vectors, along the last axis."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.branches import any_in_batch
from thunks._kernels.products import Precision
from thunks._op import Pullback, op, operands
from thunks._rules import custom_vjp
from thunks._thunk import Thunk


@custom_vjp(name="dot")
def _dot(x: Array, y: Array, *, precision: Precision) -> Array:
    return jnp.einsum("...i,...i->...", x, y, precision=precision)


# z = Σ x y, so dx = dz y and dy = dz x.
@_dot.defrule
def _dot_rule(x: Array, y: Array, *, precision: Precision) -> tuple[Array, Pullback]:
    def pullback(dz: Array) -> tuple[Thunk[Array], ...]:
        return Thunk(lambda: dz[..., None] * y), Thunk(lambda: dz[..., None] * x)

    return _dot(x, y, precision=precision), pullback


@custom_vjp(name="scal")
def _scal(alpha: Array, x: Array) -> Array:
    return alpha * x


# y = α x, so dα = Σ dy x and dx = α dy.
@_scal.defrule
def _scal_rule(alpha: Array, x: Array) -> tuple[Array, Pullback]:
    return _scal(alpha, x), lambda dy: (Thunk(lambda: dy * x), Thunk(lambda: alpha * dy))


def _into_range(length: Array) -> Array:
    """A power of two that makes a vector of about this length safe to square. Usually it is 1."""
    k = 2.0 ** (jnp.finfo(length.dtype).maxexp * 3 // 10)
    return jnp.where(length > k, k**-2, jnp.where(length < 1 / k, k**2, jnp.ones_like(length)))


def _length(x: Array) -> Array:
    return jnp.sqrt((x * x.conj()).real.sum(-1))


@custom_vjp(name="nrm2")
def _nrm2(x: Array) -> Array:
    """Sums again at another scale if the squares were out of range (after Blue, 1978)."""
    y = _length(x)

    def rescaled() -> Array:
        scale = _into_range(y)  # passed in, it would cost the usual path a kernel
        return _length(x * scale[..., None]) / scale

    return lax.cond(any_in_batch(_into_range(y) != 1), rescaled, lambda: y)


# y² = Σ x̄ x, so y ẏ = Re Σ x̄ ẋ and dx = dy x̄ / y. At x = 0 the smallest subgradient is 0.
@_nrm2.defrule
def _nrm2_rule(x: Array) -> tuple[Array, Pullback]:
    y = _nrm2(x)

    def pullback(dy: Array) -> tuple[Array]:
        scale = _into_range(length := jnp.where(y == 0, jnp.inf, y)[..., None])
        return (dy[..., None] * (x.conj() * scale / (length * scale)),)

    return y, pullback


@custom_vjp(name="asum")
def _asum(x: Array) -> Array:
    return (abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)).sum(-1)


# y = Σ |Re x| + |Im x|, so dx = dy (sign Re x - i sign Im x), with sign 0 = 0.
@_asum.defrule
def _asum_rule(x: Array) -> tuple[Array, Pullback]:
    def pullback(dy: Array) -> tuple[Array]:
        signs = jnp.sign(x.real) - 1j * jnp.sign(x.imag) if jnp.iscomplexobj(x) else jnp.sign(x)
        return (dy[..., None] * signs,)

    return _asum(x), pullback


@op
def dot(x: ArrayLike, y: ArrayLike, *, precision: Precision = None) -> Array:
    """`sum(x * y)`, with no conjugate.

    >>> print(thunks.blas.dot(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    11.0
    """
    u, v = operands("dot", x=(x, "n"), y=(y, "n"))
    return _dot(u, v, precision=precision)


@op
def dotc(x: ArrayLike, y: ArrayLike, *, precision: Precision = None) -> Array:
    """`sum(conj(x) * y)`.

    >>> print(thunks.blas.dotc(jnp.array([1j]), jnp.array([2j])))
    (2+0j)
    """
    u, v = operands("dotc", x=(x, "n"), y=(y, "n"))
    return _dot(u.conj(), v, precision=precision)


@op
def nrm2(x: ArrayLike) -> Array:
    """The Euclidean norm, without overflow or underflow. Its gradient at zero is zero.

    >>> print(jax.grad(thunks.blas.nrm2)(jnp.zeros(2)))
    [0. 0.]
    """
    (u,) = operands("nrm2", inexact=True, x=(x, "n"))
    return _nrm2(u.astype(jnp.promote_types(u.dtype, jnp.float32))).astype(u.real.dtype)


@op
def asum(x: ArrayLike) -> Array:
    """`sum(|Re x| + |Im x|)`. Its gradient at a zero entry is zero.

    >>> print(thunks.blas.asum(jnp.array([3 - 4j])))
    7.0
    """
    return _asum(*operands("asum", x=(x, "n")))


@op
def scal(alpha: ArrayLike, x: ArrayLike) -> Array:
    """`alpha * x`.

    >>> print(thunks.blas.scal(2.0, jnp.array([1.0, 2.0])))
    [2. 4.]
    """
    return _scal(*operands("scal", alpha=(alpha, "1"), x=(x, "n")))


@op
def axpy(alpha: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """`alpha * x + y`.

    >>> print(thunks.blas.axpy(2.0, jnp.array([1.0, 2.0]), jnp.ones(2)))
    [3. 5.]
    """
    k, u, v = operands("axpy", alpha=(alpha, "1"), x=(x, "n"), y=(y, "n"))
    return _scal(k, u) + v
