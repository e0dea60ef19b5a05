"""`with_rules`: our rules and kernels under code that calls JAX's."""

from thunks._rewrite._with_rules import with_rules

__all__ = ["with_rules"]
