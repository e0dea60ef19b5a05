"""Tracing the function behind `memoize`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import checkify

from thunks._base.flat import Arrays, scatter, select
from thunks._base.functions import name_of
from thunks._caching._computation import Computation, Store
from thunks._caching._fingerprint import Fingerprint
from thunks._caching._origin import Origin, Statics
from thunks._compat import Aval, Jaxpr, Tracer, communicates, eval_jaxpr, flatten, trace, vary_as
from thunks._compat.equations import has_checks
from thunks._compat.settings import records_errors, under_current_settings


class AbstractCall(NamedTuple):
    """A function, and all of its arguments but the values of their arrays."""

    fn: Callable[..., Any]
    tree: Any
    avals: Sequence[Aval]
    statics: Statics

    def __call__(self, leaves: Arrays) -> Any:
        args, kwargs = self.tree.unflatten(leaves)
        given = {where: x for where, x, _ in self.statics}
        kwargs |= {key: x for key, x in given.items() if isinstance(key, str)}
        return self.fn(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)


class TracedCall(NamedTuple):
    """A call as a jaxpr, whose first inputs are its constants."""

    jaxpr: Jaxpr
    consts: list[Any]
    out_tree: Any
    seconds: float = 0  # that the trace took
    on_host: Callable[..., Arrays] | None = None

    @property
    def closed_over(self) -> Arrays:
        """The tracers among the constants."""
        return [x for x in self.consts if isinstance(x, Tracer)]

    @property
    def has_refs(self) -> bool:
        return any(isinstance(v.aval, jax.ref.AbstractRef) for v in self.jaxpr.invars)

    def __call__(self, leaves: Arrays) -> Any:
        return self.out_tree.unflatten(eval_jaxpr(self.jaxpr, (), *self.consts, *leaves))


@dataclass(slots=True)
class Prepared:
    """A computation, whose first arguments are the tracers that the function closes over."""

    computation: Computation
    out_tree: Any
    has_checks: bool  # then the results are a `checkify.Error`, and the function's own
    seconds: float

    def unflatten(self, leaves: Arrays) -> Any:
        results = self.out_tree.unflatten(leaves)
        if self.has_checks:
            error, results = results
            checkify.check_error(error)
        return results

    def release(self) -> None:
        """Frees the executables now. Derivatives refer back to the computation, in a cycle."""
        self.computation.derived.clear()


def trace_call(call: AbstractCall) -> TracedCall:
    name, start = name_of(call.fn), time.perf_counter()
    try:
        traced = _trace(lambda *leaves: call(leaves), call.avals)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"memoize: JAX cannot trace {name}. If it uses NumPy, pass result_shape=; if it "
            "branches on an argument, list that in static_argnames."
        ) from error
    is_pure = not (traced.has_refs or communicates(traced.jaxpr))
    if not is_pure and not (traced.has_refs and records_errors()):
        raise TypeError(
            f"memoize: {name} uses a collective or a mutable reference, so its arguments do not "
            "determine its result. Move that out of the function."
        )
    return traced._replace(seconds=time.perf_counter() - start)


def _trace(fn: Callable[..., Any], avals: Sequence[Aval]) -> TracedCall:
    out_trees = []

    def flat(*leaves: Any) -> Arrays:
        results, out_tree = flatten(fn(*leaves))
        out_trees.append(out_tree)
        return results

    return TracedCall(*trace(flat, avals, prune=False), out_trees[0])


def prepare(
    call: AbstractCall, traced: TracedCall, store: Store, version: str | None, residuals: bool
) -> Prepared:
    """Makes a trace ready to be looked up in `store`."""
    jaxpr, consts, out_tree, seconds, on_host = traced
    is_traced = [isinstance(x, Tracer) for x in consts]
    avals = [*map(jax.typeof, select(consts, is_traced)), *call.avals]

    def opened(*xs: Any) -> Any:
        merged = [c if x is None else x for c, x in zip(traced.consts, scatter(xs, is_traced))]
        results = eval_jaxpr(traced.jaxpr, (), *merged, *xs[sum(is_traced) :])
        return traced.out_tree.unflatten(results)

    if is_checked := has_checks(jaxpr):  # a failed check is stored, and so fails on a hit too
        jaxpr, consts, out_tree, *_ = _trace(checkify.checkify(opened), avals)
    elif any(is_traced):
        jaxpr, consts, *_ = _trace(opened, avals)

    out_avals: list[Aval] = [v.aval for v in jaxpr.outvars]
    if on_host:
        types = [[(a.shape, str(a.dtype)) for a in xs] for xs in (avals, out_avals)]
        (fingerprint := Fingerprint(types)).leave_out()
    else:
        fingerprint = Fingerprint(jaxpr, consts)
    origin = Origin(
        call.fn, version, call.tree, call.statics, fingerprint.is_opaque, [*avals, *out_avals]
    )
    name = name_of(call.fn)
    c = Computation(name, store, jaxpr, consts, fingerprint, origin, residuals, on_host)
    return Prepared(c, out_tree, is_checked, seconds)


def trace_host_call(call: AbstractCall, result_shape: Any) -> TracedCall:
    """A callback to a function that JAX cannot trace."""
    name, avals = name_of(call.fn), call.avals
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

    @under_current_settings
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

    return TracedCall(*trace(called_back, avals), out_tree, on_host=run)
