"""The matrix exponential, by scaling and squaring."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.matrices import identity_like
from thunks._kernels.products import matmul
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks._thunk import Thunk
from thunks.linalg._common import diagonal, peak, square
from thunks.linalg._pade import Pade, approximate, derivative, power_of_two


def _square(pade: Pade, carry: Any, step: Callable[[Array, Any], Any]) -> tuple[Array, Any]:
    """Squares R as often as each matrix needs, and steps `carry` with each R on the way."""
    x = pade.x
    is_triangular = ~(
        jnp.tril(x, -1).any((-2, -1), keepdims=True) & jnp.triu(x, 1).any((-2, -1), keepdims=True)
    )
    is_known = is_triangular & (identity_like(x) != 0)

    def refresh(r: Array, done: Array) -> Array:
        """The diagonal of a triangular matrix's exponential is known exactly."""
        return jnp.where(is_known, jnp.exp(diagonal(x)[..., None] * power_of_two(done)), r)

    def body(state: Any) -> Any:
        done, r, carry = state
        stepped = done + 1, refresh(matmul(r, r), done + 1), step(r, carry)
        if done.size == 1:
            return stepped
        return jax.tree.map(
            lambda new, old: jnp.where(done < pade.squarings, new, old), stepped, state
        )

    done = jnp.zeros_like(pade.squarings)
    state = lax.while_loop(
        lambda s: (s[0] < pade.squarings).any(), body, (done, refresh(pade.r, done), carry)
    )
    return state[1:]


@custom_vjp(name="expm")
def _expm(a: Array, *, pade: Pade, value: Array) -> Array:
    return value


@custom_vjp(name="expm_frechet")
def _frechet(a: Array, e: Array, *, pade: Pade) -> Array:
    """L(A, E), the derivative along E."""
    l = derivative(pade, e)
    # Halving at each squaring scales E by 2⁻ˢ, without the underflow of doing so at once.
    return _square(pade, l, lambda r, l: (matmul(r, l) + matmul(l, r)) / 2)[1]


def _second(a: Array, e: Array, f: Array) -> Array:
    """The second derivative along E and F, from exp([[A, E], [0, A]]) = [[., L(A, E)], [0, .]]."""

    def blocks(diagonal: Array, corner: Array) -> Array:
        return jnp.block([[diagonal, corner], [jnp.zeros_like(a), diagonal]])

    n, scale = a.shape[-1], peak(e)
    doubled = blocks(a, e / scale)
    pade = approximate(lax.stop_gradient(doubled))
    return scale * _frechet(doubled, blocks(f, jnp.zeros_like(f)), pade=pade)[..., :n, n:]


# tr(F L(A, E)) is symmetric in E and F, so the transpose of L(A, .) takes G to L(A, Gᵀ)ᵀ, and
# likewise one order up. The squaring loop cannot be transposed, so forward mode is given too.
@_expm.defrule
def _expm_rule(a: Array, *, pade: Pade, value: Array) -> tuple[Array, Pullback]:
    return _expm(a, pade=pade, value=value), lambda dy: (_frechet(a, dy.mT, pade=pade).mT,)


@_expm.defjvp
def _expm_jvp(primals: Any, tangents: Any, *, pade: Pade, value: Array) -> tuple[Array, Array]:
    return _expm(*primals, pade=pade, value=value), _frechet(*primals, *tangents, pade=pade)


@_frechet.defrule
def _frechet_rule(a: Array, e: Array, *, pade: Pade) -> tuple[Array, Pullback]:
    def pullback(dl: Array) -> tuple[Thunk[Array], ...]:
        return Thunk(lambda: _second(a, e, dl.mT).mT), Thunk(
            lambda: _frechet(a, dl.mT, pade=pade).mT
        )

    return _frechet(a, e, pade=pade), pullback


@_frechet.defjvp
def _frechet_jvp(primals: Any, tangents: Any, *, pade: Pade) -> tuple[Array, Array]:
    (a, e), (da, de) = primals, tangents
    return _frechet(a, e, pade=pade), _second(a, e, da) + _frechet(a, de, pade=pade)


@op
def expm(A: ArrayLike) -> Array:
    """The exponential of a square matrix, at any norm.

    >>> print(thunks.linalg.expm(jnp.array([[0.0, 3.0], [0.0, 0.0]]))[0])
    [1. 3.]
    """
    a = square("expm", A)
    if a.shape[-1] in (0, 1):
        return jnp.exp(a)
    pade = approximate(lax.stop_gradient(a))
    return _expm(a, pade=pade, value=_square(pade, None, lambda r, _: None)[0])
