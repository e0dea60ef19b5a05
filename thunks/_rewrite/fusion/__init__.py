"""One native call for the body of a loop over small matrices, and one for its gradient.

XLA would make a hundred calls for each step of a Kalman filter, and spend its time between them.
`_primitive` keeps the body whole under JAX's transformations. When JAX lowers it, `_stages` divides
it between XLA and the native interpreter, and `_translation` writes the interpreter's instructions.
"""

from thunks._rewrite.fusion._body import fusion_of

__all__ = ["fusion_of"]
