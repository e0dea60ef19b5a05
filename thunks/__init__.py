"""Derivative rules for JAX with lazy, shareable cotangents."""

from thunks._rules._custom_vjp import custom_vjp
from thunks._rules._explain import explain
from thunks._thunk import CachedThunk, Thunk, not_implemented, unthunk

__all__ = [
    "CachedThunk",
    "Thunk",
    "custom_vjp",
    "explain",
    "not_implemented",
    "unthunk",
]
