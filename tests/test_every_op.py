import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.catalog import BLAS, LINALG, OPS, arguments, function
from tests.helpers import assert_close, normal
from thunks import blas, linalg
from thunks.testing import check_rule

every_op = pytest.mark.parametrize("name", OPS)


def test_the_catalog_is_complete():
    assert (set(BLAS), set(LINALG)) == (set(blas.__all__), set(linalg.__all__))


@every_op
def test_derivatives(name, rng):
    check_rule(function(name), *arguments(name, rng, complex))
