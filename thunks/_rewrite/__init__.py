"""`with_rules` and `grad`: this library's rules under code that was written without them."""

from thunks._rewrite._grad import grad, value_and_grad
from thunks._rewrite._with_rules import with_rules

__all__ = ["grad", "value_and_grad", "with_rules"]
