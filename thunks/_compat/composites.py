"""Functions that JAX 0.12 keeps whole in a jaxpr, and earlier versions spell out."""

import re

from thunks._compat import Jaxpr, trace
from thunks._compat.programs import Equation, bind, context, source

_SOFTMAX = re.compile(r"(_softmax|_logsumexp_impl) at .*jax[/\\]_src")


def is_softmax(body: Jaxpr) -> bool:
    """Whether this is the body of JAX's own softmax or logsumexp, which have a `custom_jvp`."""
    return _SOFTMAX.match(source(body)) is not None


def expansion(eqn: Equation) -> Jaxpr | None:
    """What JAX compiles for a primitive such as `searchsorted`, with constants as first inputs."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    with context(eqn):
        return trace(lambda *xs: bind(eqn, xs), [v.aval for v in eqn.invars], lower=True)[0]
