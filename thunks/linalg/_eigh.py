"""The Hermitian eigendecomposition A = V diag(w) Vᴴ."""

from typing import NamedTuple

from jax import Array, lax
from jax.typing import ArrayLike

from thunks._flags import boolean, letter
from thunks._kernels.matrices import adjoint, mirror
from thunks._kernels.products import matmul, symmetric_product
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import add_to_diagonal, hermitian_part, reciprocal_gaps, square


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


@custom_vjp(name="eigh")
def decompose(a: Array) -> tuple[Array, Array]:
    v, w = lax.linalg.eigh(a)
    return w, v


# In the eigenbasis, with P = Vᴴ Ȧ V:  ẇₖ = Pₖₖ,  and  V̇ = V Ω  where column k of Ω solves
# (wₖ - Vᴴ A V) ωₖ = pₖ. That system is its own adjoint, so with X its solution for Vᴴ Gᵥ,
#   G = V (diag(G_w) + Hermitian part of X) Vᴴ.
# It is solved by dividing by the gaps, with ties left out. Column k involves no other vector than
# vₖ, so as an implicit solve it has the right derivative even when unused eigenvalues are tied.
def _decompose_rule(a: Array) -> tuple[tuple[Array, Array], Pullback]:
    w, v = decompose(a)

    def system(x: Array) -> Array:
        return x * w[..., None, :] - matmul(matmul(adjoint(v), matmul(hermitian_part(a), v)), x)

    def divide_by_gaps(_: object, b: Array) -> Array:
        return b * reciprocal_gaps(w)

    def pullback(cotangents: tuple[Array | None, Array | None]) -> tuple[Array]:
        dw, dv = cotangents
        if dv is None:
            assert dw is not None
            return (symmetric_product(v.conj() * dw[..., None, :], v.mT),)
        x = lax.custom_linear_solve(
            system, matmul(adjoint(v), dv.conj()), divide_by_gaps, divide_by_gaps
        )
        x = hermitian_part(x) if dw is None else add_to_diagonal(hermitian_part(x), dw)
        return (symmetric_product(matmul(v, x), adjoint(v)).conj(),)

    return (w, v), pullback


decompose.defrule(_decompose_rule, symbolic_zeros=True)


def _read(name: str, a: ArrayLike, uplo: str | None, symmetrize_input: bool) -> Array:
    matrix, lower = square(name, a), uplo is None or letter(name, "UPLO", uplo, "LU") == "L"
    return matrix if boolean(name, "symmetrize_input", symmetrize_input) else mirror(matrix, lower)


@op
def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """The ascending eigenvalues and the eigenvectors of a Hermitian matrix.

    Derivatives are right as long as ties lie only among eigenpairs that the loss does not use.
    For a function of the whole matrix, use `funmh`. Without `symmetrize_input`, only the triangle
    named by `UPLO` is read.

    >>> top = lambda a: thunks.linalg.eigh(a).eigenvectors[:, -1]
    >>> print(jax.grad(lambda a: top(a)[0] * top(a)[2])(jnp.diag(jnp.array([3.0, 3.0, 5.0])))[0, 2])
    0.25
    """
    return EighResult(*decompose(_read("eigh", a, UPLO, symmetrize_input)))


@op
def eigvalsh(a: ArrayLike, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """The ascending eigenvalues of a Hermitian matrix.

    >>> print(thunks.linalg.eigvalsh(jnp.diag(jnp.array([2.0, 1.0]))))
    [1. 2.]
    """
    return decompose(_read("eigvalsh", a, UPLO, symmetrize_input))[0]
