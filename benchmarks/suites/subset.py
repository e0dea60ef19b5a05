"""Four eigenvectors, value and gradient, against all of them by our own eigh and by JAX's."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array

import thunks
from benchmarks.cases import gradient_case, positive_definite
from benchmarks.harness import Case, Function
from thunks import linalg


def _lowest(eigh: Function) -> Function:
    """The squares do not depend on the vectors' signs."""

    def pairs(a: Array) -> tuple[Array, Array]:
        w, v = eigh(a)
        return w[:4], v[:, :4] ** 2

    return pairs


def run(quick: bool) -> Iterator[Case]:
    n = 128 if quick else 1024
    args, plain = [positive_definite(n)], _lowest(jnp.linalg.eigh)
    ours, whole = _lowest(partial(linalg.eigh, subset_by_index=(0, 3))), _lowest(linalg.eigh)
    name, options = f"Four eigenvectors, n = {n}", {"tolerance": 1e-6}
    yield gradient_case(name, ours, {"our whole eigh": whole}, args, 2, **options)
    wrapped = thunks.with_rules(plain)
    yield gradient_case(f"{name}, under with_rules", wrapped, {"JAX's": plain}, args, 2, **options)
