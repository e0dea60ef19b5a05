"""Real uses at ties, written with JAX's own functions, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from scipy.spatial.transform import Rotation

import thunks
from benchmarks.suites import elasticity, ising
from tests.helpers import adjoint, assert_close, normal, with_spectrum
from thunks import with_rules

pytestmark = pytest.mark.slow


def slope(f, x, e):
    """A central difference of sixth order."""
    weights = {1: 45 / 60, 2: -9 / 60, 3: 1 / 60}
    return sum(c * (f(x + 1e-3 * k * e) - f(x - 1e-3 * k * e)) for k, c in weights.items()) / 1e-3


def test_quantum_fisher_information_of_a_degenerate_state(rng):
    def information(rho, h):
        p, v = jnp.linalg.eigh(rho)
        total = p[:, None] + p[None]
        weights = (p[:, None] - p[None]) ** 2 / jnp.where(total > 1e-12, total, 1)
        return 2 * (weights * abs(adjoint(v) @ h @ v) ** 2).sum()

    h = normal(rng, (4, 4), complex)
    h += adjoint(h)
    gradient = jax.jit(thunks.grad(information))
    for p in [0.1, 0.1, 0.1, 0.7], [0.2, 0.2, 0.3, 0.3]:
        # With the logarithmic derivative L, the information is 2 tr(L ρ̇) - tr(ρ L²) at its maximum.
        rho = with_spectrum(rng, p, complex)
        l = sl.solve_sylvester(rho, rho, -2j * (h @ rho - rho @ h))
        assert_close(gradient(rho, h), (-2j * (l @ h - h @ l) - l @ l).conj(), 1e-13)


def ogden(f):
    stretches = jnp.sqrt(jnp.linalg.eigvalsh(f.T @ f))
    volume, power = jnp.log(stretches.prod()), 1.7
    shear = 2 * ((stretches**power).sum() - 3 - power * volume) / power**2
    return elasticity.SHEAR * shear + elasticity.LAME / 2 * volume**2


def hencky_by_strains(f):
    """At rest, the eigenvalues are rounding noise."""
    strains = jnp.log(1 + jnp.linalg.eigvalsh(f.T @ f - jnp.eye(3))) / 2
    return elasticity.SHEAR * (strains**2).sum() + elasticity.LAME / 2 * strains.sum() ** 2


@pytest.mark.parametrize("energy", [elasticity.hencky_by_stretches, ogden, hencky_by_strains])
def test_stiffness_at_rest(energy):
    rotations = np.stack([np.eye(3), *Rotation.random(8, random_state=0).as_matrix()])
    found = jax.jit(jax.vmap(jax.hessian(with_rules(energy))))(rotations)
    assert_close(found, np.stack([*map(elasticity.hooke, rotations)]), 1e-13)


ANGLES = np.arange(6) * np.pi / 3
MOLECULES = {
    "methane": np.array([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1], [0, 0, 0], [0, 0, 0]]),
    "benzene": np.stack([np.cos(ANGLES), np.sin(ANGLES), 0 * ANGLES], 1),
}


def test_the_rotation_that_aligns_a_symmetric_molecule(rng):
    c = normal(rng, (3, 3))

    def kabsch(xp, x, y):
        u, _, vh = xp.linalg.svd(x.T @ y)
        flip = xp.array([1, 1, xp.sign(xp.linalg.det(u @ vh))])
        return ((u * flip[None]) @ vh * c).sum()

    gradient = jax.jit(thunks.grad(lambda x, y: kabsch(jnp, x, y)))
    for y in MOLECULES.values():
        for x in y, y @ Rotation.from_rotvec([0.3, -0.5, 0.8]).as_matrix():
            e = normal(rng, x.shape)
            assert_close(
                (gradient(x, y) * e).sum(), slope(lambda x, y=y: kabsch(np, x, y), x, e), 1e-10
            )


@pytest.mark.parametrize("applied_to", ["the same data", "other data"])
def test_whitening_with_fewer_samples_than_features(applied_to, rng):
    x, other, c, e = normal(rng, (4, 16, 32))

    def loss(xp, x):
        w, v = xp.linalg.eigh(x.T @ x / 16 + 0.1 * np.eye(32))
        data = x if applied_to == "the same data" else other
        return (xp.tanh(data @ (v / xp.sqrt(w)[None]) @ v.T) * c).sum()

    f, expected = with_rules(lambda x: loss(jnp, x)), slope(lambda x: loss(np, x), x, e)
    assert_close((jax.jit(jax.grad(f))(x) * e).sum(), expected, 1e-9)
    assert_close(jax.jit(lambda x: jax.jvp(f, (x,), (e,))[1])(x), expected, 1e-9)


def test_tensor_renormalization():
    """A symmetry keeps its ties closed, and each matrix turns with the vectors of the last."""
    free_energy = jax.jit(
        thunks.value_and_grad(lambda b: ising.log_partition(b, jnp.linalg.svd, 6, 12))
    )
    for beta in ising.BETAS:
        difference = (free_energy(beta + 1e-5)[0] - free_energy(beta - 1e-5)[0]) / 2e-5
        assert_close(free_energy(beta)[1], difference, 1e-7)
        assert_close(-free_energy(beta)[1], ising.onsager(beta)[0], 1e-3)
