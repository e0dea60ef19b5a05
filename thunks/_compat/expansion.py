"""The primitives that JAX expands into ordinary ones before it compiles."""

from jax import Array

from thunks._compat import Jaxpr, eval_jaxpr, trace


def needs_expansion(jaxpr: Jaxpr) -> bool:
    """Whether it has such a primitive, and can be evaluated from its inputs alone."""
    return bool(jaxpr.is_high) and not jaxpr.constvars


def expanded(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """The jaxpr that JAX compiles in its place, and the constants that lead that one's inputs."""
    avals = [v.aval for v in jaxpr.invars]
    return trace(lambda *args: eval_jaxpr(jaxpr, (), *args), avals, lower=True)
