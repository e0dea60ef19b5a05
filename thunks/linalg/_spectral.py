"""`Spectral`, and the functions of a Hermitian matrix."""

from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._compat import eval_jaxpr, trace
from thunks._kernels import spectral
from thunks._op import Op, op, operands
from thunks.linalg._common import square
from thunks.linalg._eigh import Basis, eigenpairs
from thunks.linalg._funmh import Params, matrix_function, trace_function
from thunks.linalg._subspaces import project
from thunks.linalg._ties import largest

P = ParamSpec("P")
R = TypeVar("R")

Function = Callable[..., Array]


@op
def _factorize(a: ArrayLike) -> Basis:
    return spectral.eigh(lax.stop_gradient(jnp.asarray(a)))


@jax.tree_util.register_pytree_node_class
class Spectral:
    """The eigendecomposition of a Hermitian matrix, made once for any number of uses.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`. Derivatives of every method reach
    `a` with no second factorization. The eigenvectors are not exposed, since they have no
    derivative at a tie.

    Args:
        a: Hermitian matrices.

    >>> h = thunks.linalg.Spectral(jnp.diag(jnp.array([4.0, 1.0])))
    >>> print(h.eigenvalues, h.trace(jnp.sqrt), h.apply(jnp.reciprocal)[0, 0], h.projector(1)[1, 1])
    [1. 4.] 3.0 0.25 1.0
    """

    def __init__(self, a: ArrayLike) -> None:
        self._matrix = square("Spectral", a)
        self._factors = _factorize(self._matrix)

    def tree_flatten(self) -> tuple[tuple[Array, Basis], None]:
        return (self._matrix, self._factors), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Array, Basis]) -> Self:
        self = object.__new__(cls)
        self._matrix, self._factors = children
        return self

    def __repr__(self) -> str:
        return f"Spectral({self._matrix!r})"

    @property
    def _basis(self) -> Basis:
        return lax.stop_gradient(self._factors)  # a loop or a branch may have given them tangents

    @property
    def eigenvalues(self) -> Array:
        """The ascending eigenvalues, whose derivatives are those of `eigvalsh(a, ties="nan")`."""
        return eigenpairs("Spectral.eigenvalues", self._matrix, None, self._basis, "nan")[0]

    def apply(self, f: Function, *params: Any, rtol: ArrayLike | None = None) -> Array:
        """`funmh(f, a, *params, rtol=rtol)`."""
        return _evaluate(
            matrix_function, "Spectral.apply", f, self._matrix, self._basis, params, rtol
        )

    def trace(self, f: Function, *params: Any, rtol: ArrayLike | None = None) -> Array:
        """`trace_funmh(f, a, *params, rtol=rtol)`."""
        return _evaluate(
            trace_function, "Spectral.trace", f, self._matrix, self._basis, params, rtol
        )

    def projector(self, k: int, *, largest: bool = False) -> Array:
        """`projector(a, k, largest=largest)`."""
        return project("Spectral.projector", self._matrix, self._basis, k, largest)


def _evaluate(
    rule: Callable[[str], Function],
    name: str,
    f: Function,
    a: Array,
    basis: Basis,
    params: tuple[Any, ...],
    rtol: ArrayLike | None,
) -> Array:
    if not callable(f):
        raise TypeError(f"{name}: `f` must be a function, got {type(f).__name__}. Pass it first.")
    closed, arrays = _close(name, lambda w: f(w, *params), basis[0])
    closed = closed if rtol is None else _on_range(name, closed, basis[0], rtol)
    return rule(name)(a, arrays, f=closed, basis=basis)


def _close(name: str, f: Function, w: Array) -> tuple[Partial, list[Array]]:
    """Makes an argument of everything that `f` closes over, so that it is differentiated too."""

    def checked(w: Array) -> list[Array]:
        values = jnp.asarray(f(w))
        if values.shape != w.shape:
            raise ValueError(
                f"{name}: f maps eigenvalues of shape {w.shape} to shape {values.shape}. Make it "
                "elementwise, and give `a` the batch axes of the parameters."
            )
        return [values.astype(_like(values, w))]

    jaxpr, consts = trace(checked, [jax.typeof(w)])
    inexact = [jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in consts]

    def closed(others: list[Array], params: list[Array], w: Array) -> Array:
        sources = iter(others), iter(params)
        return eval_jaxpr(jaxpr, (), *(next(sources[i]) for i in inexact), w)[0]

    others, params = ([x for x, i in zip(consts, inexact) if i == kind] for kind in (False, True))
    return Partial(closed, others), params


def _like(x: Array, real: Array) -> np.dtype:
    """The dtype that is complex if `x` is, with the precision of `real`."""
    return np.promote_types(real.dtype, np.complex64) if jnp.iscomplexobj(x) else real.dtype


def _on_range(name: str, f: Partial, w: Array, rtol: ArrayLike) -> Partial:
    """`f` on the eigenvalues that are not numerically zero, and zero on those that are."""
    tolerance = jnp.asarray(rtol).astype(w.dtype)[..., None]
    if tolerance.ndim > w.ndim or any(
        m not in (1, n) for m, n in zip(tolerance.shape[::-1], w.shape[::-1])
    ):
        raise ValueError(
            f"{name}: rtol has shape {jnp.shape(rtol)}. Pass a number, or an array with the batch "
            f"axes of a, {w.shape[:-1]}."
        )
    return Partial(_masked, f, abs(w) <= jnp.broadcast_to(tolerance, w.shape) * largest(w))


def _masked(f: Partial, is_zero: Array, params: Params, w: Array) -> Array:
    # The stand-in for a zero is the eigenvalue that `f` is surest to be smooth at.
    return jnp.where(is_zero, 0, f(params, jnp.where(is_zero, _stand_in(w), w)))


def _stand_in(w: Array) -> Array:
    w = lax.stop_gradient(w)
    top = jnp.where(w[..., -1:] >= -w[..., :1], w[..., -1:], w[..., :1])
    return jnp.where(top == 0, 0.5, top)


def _traces_f(fn: Callable[P, R]) -> Op[P, R]:
    """Only the factorization is compiled ahead, since `f` may close over traced values."""
    fn.clear_cache = _factorize.clear_cache  # type: ignore[attr-defined]
    return cast(Op[P, R], fn)


def _call(rule: Any, name: str, f: Function, a: ArrayLike, params: Any, rtol: Any) -> Array:
    if callable(a):
        raise TypeError(f"{name}: the function comes first. Write {name}(f, a).")
    matrix = square(name, a)
    return _evaluate(rule, name, f, matrix, _factorize(matrix), params, rtol)


@_traces_f
def funmh(f: Function, a: ArrayLike, *params: Any, rtol: ArrayLike | None = None) -> Array:
    """The matrix function that applies `f(eigenvalues, *params)` to a Hermitian matrix.

    First and second derivatives are accurate at and near tied eigenvalues, in n² memory. Third
    derivatives are NaN at ties.

    Args:
        f: An elementwise function, which may return complex values.
        a: Hermitian matrices.
        params: Further arguments. They are differentiable, and so is whatever `f` closes over.
        rtol: If given, eigenvalues within `rtol * max|eigenvalue|` of zero map to zero, and
            derivatives are taken at fixed rank.

    >>> print(thunks.linalg.funmh(lambda w, k: w**k, 3 * jnp.eye(2), 2).trace())
    18.0
    """
    return _call(matrix_function, "funmh", f, a, params, rtol)


@_traces_f
def trace_funmh(f: Function, a: ArrayLike, *params: Any, rtol: ArrayLike | None = None) -> Array:
    """`sum(f(eigenvalues, *params))`, with first and second derivatives that are right at ties.

    Args:
        f: An elementwise function, which may return complex values.
        a: Hermitian matrices.
        params: Further arguments. They are differentiable, and so is whatever `f` closes over.
        rtol: If given, eigenvalues within `rtol * max|eigenvalue|` of zero are left out, and
            derivatives are taken at fixed rank.

    >>> entropy = lambda p: thunks.linalg.trace_funmh(
    ...     jax.scipy.special.entr, jnp.diag(jnp.array([p, 1 - p, 0])), rtol=1e-6
    ... )
    >>> print(f"{jax.grad(entropy)(0.25):.4f}")  # log 3
    1.0986
    """
    return _call(trace_function, "trace_funmh", f, a, params, rtol)


def _fixed(name: str, f: Function, a: ArrayLike) -> Array:
    matrix = square(name, a)
    return matrix_function(name)(matrix, (), f=Partial(lambda _, w: f(w)), basis=_factorize(matrix))


def _power(name: str, f: Function, a: Array, p: Params, rtol: ArrayLike | None) -> Array:
    w, _ = basis = _factorize(a)
    # Rounding alone gives a 2 x 2 matrix of rank one a second eigenvalue of more than 2 eps.
    rtol = max(w.shape[-1], 8) * jnp.finfo(w.dtype).eps if rtol is None else rtol
    return matrix_function(name)(a, p, f=_on_range(name, Partial(f), w, rtol), basis=basis)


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
        a: Positive definite matrices.

    >>> print(jax.grad(lambda a: thunks.linalg.logmh(a).trace())(4 * jnp.eye(2))[0, 0])
    0.25
    """
    return _fixed("logmh", jnp.log, a)


@op
def sqrtmh(a: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """The square root of a positive semi-definite matrix.

    Args:
        a: Positive semi-definite matrices.
        rtol: Eigenvalues within `rtol * max|eigenvalue|` of zero map to zero, and derivatives are
            taken at fixed rank. The default is `max(n, 8) * eps`.

    >>> print(jax.grad(lambda a: thunks.linalg.sqrtmh(a)[0, 1])(4 * jnp.eye(2))[0, 1])
    0.125
    """
    return _power("sqrtmh", lambda _, w: jnp.sqrt(w), square("sqrtmh", a), (), rtol)


@op
def invsqrtmh(a: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """The pseudo-inverse of `sqrtmh(a, rtol=rtol)`.

    Args:
        a: Positive semi-definite matrices.
        rtol: As in `sqrtmh`.

    >>> print(thunks.linalg.invsqrtmh(jnp.diag(jnp.array([4.0, 0.0]))).diagonal())
    [0.5 0. ]
    """
    return _power("invsqrtmh", lambda _, w: lax.rsqrt(w), square("invsqrtmh", a), (), rtol)


@op
def powmh(a: ArrayLike, p: ArrayLike, *, rtol: ArrayLike | None = None) -> Array:
    """A Hermitian matrix to the power `p`.

    Args:
        a: Hermitian matrices, which must be positive semi-definite unless `p` is whole.
        p: The power. It is differentiable, and its axes are batch axes.
        rtol: As in `sqrtmh`.

    >>> print(thunks.linalg.powmh(jnp.diag(jnp.array([2.0, 0.0])), -2).diagonal())
    [0.25 0.  ]
    """
    matrix, power = square("powmh", a), jnp.asarray(p)
    power = power if jnp.issubdtype(power.dtype, jnp.inexact) else power.astype(matrix.real.dtype)
    real, _ = batch = operands("powmh", a=(matrix.real, "nn"), p=(power.real, "11"))
    shape = jnp.broadcast_shapes(*(x.shape for x in batch))
    matrix = jnp.broadcast_to(matrix.astype(_like(matrix, real)), shape)
    power = jnp.broadcast_to(power.astype(_like(power, real)), shape[:-2])[..., None]
    return _power("powmh", lambda p, w: w.astype(p.dtype) ** p, matrix, power, rtol)
