"""What we assume about jitted functions."""

import inspect
import itertools
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

_serial = itertools.count()


class JitFacts(NamedTuple):
    source: str  # as `programs.source` gives it for the jaxpr of a call
    is_inlined: bool  # then a call leaves no equation of its own
    required_static: list[str]  # the static arguments that have no default


def is_jitted(f: object) -> bool:
    return isinstance(f, jax.stages.Wrapped) and hasattr(f, "_jit_info")


def jit_facts(jitted: Any) -> JitFacts:
    info = jitted._jit_info
    inlined = info.inline is True or getattr(info.inline, "name", None) == "JAX_EARLY"
    parameters = info.fun_signature.parameters if info.fun_signature else {}
    optional = [key for key, p in parameters.items() if p.default is not inspect.Parameter.empty]
    static = info.static_argnames or [*map(str, info.static_argnums)]
    return JitFacts(info.fun_sourceinfo, inlined, [key for key in static if key not in optional])


def afresh() -> AbstractContextManager[None]:
    """A context in which `jit` has traced nothing yet."""
    return set_xla_metadata(thunks_trace=next(_serial))
