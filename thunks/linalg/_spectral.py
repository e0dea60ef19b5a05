"""`Spectral`, and the functions of a Hermitian matrix."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._kernels import spectral
from thunks._ops.op import op, op_of_function, operands
from thunks.linalg._common import square
from thunks.linalg._eigh import Basis, eigenpairs
from thunks.linalg._factorization import Seal
from thunks.linalg._funmh import matrix_function
from thunks.linalg._null import on_range, within_rounding, within_rtol
from thunks.linalg._rootmh import Spectrum, root
from thunks.linalg._subspaces import project
from thunks.linalg._symmetric import evaluate, like

Function = Callable[..., Array]
Leaves = tuple[Array, Basis, Seal]


@op
def _factorize(a: ArrayLike) -> Basis:
    return spectral.eigh(lax.stop_gradient(jnp.asarray(a)))


@jax.jit
def _sealed(a: Array) -> tuple[Basis, Seal]:
    w, v = _factorize(a)
    return (w, v), Seal.of(a, w[..., None], v)


@jax.jit
def _unless_stale(a: Array, basis: Basis, seal: Seal) -> Basis:
    """`basis`, or NaN if the leaves are not those that were sealed."""
    w, v = basis
    if not (a.shape == v.shape == (*w.shape, *w.shape[-1:]) and seal.step.shape == w.shape[:-1]):
        raise ValueError(
            f"Spectral: it was rebuilt from leaves of shapes {a.shape}, {w.shape} and {v.shape}, "
            "which do not belong together. Make a new one from the matrix."
        )
    factor = seal.check(a, w[..., None], v)
    return w * factor.astype(w.dtype), v * factor.astype(v.dtype)


@jax.tree_util.register_pytree_node_class
class Spectral:
    """The eigendecomposition of a Hermitian matrix, made once for any number of uses.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`. You can differentiate any method
    with respect to `a`. That never factorizes again. The eigenvectors are not exposed, since they
    have no derivative at a tie.

    To train the matrix, make `a` the parameter and build this object inside the loss. An
    optimizer's step on the object itself would spoil its factors, so every method then gives NaN.

    Args:
        a: Hermitian matrices.

    >>> h = thunks.linalg.Spectral(jnp.diag(jnp.array([4.0, 1.0])))
    >>> print(h.eigenvalues, h.trace(jnp.sqrt), h.apply(jnp.reciprocal)[0, 0], h.projector(1)[1, 1])
    [1. 4.] 3.0 0.25 1.0
    """

    def __init__(self, a: ArrayLike) -> None:
        matrix = square("Spectral", a)
        basis, seal = _sealed(matrix)
        self._leaves: Leaves = matrix, basis, seal
        self._is_rebuilt = False

    def tree_flatten(self) -> tuple[Leaves, None]:
        return self._leaves, None

    @classmethod
    def tree_unflatten(cls, _: None, children: Leaves) -> Self:
        self = object.__new__(cls)
        a, basis, seal = children
        self._leaves, self._is_rebuilt = (a, basis, seal), True
        return self

    def __repr__(self) -> str:
        return f"Spectral({self._leaves[0]!r})"

    def _opened(self) -> tuple[Array, Basis]:
        """A loop or a branch may have given the leaves tangents, and an optimizer new values."""
        a, basis, seal = self._leaves
        if not self._is_rebuilt:
            return a, basis
        basis = _unless_stale(*lax.stop_gradient(self._leaves))
        return seal.attach(a), basis

    @property
    def eigenvalues(self) -> Array:
        """The ascending eigenvalues, whose derivatives are those of `eigvalsh(a, ties="nan")`."""
        a, basis = self._opened()
        return eigenpairs(a, None, basis, "nan")[0]

    def apply(self, f: Function, *params: object, rtol: ArrayLike | None = None) -> Array:
        """The function `f` of the matrix, as `funmh(f, a, *params, rtol=rtol)` gives it."""
        return _evaluate("Spectral.apply", f, *self._opened(), params, rtol)

    def trace(self, f: Function, *params: object, rtol: ArrayLike | None = None) -> Array:
        """The sum of `f` over the eigenvalues, as `trace_funmh` gives it."""
        return _evaluate("Spectral.trace", f, *self._opened(), params, rtol, summed=True)

    def projector(self, k: int, *, largest: bool = False) -> Array:
        """The projector onto the eigenvectors of the `k` smallest or `largest` eigenvalues."""
        return project("Spectral.projector", *self._opened(), k, largest)


def _evaluate(
    name: str,
    f: Function,
    a: Array,
    basis: Basis,
    params: tuple[object, ...],
    rtol: ArrayLike | None,
    *,
    summed: bool = False,
) -> Array:
    if not callable(f):
        raise TypeError(f"{name}: `f` must be a function, got {type(f).__name__}. Pass it first.")
    is_zero = None if rtol is None else within_rtol(name, basis[0], rtol)
    return evaluate(name, lambda w: f(w, *params), a, basis, is_zero, summed=summed)


def _factorized(name: str, a: ArrayLike) -> tuple[Array, Basis]:
    if callable(a):
        raise TypeError(f"{name}: the function comes first. Write {name}(f, a).")
    matrix = square(name, a)
    return matrix, _factorize(matrix)


@op_of_function(_factorize)
def funmh(f: Function, a: ArrayLike, *params: object, rtol: ArrayLike | None = None) -> Array:
    """Applies a function to a Hermitian matrix, by applying it to the eigenvalues.

    With `w, v = eigh(a)`, the result is `(v * f(w, *params)) @ v^H`. Unlike that expression, it has
    accurate derivatives of every order at and near tied eigenvalues. They need n² memory.

    Args:
        f: Maps the ascending eigenvalues, along the last axis, to as many real or complex values.
            It may combine elementwise functions with their sums, products, maxima and minima, as
            `softmax` does. With any other `f`, such as one that indexes or sorts, derivatives at a
            tie are those of `eigh`: right or NaN.
        a: Hermitian matrices.
        params: Further arguments of `f`. They are differentiable, and so is what it closes over.
        rtol: If given, eigenvalues within `rtol * max|eigenvalue|` of zero count as zeros and map
            to zero, and derivatives are taken at fixed rank.

    >>> print(thunks.linalg.funmh(lambda w, k: w**k, 3 * jnp.eye(2), 2).trace())
    18.0
    """
    return _evaluate("funmh", f, *_factorized("funmh", a), params, rtol)


@op_of_function(_factorize)
def trace_funmh(f: Function, a: ArrayLike, *params: object, rtol: ArrayLike | None = None) -> Array:
    """The sum of `f` over the eigenvalues of a Hermitian matrix, which is the trace of `funmh`.

    Derivatives of every order are right at tied eigenvalues too.

    Args:
        f: As in `funmh`.
        a: Hermitian matrices.
        params: Further arguments of `f`. They are differentiable, and so is what it closes over.
        rtol: As in `funmh`.

    >>> entropy = lambda p: thunks.linalg.trace_funmh(
    ...     jax.scipy.special.entr, jnp.diag(jnp.array([p, 1 - p, 0])), rtol=1e-6
    ... )
    >>> print(f"{jax.grad(entropy)(0.25):.4f}")  # log 3
    1.0986
    """
    return _evaluate("trace_funmh", f, *_factorized("trace_funmh", a), params, rtol, summed=True)


def _fixed(name: str, f: Function, a: ArrayLike) -> Array:
    matrix = square(name, a)
    return matrix_function(matrix, (), f=Partial(lambda _, w: f(w)), basis=_factorize(matrix))


def _root(name: str, a: ArrayLike, rtol: ArrayLike | None, *, inverse: bool) -> Array:
    matrix, basis = _factorized(name, a)
    if rtol is None:
        is_zero = within_rounding(matrix, basis, semidefinite=True)
    else:
        is_zero = within_rtol(name, basis[0], rtol)
    return root(matrix, spectrum=Spectrum(basis, is_zero), inverse=inverse)


def _power(p: Array, w: Array) -> Array:
    return w.astype(p.dtype) ** p


def _smooth_power(is_zero: Array, p: Array, w: Array) -> Array:
    """A whole positive power has derivatives at zero too, where those of `w ** p` are 0 · inf."""
    x = jnp.where(is_zero, w, 0).astype(p.dtype)
    at_zero = sum(jnp.where(p == k, x**k, 0) for k in range(1, 7))
    return on_range(Partial(_power), is_zero)(p, w) + at_zero


@op
def expmh(a: ArrayLike) -> Array:
    """The exponential of a Hermitian matrix.

    Args:
        a: Hermitian matrices.

    >>> print(thunks.linalg.expmh(jnp.zeros((2, 2))).trace())
    2.0
    """
    return _fixed("expmh", jnp.exp, a)


@op
def logmh(a: ArrayLike) -> Array:
    """The logarithm of a positive definite matrix.

    Args:
        a: Positive definite matrices. One that is singular to within rounding gives NaN.

    >>> print(jax.grad(lambda a: thunks.linalg.logmh(a).trace())(4 * jnp.eye(2))[0, 0])
    0.25
    """
    matrix, (w, v) = _factorized("logmh", a)
    w = jnp.where(within_rounding(matrix, (w, v), semidefinite=False), jnp.nan, w)
    return matrix_function(matrix, (), f=Partial(lambda _, w: jnp.log(w)), basis=(w, v))


@op
def sqrtmh(a: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """The square root of a positive semi-definite matrix.

    Derivatives of every order are right at and near tied eigenvalues.

    Args:
        a: Positive semi-definite matrices.
        rtol: Eigenvalues within `rtol * max|eigenvalue|` of zero count as zero. By default, only
            those within their own rounding error do. Derivatives treat the rank as fixed.

    >>> print(jax.grad(lambda a: thunks.linalg.sqrtmh(a)[0, 1])(4 * jnp.eye(2))[0, 1])
    0.125
    """
    return _root("sqrtmh", a, rtol, inverse=False)


@op
def invsqrtmh(a: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """The inverse square root of a positive semi-definite matrix, as for whitening.

    Eigenvalues that count as zero stay zero, so this is the pseudo-inverse of `sqrtmh(a)`.

    Args:
        a: Positive semi-definite matrices.
        rtol: As in `sqrtmh`.

    >>> print(thunks.linalg.invsqrtmh(jnp.diag(jnp.array([4.0, 0.0]))).diagonal())
    [0.5 0. ]
    """
    return _root("invsqrtmh", a, rtol, inverse=True)


@op
def powmh(a: ArrayLike, p: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """A Hermitian matrix to the power `p`.

    Args:
        a: Hermitian matrices, which must be positive semi-definite unless `p` is whole.
        p: The power. It is differentiable, and its axes are batch axes.
        rtol: As in `sqrtmh`. Without it, a whole positive power is differentiated at any rank.

    >>> print(thunks.linalg.powmh(jnp.diag(jnp.array([2.0, 0.0])), -2).diagonal())
    [0.25 0.  ]
    """
    matrix, power = square("powmh", a), jnp.asarray(p)
    power = power if jnp.issubdtype(power.dtype, jnp.inexact) else power.astype(matrix.real.dtype)
    real, _ = batch = operands("powmh", a=(matrix.real, "nn"), p=(power.real, "11"))
    shape = jnp.broadcast_shapes(*(x.shape for x in batch))
    matrix = jnp.broadcast_to(matrix.astype(like(matrix, real)), shape)
    power = jnp.broadcast_to(power.astype(like(power, real)), shape[:-2])[..., None]
    basis = _factorize(matrix)
    if rtol is None:
        is_zero = within_rounding(matrix, basis, semidefinite=power != power.round())
        f = Partial(_smooth_power, is_zero)
    else:
        f = on_range(Partial(_power), within_rtol("powmh", basis[0], rtol))
    return matrix_function(matrix, power, f=f, basis=basis)
