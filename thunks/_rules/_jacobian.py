"""Solves with the Jacobian of `implicit`'s equation, and checks what that solve assumes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import lu_factor, lu_solve

from thunks._base.flat import Arrays, PyTree
from thunks._compat import Tracer, vary_as

VectorMap = Callable[[Arrays], Arrays]  # between lists shaped like the unknowns

MOST_DENSE = 10_000  # real unknowns, whose matrix takes 400 MB in float32

# The checks are there to catch a failure, not to judge a tolerance, so they are loose.
_RELATIVE, _ABSOLUTE = 1e-2, 1e-4


def is_root(residual: VectorMap, xs: Arrays, rs: Arrays, jacobian: VectorMap) -> Array:
    """Says whether a solver may have stopped at `xs`, where the residual is `rs`.

    It must be small beside J x, as a linear system's is beside its right-hand side. That fails
    near a root at zero, so it may also be what a small absolute step in x would cause, provided
    that the equation is straight over such a step. The residual's scale matters to neither.
    A huge leaf would hide a wrong small one from both, so each leaf is checked by itself too.
    """
    size, error = norm(xs), norm(rs)
    direction = [jnp.where(size > 0, x / size.astype(x.dtype), 1) for x in xs]
    slopes = jacobian(direction)

    def is_within_a_step() -> Array:
        moved = residual([x + _ABSOLUTE * v for x, v in zip(xs, direction)])
        bend = norm([m - r - _ABSOLUTE * slope for m, r, slope in zip(moved, rs, slopes)])
        return jnp.maximum(error, 2 * bend) <= _ABSOLUTE * norm(slopes)

    is_near = (error == 0) | (error <= _tolerance(xs) * size * norm(slopes))
    if isinstance(is_near, Tracer):
        is_near = lax.cond(is_near, lambda: is_near, lambda: is_near | is_within_a_step())
    else:  # a `cond` would be compiled anew on every eager call
        is_near = is_near or is_within_a_step()
    if len(xs) < 2:
        return is_near
    sizes = [size * norm([slope]) for slope in slopes]
    return is_near & _each_leaf_is_near(xs, rs, sizes, jacobian)


def _each_leaf_is_near(xs: Arrays, rs: Arrays, sizes: Arrays, jacobian: VectorMap) -> Array:
    """Says whether tolerated errors in the leaves of x could cause each leaf of the residual.

    `sizes` are those of the leaves of J x. They are no measure alone, since the terms of an
    equation such as x₁ - x₂ = 0 cancel. So errors with no pattern are tried too.
    """
    tolerance = _tolerance(xs)
    errors = [
        ((tolerance * norm([x]) + _ABSOLUTE) * (p + jnp.sign(p))).astype(p.dtype)
        for x, p in zip(xs, probe(xs))
    ]
    bounds = [jnp.maximum(tolerance * a, norm([b])) for a, b in zip(sizes, jacobian(errors))]
    return jnp.stack([~(norm([r]) > bound) for r, bound in zip(rs, bounds)]).all()


def has_wrong_entry(residual: VectorMap, xs: Arrays, rs: Arrays, dense: "Dense") -> Array:
    """Says whether the large entries of a leaf have hidden a wrong small one from `is_root`.

    An equation is off if tolerated errors in its own unknowns cannot explain its residual. That is
    the componentwise backward error of Oettli and Prager (1964). A solver that measures its error
    by a norm may leave such equations, as in the tail of a decaying solution. So one counts only if
    it bends over Newton's step, which makes J wrong, or if no large equation has any effect on it.
    """
    flat, unravel = real_vector(rs)
    magnitudes = [lax.complex(abs(x), abs(x)) if jnp.iscomplexobj(x) else abs(x) for x in xs]
    r, sizes = abs(flat).astype(_wide(flat)), real_vector(magnitudes)[0]
    bounds = dense.effect(_tolerance(xs) * sizes + max(_ABSOLUTE, 16 * _epsilon(xs)))
    is_off = r > bounds

    def is_wrong(dense: Dense, xs: Arrays, is_off: Array) -> Array:
        large = jnp.where(bounds >= jnp.where(is_off, r, 0).max(initial=0), bounds, 0)
        sides = jnp.stack([flat, large.astype(flat.dtype)])
        step, reach = jax.vmap(lambda b: real_vector(dense.solve(unravel(b), True))[0])(sides)
        after = real_vector(residual([x - d for x, d in zip(xs, unravel(step))]))[0]
        bends = ~(abs(after).astype(r.dtype) <= jnp.maximum(r / 10, bounds))
        is_far = r > bounds + dense.effect(jnp.full_like(sizes, _RELATIVE))
        return (is_off & (bends | is_far & (dense.effect(abs(reach)) == 0))).any()

    # Under `vmap` a `cond` would always do that work, and a loop does it only if some row needs it.
    # The barrier ties the work to the loop's state, or XLA would move it out of the loop.
    def once(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, tied = lax.optimization_barrier((state, (dense, xs, is_off)))
        return state[0] & False, is_wrong(*tied)

    any_off = is_off.any()
    if not isinstance(is_off, Tracer):
        return any_off and is_wrong(dense, xs, is_off)
    return lax.while_loop(lambda state: state[0], once, (any_off, any_off))[1]


def solves(matvec: VectorMap, y: Arrays, b: Arrays) -> Array:
    """Says whether `matvec(y)` is close to `b`.

    Both sides are scaled by an odd factor, or a huge `y` could round to a `b` such as (1, 0).
    """
    odd = 0.7390851
    errors = [got - odd * want for got, want in zip(matvec([odd * x for x in y]), b)]
    return norm(errors) <= odd * _tolerance(b) * norm(b)


def at_unit_size(solve: VectorMap, b: Arrays) -> Arrays:
    """Solves with `b` scaled, since an iterative solver fails on a tiny or a huge one."""
    size = norm(b)
    size = jnp.where(size > 0, size, 1)
    ys = solve([(x / size.astype(_wide(x))).astype(x.dtype) for x in b])
    return [(y * size.astype(_wide(y))).astype(y.dtype) for y in ys]


def probe(like: Arrays, seed: int = 0) -> Arrays:
    """Returns fixed numbers with no pattern, which are unlikely in a singular matrix's range."""
    flat, unravel = real_vector(like)
    i = jnp.arange(1, flat.size + 1) % 1021
    numbers = jnp.sin((i * (i + seed)).astype(_wide(flat)) + seed).astype(flat.dtype)
    return unravel(vary_as(numbers, jax.typeof(flat)))


class Dense(NamedTuple):
    """A linear map as a real matrix, factorized with its rows scaled to unit size."""

    matrix: Array
    factors: tuple[Array, Array]
    scales: Array
    is_regular: Array

    @staticmethod
    def of(matvec: VectorMap, like: Arrays) -> "Dense":
        flat, unravel = real_vector(like)

        def times(columns: Array) -> Array:
            each = jax.vmap(lambda v: real_vector(matvec(unravel(v)))[0], 1, 1)
            return each(columns.astype(flat.dtype)).astype(_wide(flat))

        matrix = times(vary_as(jnp.eye(flat.size, dtype=flat.dtype), jax.typeof(flat)))
        scales = abs(matrix).max(1, keepdims=True, initial=0)
        matrix /= scales
        factors = lu_factor(matrix)

        # If it is singular, the solution y for a generic p is so large that the rounding error of
        # the product with y is as large as p. That error is estimated, and also observed, since
        # `matvec` may round more than its entries show. A first solve finds the size that suits
        # each entry of p, so that the units of the equations and unknowns do not matter.
        p = jnp.stack([real_vector(probe(like, seed))[0] for seed in range(3)], 1)
        p = p.astype(matrix.dtype)
        sizes = (abs(matrix) @ abs(lu_solve(factors, p))).max(1, keepdims=True)
        sizes /= sizes.max(initial=0)
        y = lu_solve(factors, p * sizes)
        estimated = min(_epsilon(like), 2.0**-23) * (abs(matrix) @ abs(y))
        observed = abs(times(y) / scales - p * sizes)
        is_regular = (jnp.maximum(estimated, observed) <= 3 * _tolerance(like) * sizes).all()
        return Dense(matrix, factors, scales[:, 0], is_regular)

    def effect(self, errors: Array) -> Array:
        """Returns the most that errors of these sizes can change the transposed map's result."""
        return (errors.astype(self.scales.dtype) * self.scales) @ abs(self.matrix)

    def solve(self, b: Arrays, transpose: bool) -> Arrays:
        # JAX's transpose takes no conjugate, and that of the real matrix does.
        flat, unravel = real_vector([x.conj() for x in b] if transpose else b)
        rhs = flat.astype(self.scales.dtype)
        if not transpose:
            return unravel(lu_solve(self.factors, rhs / self.scales).astype(flat.dtype))
        y = lu_solve(self.factors, rhs, trans=1) / self.scales
        return [x.conj() for x in unravel(y.astype(flat.dtype))]


@jax.jit
def norm(xs: Arrays) -> Array:
    """Returns the largest magnitude, or NaN if there is one."""
    flat = real_vector(xs)[0]
    largest = abs(flat).max(initial=0).astype(_wide(flat))
    return jnp.where(jnp.isnan(flat).any(), jnp.nan, largest)  # XLA's CPU maximum can drop a NaN


def real_vector(tree: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """Flattens a pytree into real numbers, since a complex residual may take conjugates."""
    parts = jax.tree.map(lambda z: (z.real, z.imag) if jnp.iscomplexobj(z) else (z,), tree)
    flat, unravel = ravel_pytree(parts)

    def joined(_: Array, part: Arrays) -> Array:
        return lax.complex(*part) if len(part) == 2 else part[0]

    return flat, lambda v: jax.tree.map(joined, tree, unravel(v))


def _wide(x: Array) -> jnp.dtype:
    """Returns a dtype of at least single precision, because LAPACK has no half precision."""
    return jnp.dtype(jnp.float32) if x.dtype.itemsize < 4 else x.dtype


def _epsilon(xs: Arrays) -> float:
    return max((float(jnp.finfo(x.dtype).eps) for x in xs), default=0.0)


def _tolerance(xs: Arrays) -> float:
    return max(_RELATIVE, 16 * _epsilon(xs))
