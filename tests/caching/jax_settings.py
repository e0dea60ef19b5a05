"""JAX's settings, found by asking JAX."""

import contextlib
import functools

import jax

# Nothing can run under the first, and the others change a backend that has already started.
UNUSABLE = "jax_no_execution", "jax_no_tracing", "jax_platforms", "jax_enable_pgle"


@contextlib.contextmanager
def changed(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _other_values(name, value):
    kind, _, details = jax.config.meta[name]
    if kind is bool:
        return [not value]
    if kind is int and value is not None:
        return [value + 1]
    choices = details.get("enum_values") or details.get("enum_class") or ()
    return [choice for choice in choices if choice != value][:1]


@functools.cache
def trace_settings():
    """Each setting that makes `jit` trace again, with a value other than its present one."""
    traces = []
    f = jax.jit(lambda: traces.append(1))
    f.trace()
    found = {}
    for name, value in jax.config.values.items():
        for other in () if name in UNUSABLE else _other_values(name, value):
            traces.clear()
            # Some can be set only before the backend starts.
            with contextlib.suppress(RuntimeError, ValueError, Warning), changed(name, other):
                f.trace()
            if traces:
                found[name] = other
    return found
