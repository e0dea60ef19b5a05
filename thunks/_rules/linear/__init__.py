"""Represents a derivative as one linear primitive, which both rules and caches use."""

from thunks._rules.linear._derivative import Derivative
from thunks._rules.linear._primitive import derivative_p

__all__ = ["Derivative", "derivative_p"]
