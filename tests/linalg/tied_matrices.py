"""Matrices with ties, and the closed forms that the tests of ties share."""

import jax
import numpy as np

from tests.helpers import adjoint, normal
from thunks import linalg


def pair(i, j):
    return np.outer(np.eye(3)[i], np.eye(3)[j]) + np.outer(np.eye(3)[j], np.eye(3)[i])


E01 = np.outer(np.eye(3)[0], np.eye(3)[1])


def forward(f):
    return lambda t: jax.jvp(f, (t,), (1.0,))[1]


def hermitian_function(f, a, module=linalg):
    w, v = module.eigh(a)
    return (v * f(w)[..., None, :]) @ v.mT.conj()


def gradient_of_function(f, slope, a, c):
    """Of Re sum(c * f(a)), by Daleckii and Krein's formula in double precision."""
    w, v = np.linalg.eigh(a.astype(np.promote_types(a.dtype, float)))
    x, y = w[..., None], w[..., None, :]
    is_near = abs(x - y) <= 1e-7 * (abs(x) + abs(y)) + 1e-14
    table = np.where(is_near, slope((x + y) / 2), (f(x) - f(y)) / np.where(is_near, 1, x - y))
    g = v @ (table * (adjoint(v) @ c.conj() @ v)) @ adjoint(v)
    return (g + adjoint(g)).conj() / 2


def rotated(rng, w, count, dtype=float):
    q = np.linalg.qr(normal(rng, (count, len(w), len(w)), np.promote_types(dtype, float)))[0]
    return (q * np.array(w) @ adjoint(q)).astype(dtype)


def errors_of(got, expected):
    """Relative, for each of a batch."""
    got, expected = (np.reshape(x, (len(x), -1)) for x in (got, expected))
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
