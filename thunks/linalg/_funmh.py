"""Functions of a Hermitian matrix: f(A) = V diag(f(w)) Vᴴ.

For a change D = Vᴴ Ȧ V, the Daleckii-Krein expansion in divided differences is

    Vᴴ f(A + Ȧ) V = diag(f(w)) + f[wᵢ, wⱼ] Dᵢⱼ + Σₖ f[wᵢ, wₖ, wⱼ] Dᵢₖ Dₖⱼ + ...

No term divides by a gap, and V need not be differentiable.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._compat import eval_jaxpr, trace
from thunks._kernels.matrices import adjoint
from thunks._kernels.products import HIGHEST, matmul, symmetric_product
from thunks._op import Pullback, op, operands
from thunks._rules import custom_vjp
from thunks._thunk import Thunk
from thunks.linalg._common import diagonal, hermitian_part, square
from thunks.linalg._divided_differences import differences

Basis = tuple[Array, Array]  # eigenvectors and eigenvalues, held constant


@custom_vjp(name="funmh")
def _apply(a: Array, params: list[Array], *, f: Partial, basis: Basis) -> Array:
    v, w = basis
    values = f(params, w)[..., None, :]
    return (matmul if jnp.iscomplexobj(values) else symmetric_product)(v * values, adjoint(v))


@_apply.defrule
def _apply_rule(
    a: Array, params: list[Array], *, f: Partial, basis: Basis
) -> tuple[Array, Pullback]:
    return _apply(a, params, f=f, basis=basis), lambda dy: _pull(a, params, dy, f=f, basis=basis)


def _cotangents(
    f: Partial, basis: Basis, params: list[Array], dy: Array, d: Array | None = None
) -> tuple[Array, list[Array]]:
    """The pullback of the expansion above, at D = 0 or to first order in D."""
    v, w = basis
    b = matmul(matmul(v.mT, dy), v.conj())

    def paired(params: list[Array]) -> Array:
        total = (f(params, w) * diagonal(b)).sum()
        return (
            total if d is None else total + (differences(params, w, f=f, order=1) * d * b).sum()
        ).real

    dd = differences(params, w, f=f, order=1) * b
    if d is not None:
        second = differences(params, w, f=f, order=2)
        dd += jnp.einsum("...ikj,...ij,...kj->...ik", second, b, d, precision=HIGHEST)
        dd += jnp.einsum("...ikj,...ij,...ik->...kj", second, b, d, precision=HIGHEST)
    dd = hermitian_part(dd if jnp.iscomplexobj(v) else dd.real)
    return symmetric_product(matmul(v.conj(), dd), v.mT), jax.grad(paired)(params)


@custom_vjp(name="funmh_pullback")
def _pull(
    a: Array, params: list[Array], dy: Array, *, f: Partial, basis: Basis
) -> tuple[Array, list[Array]]:
    return _cotangents(f, basis, params, dy)


# Second derivatives come from differentiating the expansion, which is smooth in D, at D = 0.
@_pull.defrule
def _pull_rule(
    a: Array, params: list[Array], dy: Array, *, f: Partial, basis: Basis
) -> tuple[Any, Pullback]:
    v, w = lax.linalg.eigh(a)  # differentiable, for third derivatives away from ties

    def of_change(change: Array) -> Any:
        d = matmul(matmul(adjoint(v), hermitian_part(change)), v)
        return _cotangents(f, (v, w), params, dy, d)

    def pullback(weights: Any) -> tuple[Thunk[Any], ...]:
        def through(fn: Callable[[Any], Any], x: Any) -> Thunk[Any]:
            return Thunk(lambda: jax.vjp(fn, x)[1](weights)[0])

        return (
            through(of_change, jnp.zeros_like(a)),
            through(lambda params: _cotangents(f, (v, w), params, dy), params),
            through(lambda dy: _cotangents(f, (v, w), params, dy), dy),
        )

    return _pull(a, params, dy, f=f, basis=basis), pullback


def _function(name: str, f: Callable[[Array], Array], a: Array, basis: Basis) -> Array:
    """Makes an argument of everything that `f` closes over, so that it is differentiated too."""
    w = basis[1]

    def checked(w: Array) -> list[Array]:
        values = jnp.asarray(f(w))
        if values.shape != w.shape:
            raise ValueError(
                f"{name}: f maps eigenvalues of shape {w.shape} to shape {values.shape}. Make it "
                "elementwise, and give `a` the batch axes of the parameters."
            )
        return [values.astype(jnp.promote_types(values.dtype, w.dtype))]

    jaxpr, consts = trace(checked, [jax.typeof(w)])
    inexact = [jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in consts]

    def closed(others: list[Array], params: list[Array], w: Array) -> Array:
        sources = iter(others), iter(params)
        return eval_jaxpr(jaxpr, (), *(next(sources[i]) for i in inexact), w)[0]

    others, params = ([x for x, i in zip(consts, inexact) if i == kind] for kind in (False, True))
    return _apply(a, params, f=Partial(closed, others), basis=basis)


def _basis(a: Array) -> Basis:
    v, w = lax.linalg.eigh(lax.stop_gradient(a))
    return v, w


def funmh(f: Callable[..., Array], a: ArrayLike, *params: Any) -> Array:
    """The matrix function that applies `f(eigenvalues, *params)`, elementwise, to Hermitian `a`.

    First and second derivatives are accurate at and near tied eigenvalues. `params`, and whatever
    `f` closes over, are differentiable. `f` may return complex values.

    >>> print(thunks.linalg.funmh(lambda w, k: w**k, 3 * jnp.eye(2), 2).trace())
    18.0
    """
    if not callable(f):
        raise TypeError(
            f"funmh: `f` must be a function, got {type(f).__name__}. Write funmh(f, a)."
        )
    matrix = square("funmh", a)
    return _function("funmh", lambda w: f(w, *params), matrix, _basis(matrix))


def _on_range(name: str, f: Callable[[Array], Array], a: Array, rtol: ArrayLike | None) -> Array:
    """`f` on the eigenvalues that are not numerically zero, and zero on those that are."""
    basis = _, w = _basis(a)
    rtol = w.shape[-1] * jnp.finfo(w.dtype).eps if rtol is None else rtol
    is_zero = abs(w) <= (rtol * abs(w).max(-1, initial=0))[..., None]
    return _function(name, lambda w: jnp.where(is_zero, 0, f(jnp.where(is_zero, 1, w))), a, basis)


@op
def expmh(a: ArrayLike) -> Array:
    """The exponential of a Hermitian matrix.

    >>> print(thunks.linalg.expmh(jnp.zeros((2, 2))).trace())
    2.0
    """
    return funmh(jnp.exp, square("expmh", a))


@op
def logmh(a: ArrayLike) -> Array:
    """The logarithm of a positive definite matrix.

    >>> print(jax.grad(lambda a: thunks.linalg.logmh(a).trace())(4 * jnp.eye(2))[0, 0])
    0.25
    """
    return funmh(jnp.log, square("logmh", a))


@op
def sqrtmh(a: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """The square root of a positive semi-definite matrix.

    Eigenvalues within `rtol * max|eigenvalue|` of zero (by default, `rtol` is n * eps) map to
    zero, and derivatives are taken at fixed rank.

    >>> print(jax.grad(lambda a: thunks.linalg.sqrtmh(a)[0, 1])(4 * jnp.eye(2))[0, 1])
    0.125
    """
    return _on_range("sqrtmh", jnp.sqrt, square("sqrtmh", a), rtol)


@op
def invsqrtmh(a: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """The pseudo-inverse of `sqrtmh(a, rtol=rtol)`.

    >>> print(thunks.linalg.invsqrtmh(jnp.diag(jnp.array([4.0, 0.0]))).diagonal())
    [0.5 0. ]
    """
    return _on_range("invsqrtmh", lax.rsqrt, square("invsqrtmh", a), rtol)


@op
def powmh(a: ArrayLike, p: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """A Hermitian matrix to the power `p`, with zero eigenvalues treated as in `sqrtmh`.

    `p` is differentiable, and its axes are batch axes.

    >>> print(thunks.linalg.powmh(jnp.diag(jnp.array([2.0, 0.0])), -2).diagonal())
    [0.25 0.  ]
    """
    matrix, power = square("powmh", a), jnp.asarray(p)
    batch = operands("powmh", a=(matrix, "nn"), p=(power, "11"))
    shape = jnp.broadcast_shapes(*(x.shape for x in batch))
    matrix = jnp.broadcast_to(matrix, shape)
    power = jnp.broadcast_to(power.astype(jnp.result_type(power, matrix.real)), shape[:-2])[
        ..., None
    ]
    return _on_range("powmh", lambda w: w**power, matrix, rtol)
