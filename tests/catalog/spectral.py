"""The ops that rest on a Hermitian eigendecomposition or an SVD."""

import jax.numpy as jnp
import numpy as np
import scipy.linalg as sl

from thunks import linalg

OPS = {
    "eigh": "P", "eigvalsh": "P", "svd": "nk", "svdvals": "kn", "polar": "nk",
    "funmh": "P r", "expmh": "P", "logmh": "P", "sqrtmh": "P", "invsqrtmh": "P", "powmh": "P r",
    "trace_funmh": "P r", "projector": "P", "low_rank": "nk", "Spectral": "P",
}  # fmt: skip


def eigh(a):
    w, v = linalg.eigh(a)
    return w, v * v[..., :1, :].conj()  # which does not depend on the vectors' phases


def svd(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return s, u * vh.mT[..., :1, :]


def funmh(a, t):
    return linalg.funmh(lambda w, t: jnp.sin(t[..., None] * w), a, jnp.asarray(t))


def trace_funmh(a, t):
    return linalg.trace_funmh(lambda w, t: jnp.sin(t[..., None] * w), a, jnp.asarray(t))


def projector(a):
    return linalg.projector(a, a.shape[-1] // 2)


def low_rank(a):
    return linalg.low_rank(a, 1)


def Spectral(a):
    h = linalg.Spectral(a)
    return h.eigenvalues, h.apply(jnp.exp), h.trace(jnp.log), h.projector(a.shape[-1] // 2)


def _eigh(a):
    w, v = sl.eigh(a)
    return w, v * v[:1].conj()


def _svd(a):
    u, s, vh = sl.svd(a, full_matrices=False)
    return s, u * vh.T[:1]


def _projector(a):
    v = sl.eigh(a)[1][:, : len(a) // 2]
    return v @ v.T.conj()


def _low_rank(a):
    u, s, vh = sl.svd(a)
    return s[0] * np.outer(u[:, 0], vh[0])


# What SciPy gives for each op or wrapper, where that is not SciPy's function of the same name.
SCIPY = {
    "eigh": _eigh,
    "svd": _svd,
    "funmh": lambda a, t: sl.sinm(t * a),
    "expmh": sl.expm,
    "logmh": sl.logm,
    "sqrtmh": sl.sqrtm,
    "invsqrtmh": lambda a: sl.inv(sl.sqrtm(a)),
    "powmh": lambda a, p: sl.fractional_matrix_power(a, float(p)),
    "trace_funmh": lambda a, t: sl.sinm(t * a).trace().real,
    "projector": _projector,
    "low_rank": _low_rank,
    "Spectral": lambda a: (sl.eigvalsh(a), sl.expm(a), np.linalg.slogdet(a)[1], _projector(a)),
}
