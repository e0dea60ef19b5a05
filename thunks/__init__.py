"""Derivative rules for JAX with lazy, shareable cotangents."""

from thunks import blas, linalg, testing
from thunks._base.registry import clear_caches
from thunks._caching._cached_property import cached_property
from thunks._caching._lru_cache import lru_cache
from thunks._caching._memoize import memoize
from thunks._kernels.config import __version__, show_config
from thunks._lazy import lazy
from thunks._rewrite import grad, value_and_grad, with_rules
from thunks._rules import custom_vjp, explain, implicit, scalar_rule, tangent
from thunks._thunk import CachedThunk, Thunk, not_implemented, unthunk

__all__ = [
    "CachedThunk",
    "Thunk",
    "__version__",
    "blas",
    "cached_property",
    "clear_caches",
    "custom_vjp",
    "explain",
    "grad",
    "implicit",
    "lazy",
    "linalg",
    "lru_cache",
    "memoize",
    "not_implemented",
    "scalar_rule",
    "show_config",
    "tangent",
    "testing",
    "unthunk",
    "value_and_grad",
    "with_rules",
]
