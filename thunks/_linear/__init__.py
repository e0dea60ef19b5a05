"""A derivative as one linear primitive, which rules and caches both bind."""

from thunks._linear._derivative import Derivative
from thunks._linear._primitive import derivative_p

__all__ = ["Derivative", "derivative_p"]
