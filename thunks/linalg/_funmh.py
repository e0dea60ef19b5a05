"""The rules for functions of a Hermitian matrix: f(A) = V diag(f(w)) Vᴴ, and its trace.

For a change D = Vᴴ Ȧ V, the Daleckii-Krein expansion in divided differences is

    Vᴴ f(A + Ȧ) V = diag(f(w)) + f[wᵢ, wⱼ] Dᵢⱼ + Σₖ f[wᵢ, wₖ, wⱼ] Dᵢₖ Dₖⱼ + ...

No term divides by a gap, and V need not be differentiable. The function `f(params, w)` is
elementwise in w, and a pytree itself, whose leaves are constants.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul, symmetric_product
from thunks._ops.op import Pullback
from thunks._rules import custom_vjp
from thunks._thunk import Thunk
from thunks.linalg._common import diagonal, hermitian_part
from thunks.linalg._divided_differences import Params, differences, second_order, through
from thunks.linalg._eigh import Basis, eigenpairs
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


def _moving(a: Array, basis: Basis) -> Basis:
    """For the derivatives that the expansion does not reach. They are NaN at ties."""
    return eigenpairs(a, None, basis, "nan")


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
    def pullback(dy: Array) -> tuple[Thunk[Array], Thunk[Params]]:
        return (
            Thunk(lambda: _pull_matrix(a, params, dy, f=f, basis=basis)),
            Thunk(lambda: _pull_params(a, params, dy, f=f, basis=basis)),
        )

    return matrix_function(a, params, f=f, basis=basis), pullback


# The term of first order: G_A = V (f[wᵢ, wⱼ] ∘ Vᴴ G V) Vᴴ.
def _to_matrix(f: Partial, basis: Basis, params: Params, dy: Array) -> Array:
    w, v = basis
    return from_basis(
        v, jnp.multiply(*_common(differences(params, w, f=f), pull_into_basis(v, dy)))
    )


@custom_vjp(name="funmh")
def _pull_matrix(a: Array, params: Params, dy: Array, *, f: Partial, basis: Basis) -> Array:
    return _to_matrix(f, basis, params, dy)


# A Hessian is symmetric, so the pullback of a gradient is its change along the cotangent.
@_pull_matrix.defrule
def _pull_matrix_rule(
    a: Array, params: Params, dy: Array, *, f: Partial, basis: Basis
) -> tuple[Array, Pullback]:
    w, v = moving = _moving(a, basis)

    def pullback(e: Array) -> tuple[Thunk[Array], Thunk[Params], Thunk[Array]]:
        def along_e() -> Array:
            return from_basis(
                v, second_order(params, w, f, *_common(pull_into_basis(v, dy), in_basis(v, e).mT))
            )

        return (
            Thunk(along_e),
            through(lambda params: _to_matrix(f, moving, params, dy), params, e),
            through(lambda dy: _to_matrix(f, moving, params, dy), dy, e),
        )

    return _pull_matrix(a, params, dy, f=f, basis=basis), pullback


def _to_params(
    f: Partial, basis: Basis, params: Params, dy: Array, da: Array | None = None
) -> Params:
    """At A, or the part that is linear in a change `da`."""
    w, v = basis
    b = pull_into_basis(v, dy)

    def paired(params: Params) -> Array:
        if da is None:
            return jnp.multiply(*_common(f(params, w), diagonal(b))).real.sum()
        first, d, weights = _common(differences(params, w, f=f), in_basis(v, da), b)
        return (first * d * weights).real.sum()

    return jax.grad(paired)(params)


@custom_vjp(name="funmh")
def _pull_params(a: Array, params: Params, dy: Array, *, f: Partial, basis: Basis) -> Params:
    return _to_params(f, basis, params, dy)


@_pull_params.defrule
def _pull_params_rule(
    a: Array, params: Params, dy: Array, *, f: Partial, basis: Basis
) -> tuple[Params, Pullback]:
    moving = _moving(a, basis)
    return _pull_params(a, params, dy, f=f, basis=basis), lambda q: (
        through(lambda da: _to_params(f, moving, params, dy, da), jnp.zeros_like(a), q),
        through(lambda params: _to_params(f, moving, params, dy), params, q),
        through(lambda dy: _to_params(f, moving, params, dy), dy, q),
    )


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

        return Thunk(da), through(
            lambda params: f(params, _moving(a, basis)[0]).sum(-1), params, dy
        )

    return trace_function(a, params, f=f, basis=basis), pullback
