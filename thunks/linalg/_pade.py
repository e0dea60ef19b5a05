"""The matrix exponential: a Padé approximant of degree 3, 5, 7 or 13, scaled and squared.

The method and its derivative follow Al-Mohy and Higham, "A new scaling and squaring algorithm for
the matrix exponential" and "Computing the Fréchet derivative of the matrix exponential" (2009).
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.branches import Tree, any_in_batch, repair
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import identity_like, largest, one_norm, power_of_two
from thunks._kernels.primitive import Kernel, Operands, Tangents, kernel
from thunks._kernels.products import matmul

_THETA = 4.25  # up to this norm, degree 13 is exact in double precision
SMALLEST_ADAPTIVE = 32  # in a smaller matrix, a branch costs more than the products that it skips


class Pade(NamedTuple):
    """exp(X) ≈ R = (V - U)⁻¹ (V + U) for X = A / 2ˢ, with U = X W. W and V are even in X."""

    degree: Array | None  # None is 13
    squarings: Array
    x: Array
    powers: list[Array]  # X², X⁴, X⁶
    w: Array
    lu: LUFactors
    r: Array


def _is_adaptive(a: Array) -> bool:
    return a.shape[-1] not in range(SMALLEST_ADAPTIVE)


def _coefficient(degree: Array | None, j: int, like: Array) -> Array | float:
    """That of Xʲ in the numerator."""
    b = {m: math.comb(m, j) / math.perm(2 * m, j) for m in (3, 5, 7, 13) if j <= m}
    if degree is None:
        return b[13]
    return sum(x * (degree == m).astype(like.dtype) for m, x in b.items())


def _combine(degree: Array | None, powers: list[Array], first: int) -> Array:
    x2, x4, x6 = (_coefficient(degree, first + 2 * i, x) * x for i, x in enumerate(powers))
    return x2 + x4 + x6


def _above(least: int, degree: Array | None, terms: Callable[[], Tree], like: Tree) -> Tree:
    """Terms that only a degree above `least` has, or else zeros."""
    if degree is None:
        return terms()
    return lax.cond(any_in_batch(degree > least), terms, lambda: jax.tree.map(jnp.zeros_like, like))


def _lowered(degree: Array | None, m: int, norm: Array) -> Array | None:
    """Degree m, wherever the error of its derivative, (m! / (2m)!)² |X|²ᵐ, is under eps / 2."""
    theta = (jnp.finfo(norm.dtype).eps / 2) ** (0.5 / m) * math.perm(2 * m, m) ** (1 / m)
    return None if degree is None else jnp.where(norm <= theta, degree.clip(max=m), degree)


def _root_of_norm(p: int, first: Array, *rest: Array) -> Array:
    """A bound on the p-th root of a product's norm, in O(n²) flops."""
    sums = abs(first).sum(-2, keepdims=True)
    scale = one_norm(sums).clip(
        jnp.finfo(sums.dtype).tiny
    )  # so that the product does not underflow
    sums /= scale
    for factor in rest:
        sums = matmul(sums, abs(factor))
    return scale ** (1 / p) * one_norm(sums) ** (1 / p)


def approximate(a: Array) -> Pade:
    most = jnp.ceil(jnp.log2(one_norm(a) / _THETA)).clip(0)
    is_finite = jnp.isfinite(most)
    most = jnp.where(is_finite, most, 0)
    x = a * jnp.where(is_finite, power_of_two(-most), jnp.nan).astype(a.dtype)
    x2 = matmul(x, x)
    degree = jnp.array(13, jnp.finfo(a.dtype).dtype) if _is_adaptive(a) else None
    # With zeros in A, a small entry of exp(A) may come from high powers alone.
    bound = jnp.where((a == 0).any((-2, -1), keepdims=True), jnp.inf, one_norm(a))
    degree = _lowered(_lowered(degree, 5, bound), 3, bound)
    x4 = _above(3, degree, lambda: matmul(x2, x2), x)
    x6 = _above(5, degree, lambda: matmul(x4, x2), x)

    # The powers of a matrix often grow more slowly than its norm says, and each squaring spared
    # saves time and accuracy. But do not count on more than 2⁴ of cancellation within them.
    growth = jnp.maximum(_root_of_norm(8, x4, x4), _root_of_norm(10, x4, x6))
    growth = jnp.maximum(growth, _root_of_norm(6, *[x] * 6) / 2**4)
    spared = jnp.minimum(
        jnp.floor(jnp.log2(_THETA / growth)).clip(0, jnp.finfo(a.dtype).maxexp // 8), most
    )
    spared = jnp.nan_to_num(spared)
    k = power_of_two(spared).astype(a.dtype)
    x, powers = x * k, [x2 * k**2, x4 * k**4, x6 * k**6]
    growth = k.real * jnp.maximum(growth, _root_of_norm(4, x4))  # a lower degree depends on X⁴ too
    degree = _lowered(degree, 7, jnp.where(bound < jnp.inf, growth, bound))

    high = _above(
        7, degree, lambda: [matmul(powers[2], _combine(degree, powers, j)) for j in (8, 9)], [x, x]
    )
    v, w = (
        high[j] + _combine(degree, powers, j + 2) + _coefficient(degree, j, x) * identity_like(a)
        for j in (0, 1)
    )
    u = matmul(x, w)
    lu = LUFactors.of(v - u)
    return Pade(degree, most - spared, x, powers, w, lu, lu.solve(2 * u) + identity_like(a))


def _derivative(pade: Pade, e: Array) -> Array:
    """The change in R along E: the product rule on the forward pass's own matrices."""
    degree, x, (x2, x4, x6) = pade.degree, pade.x, pade.powers
    m2 = matmul(x, e) + matmul(e, x)
    m4 = _above(3, degree, lambda: matmul(x2, m2) + matmul(m2, x2), m2)
    m6 = _above(5, degree, lambda: matmul(x4, m2) + matmul(m4, x2), m2)
    m = [m2, m4, m6]

    def highest(j: int) -> Array:
        return matmul(x6, _combine(degree, m, j)) + matmul(m6, _combine(degree, pade.powers, j))

    high = _above(7, degree, lambda: [highest(8), highest(9)], [m2, m2])
    dv, dw = (high[j] + _combine(degree, m, j + 2) for j in (0, 1))
    du = matmul(x, dw) + matmul(e, pade.w)
    return pade.lu.solve(du + dv + matmul(du - dv, pade.r))


def _is_triangular(a: Array) -> Array:
    is_nonzero = a != 0  # `a.any()` would read only the real parts
    below, above = jnp.tril(is_nonzero, -1), jnp.triu(is_nonzero, 1)
    return ~(below.any((-2, -1), keepdims=True) & above.any((-2, -1), keepdims=True))


def _square(pade: Pade, carry: Tree, step: Callable[[Array, Tree], Tree]) -> tuple[Array, Tree]:
    """Squares R as often as each matrix needs, and steps `carry` with each R on the way."""
    x = pade.x
    is_triangular = _is_triangular(x)
    is_known = is_triangular & (identity_like(x) != 0)

    def refresh(r: Array, done: Array) -> Array:
        """The diagonal of a triangular matrix's exponential is known exactly."""
        return jnp.where(
            is_known,
            jnp.exp(jnp.diagonal(x, 0, -2, -1)[..., None] * power_of_two(done).astype(x.dtype)),
            r,
        )

    def unless_lost(r: Array, done: Array) -> Array:
        """Each squaring doubles the relative error. Once three quarters of the digits are gone,
        R is NaN, unless its diagonal is known or it is so small that its powers will underflow."""
        info = jnp.finfo(x.dtype)
        small = jnp.exp(math.log(info.tiny) * power_of_two(done - pade.squarings)).clip(max=0.5)
        is_lost = (done >= info.nmant * 3 // 4) & ~is_triangular & (abs(r) * x.shape[-1] > small)
        return jnp.where(is_lost, jnp.nan, r)

    def body(state: tuple[Array, Array, Tree]) -> tuple[Array, Array, Tree]:
        done, r, carry = state
        r = unless_lost(r, done)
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


def exponential(pade: Pade) -> Array:
    return _square(pade, None, lambda r, _: None)[0]


def is_unstable(a: Array, y: Array) -> Array:
    """Whether `y` = exp(A) changes by a 32nd when it is computed again with other rounding errors.

    If A is large and far from normal, squaring can amplify those errors without limit. The entries
    of Y are then far larger than its eigenvalues, and only such a Y is computed again.
    """

    def differs() -> Array:
        again = exponential(approximate(a * (1 + 3 * float(jnp.finfo(a.dtype).eps))))
        return ~(32 * largest(again - y) <= largest(y))

    def examined() -> Array:
        z, total = (
            y / largest(y).astype(y.dtype),
            functools.partial(jnp.sum, axis=(-2, -1), keepdims=True),
        )
        is_doubtful = total(abs(z) ** 2) > 64 * abs(total(z * z.mT))
        is_doubtful &= is_large & ~_is_triangular(a)
        return repair(is_doubtful, is_doubtful, differs)

    is_large = one_norm(a) > 32
    return repair(is_large, is_large, examined)


def frechet(a: Array, e: Array, pade: Pade) -> Array:
    """L(A, E), the change in the exponential along E. It has derivatives in both."""
    degree = jnp.zeros_like(pade.squarings) + (13 if pade.degree is None else pade.degree)
    return expm_frechet(
        a, e, degree, pade.squarings, pade.x, *pade.powers, pade.w, pade.r, *pade.lu
    )


# A kernel, because JAX cannot transpose the loop that squares.
@kernel("nn,nn,ij,ij,nn,nn,nn,nn,nn,nn,nn,n,n,n", linear_in=((1,),), like=lambda a, e, *_: e)
def expm_frechet(a: Array, e: Array, *constants: Array) -> Array:
    degree, squarings, x, x2, x4, x6, w, r, *lu = constants
    adaptive = degree if _is_adaptive(a) else None
    pade = Pade(adaptive, squarings, x, [x2, x4, x6], w, LUFactors(*lu), r)
    # Halving at each squaring scales E by 2⁻ˢ, without the underflow of doing so at once.
    return _square(pade, _derivative(pade, e), lambda r, l: (matmul(r, l) + matmul(l, r)) / 2)[1]


# tr(F L(A, E)) is symmetric in E and F.
@expm_frechet.deftranspose(1)
def _(dl: Array, a: Array, _: object, *constants: Array) -> Array:
    return expm_frechet(a, dl.mT, *constants).mT


@expm_frechet.defjvp
def _(_: Array, operands: Operands, tangents: Tangents) -> Array | None:
    (a, e, *constants), (da, de) = operands, tangents[:2]
    terms = [] if de is None else [expm_frechet(a, de, *constants)]
    terms += [] if da is None else [_derivative_of_order(2)(a, e, da)]
    return sum(terms[1:], terms[0]) if terms else None


def _along(a: Array, e: Array, *rest: Array) -> Array:
    """The derivative along E and the rest, from exp([[A, E], [0, A]]) = [[., L(A, E)], [0, .]]."""
    if not rest:
        return frechet(a, e, approximate(a))

    def diagonal(x: Array, corner: Array | None = None) -> Array:
        return jnp.block([[x, zero if corner is None else corner], [zero, x]])

    a, e, *others = jnp.broadcast_arrays(a, e, *rest)
    n, size, zero = a.shape[-1], one_norm(e), jnp.zeros_like(a)
    scale = jnp.where(size > 0, size, 1).astype(e.dtype)
    return scale * _along(diagonal(a, e / scale), *map(diagonal, others))[..., :n, n:]


@functools.cache
def _derivative_of_order(order: int) -> Kernel:
    """A kernel, because it is linear in each direction although `_along` scales them."""

    def derivative(*operands: Array) -> Array:
        return _along(*operands)

    derivative.__name__, places = f"expm_derivative_{order}", range(1, order + 1)
    linear_in = tuple((i,) for i in places)
    f = kernel("nn" + ",nn" * order, linear_in=linear_in, like=lambda a, *_: a)(derivative)

    def replacing(i: int, x: Array, operands: Operands) -> Array:
        return f(*operands[:i], x, *operands[i + 1 :])

    for i in places:  # the trace of its product with a matrix is symmetric in all of them
        f.deftranspose(i)(lambda dy, *operands, i=i: replacing(i, dy.mT, operands).mT)

    @f.defjvp
    def _(_: Array, operands: Operands, tangents: Tangents) -> Array:
        terms = [
            replacing(i, dx, operands) if i else _derivative_of_order(order + 1)(*operands, dx)
            for i, dx in enumerate(tangents)
            if dx is not None
        ]
        return sum(terms[1:], terms[0])

    return f
