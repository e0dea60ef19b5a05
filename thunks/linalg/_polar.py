"""The polar decomposition A = Q H."""

from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import hermitian_part, matrices, reciprocal

Factors = tuple[Array, Array, Array]


@custom_vjp(name="polar")
def _unitary(a: Array, *, svd: Factors) -> Array:
    return matmul(svd[0], svd[2])


# For a tall A, Q̇ = Q Ω + (I - Q Qᴴ) Ȧ H⁻¹, where H Ω + Ω H = Qᴴ Ȧ - Ȧᴴ Q. So
#   G = Q (K - Kᴴ) + (I - Q Qᴴ) G_Q H⁻¹,  where  H K + K H = Qᴴ G_Q.
# In the basis V that divides by sᵢ + sⱼ, never by a gap, so ties do no harm. V is held constant,
# and higher derivatives see H change through the implicit solves.
@_unitary.defrule
def _unitary_rule(a: Array, *, svd: Factors) -> tuple[Array, Pullback]:
    q = _unitary(a, svd=svd)
    _, s, vh = svd
    row = s[..., None, :]

    def pullback(dq: Array) -> tuple[Array]:
        qv, gv = matmul(q, adjoint(vh)), matmul(dq.conj(), adjoint(vh))
        b = matmul(adjoint(qv), gv)

        def h() -> Array:
            return matmul(adjoint(qv), matmul(a, adjoint(vh)))

        def solve(system: object, b: Array, divisor: Array) -> Array:
            def divide(_: object, b: Array) -> Array:
                return b * reciprocal(divisor, s)

            return lax.custom_linear_solve(system, b, divide, divide)  # type: ignore[arg-type]

        k = solve(lambda k: matmul(h(), k) + matmul(k, h()), b, row + row.mT)
        g = matmul(qv, k - adjoint(k))
        if a.shape[-2] > a.shape[-1]:
            g += solve(lambda x: matmul(x, h()), gv - matmul(qv, b), row)
        return (matmul(g, vh).conj(),)

    return q, pullback


@op
def polar(a: ArrayLike, side: str = "right") -> tuple[Array, Array]:
    """`(u, p)` with `a = u @ p`, or `a = p @ u` if `side` is "left", as `scipy.linalg.polar`.

    `u` has orthonormal columns or rows, and `p` is positive semi-definite. Derivatives exist
    wherever `a` has full rank, tied singular values included.

    >>> print(jax.grad(lambda a: thunks.linalg.polar(a)[0][0, 1])(2 * jnp.eye(2))[0, 1])
    0.25
    """
    if str(side).lower() not in ("left", "right"):
        raise ValueError(f"polar: side is {side!r}. Choose 'left' or 'right'.")
    (matrix,) = matrices("polar", a=(a, "mn"))
    is_wide = matrix.shape[-2] < matrix.shape[-1]
    tall = matrix.mT if is_wide else matrix
    q = _unitary(tall, svd=tuple(lax.linalg.svd(lax.stop_gradient(tall), full_matrices=False)))  # type: ignore[arg-type]
    u = q.mT if is_wide else q
    p = matmul(adjoint(u), matrix) if side.lower() == "right" else matmul(matrix, adjoint(u))
    return u, hermitian_part(p)
