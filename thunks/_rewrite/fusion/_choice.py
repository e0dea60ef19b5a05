"""Which programs are fused. A gradient runs a fused program again, so it must be cheap."""

import math

import jax.numpy as jnp
import numpy as np

from thunks import _jaxprs as jaxprs
from thunks._compat import Aval
from thunks._compat.linalg import LINEAR_ALGEBRA
from thunks._jaxprs import Equation, Program

MOST_ENTRIES = 64 * 64
FEWEST_CALLS = 6  # a call or two of our other kernels costs less than a fused one and its repeat
_DIRECT = {"cholesky", "triangular_solve", "lu", "qr", "geqrf", "householder_product"}


def gains_by_fusion(program: Program) -> bool:
    """Whether it factorizes or solves with single small matrices, among much else that is cheap."""
    eqns = [*jaxprs.equations(program)]
    return (
        not jaxprs.opened(program)[0].effects
        and any(eqn.primitive.name in _DIRECT for eqn in eqns)
        and all(map(_suits, eqns))
        and _calls(program) >= FEWEST_CALLS
    )


def _calls(program: Program) -> int:
    """How many products, solves and factorizations it has."""

    def count(eqn: Equation) -> int:
        if isinstance(jaxprs.wiring(eqn), jaxprs.Solve):
            return 1
        return (eqn.primitive.name in ("dot_general", *_DIRECT)) + sum(
            map(_calls, jaxprs.programs(eqn))
        )

    return sum(map(count, jaxprs.opened(program)[0].eqns))


def _suits(eqn: Equation) -> bool:
    name, operands = eqn.primitive.name, [v.aval for v in eqn.invars]
    results = [v.aval for v in eqn.outvars]
    if not all(map(is_plain, operands + results)) or not all(map(is_small, results)):
        return False
    if name in _DIRECT:
        return all(is_small(a) and math.prod(a.shape[:-2]) == 1 for a in operands)
    if name == "dot_general":
        return all(map(is_small, operands))
    if jaxprs.programs(eqn) and not name.startswith("scatter"):
        is_solve = isinstance(jaxprs.wiring(eqn), jaxprs.Solve)
        return bool(jaxprs.inlined(eqn)) or jaxprs.has_own_rule(eqn) or is_solve
    # A checkpoint's policy must see a `name`, and `rng_uniform` would not repeat itself.
    return name not in (*LINEAR_ALGEBRA, "name", "rng_uniform") and not jaxprs.hides_its_code(eqn)


def is_plain(aval: Aval) -> bool:
    """Whether it is an array of real numbers, of a known size and on no mesh."""
    is_real = isinstance(dtype := getattr(aval, "dtype", None), np.dtype) and dtype.kind != "c"
    return is_real and all(isinstance(n, int) for n in aval.shape) and aval.sharding.mesh.empty


def is_small(aval: Aval) -> bool:
    return bool(aval.size <= MOST_ENTRIES)


def makes_a_matrix(eqn: Equation) -> bool:
    """Whether it is, or holds, a factorization, or a product or a solve with a matrix as result."""
    if eqn.primitive.name.startswith("thunks") or eqn.primitive.name in ("dot_general", *_DIRECT):
        results = (v.aval for v in eqn.outvars if jnp.issubdtype(v.aval.dtype, jnp.floating))
        return any(sum(n > 1 for n in a.shape) > 1 for a in results)
    return any(makes_a_matrix(e) for p in jaxprs.programs(eqn) for e in jaxprs.opened(p)[0].eqns)
