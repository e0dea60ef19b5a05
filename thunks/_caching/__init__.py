"""`memoize` and its stores, `cached_property` and `lru_cache`.

A call to a memoized function goes through these modules, in order:

- `_memo` finds the trace for the arguments' types, or has `_tracing` make one.
- The trace is a `_computation`: a jaxpr, and a `_fingerprint` that names it.
- Under a transformation, the `_lookup` primitive carries it and its `_derivatives`.
- A store, `_host` or `_device`, looks up the arguments' `_bytes`. The host may ask the `disk`.
"""
