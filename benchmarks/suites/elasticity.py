"""The stiffness of hyperelastic materials at rest, where all three stretches are tied.

Each energy reduces to Hooke's law there, so its Hessian has a closed form.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.cases import normal
from benchmarks.harness import Case, Function, require_agreement
from thunks import linalg, with_rules

LAME, SHEAR = 1.5, 0.8


def hooke(rotation: np.ndarray) -> np.ndarray:
    """∂²W / ∂Fᵢⱼ ∂Fₖₗ for a body that is turned but not strained."""
    r, eye = rotation, np.eye(3)
    shear = np.einsum("ik,jl", eye, eye) + np.einsum("il,kj", r, r)
    return LAME * np.einsum("ij,kl", r, r) + SHEAR * shear


def _of_strains(strains: Any) -> Any:
    return SHEAR * (strains**2).sum() + LAME / 2 * strains.sum() ** 2


def hencky(f: Any) -> Any:
    """Quadratic in the logarithms of the stretches."""
    c = linalg.Spectral(f.T @ f)
    return SHEAR / 4 * c.trace(lambda w: jnp.log(w) ** 2) + LAME / 8 * c.trace(jnp.log) ** 2


def corotated(f: Any) -> Any:
    """Quadratic in the stretches."""
    strain = linalg.polar(f, proper=True)[1] - jnp.eye(3)
    return SHEAR * (strain**2).sum() + LAME / 2 * strain.trace() ** 2


def hencky_by_stretches(f: Any) -> Any:
    return _of_strains(jnp.log(jnp.linalg.svdvals(f)))


def run(quick: bool) -> Iterator[Case | str]:
    rotations = np.stack([np.eye(3), Rotation.from_rotvec([0.3, -0.5, 0.8]).as_matrix()])
    expected = np.stack([*map(hooke, rotations)])

    def stiffness(energy: Function) -> Any:
        return jax.jit(jax.vmap(jax.hessian(energy)))(rotations)

    unchanged = with_rules(hencky_by_stretches)
    errors = [
        require_agreement(f"{name} and Hooke's law", expected, stiffness(energy), tolerance)
        for name, energy, tolerance in [
            ("Hencky's energy", hencky, 1e-12),
            ("The corotated energy", corotated, 1e-12),
            ("Hencky's energy by stretches", unchanged, 1e-12),
        ]
    ]
    yield (
        "The stiffness at rest matches its closed form to {:.0e} through Spectral, {:.0e} through "
        "polar and {:.0e} through JAX's svdvals under with_rules.".format(*errors)
    )
    plain = stiffness(hencky_by_stretches)[0, 0, 1, 0, 1]
    yield f"Plain JAX's shear stiffness is {plain}, not {SHEAR}."

    # Plain JAX can only be timed where it works: on strained elements.
    count = 300 if quick else 10_000
    strained = np.eye(3) + normal(count, 3, 3) / 10
    spellings = {
        "svdvals": hencky_by_stretches,
        "eigvalsh": lambda f: _of_strains(jnp.log(jnp.linalg.eigvalsh(f.T @ f)) / 2),
    }
    for what, derivative in ("stress", jax.value_and_grad), ("stiffness", jax.hessian):
        baselines = {key: jax.vmap(derivative(energy)) for key, energy in spellings.items()}
        name = f"Hencky {what}, {count:,} elements"
        yield Case(name, jax.vmap(derivative(unchanged)), baselines, [strained], 0.95)
        yield Case(
            f"{name}, by Spectral", jax.vmap(derivative(hencky)), baselines, [strained], 0.95
        )
