"""The work that `compare` gives each function: its arguments, and the derivative that is taken."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from thunks._base.flat import PyTree
from thunks._base.functions import Function
from thunks._base.slot import arrays_in
from thunks._compat import Tracer, flatten
from thunks.testing._pose import argument_names, is_inexact, traced

Leaves = list[Array]
Parts = tuple[Leaves, ...]  # the value's leaves, and then those of each derivative


@dataclass(frozen=True)
class Arguments:
    """A call's leaves, by their places among the leaves of `(args, kwargs)`.

    Arrays and floats are passed to the compiled function, which could otherwise fold them as
    constants. All other leaves, such as strings and Python integers, stay as they are.
    """

    call: tuple[tuple[PyTree, ...], Mapping[str, PyTree]]
    moving: dict[int, Array]
    fixed: dict[int, Array]
    labels: dict[int, str]

    @classmethod
    def of(
        cls,
        functions: Sequence[Function],
        args: tuple[PyTree, ...],
        kwargs: Mapping[str, PyTree],
        argnums: Sequence[int],
    ) -> "Arguments":
        names = argument_names(functions[0], len(args))
        labels, moving, fixed, settings = {}, {}, {}, set()
        for place, ((part, *path), x) in enumerate(jax.tree.leaves_with_path((args, kwargs))):
            if isinstance(x, Tracer):
                raise TypeError(
                    "compare: an argument is traced. Call it outside jit, grad and vmap."
                )
            if isinstance(x, jax.ShapeDtypeStruct):
                raise TypeError(f"compare: an argument is {x}, which has no values. Pass an array.")
            if part.idx == 0 and path[0].idx in argnums and is_inexact(x):
                labels[place] = names[path[0].idx] + jax.tree_util.keystr(tuple(path[1:]))
                moving[place] = jax.device_put(x)
            elif _is_array(x) or isinstance(x, float | complex):
                fixed[place] = jax.device_put(x)
            is_attribute = isinstance(path[-1], jax.tree_util.GetAttrKey)
            if isinstance(x, float | np.generic) and (is_attribute or place in fixed):
                settings.add(place)
        self = cls((args, kwargs), moving, fixed, labels)
        if settings and not self._can_trace(functions):  # such as a dropout rate, read by an `if`
            moving, fixed = ({i: x[i] for i in x if i not in settings} for x in (moving, fixed))
            without = cls((args, kwargs), moving, fixed, labels)
            if (moving or not argnums) and without._can_trace(functions):
                return without
        return self

    @property
    def arrays(self) -> tuple[Leaves, Leaves]:
        return [*self.moving.values()], [*self.fixed.values()]

    def flatten(self, f: Function, paths: list[str] | None = None) -> Function:
        """`f` as a function from the two lists of arrays to the numbers that it returns.

        A call puts their places in the result, such as "['loss']", in `paths`.
        """
        leaves, tree = flatten(self.call)

        def flat(moving: Leaves, fixed: Leaves) -> Leaves:
            given = dict(zip([*self.moving, *self.fixed], [*moving, *fixed]))
            args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
            results = [
                (p, y) for p, y in jax.tree.leaves_with_path(f(*args, **kwargs)) if _is_number(y)
            ]
            if paths is not None:
                paths[:] = [jax.tree_util.keystr(path) for path, _ in results]
            return [y for _, y in results]

        return flat

    def _can_trace(self, functions: Sequence[Function]) -> bool:
        def call_all(*arrays: Leaves) -> list[Leaves]:
            return [self.flatten(f)(*arrays) for f in functions]

        return traced(call_all, self.arrays) is not None


def _is_array(x: object) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)
    return isinstance(x, Array)


def _is_number(y: object) -> bool:
    """Other results, such as strings and functions, are passed over. Hidden arrays must not be."""
    if _is_array(y) or isinstance(y, int | float | complex):
        return True
    if not callable(y) and arrays_in(y):
        raise TypeError(
            f"compare: a result of type {type(y).__name__} holds arrays, but is not a pytree, so "
            "they cannot be compared. Return the arrays, or register the class as a pytree."
        )
    return False


def random_like(rng: np.random.Generator, like: Sequence[PyTree]) -> Leaves:
    arrays = []
    for x in like:
        dtype, entries = jnp.result_type(x), rng.normal(size=np.shape(x))
        if jnp.issubdtype(dtype, jnp.complexfloating):
            entries = entries + 1j * rng.normal(size=np.shape(x))
        arrays.append(jax.device_put(np.asarray(entries, dtype), _sharding(x)))
    return arrays


def _sharding(x: PyTree) -> jax.sharding.Sharding | jax.P | None:
    """The type of a result names no devices, so those are the current mesh's."""
    if isinstance(x, Array):
        return x.sharding
    spec = getattr(getattr(x, "sharding", None), "spec", jax.P())
    return spec if any(spec) else None


def cotangents(rng: np.random.Generator, ys: Sequence[PyTree]) -> Leaves:
    """For the floating-point results. A real scalar's is 1, which gives its gradient."""
    dys = random_like(rng, [y for y in ys if is_inexact(y)])
    if len(dys) == 1 and dys[0].ndim == 0 and not jnp.iscomplexobj(dys[0]):
        return [jnp.ones_like(dys[0])]
    return dys


# Each mode takes the flat function, its two lists of arrays, a cotangent and a direction.


def value(f: Function, xs: Leaves, fixed: Leaves, dys: Leaves, dxs: Leaves) -> Parts:
    return (f(xs, fixed),)


def value_and_grad(f: Function, xs: Leaves, fixed: Leaves, dys: Leaves, dxs: Leaves) -> Parts:
    floats, pullback, ys = jax.vjp(_with_floats_apart(f, fixed), xs, has_aux=True)
    if len(floats) != len(dys) or any(map(_are_of_different_kinds, floats, dys)):
        raise AssertionError(
            "compare: the results are not all real, complex or integer in the same places. "
            "Make the functions return the same types."
        )
    dys = [dy if dy.dtype == y.dtype else dy.astype(y.dtype) for y, dy in zip(floats, dys)]
    return ys, *pullback(dys)


def jvp(f: Function, xs: Leaves, fixed: Leaves, dys: Leaves, dxs: Leaves) -> Parts:
    _, tangents, ys = jax.jvp(_with_floats_apart(f, fixed), (xs,), (dxs,), has_aux=True)
    return ys, tangents


def hvp(f: Function, xs: Leaves, fixed: Leaves, dys: Leaves, dxs: Leaves) -> Parts:
    def gradient(xs: Leaves) -> Parts:
        return value_and_grad(f, xs, fixed, dys, dxs)[::-1]

    gradients, products, ys = jax.jvp(gradient, (xs,), (dxs,), has_aux=True)
    return ys, gradients, products


def _with_floats_apart(f: Function, fixed: Leaves) -> Function:
    def apart(xs: Leaves) -> tuple[Leaves, Leaves]:
        ys = [y if isinstance(y, Array) else jnp.asarray(y) for y in f(xs, fixed)]
        return [y for y in ys if is_inexact(y)], ys

    return apart


def _are_of_different_kinds(y: Array, dy: Array) -> bool:
    return y.shape != dy.shape or (y.dtype.kind == "c") != (dy.dtype.kind == "c")
