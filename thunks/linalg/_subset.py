"""A few eigenpairs of a Hermitian matrix, and their derivatives without the other vectors.

The chosen vectors span a subspace that moves with A. Within it, they are the eigenvectors of the
small matrix Uᴴ A U, so ties among them are treated as in any other `eigh`.
"""

import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import spectral
from thunks._kernels.branches import any_in_batch
from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul
from thunks._kernels.tridiagonal import Tridiagonal
from thunks._ops.computed import computed_root
from thunks.linalg import _ties
from thunks.linalg._common import add_to_diagonal, hermitian_part

Basis = tuple[Array, Array]

SMALLEST, MOST_SHARE = 64, 1 / 8  # beyond these, finding all the pairs is as quick
NEAREST_CUT = 64  # in rounding errors. Nearer than that, the subspace may have no derivative


def indices(name: str, subset: Sequence[int], n: int) -> slice:
    try:
        first, last = map(operator.index, subset)
    except (TypeError, ValueError):
        first, last = 0, -1
    if not 0 <= first <= last < n:
        raise ValueError(
            f"{name}: subset_by_index is {subset!r}. Pass two integers (first, last), which are "
            f"both included, with 0 <= first <= last <= {n - 1}."
        )
    return slice(first, last + 1)


def are_few(count: int, n: int) -> bool:
    return isinstance(n, int) and n >= SMALLEST and count <= MOST_SHARE * n


def _outside(u: Array, x: Array) -> Array:
    return x - matmul(u, matmul(adjoint(u), x))


def _divide(_: object, b: Array, *, start: Basis, t: Tridiagonal, transpose: bool) -> Array:
    """The Jacobian below is A - wⱼ on column j outside the subspace, and the identity within it."""
    (w, u), b = start, b.conj() if transpose else b
    x = b - (away := _outside(u, b)) + _outside(u, t.solve_shifted(w, away))
    return x.conj() if transpose else x


# U spans an invariant subspace if A U = U (Uᴴ A U). Among its orthonormal bases, take the one that
# is nearest to the start U₀, for which U₀ᴴ U is Hermitian. Edelman, Arias and Smith (1998), The
# geometry of algorithms with orthogonality constraints, section 4.8.
@computed_root(_divide)
def _subspace(u: Array, a: Array, *, start: Basis) -> Array:
    image, overlap = matmul(a, u), matmul(adjoint(start[1]), u)
    gauge = matmul(adjoint(u), u) + overlap - adjoint(overlap)
    gauge = add_to_diagonal(gauge, -jnp.ones_like(gauge[..., 0])) / 2
    return _outside(start[1], image - matmul(u, matmul(adjoint(u), image))) + matmul(
        start[1], gauge
    )


def _closed(a: Array, basis: Basis, bound: Array) -> Array:
    """The values, with those that are tied made equal. The small matrix cannot tell which are,
    because their errors come from all of A."""
    w, u = basis
    own = _ties.Rounding(w, bound, lambda mask: spectral.value_errors(a, u, w, u, mask))
    is_tied = _ties.are_tied(w, own.errors())
    return jnp.take_along_axis(w, is_tied.argmax(-1), -1)


def few_pairs(
    a: Array,
    chosen: slice,
    every_pair: Callable[[Array], Basis],
    attach: Callable[[Array, Basis], Basis],
) -> Basis:
    """`every_pair(a)` serves where the cut is within a tie. `attach` gives pairs a derivative."""
    constant, n = lax.stop_gradient(a), a.shape[-1]
    t = Tridiagonal.of(constant)
    first, stop = max(chosen.start - 1, 0), min(chosen.stop + 1, n)
    values, vectors = t.eigenpairs(first, stop - first)
    inner = slice(chosen.start - first, chosen.stop - first)
    w, u = start = values[..., inner], vectors[..., inner]
    bound = jnp.finfo(w.dtype).eps * t.norm()[..., None] / 2
    cuts = [i - first - 1 for i in (chosen.start, chosen.stop) if 0 < i < n]
    is_clear = jnp.diff(values)[..., cuts] > 2 * NEAREST_CUT * bound

    def from_subspace(a: Array) -> Basis:
        moving = _subspace(u, a := hermitian_part(a), start=start, t=t)
        small = matmul(adjoint(moving), matmul(a, moving))
        closed = _closed(constant, start, jnp.broadcast_to(bound, w.shape))
        small = add_to_diagonal(small - lax.stop_gradient(small), closed.astype(a.dtype))
        identity = add_to_diagonal(jnp.zeros_like(small), jnp.ones_like(small[..., 0]))
        y, turn = attach(small, (closed, identity))
        return w + (y - closed), matmul(moving, turn)

    def from_all(a: Array) -> Basis:
        w, v = every_pair(a)
        return w[..., chosen], v[..., chosen]

    return lax.cond(any_in_batch(~is_clear), from_all, from_subspace, a)
