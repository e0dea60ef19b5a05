"""The API for rule authors, and the engine under it."""

from thunks._rules._custom_vjp import custom_vjp
from thunks._rules._implicit import implicit

__all__ = ["custom_vjp", "implicit"]
