"""Tracing the function behind `memoize`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.experimental import checkify

from thunks._base.flat import Arrays, scatter, select
from thunks._base.functions import name_of
from thunks._caching._computation import Computation, Store
from thunks._caching._fingerprint import Fingerprint
from thunks._caching._origin import CallOrigin, Statics, TreeDef
from thunks._compat import Aval, Jaxpr, Tracer, communicates, eval_jaxpr, flatten, trace
from thunks._compat.settings import records_errors
from thunks._jaxprs import equations


class AbstractCall(NamedTuple):
    """A function, and all of its arguments but the values of their arrays."""

    fn: Callable[..., object]
    tree: TreeDef
    avals: Sequence[Aval]
    statics: Statics

    def __call__(self, leaves: Arrays) -> object:
        args, kwargs = self.tree.unflatten(leaves)
        given = {where: x for where, x, _ in self.statics}
        kwargs |= {key: x for key, x in given.items() if isinstance(key, str)}
        return self.fn(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)


class StagedCall(NamedTuple):
    """A call as a jaxpr, whose first inputs are its constants."""

    jaxpr: Jaxpr
    consts: Arrays
    out_tree: TreeDef
    seconds: float = 0  # that the trace took
    on_host: Callable[..., Arrays] | None = None

    @property
    def closed_over(self) -> Arrays:
        """The tracers among the constants."""
        return [x for x in self.consts if isinstance(x, Tracer)]

    @property
    def has_refs(self) -> bool:
        return any(isinstance(v.aval, jax.ref.AbstractRef) for v in self.jaxpr.invars)

    def __call__(self, leaves: Arrays) -> object:
        return self.out_tree.unflatten(eval_jaxpr(self.jaxpr, (), *self.consts, *leaves))


@dataclass(slots=True)
class Prepared:
    """A computation, whose first arguments are the tracers that the function closes over."""

    computation: Computation
    out_tree: TreeDef
    has_checks: bool  # then the results are a `checkify.Error`, and the function's own
    seconds: float

    def unflatten(self, leaves: Arrays) -> object:
        results = self.out_tree.unflatten(leaves)
        if self.has_checks:
            error, results = results
            checkify.check_error(error)
        return results

    def release(self) -> None:
        """Frees the executables now. Derivatives refer back to the computation, in a cycle."""
        self.computation.derived.clear()


def stage(call: AbstractCall) -> StagedCall:
    """Traces the call, and refuses it if its arguments do not determine its result."""
    name, start = name_of(call.fn), time.perf_counter()
    try:
        staged = _trace(lambda *leaves: call(leaves), call.avals)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"memoize: JAX cannot trace {name}. If it uses NumPy, pass result_shape=; if it "
            "branches on an argument, list that in static_argnames."
        ) from error
    is_pure = not (staged.has_refs or communicates(staged.jaxpr))
    if not is_pure and not (staged.has_refs and records_errors()):
        raise TypeError(
            f"memoize: {name} uses a collective or a mutable reference, so its arguments do not "
            "determine its result. Move that out of the function."
        )
    return staged._replace(seconds=time.perf_counter() - start)


def _trace(fn: Callable[..., object], avals: Sequence[Aval]) -> StagedCall:
    out_trees = []

    def flat(*leaves: jax.Array) -> Arrays:
        results, out_tree = flatten(fn(*leaves))
        out_trees.append(out_tree)
        return results

    return StagedCall(*trace(flat, avals, prune=False), out_trees[0])


def prepare(
    call: AbstractCall, staged: StagedCall, store: Store, version: str | None, residuals: bool
) -> Prepared:
    """Makes a trace ready to be looked up in `store`."""
    jaxpr, consts, out_tree, seconds, on_host = staged
    is_traced = [isinstance(x, Tracer) for x in consts]
    avals = [*map(jax.typeof, select(consts, is_traced)), *call.avals]

    def on_arguments(*xs: jax.Array) -> object:
        merged = [c if x is None else x for c, x in zip(staged.consts, scatter(xs, is_traced))]
        results = eval_jaxpr(staged.jaxpr, (), *merged, *xs[sum(is_traced) :])
        return staged.out_tree.unflatten(results)

    if is_checked := _has_checks(jaxpr):  # a failed check is stored, and so fails on a hit too
        jaxpr, consts, out_tree, *_ = _trace(checkify.checkify(on_arguments), avals)
    elif any(is_traced):
        jaxpr, consts, *_ = _trace(on_arguments, avals)

    out_avals: list[Aval] = [v.aval for v in jaxpr.outvars]
    if on_host:
        types = [[(a.shape, str(a.dtype)) for a in xs] for xs in (avals, out_avals)]
        (fingerprint := Fingerprint(types)).leave_out()
    else:
        fingerprint = Fingerprint(jaxpr, consts)
    origin = CallOrigin(
        call.fn, version, call.tree, call.statics, fingerprint.is_opaque, [*avals, *out_avals]
    )
    name = name_of(call.fn)
    c = Computation(name, store, jaxpr, consts, fingerprint, origin, residuals, on_host)
    return Prepared(c, out_tree, is_checked, seconds)


def _has_checks(jaxpr: Jaxpr) -> bool:
    """Whether it calls `checkify.check`. A `debug_check` does nothing when it is compiled."""
    return bool(jaxpr.effects) and any(
        eqn.primitive.name == "check" and not eqn.params["debug"] for eqn in equations(jaxpr)
    )
