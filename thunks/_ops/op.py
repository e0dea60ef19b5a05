"""What every shipped op does before its rule: compile, check shapes and promote."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from thunks._base.flat import Template
from thunks._base.registry import register
from thunks._compat import Aval
from thunks._compat.jitted import jit_facts
from thunks._rules.linear._record import OP_NAMES

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

Pullback = Callable[[Any], tuple[Any, ...]]
# Of a call that has failed. It may give other arguments to try.
Check = Callable[[tuple[object, ...], dict[str, object]], inspect.BoundArguments | None]


class Op(Generic[P, R]):
    """A jitted function with clearer errors.

    As attributes of a plain function, `lower` and `trace` would be copied by `functools.wraps`, and
    `jax.jit(jax.grad(op)).lower` would give the op rather than its gradient.
    """

    __slots__ = "__dict__", "__weakref__", "_check", "_jitted"
    __name__: str

    def __init__(self, fn: Callable[P, R], jitted: Any, check: Check) -> None:
        functools.update_wrapper(self, fn)
        self._jitted, self._check = jitted, check

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return self._jitted(*args, **kwargs)
        except (TypeError, ValueError):  # looking first would slow every good call
            if (mended := self._check(args, kwargs)) is None:
                raise
        return self(*mended.args, **mended.kwargs)

    clear_cache = property(lambda self: self._jitted.clear_cache)
    eval_shape = property(lambda self: self._jitted.eval_shape)
    lower = property(lambda self: self._jitted.lower)
    trace = property(lambda self: self._jitted.trace)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])

    def __repr__(self) -> str:
        return f"<thunks op {self.__name__}>"


def op(fn: Callable[P, R]) -> Op[P, R]:
    """Puts `fn` under `jit`, so that eager calls trace its rule once rather than each time.

    The arguments not annotated as `ArrayLike` are static. Unless its name is private, `explain`
    reports the rules that it calls under that name.
    """
    signature = inspect.signature(fn)
    static = [key for key, p in signature.parameters.items() if p.annotation not in _ARRAYS]

    @functools.wraps(fn)
    def placed(*args: P.args, **kwargs: P.kwargs) -> R:
        for key, x in signature.bind(*args, **kwargs).arguments.items():
            if x is None and signature.parameters[key].annotation == _ARRAYS[0]:
                raise TypeError(f"{fn.__name__}: {key} is None. Pass an array.")
        template, arrays = Template.split((args, kwargs), lambda x: isinstance(x, jax.Array))
        sharded = [t for t in map(jax.typeof, arrays) if t.sharding.mesh.explicit_axes]
        if not sharded:
            return fn(*args, **kwargs)

        def of_arrays(*arrays: jax.Array) -> R:
            args, kwargs = template.fill(iter(arrays))
            return fn(*args, **kwargs)

        return _explicitly_sharded(
            of_arrays, arrays, max(sharded, key=lambda t: (any(t.sharding.spec), t.ndim))
        )

    jitted = register(jax.jit(placed, static_argnames=static))
    if not fn.__name__.startswith("_"):
        OP_NAMES[jit_facts(jitted).source] = fn.__qualname__
    return Op(fn, jitted, functools.partial(_check_call, fn.__name__, signature, static))


def op_of_function(compiled_part: Op[..., Any]) -> Callable[[Callable[P, R]], Op[P, R]]:
    """`op` for an `fn` whose first argument is a function, which may close over traced values.

    So a call traces `fn` afresh. `lower` and its kin compile it whole, with the function static.
    """

    class Uncompiled(Op[P, R]):
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
            return vars(self)["__wrapped__"](*args, **kwargs)

        def clear_cache(self) -> None:
            self._jitted.clear_cache()
            compiled_part.clear_cache()

    return lambda fn: Uncompiled(fn, register(jax.jit(fn, static_argnums=0)), lambda *_: None)


def _check_call(
    name: str,
    signature: inspect.Signature,
    static: list[str],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> inspect.BoundArguments | None:
    """Raises for the mistakes that `jit` would report in its own terms, or makes a list a tuple."""
    parameters = signature.parameters
    try:
        given = signature.bind_partial(*args, **kwargs).arguments
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        keyword = [key for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
        by_position = ", ".join(key for key in parameters if key not in keyword)
        by_keyword = f", and by keyword only {', '.join(keyword)}" if keyword else ""
        raise TypeError(f"{name}: {error}. Pass {by_position}{by_keyword}.") from None

    for key, x in given.items():
        if key not in static:
            if any(isinstance(leaf, str) for leaf in jax.tree.leaves(x)):
                raise TypeError(f"{name}: {key} is {x!r}. Pass an array.") from None
        elif parameters[key].annotation in _INTEGERS and isinstance(x, list | np.ndarray):
            bound.arguments[key] = tuple(np.ravel(x).tolist())
            return bound
        elif isinstance(x, jax.Array) or not isinstance(x, Hashable):
            what = "an array" if hasattr(x, "shape") else f"a {type(x).__name__}"
            default = parameters[key].default
            example = "" if default is signature.empty else f", such as {default!r}"
            spare = [f"{k}=" for k in parameters if k not in static and k not in given]
            other = f", or give the array by keyword: {' or '.join(spare)}" if spare else ""
            raise TypeError(
                f"{name}: {key} is {what}, but must be known when the op is compiled. "
                f"Pass a Python value{example}{other}."
            ) from None
    return None


_ARRAYS = (jax.typing.ArrayLike, jax.typing.ArrayLike | None)
_INTEGERS = (Sequence[int], Sequence[int] | None)


def _explicitly_sharded(fn: Callable[..., R], arrays: list[jax.Array], widest: Aval) -> R:
    """Lets the compiler place the intermediates, so that no rule has to name their shardings."""
    mesh = widest.sharding.mesh

    def like_widest(y: jax.ShapeDtypeStruct) -> NamedSharding:
        spec = [
            s if m == n else None
            for s, m, n in zip(widest.sharding.spec, widest.shape[:-1], y.shape)
        ]
        return NamedSharding(mesh, PartitionSpec(*spec))

    with jax.sharding.use_abstract_mesh(mesh):
        try:
            shardings = jax.tree.map(lambda y: y.sharding, jax.eval_shape(fn, *arrays))
        except Exception:  # JAX finds the result's sharding ambiguous
            shapes = jax.eval_shape(fn, *(jax.reshard(x, PartitionSpec()) for x in arrays))
            shardings = jax.tree.map(like_widest, shapes)
        return jax.sharding.auto_axes(fn, out_sharding=shardings)(*arrays)


def operands(name: str, *, inexact: bool = False, **arguments: tuple[Any, str]) -> list[Any]:
    """Checks the shapes of the arguments, and gives them one dtype and one number of batch axes.

    Each argument comes with a letter for each of its trailing axes, and equal letters mean equal
    sizes. A scalar has none, but may have a "1" for each axis that it needs in order to broadcast.
    """
    given = {key: jnp.asarray(x) for key, (x, _) in arguments.items() if x is not None}
    core = {key: arguments[key][1].strip("1") for key in given}

    sizes: dict[str, Any] = {}
    batches = {key: x.shape[: x.ndim - len(core[key])] for key, x in given.items()}
    fits = all(
        x.ndim >= len(core[key])
        and all(
            sizes.setdefault(d, n) == n for d, n in zip(core[key], x.shape[len(batches[key]) :])
        )
        for key, x in given.items()
    )
    try:
        rank = len(jnp.broadcast_shapes(*batches.values()))
    except ValueError:
        fits = False
    if not fits:
        got = ", ".join(
            f"{key} has shape {x.shape}" for key, x in given.items() if x.ndim or core[key]
        )
        want = ", ".join(f"{key} ({', '.join(['...', *core[key]])})" for key in given if core[key])
        raise ValueError(f"{name}: {got}. Pass {want}, with leading axes that broadcast.")

    dtype = jnp.result_type(*given.values())
    if inexact:
        dtype = jax.eval_shape(jnp.sqrt, jax.ShapeDtypeStruct((), dtype)).dtype

    def align(key: str) -> jax.Array:
        x = given[key].astype(dtype)
        if x.ndim == 0:
            return x
        ones = (1,) * arguments[key][1].count("1")
        return x.reshape((1,) * (rank - len(batches[key])) + x.shape + ones)

    return [align(key) if key in given else None for key in arguments]
