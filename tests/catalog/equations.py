"""Matrix equations, and functions of a general matrix."""

import jax.numpy as jnp

from thunks import linalg

OPS = {
    "expm": "nn", "sqrtm": "A", "logm": "A", "eig": "nn", "eigvals": "nn",
    "solve_sylvester": "A A nn",
    "solve_continuous_lyapunov": "A nn", "solve_discrete_lyapunov": "A nn",
    "solve_continuous_are": "nn A P P", "solve_discrete_are": "nn A P P",
}  # fmt: skip


def _like(y, a):
    return y if jnp.iscomplexobj(a) else y.real


def eig(a):
    """A function of the pairs that depends neither on their order nor on the vectors' phases."""
    w, v = linalg.eig(a)
    return _like((v[..., :, None, :] * (v.conj() * w[..., None, :])[..., None, :, :]).sum(-1), a)


def eigvals(a):
    return _like(jnp.sin(linalg.eigvals(a) / 4).sum(-1), a)
