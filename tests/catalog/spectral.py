"""The ops that rest on a Hermitian eigendecomposition or an SVD."""

import jax.numpy as jnp

from thunks import linalg

OPS = {
    "eigh": "P", "eigvalsh": "P", "svd": "nk", "svdvals": "kn", "polar": "nk",
    "funmh": "P r", "expmh": "P", "logmh": "P", "sqrtmh": "P", "invsqrtmh": "P", "powmh": "P r",
}  # fmt: skip


def eigh(a):
    w, v = linalg.eigh(a)
    return w, v * v[..., :1, :].conj()  # which does not depend on the vectors' phases


def svd(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return s, u * vh.mT[..., :1, :]


def funmh(a, t):
    return linalg.funmh(lambda w, t: jnp.sin(t[..., None] * w), a, jnp.asarray(t))
