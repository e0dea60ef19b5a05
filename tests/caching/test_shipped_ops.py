"""A function that calls this library's ops goes on disk with no `version`."""

import jax
import numpy as np
import pytest

from tests import catalog
from tests.helpers import assert_close, positive_definite
from thunks import linalg, memoize


def pull_back_the_value(f, *args):
    value, pullback = jax.vjp(f, *args)
    return pullback(value)


@pytest.mark.slow
@pytest.mark.parametrize("name", catalog.OPS)
def test_every_op_shows_all_its_code(name, rng, tmp_path):
    """A function with hidden code is refused as it is traced, so nothing need run."""
    args = catalog.arguments(name, rng)
    f = memoize(catalog.function(name), store=tmp_path)
    shapes = jax.eval_shape(lambda *args: pull_back_the_value(f, *args), *args)
    assert [x.shape for x in shapes] == [x.shape for x in args]


@pytest.mark.parametrize("residuals", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_second_function_finds_the_value_and_the_gradient(residuals, rng, tmp_path):
    a = positive_definite(rng, (6, 6))
    for counts in (0, 2), (2, 0):
        f = memoize(linalg.logdet_pd, store=tmp_path, residuals=residuals)
        value, gradient = jax.value_and_grad(f)(a)
        assert_close(value, np.linalg.slogdet(a)[1])
        assert_close(gradient, np.linalg.inv(a))
        assert f.cache_info()[:2] == counts
