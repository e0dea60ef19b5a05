"""Derivative rules for JAX with lazy, shareable cotangents."""

from thunks import blas, linalg, testing
from thunks._rules._custom_vjp import custom_vjp
from thunks._rules._explain import explain
from thunks._thunk import CachedThunk, Thunk, not_implemented, unthunk

__all__ = [
    "CachedThunk",
    "Thunk",
    "blas",
    "custom_vjp",
    "explain",
    "linalg",
    "not_implemented",
    "testing",
    "unthunk",
]
