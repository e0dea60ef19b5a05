"""The sweeps catch ops that are broken on purpose, each in a way that is easy to miss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from tests.accuracy.table import recomposed
from tests.accuracy.test_accuracy import derivative_faults, value_faults
from tests.accuracy.test_large import MANY, faults
from thunks import blas, linalg

pytestmark = pytest.mark.slow
EPS = np.finfo(np.float32).eps


def kinds(found):
    return {line.partition(",")[0] for line in found}


def with_tangent(change):
    """The identity, with a wrong derivative."""
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, dxs: (f(*xs), change(*xs, *dxs)))
    return f


@pytest.mark.parametrize("everywhere", [True, False])
def test_nan_derivatives_where_jax_has_none_to_compare(everywhere, rng):
    def change(a, da):
        is_hard = jnp.linalg.cond(jax.lax.stop_gradient(a)) > 10
        return da * jnp.where(is_hard | everywhere, np.nan, 1)

    def broken(a, q):
        return linalg.solve_continuous_lyapunov(with_tangent(change)(a), q)

    found = derivative_faults("solve_continuous_lyapunov", broken, 3, np.float64, 1, rng)
    assert kinds(found) == {"graded", "nearly singular", *["plain"] * everywhere}


def test_an_op_that_is_wrong_only_when_compiled(rng):
    same = Primitive("same")
    same.def_impl(lambda x: x)
    same.def_abstract_eval(lambda x: x)
    ad.deflinear2(same, lambda dy, _: [dy])
    mlir.register_lowering(same, mlir.lower_fun(lambda x: x * (1 + 1e-9), multiple_results=False))

    def broken(x):
        return same.bind(blas.nrm2(x))

    assert broken(np.array([3.0, 4])) == 5
    assert value_faults("nrm2", broken, 3, 1, np.float64, rng)
    assert derivative_faults("nrm2", broken, 3, np.float64, 1, rng)


def test_a_second_derivative_that_loses_digits_at_a_small_gap(rng):
    def broken(a):
        gap = jax.lax.stop_gradient(jnp.diff(jnp.linalg.eigvalsh(a)).min())
        noise = np.finfo(float).eps / gap**3 * (a - jax.lax.stop_gradient(a)) ** 2
        return recomposed(*jnp.linalg.eigh(a)) + jnp.where(gap < 2e-4, noise, 0)

    assert "small gap" in kinds(derivative_faults("eigh_recomposed", broken, 3, float, 2, rng))


def test_a_cut_off_that_grows_with_the_size(rng):
    def broken(a):
        w, v = jnp.linalg.eigh(a)
        return (v * jnp.where(w > len(a) * EPS * w[-1], w**-0.5, 0)[None]) @ v.T

    found = faults("invsqrtmh", broken, rng, ("plain", "graded spectrum"), 0, 200)
    assert kinds(found) == {"graded spectrum"}


def test_a_cut_off_that_grows_with_the_rows(rng):
    """JAX's own does, so the bar must come from elsewhere."""

    def broken(a):
        return jnp.linalg.pinv(a, rtol=len(a) * EPS)

    found = faults("pinv", broken, rng, ("plain", "graded spectrum"), 0, 3, rows=MANY)
    assert kinds(found) == {"graded spectrum"}
