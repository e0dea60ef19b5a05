"""What we assume about JAX's own linear algebra."""

import jax

from thunks._compat import Primitive

# The names of its factorizations and solves.
LINEAR_ALGEBRA = {p.name for p in vars(jax.lax.linalg).values() if isinstance(p, Primitive)}
LINEAR_ALGEBRA = (LINEAR_ALGEBRA | {"geqrf", "geqp3"}) - {"lu_pivots_to_permutation"}

# Before, the derivative of `cholesky_p` may read both triangles, although its value reads one.
CHOLESKY_MIRRORS_TANGENTS = jax.__version_info__ >= (0, 12)
