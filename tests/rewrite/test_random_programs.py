"""Random programs of JAX's linear algebra inside nested control flow."""

import os

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import multivariate_normal

from tests.helpers import assert_close, mostly_slow, normal
from tests.rewrite.helpers import decisions, scalar
from thunks import with_rules

SWEEP = int(os.environ.get("THUNKS_SWEEP", 1))
N, la = 5, jnp.linalg


def near_identity(a):
    return jnp.diag(1 + jnp.arange(N, dtype=a.dtype) / 2) + jnp.tanh(a) / 8


# Each maps a well-conditioned matrix to another matrix.
STEPS = [
    la.cholesky,
    lambda a: jsl.cholesky(a + a.T),  # elsewhere, the derivative of JAX 0.10 is wrong
    la.inv,
    la.pinv,
    jsl.expm,
    lambda a: a @ a.T,
    lambda a: la.solve(a, a.T),
    lambda a: jsl.solve(a + a.T, a, assume_a="pos"),
    lambda a: jsl.cho_solve(jsl.cho_factor(a + a.T), a),
    lambda a: jsl.lu_solve(jsl.lu_factor(a), a.T),
    lambda a: jsl.solve_triangular(a, a.T, 1, unit_diagonal=True),
    lambda a: a * la.slogdet(a)[1] / la.det(a),
    lambda a: la.eigh(a)[1] ** 2,
    lambda a: jnp.diag(la.eigvalsh(a) + la.svdvals(a)),
    lambda a: la.svd(a)[2] ** 2,
    lambda a: la.lstsq(a, a.T)[0],
    lambda a: jsl.polar(a, method="svd")[1],
    lambda a: a * multivariate_normal.logpdf(a[0], a[1], a) / 9,
]
NESTS = {
    "jit": lambda f, g: jax.jit(f),
    "checkpoint": lambda f, g: jax.checkpoint(f),
    "scan": lambda f, g: lambda a: lax.scan(lambda c, _: (f(c), None), a, length=2)[0],
    "cond": lambda f, g: lambda a: lax.cond(a[0, 1] > 0, f, g, a),
    "vmap": lambda f, g: lambda a: jax.vmap(f)(jnp.stack([a, a.T])).mean(0),
    "chain": lambda f, g: lambda a: g(f(a)),
    "while": lambda f, g: (
        lambda a: (
            a
            + lax.while_loop(
                lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, lax.stop_gradient(a))
            )[1]
        )
    ),
}


def program(rng, depth):
    if not depth:
        step = STEPS[rng.integers(len(STEPS))]
        return lambda a: step(near_identity(a))
    nest = list(NESTS.values())[rng.integers(len(NESTS))]
    return nest(program(rng, depth - 1), program(rng, 0))


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("seed", mostly_slow(range(10 * SWEEP), 0))
def test_value_and_derivatives_agree(seed):
    rng = np.random.default_rng(seed)
    f, (a, v) = program(rng, 2 + seed % 2), normal(rng, (2, N, N))
    assert decisions(with_rules(f), a)[0]

    def run(f, a):
        both = jax.value_and_grad(lambda a: scalar(f(a)))
        if seed % 5 == 4:  # second order, whose compiling takes most of the time
            return jax.jvp(both, [a], [v])
        return jax.jvp(f, [a], [v]) if seed % 5 == 3 else both(a)

    ours, theirs = jax.jit(lambda a: [run(g, a) for g in (with_rules(f), f)])(a)
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-8), ours, theirs)
