"""The matrix exponential: a Padé approximant of degree 3, 5, 7 or 13, scaled and squared.

The method and its derivative follow Al-Mohy and Higham, "A new scaling and squaring algorithm for
the matrix exponential" and "Computing the Fréchet derivative of the matrix exponential" (2009).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.branches import Tree, any_in_batch, repair
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import identity_like, largest, one_norm, power_of_two
from thunks._kernels.native.dense import suits_dense
from thunks._kernels.primitive import Kernel, Operands, Tangents, kernel
from thunks._kernels.products import matmul
from thunks.linalg._common import diagonal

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

    def flat(self) -> list[Array]:
        degree = jnp.zeros_like(self.squarings) + (13 if self.degree is None else self.degree)
        columns, _, *order = self.lu
        return [degree, self.squarings, self.x, *self.powers, self.w, self.r, columns, *order]

    @staticmethod
    def from_flat(flat: Sequence[Array]) -> "Pade":
        degree, squarings, x, x2, x4, x6, w, r, columns, *order = flat
        lu = LUFactors(columns, diagonal(columns), *order)
        return Pade(degree if _is_adaptive(x) else None, squarings, x, [x2, x4, x6], w, lu, r)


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


def _square(
    pade: Pade, carry: Tree, step: Callable[[Array, Array, Tree], Tree]
) -> tuple[Array, Tree]:
    """Squares R as often as each matrix needs, and steps `carry` with each R and its square."""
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
        square = refresh(matmul(r, r), done + 1)
        stepped = done + 1, square, step(r, square, carry)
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


def _with_derivative(pade: Pade, e: Array) -> tuple[Array, Array]:
    # Halving at each squaring scales E by 2⁻ˢ, without the underflow of doing so at once.
    return _square(pade, _derivative(pade, e), lambda r, _, l: (matmul(r, l) + matmul(l, r)) / 2)


def _root_of_side(a: Array) -> Array:
    return jnp.sqrt(jnp.asarray(a.shape[-1], jnp.finfo(a.dtype).dtype))


def _times_cancellation(r: Array, square: Array, total: Array) -> Array:
    """By how much the terms of R² exceed it, beyond the √n that any unitary R may have."""
    terms = (abs(r).sum(-2)[..., None] * abs(r)).sum(-2, keepdims=True)
    sums = abs(square).sum(-2, keepdims=True).clip(jnp.finfo(r.dtype).tiny)
    return total * (largest(terms / sums) / _root_of_side(r)).clip(1)


def _differences(a: Array, y: Array) -> tuple[Array, Array]:
    """Whether exp(A), and whether its derivative, changes with other rounding errors.

    Those errors tend to lie along one matrix, so two results agree by chance once in a hundred
    times. Five hardly ever do.
    """
    info, n = jnp.finfo(a.dtype), a.shape[-1]
    i = jnp.arange(n * n, dtype=info.dtype).reshape(identity_like(a).shape)
    scattered = jnp.stack([jnp.sin((i + seed) * (i + 1)) for seed in range(1, 6)]).astype(a.dtype)
    copies = (a[None] + 2 * float(info.eps) * scattered * a[None]).at[0].set(a)
    ys, ls = _with_derivative(approximate(copies), scattered[:1])

    def differ(again: Array, z: Array) -> Array:
        tolerance = min(float(info.eps) ** 0.2, 1 / 64) * largest(z) + info.tiny / info.eps
        return ~(largest(again - z[None]) < tolerance[None]).all(0)

    return differ(ys, y), differ(ls, ls[0])


def _like_exponential(a: Array, **_: bool) -> list[Array]:
    number, indices = a.real[..., :1, :1], jnp.zeros(a.shape[:-1], "int32")
    return [a, *[number] * 3, *[a] * 7, indices, indices]


@kernel("nn", like=_like_exponential, tiny=0)
def exponential(a: Array, *, checked: bool) -> list[Array]:
    """exp(A), a factor of 1 or NaN for its derivatives, and the flat `Pade`.

    If A is far from normal, the terms of the approximant and of each square cancel, which can
    amplify rounding errors without limit. Where that could take half of the digits, the errors are
    measured. The native kernel first moves from single to double precision.
    """
    pade = approximate(a)
    one = jnp.ones_like(pade.squarings)
    excess = _root_of_norm(6, *[pade.x] * 6) / (_THETA * _root_of_side(a))
    y, cancellation = _square(pade, (excess**3).clip(1), _times_cancellation)
    if not checked:
        return [y, one, *pade.flat()]
    growth = cancellation * power_of_two(pade.squarings) * jnp.finfo(a.dtype).eps ** 0.5
    is_doubtful = (cancellation > 4) & (growth > 1) & ~_is_triangular(a)
    is_lost, is_slope_lost = repair((is_doubtful,) * 2, is_doubtful, lambda: _differences(a, y))
    factor = jnp.where(is_lost | is_slope_lost, jnp.nan, one)
    return [jnp.where(is_lost, jnp.nan, y), factor, *pade.flat()]


@exponential.defnative
def _(a: Array, *, checked: bool) -> native.Result:
    if not suits_dense(a):
        return NotImplemented
    like = jax.eval_shape(_like_exponential, a)
    results = [(y.shape[a.ndim - 2 :], y.dtype) for y in like]
    return native.call("exponential", [a], results, adaptive=_is_adaptive(a), checked=checked)


# A kernel, because JAX cannot transpose the loop that squares.
@kernel("nn,nn,ij,ij,nn,nn,nn,nn,nn,nn,nn,n,n", linear_in=((1,),), like=lambda a, e, *_: e, tiny=0)
def expm_frechet(a: Array, e: Array, *pade: Array) -> Array:
    """L(A, E), the change in the exponential along E. It has derivatives in both."""
    return _with_derivative(Pade.from_flat(pade), e)[1]


@expm_frechet.defnative
def _(a: Array, e: Array, *pade: Array) -> native.Result:
    if not suits_dense(a):
        return NotImplemented
    return native.call("expm_frechet", [e, *pade[:-1], a], [(e.shape[-2:], e.dtype)])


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
        return expm_frechet(a, e, *exponential(a, checked=False)[2:])

    def doubled(x: Array, corner: Array | None = None) -> Array:
        return jnp.block([[x, zero if corner is None else corner], [zero, x]])

    a, e, *others = jnp.broadcast_arrays(a, e, *rest)
    n, size, zero = a.shape[-1], one_norm(e), jnp.zeros_like(a)
    scale = jnp.where(size > 0, size, 1).astype(e.dtype)
    return scale * _along(doubled(a, e / scale), *map(doubled, others))[..., :n, n:]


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
