"""Which transformations are under way, and what they will do with a call."""

import contextlib
import enum
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.core import Tracer, eval_context
from jax.extend.core import find_top_trace, set_current_trace
from jax.interpreters import ad

Trace = Any  # JAX exports few of these classes


def current_trace() -> Trace:
    return find_top_trace(())


def open_traces() -> Iterator[Trace]:
    """This thread's current trace, then each one that encloses it."""
    trace = current_trace()
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


class _Kinds(NamedTuple):
    batching: type[Trace]
    staging: type
    evaluating: type


@functools.cache
def _kinds() -> _Kinds:
    """The classes of JAX's traces, found by watching it trace. No name is assumed."""
    found: list[type] = []
    with eval_context(), jax.disable_jit(False):
        watch = jax.vmap(lambda: found.extend(map(type, open_traces())), axis_size=1)
        jax.make_jaxpr(watch)()
    return _Kinds(*found)


def is_eager() -> bool:
    """Whether no transformation at all is under way."""
    return type(current_trace()) is _kinds().evaluating


def is_staging() -> bool:
    """Whether operations are being recorded into a jaxpr, as under `jit` and `scan`."""
    return _kinds().staging in map(type, open_traces())


def is_open(tracer: Tracer) -> bool:
    """Whether the tracer belongs to a transformation that is under way here."""
    return any(_owns(trace, tracer) for trace in open_traces())


def carries_tangent(tracer: Tracer) -> bool:
    return hasattr(tracer, "tangent")


def _owns(trace: Trace, tracer: Tracer) -> bool:
    """JAX resumes a `vmap` or a `jvp` inside a call with a new trace that has the same tag."""
    home = tracer._trace
    return home is trace or (
        type(home) is type(trace) is not _kinds().staging
        and getattr(home, "tag", home) is getattr(trace, "tag", trace)
    )


class Fate(enum.Enum):
    """The first thing, `vmap` aside, that happens to a call."""

    EVALUATED = enum.auto()
    DIFFERENTIATED = enum.auto()
    STAGED = enum.auto()  # so its rule may run later, when the traces around it have ended


def fate_of(operands: Sequence[object]) -> Fate:
    kinds = _kinds()
    for trace in open_traces():
        if type(trace) is kinds.staging:
            return Fate.STAGED
        if type(trace) is kinds.batching:
            operands = [trace.to_batch_info(x)[0] for x in operands]
        elif hasattr(trace, "to_primal_tangent_pair"):
            pairs = [*map(trace.to_primal_tangent_pair, operands)]
            if any(type(tangent) is not ad.Zero for _, tangent in pairs):
                return Fate.DIFFERENTIATED
            operands = [primal for primal, _ in pairs]
    return Fate.EVALUATED


def sharing_dispatch_entries() -> contextlib.AbstractContextManager[object]:
    """For a trace that is made again on every eager call.

    A jitted function that meets only plain arrays adds an entry to JAX's dispatch cache, keyed on
    the current trace, which says no more than "trace this call". Such entries would pile up and
    push the useful ones out, so all these traces work through a relay that has one key.
    """
    return set_current_trace(_Relay(current_trace()))  # type: ignore[arg-type]


class _Relay:
    """Passes everything on to a trace, except the attribute that JAX's caches take as the key."""

    _weakref = weakref.ref(Fate)  # any object that lives for ever

    def __init__(self, trace: Trace) -> None:
        self.parent_trace, self.process_primitive = trace, trace.process_primitive

    def __getattr__(self, name: str) -> object:
        return getattr(self.parent_trace, name)


class BatchAxis(Protocol):
    """What JAX tells a batching rule about its `vmap`."""

    name: Hashable
    size: int
    spmd_name: Any
    explicit_mesh_axis: Any


def named_batch_axes() -> list[tuple[Hashable, int]]:
    """The name and size of each enclosing `vmap` axis that has a name."""
    axes = (t.axis_data for t in open_traces() if type(t) is _kinds().batching)
    return [(axis.name, axis.size) for axis in axes if is_named(axis)]


def is_named(axis: BatchAxis) -> bool:
    return type(axis.name) is not object
