"""The suite's own assertions fail when they should."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from tests.helpers import assert_close


@pytest.mark.parametrize("check", [assert_allclose, assert_array_equal, assert_equal, assert_close])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, float, complex])
def test_two_failed_computations_do_not_agree(check, dtype):
    broken = np.full(2, np.nan, dtype)
    with pytest.raises(AssertionError):
        check(broken, broken)


def test_a_test_can_say_that_it_expects_nan():
    x = jnp.arange(2.0) / 0
    assert_allclose(x, x, equal_nan=True)
    assert_array_equal(x, [np.nan, np.inf])


def test_an_infinite_entry_does_not_excuse_the_others():
    with pytest.raises(AssertionError):
        assert_close([np.inf, 1], [np.inf, 2])
