"""Tools to test and to time derivative rules, whether written with `thunks` or with JAX alone."""

from thunks.testing._check import check_rule
from thunks.testing._compare import compare
from thunks.testing._verdict import CheckWarning, InconclusiveError, RuleError

__all__ = ["CheckWarning", "InconclusiveError", "RuleError", "check_rule", "compare"]
