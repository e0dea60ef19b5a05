"""A tester for derivative rules, whether written with `thunks` or with JAX alone."""

from thunks.testing._check import check_rule
from thunks.testing._verdict import RuleError

__all__ = ["RuleError", "check_rule"]
