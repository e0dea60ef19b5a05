"""Every shipped op with sample arguments, for the tests that all of them must pass."""

import numpy as np

from tests.catalog import equations, factorizations, products, spectral
from tests.helpers import normal, positive_definite
from thunks import blas, linalg

# Each word is an argument: "s" a scalar, "r" a real one, "P" a positive definite matrix, "A" a
# well-conditioned one, and otherwise a letter for each axis.
BLAS = products.OPS
LINALG = factorizations.OPS | spectral.OPS | equations.OPS
OPS = BLAS | LINALG


def function(name):
    """The op, or its family's wrapper of that name, which makes the result unique and smooth."""
    modules = factorizations, spectral, equations, blas, linalg
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def arguments(name, rng, dtype=float, batch=(), **sizes):
    sizes = {"n": 6, "k": 2, "m": 3} | sizes
    square = (*batch, sizes["n"], sizes["n"])

    def make(word):
        if word == "P":
            return positive_definite(rng, square, dtype)
        if word == "A":
            return (
                normal(rng, square, dtype) / max(1, sizes["n"]) + 3 * np.eye(sizes["n"])
            ).astype(dtype)
        if word == "r":
            return normal(rng, batch, np.zeros((), dtype).real.dtype)
        return normal(rng, (*batch, *(sizes[d] for d in word.strip("s"))), dtype)

    return [make(word) for word in OPS[name].split()]
