"""Gives functions their own derivative rules. `notes/contributing.md` follows a call through it."""

from thunks._rules._custom_vjp import custom_vjp
from thunks._rules._explain import explain
from thunks._rules._implicit import implicit
from thunks._rules._scalar_rule import scalar_rule
from thunks._rules._tangent import tangent

__all__ = ["custom_vjp", "explain", "implicit", "scalar_rule", "tangent"]
