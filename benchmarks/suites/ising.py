"""Differentiates a tensor renormalization of the 2-D Ising model twice, against Onsager's solution.

The method is Levin and Nave's (2007). Differentiating it follows Liao, Liu, Wang and Xiang (2019).
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

import thunks
from benchmarks.harness import Case, Function, require_agreement
from thunks import linalg

BETAS = 0.3, 0.6  # on either side of the transition, which is at 0.4407

# The lattice's symmetry protects the ties: no change of the temperature mixes two tied triples. To
# say so saves the time that `thunks.grad` takes to find it out, and gives second derivatives too.
protected_svd = functools.partial(linalg.svd, ties="drop")


def onsager(beta: float) -> tuple[float, float]:
    """The energy and the specific heat of a site."""
    tanh = np.tanh(2 * beta)
    m, dual = (2 * tanh / np.cosh(2 * beta)) ** 2, 2 * tanh**2 - 1
    k, e = scipy.special.ellipk(m), scipy.special.ellipe(m)
    heat = 2 / np.pi * (beta / tanh) ** 2 * (2 * k - 2 * e - (1 - dual) * (np.pi / 2 + dual * k))
    return -(1 + 2 / np.pi * dual * k) / tanh, heat


def halves(svd: Function, a: Any, bond: int) -> tuple[Any, Any]:
    """Two factors of the best approximation of rank `bond`, without the values that are noise."""
    u, s, vh = svd(a)
    is_kept = s[..., :bond] > 1e-12 * s[..., :1]
    root = jnp.where(is_kept, jnp.sqrt(jnp.where(is_kept, s[..., :bond], 1)), 0)
    return u[..., :bond] * root[..., None, :], root[..., None] * vh[..., :bond, :]


def log_partition(beta: Any, svd: Function, bond: int, steps: int = 24) -> Any:
    """For each site of a torus of 2^steps sites."""

    def coarsen(t: Any, _: None) -> tuple[Any, Any]:
        scale = lax.stop_gradient(abs(t).max())
        splits = jnp.stack([t, t.transpose(1, 2, 3, 0)]).reshape(2, bond**2, bond**2) / scale
        (a, c), (b, d) = (x.reshape(2, bond, bond, bond) for x in halves(svd, splits, bond))
        return jnp.einsum("uwx,lzw,yzd,xyr->uldr", b, d, a, c), jnp.log(scale)

    cosh, sinh = jnp.sqrt(jnp.cosh(beta)), jnp.sqrt(jnp.sinh(beta))
    w = jnp.pad(jnp.array([[cosh, sinh], [cosh, -sinh]]), ((0, 0), (0, bond - 2)))
    t, logs = lax.scan(coarsen, jnp.einsum("su,sl,sd,sr->uldr", w, w, w, w), length=steps)
    return logs @ 0.5 ** jnp.arange(steps) + jnp.log(jnp.einsum("ulul", t)) / 2**steps


def energy_and_heat(beta: Any, svd: Function, bond: int) -> tuple[Any, Any]:
    slope = jax.grad(functools.partial(log_partition, svd=svd, bond=bond))
    first, second = jax.jvp(slope, (beta,), (jnp.ones_like(beta),))
    return -first, beta**2 * second


@jax.custom_vjp
def broadened_svd(a: Any) -> Any:
    """The usual cure for JAX's NaN, from Liao and others: 1 / x becomes x / (x² + ε)."""
    return tuple(jnp.linalg.svd(a))


def _broadened_pullback(factors: Any, cotangents: Any) -> tuple[Any]:
    (u, s, vh), (du, ds, dvh) = factors, cotangents
    j, k = u.mT @ du, vh @ dvh.mT
    j, k = j - j.mT, k - k.mT
    gaps, sums = (s[..., None, :] + sign * s[..., None] for sign in (-1, 1))
    core = ((j + k) * gaps / (gaps**2 + 1e-24) + (j - k) * sums / (sums**2 + 1e-24)) / 2
    return (u @ (core + ds[..., None] * jnp.eye(s.shape[-1])[None]) @ vh,)


broadened_svd.defvjp(lambda a: (broadened_svd(a),) * 2, _broadened_pullback)


def run(quick: bool) -> Iterator[Case | str]:
    bond = 8 if quick else 16
    observables = jax.jit(functools.partial(energy_and_heat, svd=protected_svd, bond=bond))
    got, expected = np.array([*map(observables, BETAS)]), np.array([*map(onsager, BETAS)])
    energy, heat = (
        require_agreement(f"The {name} and Onsager's", expected[:, i], got[:, i], tolerance)
        for i, (name, tolerance) in enumerate([("energy", 1e-4), ("specific heat", 1e-3)])
    )
    yield (
        f"With a bond dimension of {bond}, the energy matches Onsager's to {energy:.0e} and the "
        f"specific heat to {heat:.0e}."
    )
    ours, plain, broadened = (
        jax.value_and_grad(functools.partial(log_partition, svd=svd, bond=bond))
        for svd in (protected_svd, jnp.linalg.svd, broadened_svd)
    )
    yield f"Plain JAX's energy is {-jax.jit(plain)(BETAS[0])[1]}."
    name = f"Ising energy, bond dimension {bond}"
    yield Case(name, ours, {"broadened": broadened}, [BETAS[0]], 0.95, tolerance=1e-6)
    unchanged = thunks.value_and_grad(
        functools.partial(log_partition, svd=jnp.linalg.svd, bond=bond)
    )
    yield Case(
        f"{name}, unchanged", unchanged, {"broadened": broadened}, [BETAS[0]], tolerance=1e-6
    )
