"""The ops that rest on Cholesky, LU or QR factors."""

import jax.numpy as jnp

from thunks import linalg

OPS = {
    "gaussian_logpdf": "n n P", "solve_pd": "P nk", "logdet_pd": "P", "inv_pd": "P",
    "cholesky": "P", "Cholesky": "P nk n", "solve": "A nk", "inv": "A", "slogdet": "A",
    "LU": "A nk", "det": "nn", "least_squares": "nk nm", "pinv": "nk", "qr": "nm",
    "cholesky_update": "A nk", "solve_banded": "mn nk", "BandedCholesky": "mn nk n",
}  # fmt: skip


def Cholesky(a, b, x):
    """Every method, in results that all have the whole batch."""
    k = linalg.Cholesky(a)
    scalar = k.gaussian_logpdf(x, 1) + k.quad(x)
    y = k.solve(b) + (k.factor + k.inverse()).sum(-1, keepdims=True).reshape(
        (1,) * (b.ndim - a.ndim) + a.shape[:-1] + (1,)
    )
    return y, scalar


def _dominant(ab, row):
    return ab + jnp.zeros_like(ab).at[..., row, :].set(12)


def solve_banded(ab, b):
    return linalg.solve_banded((1, 1), _dominant(ab, 1), b)


def BandedCholesky(ab, b, x):
    k = linalg.BandedCholesky(_dominant(ab, -1))
    rest = (k.factor + k.inverse_band()).sum(-2)[..., None]
    y = k.solve(b) + rest.reshape((1,) * (b.ndim - ab.ndim) + rest.shape)
    return y, k.quad(x) + k.logdet()


def LU(a, b):
    lu = linalg.LU(a)
    sign, logarithm = lu.slogdet()
    y = (sign * logarithm.astype(a.dtype))[..., None, None] * lu.inverse().sum(-1, keepdims=True)
    return lu.solve(b) + lu.solve(b, "C") + y.reshape((1,) * (b.ndim - a.ndim) + y.shape)
