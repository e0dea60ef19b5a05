"""The kernels that run a whole algorithm, on both back ends.

Their portable sides call other kernels, which may be native.
"""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, normal, positive_definite, with_eigenvalues
from tests.kernels.backends import native_calls, needs_native
from thunks._kernels.schur import Schur
from thunks.linalg import _logm, _pade, _stabilizing, _sylvester

pytestmark = [needs_native, pytest.mark.slow]
dtypes = pytest.mark.parametrize("dtype", [np.float64, np.complex64])


def agree(kernel, *operands, **parameters):
    """The native results, which are the portable ones but for rounding."""
    lowered = jax.jit(partial(kernel, **parameters)).lower(*operands)
    assert native_calls(lowered) == [kernel.__name__]
    got = lowered.compile()(*operands)
    expected = jax.jit(partial(kernel.portable, **parameters))(*operands)
    tolerance = 1000 * np.finfo(operands[0].dtype).eps
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        for i in range(len(x)):
            assert_close(x[i], y[i], tolerance)
    return got


@dtypes
def test_exponential(dtype, rng):
    a, e = normal(rng, (2, 3, 33, 33), dtype)
    a = a * np.float32([0.1, 1, 3])[:, None, None]
    _, _, *pade = agree(_pade.exponential, a, checked=True)
    agree(_pade.expm_frechet, a, e, *pade)


@dtypes
def test_logarithm(dtype, rng):
    x, e = normal(rng, (2, 3, 7, 7), dtype)
    t = Schur.of(sl.expm(x * np.float32([1e-3, 0.1, 0.5])[:, None, None])).t
    agree(_logm.trlog, t)
    agree(_logm.trlog_derivative, t, e)


@dtypes
@pytest.mark.parametrize("discrete", [False, True])
def test_riccati_by_doubling(discrete, dtype, rng):
    a, e = normal(rng, (2, 2, 5, 5), dtype) / 4
    b, s = normal(rng, (2, 2, 5, 3), dtype)
    q, r = (positive_definite(rng, (2, n, n), dtype) for n in (5, 3))
    operands = a, b, q, r, np.eye(5, dtype=dtype) + e / 4, s / 8
    flags = {"discrete": discrete, "eps": 2.0**-23, "has_e": True, "has_s": True}
    agree(_stabilizing.riccati_by_doubling, *operands, **flags)


@dtypes
@pytest.mark.parametrize(("discrete", "twin"), [(False, ""), (False, "N"), (True, "C")])
def test_refined_solve(discrete, twin, dtype, rng, monkeypatch):
    kernel = _sylvester.refined_solve

    def compared(*operands, **flags):
        return agree(kernel, *(x if x.ndim else x[None] for x in operands), **flags)

    monkeypatch.setattr(_sylvester, "refined_solve", compared)
    for last in 0.9, -2.5:  # for the series, and for the Schur form
        a = with_eigenvalues(rng, [0.2, 0.3, 0.5, 0.6, last], dtype).astype(dtype)[None]
        b = {
            "": np.triu(np.ones((1, 3, 3), dtype)) * np.float32([[[0.1, 1, 2]]]),
            "N": a,
            "C": adjoint(a),
        }[twin]
        solver = _sylvester.SeriesOrSchur.of(a, b, discrete, twin)
        assert solver.has_forms == (last < 0)
        solver.solve(normal(rng, (1, 5, b.shape[-1]), dtype))
