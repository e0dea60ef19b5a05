"""What `Cholesky` and `LU` share.

The factors are constants. Every function of them also takes the matrix, which is where the
derivatives go, so nothing is factorized twice. Neither values nor rules read its entries. So an
object does not keep them, and has no second array for its factors to disagree with.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from thunks._compat import Tracer
from thunks._compat.traces import is_staging
from thunks._kernels.cholesky import CholeskyFactors
from thunks._kernels.lu import LUFactors
from thunks._ops.op import op
from thunks._thunk import CachedThunk
from thunks.linalg._common import diagonal, hermitian_part, solve_for
from thunks.linalg._solve import solution

Factors = TypeVar("Factors", CholeskyFactors, LUFactors)
Logarithm = TypeVar("Logarithm")
Method = TypeVar("Method", bound=Callable[..., object])


def method(f: Method) -> Method:
    """`op` for a method, whose `self` is traced like an array."""
    f.__annotations__["self"] = ArrayLike
    return cast(Method, op(f))


def part_of(public: str) -> Callable[[Method], Method]:
    """`method` for the compiled part of a public method, whose name `explain` then gives."""

    def decorate(f: Method) -> Method:
        f.__name__ = f.__qualname__ = public
        return method(f)

    return decorate


class Seal(NamedTuple):
    """Shows whether an object's leaves were changed, after which its factors are stale.

    Derivatives see the matrix as A + step W, for a fixed W. So an update along a gradient moves
    `step` from 0, whichever entries it changes. Other changes show in the sums of the rows of some
    blocks, each of which has n rows.
    """

    step: Array
    sample: Array  # as square roots, so that scaling or averaging all leaves does not keep it right

    @staticmethod
    def of(*blocks: Array) -> "Seal":
        sample = jnp.sqrt(_sample(blocks))
        return Seal(jnp.zeros_like(sample.sum((-2, -1))), sample)

    def attach(self, a: Array) -> Array:
        """`a`, with the derivative that goes to `step`."""
        if not isinstance(self.step, Tracer):
            return a
        return _with_step(a, self.step)

    def check(self, *blocks: Array) -> Array:
        """A factor for results, and so for their derivatives: NaN if any matrix is stale, or 1."""
        sample = _sample(blocks)
        # The leaves may have been cast, and XLA may compute an entry twice, in different ways.
        tolerance = max(float(jnp.finfo(sample.dtype).eps) ** 0.5, 1e-6)
        change = abs(self.sample * abs(self.sample) - sample)
        is_changed = change > tolerance * sample.max(-1, keepdims=True, initial=0)
        is_stale = is_changed.any() | (self.step != 0).any()
        return jnp.where(is_stale, jnp.nan, jnp.ones((), sample.dtype))


def _sample(blocks: tuple[Array, ...]) -> Array:
    """Sums of sizes, which cannot cancel but depend on the signs too."""
    sizes = (abs(x) / 2 + x.real / 4 + x.imag / 8 for x in lax.stop_gradient(blocks))
    return jnp.stack([x.sum(-1) for x in sizes], -2)


def _edges(factors: Factors) -> tuple[Array, ...]:
    """What a seal samples, in n steps. Any other entries still make the factors of some matrix."""
    packed = factors[0]
    return diagonal(packed)[..., None], packed[..., -1:, :].mT, factors.diagonal[..., None]


@jax.custom_jvp
def _standing_for(packed: Array, a: Array) -> Array:
    """The square array of the factors, with the derivative of the matrix."""
    return packed


@_standing_for.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _standing_for(*primals), tangents[1]


def parts(a: Array, factors: Factors) -> tuple[Array, Factors, Seal]:
    """The leaves of an object, all but the logarithm."""
    return _standing_for(factors[0], a), _joined(None, factors), Seal.of(*_edges(factors))


@jax.custom_jvp
def _with_step(a: Array, step: Array) -> Array:
    return a


@functools.partial(_with_step.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, _), (da, dstep) = primals, tangents
    if isinstance(dstep, SymbolicZero):
        return a, da
    # W is Hermitian and has no pattern, so that no gradient that arises is orthogonal to it.
    angles = jnp.arange(1, a.shape[-1] + 1, dtype=dstep.dtype) ** 1.5
    angles = angles[:, None] * jnp.sqrt(angles)[None]
    w = hermitian_part(
        jnp.exp(1j * angles.astype(a.dtype)) if jnp.iscomplexobj(a) else jnp.cos(angles)
    )
    change = dstep.astype(a.dtype)[..., None, None] * jnp.broadcast_to(w, a.shape)
    return a, change if isinstance(da, SymbolicZero) else da + change


def sealed(f: Method) -> Method:
    """A public method, which checks an object that was rebuilt from leaves before it trusts it."""

    @functools.wraps(f)
    def checked(
        self: "Factorization[Factors, Logarithm]", *args: object, **kwargs: object
    ) -> object:
        if not self._is_rebuilt:
            return f(self, *args, **kwargs)
        factor = self._check()
        return jax.tree.map(
            lambda y: y * factor.astype(y.dtype), f(self._opened(), *args, **kwargs)
        )

    return cast(Method, checked)


class Factorization(Generic[Factors, Logarithm]):
    """A pytree of the factors, the logarithm of the determinant and a seal.

    `_a` is the square array of the factors, which stands for the matrix in derivatives.
    The logarithm is a leaf so that all its uses, in loops and behind `jit` too, add up to one
    cotangent, whose pullback inverts once.
    """

    _a: Array
    _rest: Factors  # with None in the place of that array
    _logarithm: Logarithm
    _seal: Seal
    _is_rebuilt = False

    def _attach(self, a: ArrayLike, z: ArrayLike | None) -> Logarithm:
        """The logarithm as a function of `a`. Its pullback uses the inverse `z`, if given."""
        raise NotImplementedError

    def _start(self, given: Array, a: Array, rest: Factors, seal: Seal) -> None:
        self._hold(a, rest, cast(Logarithm, None), seal)
        # In a compiled program an inverse that nobody needs is dropped.
        self._logarithm = self._attach(given, self._z() if is_staging() else None)

    def _hold(self, a: Array, rest: Factors, logarithm: Logarithm, seal: Seal) -> None:
        self._a, self._rest, self._logarithm, self._seal = a, rest, logarithm, seal
        self._z = CachedThunk(lambda: _joined(a, rest).inverse())

    @method
    def _check(self) -> Array:
        """`Seal.check`, once the leaves have the shapes that they were made with."""
        a, name = self._a, type(self).__name__
        is_square = getattr(a, "ndim", 0) >= 2 and a.shape[-1] == a.shape[-2]
        fresh = is_square and jax.eval_shape(type(self), jax.ShapeDtypeStruct(a.shape, a.dtype))
        if _layout(self) != _layout(fresh):
            raise ValueError(
                f"{name}: its leaves do not belong together. They are {', '.join(_layout(self))}. "
                f"Change the matrix and make a new {name} of it, rather than changing its leaves."
            )
        return self._seal.check(*_edges(_joined(a, self._rest)))

    def _opened(self) -> Self:
        """A trusted twin, whose derivatives also reach the seal. It shares the inverse."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _is_rebuilt=False, _a=self._seal.attach(self._a))
        twin._logarithm = jax.tree.map(
            lambda y: self._seal.attach(y[..., None, None])[..., 0, 0], self._logarithm
        )
        return twin

    def _shared_logarithm(self) -> Logarithm:
        """In an eager derivative, asking for it shows that the inverse will be needed."""
        is_eager = not (is_staging() or isinstance(self._rest.diagonal, Tracer))
        if is_eager and isinstance(self._a, Tracer):
            return self._attach(self._a, self._z())
        return self._logarithm

    def _like(self, a: Array) -> Factors:
        """The factors as constants, with the dtype and rank to which the matrix was promoted."""

        def promote(x: Array) -> Array:
            x = lax.expand_dims(x, range(a.ndim - self._a.ndim))
            return x.astype(a.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x

        return cast(Factors, jax.tree.map(promote, _joined(self._a, self._rest)))

    def _solve(self, name: str, b: ArrayLike, trans: str) -> Array:
        def solve(a: Array, b: Array) -> Array:
            f = functools.partial(solution, factors=self._like(a), transposed=trans != "N")
            if trans == "N":
                return f(a, b)
            return f(a.mT, b) if trans == "T" else f(a.mT, b.conj()).conj()

        return solve_for(name, solve, self._a, "nn", b)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[object, object]], None]:
        names = "_a", "_rest", "_logarithm", "_seal"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def _unflatten(cls, _: None, children: Iterable[Any]) -> Self:
        self = object.__new__(cls)
        self._hold(*children)
        self._is_rebuilt = True
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return self._unflatten, (None, (self._a, self._rest, self._logarithm, self._seal))

    def __repr__(self) -> str:
        a = self._a
        what = f"{a.dtype}{list(a.shape)}" if hasattr(a, "dtype") else repr(a)
        return f"<thunks.linalg.{type(self).__name__} of {what}>"


def _joined(packed: Array | None, rest: Factors) -> Factors:
    """The factors as constants, with `packed` as their square array."""
    return lax.stop_gradient(type(rest)(packed, *rest[1:]))  # type: ignore[arg-type]


def _layout(tree: object) -> list[str]:
    return [
        f"{'inexact' if jnp.issubdtype(x.dtype, jnp.inexact) else x.dtype}{list(x.shape)}"
        for x in jax.tree.leaves(tree)
        if hasattr(x, "dtype")
    ]
