"""The rules for functions of a Hermitian matrix: f(A) = V diag(f(w)) Vᴴ, and its trace.

For a change D = Vᴴ Ȧ V, the Daleckii-Krein expansion in divided differences is

    Vᴴ f(A + Ȧ) V = diag(f(w)) + f[wᵢ, wⱼ] Dᵢⱼ + Σₖ f[wᵢ, wₖ, wⱼ] Dᵢₖ Dₖⱼ + ...

No term divides by a gap, and V need not be differentiable (Higham, "Functions of matrices", 2008,
section 3.2). The function `f(params, w)` is elementwise in w, and a pytree itself, whose leaves are
constants.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from thunks._compat import sum_as
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul, symmetric_product
from thunks._ops.op import Pullback
from thunks._rules import custom_vjp
from thunks._thunk import Thunk
from thunks.linalg._common import diagonal, hermitian_part
from thunks.linalg._divided_differences import Params, derivative, through
from thunks.linalg._eigh import Basis
from thunks.linalg._ties import weighted


def _common(*arrays: Array) -> list[Array]:
    """All complex if one is: either the matrix or the function may be."""
    dtype = next((x.dtype for x in arrays if jnp.iscomplexobj(x)), arrays[0].dtype)
    return [x.astype(dtype) for x in arrays]


def pull_into_basis(v: Array, dy: Array) -> Array:
    """The cotangent of Vᴴ Y V."""
    v, dy = _common(v, dy)
    return matmul(matmul(v.mT, dy), v.conj())


def from_basis(v: Array, dd: Array) -> Array:
    """The cotangent of A, from that of D."""
    dd = hermitian_part(dd if jnp.iscomplexobj(v) else dd.real)
    return symmetric_product(matmul(v.conj(), dd), v.mT)


def in_basis(v: Array, da: Array) -> Array:
    return matmul(matmul(adjoint(v), hermitian_part(da)), v)


def compose(v: Array, values: Array) -> Array:
    """V diag(values) Vᴴ."""
    if not jnp.iscomplexobj(values):
        return symmetric_product(weighted(v, values), adjoint(v))
    v = v.astype(values.dtype)
    return matmul(weighted(v, values), adjoint(v))


@custom_vjp(name="funmh")
def matrix_function(a: Array, params: Params, *, f: Partial, basis: Basis) -> Array:
    return compose(basis[1], f(params, basis[0]))


@matrix_function.defrule
def _matrix_function_rule(
    a: Array, params: Params, *, f: Partial, basis: Basis
) -> tuple[Array, Pullback]:
    to_matrix, to_params = Partial(_to_matrix, f, basis), Partial(_to_params, f, basis)
    return matrix_function(a, params, f=f, basis=basis), lambda dy: (
        Thunk(lambda: _expanded(a, params, dy, series=to_matrix, is_gradient=True)),
        Thunk(lambda: _expanded(a, params, dy, series=to_params, is_gradient=False)),
    )


# With no changes, G_A = V (f[wᵢ, wⱼ] ∘ Vᴴ G V) Vᴴ. Each change adds an order.
def _to_matrix(f: Partial, basis: Basis, das: Sequence[Array], params: Params, dy: Array) -> Array:
    w, v = basis
    xs = _common(pull_into_basis(v, dy), *(in_basis(v, da).mT for da in das))
    return from_basis(v, derivative(params, w, f, xs))


def _to_params(f: Partial, basis: Basis, das: Sequence[Array], params: Params, dy: Array) -> Params:
    w, v = basis
    b, *xs = _common(pull_into_basis(v, dy), *(in_basis(v, da) for da in das))

    def paired(params: Params) -> Array:
        if das:
            return (derivative(params, w, f, xs) * b).real.sum()
        return jnp.multiply(*_common(f(params, w), diagonal(b))).real.sum()

    return jax.grad(paired)(params)


@custom_vjp(name="funmh")
def _expanded(a: Array, *args: Any, series: Partial, is_gradient: bool) -> Any:
    """A function g(A, *args) whose derivative along the changes `das` of A is `series(das, *args)`.

    JAX can differentiate `series` in all but A. Each cotangent of g is such a function again, so
    every order comes from the expansion. `is_gradient` says that g is a gradient in A.
    """
    result = series((), *args)
    if is_gradient:
        return result
    # JAX 0.10 cannot transpose a call of which some result ignores the cotangent.
    zero = jnp.where(False, sum(x.real.sum() for x in jax.tree.leaves(args[-1])), 0)
    return jax.tree.map(lambda y: y + sum_as(zero, jax.typeof(y)).astype(y.dtype), result)


@_expanded.defrule
def _expanded_rule(
    a: Array, *args: Any, series: Partial, is_gradient: bool
) -> tuple[Any, Pullback]:
    def pullback(dy: Any) -> tuple[Thunk[Any], ...]:
        def cotangent(pulled: Partial, in_a: bool) -> Thunk[Any]:
            return Thunk(lambda: _expanded(a, *args, dy, series=pulled, is_gradient=in_a))

        zero = jnp.zeros_like(lax.stop_gradient(a))
        to_a = Partial(_along_last, series) if is_gradient else Partial(_pull_change, series, zero)
        others = (Partial(partial(_pull_argument, i), series) for i in range(len(args)))
        return cotangent(to_a, True), *(cotangent(pulled, False) for pulled in others)

    return _expanded(a, *args, series=series, is_gradient=is_gradient), pullback


# A Hessian is symmetric, so the pullback of a gradient is its change along the cotangent.
def _along_last(series: Partial, das: Sequence[Array], *args: Any) -> Any:
    return series((*das, args[-1]), *args[:-1])


def _pull_change(series: Partial, zero: Array, das: Sequence[Array], *args: Any) -> Array:
    return through(lambda da: series((*das, da), *args[:-1]), zero, args[-1])


def _pull_argument(i: int, series: Partial, das: Sequence[Array], *args: Any) -> Any:
    return through(lambda x: series(das, *args[:i], x, *args[i + 1 : -1]), args[i], args[-1])


def _trace_to_params(
    f: Partial, basis: Basis, das: Sequence[Array], params: Params, dy: Array
) -> Params:
    if not das:
        return through(lambda params: f(params, basis[0]).sum(-1), params, dy)
    eye = identity_like(basis[1].real).astype(dy.dtype)
    return _to_params(f, basis, das, params, dy[..., None, None] * eye)


def _slope(f: Partial, params: Params, w: Array) -> Array:
    return jax.jvp(lambda w: f(params, w), (w,), (jnp.ones_like(w),))[1]


@custom_vjp(name="trace_funmh")
def trace_function(a: Array, params: Params, *, f: Partial, basis: Basis) -> Array:
    return f(params, basis[0]).sum(-1)


# The gradient of tr f(A) is f'(A), which is a matrix function again.
@trace_function.defrule
def _trace_rule(a: Array, params: Params, *, f: Partial, basis: Basis) -> tuple[Array, Pullback]:
    def pullback(dy: Array) -> tuple[Thunk[Array], Thunk[Params]]:
        def da() -> Array:
            slope = matrix_function(a, params, f=Partial(_slope, f), basis=basis)
            g = dy[..., None, None].astype(slope.dtype) * slope
            return (hermitian_part(g) if jnp.iscomplexobj(dy) else g).mT

        series = Partial(_trace_to_params, f, basis)
        return Thunk(da), Thunk(lambda: _expanded(a, params, dy, series=series, is_gradient=False))

    return trace_function(a, params, f=f, basis=basis), pullback
