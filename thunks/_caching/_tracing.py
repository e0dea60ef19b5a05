"""Tracing the function behind `memoize`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from thunks._caching._computation import Computation, Store
from thunks._caching._fingerprint import Fingerprint
from thunks._compat import Aval, Tracer, communicates, eval_jaxpr, flatten, trace, vary_as
from thunks._flat import Arrays, scatter, select
from thunks._functions import name_of, without_partial
from thunks._slot import holds_tracers


class Traced(NamedTuple):
    computation: Computation
    out_tree: Any


def closes_over_tracers(fn: Callable[..., Any], statics: object) -> bool:
    """Whether a tracer is in reach of `fn`: in a closure, or in a global of its module."""
    inner = inspect.unwrap(without_partial(fn))
    return holds_tracers([fn, inner, statics], getattr(inner, "__globals__", {}).get("__name__"))


def trace_call(
    fn: Callable[..., Any],
    store: Store,
    tree: Any,
    avals: Sequence[Aval],
    statics: tuple[Any, ...],
    result_shape: Any,
) -> tuple[Traced, Arrays]:
    """The computation, and the tracers that `fn` closes over. Those are its first operands."""
    name = name_of(fn)

    def call(leaves: Arrays) -> Any:
        args, kwargs = tree.unflatten(leaves)
        given = {where: x for where, x, _ in statics}
        kwargs |= {key: x for key, x in given.items() if isinstance(key, str)}
        return fn(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)

    partial = (repr(fn.args), repr(fn.keywords)) if isinstance(fn, functools.partial) else ()
    hidden = _Structure(tree), statics, partial
    if result_shape is not None:
        if closes_over_tracers(fn, statics):
            raise TypeError(
                f"memoize: {name} closes over a traced value, which a function with a "
                "result_shape cannot be keyed on. Pass the value as an argument."
            )
        return _on_host(name, call, store, avals, hidden, result_shape), []

    out_trees = []

    def flat(*leaves: Any) -> Arrays:
        results, out_tree = jax.tree.flatten(call(leaves))
        out_trees.append(out_tree)
        return results

    try:
        jaxpr, consts = trace(flat, avals, prune=False)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"memoize: JAX cannot trace {name}. If it uses NumPy, pass result_shape=; if it "
            "branches on an argument, list that in static_argnames."
        ) from error
    if communicates(jaxpr) or any(isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in consts):
        raise TypeError(
            f"memoize: {name} uses a collective or a mutable reference, so its arguments do not "
            "determine its result. Move that out of the function."
        )
    is_traced = [isinstance(x, Tracer) for x in consts]
    if closed_over := select(consts, is_traced):
        count, concrete = len(closed_over), [None if t else x for x, t in zip(consts, is_traced)]

        def opened(*xs: Any, inner: Any = jaxpr) -> Arrays:
            merged = [c if x is None else x for c, x in zip(concrete, scatter(xs, is_traced))]
            return eval_jaxpr(inner, (), *merged, *xs[count:])

        jaxpr, consts = trace(opened, [*map(jax.typeof, closed_over), *avals], prune=False)
    computation = Computation(name, store, jaxpr, consts, Fingerprint(jaxpr, consts), hidden)
    return Traced(computation, out_trees[0]), closed_over


class _Structure(NamedTuple):
    """A tree structure whose repr is ours, so that it stays the same between JAX versions."""

    tree: Any

    def __repr__(self) -> str:
        if (node := self.tree.node_data()) is None:
            return "*"
        return f"{node[0].__name__}({node[1]!r}, {[*map(_Structure, self.tree.children())]})"


def _on_host(
    name: str,
    call: Callable[[Arrays], Any],
    store: Store,
    avals: Sequence[Aval],
    hidden: Any,
    result_shape: Any,
) -> Traced:
    declared, out_tree = flatten(result_shape)
    if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in declared):
        raise TypeError(
            f"memoize: result_shape is {result_shape!r}. Pass jax.ShapeDtypeStruct(shape, dtype)."
        )
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in [*avals, *declared]):
        raise TypeError(
            f"memoize: {name} has a result_shape, so it works on NumPy arrays, which cannot hold "
            "a random key. Pass jax.random.key_data(key)."
        )
    shapes = [
        jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in declared
    ]

    def run(*leaves: Any) -> Arrays:
        results = out_tree.flatten_up_to(
            call([np.array(x, a.dtype) for x, a in zip(leaves, avals)])
        )
        results = [np.asarray(y, s.dtype) for y, s in zip(results, shapes)]
        if (got := [y.shape for y in results]) != (want := [s.shape for s in shapes]):
            raise ValueError(
                f"memoize: {name} returned shapes {got}, but result_shape says {want}. "
                "Make them agree."
            )
        return results

    def called_back(*leaves: Any) -> Arrays:
        return [vary_as(y, *avals) for y in jax.pure_callback(run, shapes, *leaves)]

    jaxpr, consts = trace(called_back, avals)
    fingerprint = Fingerprint([[(x.shape, str(x.dtype)) for x in xs] for xs in (avals, shapes)])
    fingerprint.leave_out()
    return Traced(Computation(name, store, jaxpr, consts, fingerprint, hidden, run), out_tree)
