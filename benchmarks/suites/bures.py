"""Finds the Bures-Wasserstein barycentre of the digits' class covariances, from the identity.

The data are Alpaydin and Kaynak's handwritten digits (UCI), as shipped with scikit-learn.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from sklearn.datasets import load_digits

from benchmarks.cases import positive_definite
from benchmarks.harness import Case, Function, require_agreement
from thunks.linalg import sqrtmh


def class_covariances() -> np.ndarray:
    images, labels = load_digits(return_X_y=True)
    return np.stack([np.cov(images[labels == digit].T) for digit in range(10)])


def loss(factor: Any, roots: Any, sqrt: Function = sqrtmh) -> Any:
    """The mean squared distance from `factor @ factor.T` to the classes."""
    x = factor @ factor.T
    overlap = jnp.linalg.trace(sqrt(roots @ x @ roots))
    return x.trace() + ((roots**2).sum((1, 2)) - 2 * overlap).mean()


def _by_eigh(a: Any) -> Any:
    w, v = jnp.linalg.eigh(a)
    return (v * jnp.sqrt(w)[:, None]) @ v.mT


def _reference(roots: np.ndarray, steps: int) -> np.ndarray:
    """Generalized Procrustes analysis, in SciPy: average the roots, each turned toward the mean."""
    factor = np.eye(64)
    for _ in range(steps):
        factor = np.mean([r @ scipy.linalg.polar(r @ factor)[0] for r in roots], 0)
    return factor


def run(quick: bool) -> Iterator[Case | str]:
    roots, steps = sqrtmh(class_covariances()), 10 if quick else 100
    plain = jax.value_and_grad(functools.partial(loss, sqrt=_by_eigh))
    step = jax.jit(jax.value_and_grad(loss))
    factor = jnp.eye(64)
    first, first_plain = step(factor, roots)[0], plain(factor, roots)[1][0, 0]
    for _ in range(steps):
        value, gradient = step(factor, roots)
        factor -= gradient / 2
    expected = _reference(np.asarray(roots), steps)
    error = require_agreement("thunks and SciPy", expected @ expected.T, factor @ factor.T, 1e-4)
    yield (
        f"From the identity, where plain JAX's gradient is {first_plain}, the loss falls from "
        f"{first:.2f} to {value:.2f}. The barycentre matches SciPy's to {error:.0e}."
    )
    # Plain JAX can only be timed where it works: on covariances made regular, away from ties.
    regular = sqrtmh(class_covariances() + np.eye(64))
    yield Case(
        "Barycentre step, regularized",
        jax.value_and_grad(loss),
        {"eigh": plain},
        [positive_definite(64), regular],
        0.95,
    )
