"""Arrays as thunks: a pass over a jaxpr that forms a large product only if its entries are needed.

`_graph` reads the program, `_analysis` gives each value a form by the rules in `_primitives`,
`_plan` weighs each `_shortcut` against the program as written, and `_run` runs the result.
"""

from thunks._lazy._transform import lazily, lazy, transformed

__all__ = ["lazily", "lazy", "transformed"]
