"""What `Cholesky`, `LU` and the plain functions share.

The factors are constants. Every function of them also takes the matrix, which its value never
reads: that is where the derivatives go, so nothing is factorized twice.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._compat import Tracer
from thunks._compat.traces import is_staging
from thunks._kernels.cholesky import CholeskyFactors
from thunks._kernels.lu import LUFactors
from thunks._kernels.products import matmul
from thunks._op import op
from thunks._rules import implicit
from thunks._thunk import CachedThunk
from thunks.linalg._common import solve_for

Factors = TypeVar("Factors", CholeskyFactors, LUFactors)
Method = TypeVar("Method", bound=Callable[..., Any])


def residual(x: Array, a: Array, b: Array) -> Array:
    return matmul(a, x) - b


@functools.cache
def solver(name: str) -> Callable[..., Array]:
    """A⁻¹ B. With `transposed`, the factors are those of Aᵀ."""

    def solve(a: Array, b: Array, *, factors: Factors, transposed: bool) -> Array:
        return factors.solve(b, transpose=transposed)

    def linear_solve(
        _: object, b: Array, *, factors: Factors, transposed: bool, transpose: bool
    ) -> Array:
        return factors.solve(b, transpose=transpose != transposed)

    return implicit(solve, residual, linear_solve=linear_solve, check=False, name=name)


def method(f: Method) -> Method:
    """`op` for a method, whose `self` is traced like an array."""
    f.__annotations__["self"] = ArrayLike
    return cast(Method, op(f))


class Factorization(Generic[Factors]):
    """A pytree of the matrix, its factors and the logarithm of its determinant.

    The logarithm is a leaf so that all its uses, in loops and behind `jit` too, add up to one
    cotangent, whose pullback inverts once.
    """

    _a: Array
    _factors: Factors
    _logarithm: Any

    def _attach(self, a: ArrayLike, z: ArrayLike | None) -> Any:
        """The logarithm as a function of `a`. Its pullback uses the inverse `z`, if given."""
        raise NotImplementedError

    def _start(self, given: Array, a: Array, factors: Factors) -> None:
        self._hold(a, factors, None)
        # In a compiled program an inverse that nobody needs is dropped.
        self._logarithm = self._attach(given, self._z() if is_staging() else None)

    def _hold(self, a: Array, factors: Factors, logarithm: Any) -> None:
        self._a, self._factors, self._logarithm = a, factors, logarithm
        self._z = CachedThunk(lambda: lax.stop_gradient(factors).inverse())

    def _shared_logarithm(self) -> Any:
        """In an eager derivative, asking for it shows that the inverse will be needed."""
        is_eager = not (is_staging() or isinstance(self._factors.diagonal, Tracer))
        if is_eager and isinstance(self._a, Tracer):
            return self._attach(self._a, self._z())
        return self._logarithm

    def _like(self, a: Array) -> Factors:
        """The factors as constants, with the dtype and rank to which the matrix was promoted."""

        def promote(x: Array) -> Array:
            x = lax.expand_dims(x, range(a.ndim - self._a.ndim))
            return x.astype(a.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x

        return cast(Factors, jax.tree.map(promote, lax.stop_gradient(self._factors)))

    def _solve(self, name: str, b: ArrayLike, trans: str) -> Array:
        def solve(a: Array, b: Array) -> Array:
            f = functools.partial(solver(name), factors=self._like(a), transposed=trans != "N")
            if trans == "N":
                return f(a, b)
            return f(a.mT, b) if trans == "T" else f(a.mT, b.conj()).conj()

        return solve_for(name, solve, self._a, "nn", b)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], None]:
        names = "_a", "_factors", "_logarithm"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def _unflatten(cls, _: None, children: Any) -> Self:
        self = object.__new__(cls)
        self._hold(*children)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unflatten, (None, (self._a, self._factors, self._logarithm))

    def __repr__(self) -> str:
        a = self._a
        what = f"{a.dtype}{list(a.shape)}" if hasattr(a, "dtype") else repr(a)
        return f"<thunks.linalg.{type(self).__name__} of {what}>"
