"""Linear algebra whose derivatives are right at ties and singular points, and fast.

Leading axes are batch axes. A Hermitian input is read as `(a + a^H) / 2`, so its cotangent is
Hermitian. (`thunks.blas` reads one triangle.) Input outside an op's domain gives NaN.
"""

from thunks.linalg import _export_equations, _export_factorizations, _export_spectral
from thunks.linalg._export_equations import *  # noqa: F403
from thunks.linalg._export_factorizations import *  # noqa: F403
from thunks.linalg._export_spectral import *  # noqa: F403

__all__ = []
__all__ += _export_factorizations.__all__
__all__ += _export_spectral.__all__
__all__ += _export_equations.__all__
