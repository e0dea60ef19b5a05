"""The kernels of `cholesky_update` and of banded matrices agree between the back ends."""

import jax
import numpy as np
import pytest

from tests.helpers import assert_close, normal
from tests.kernels.backends import DTYPES, both, needs_native
from thunks._kernels import banded
from thunks._kernels.cholesky_update import update, update_pullback

pytestmark = [needs_native, pytest.mark.slow]


def agreed(kernel, *operands, **parameters):
    native, portable = both(kernel, *operands, **parameters)
    tolerance = 1e3 * np.finfo(operands[0].dtype).eps
    jax.tree.map(lambda x, y: assert_close(x, y, tolerance), native, portable)
    return native


@pytest.mark.parametrize(("dtype", "k", "sign"), [*zip(DTYPES, [1, 3, 2, 1], [-1, 1, -1, 1])])
def test_update(dtype, k, sign, rng):
    l = normal(rng, (1, 37, 37), dtype) + 40 * np.diag(rng.choice([-1, 1], 37)).astype(dtype)
    results = agreed(update, l, normal(rng, (2, 37, k), dtype), sign=sign)
    agreed(update_pullback, *results, normal(rng, (2, 37, 37), dtype), sign=sign)


@pytest.mark.parametrize(("dtype", "width", "k"), [*zip(DTYPES, [3, 70, 8, 2], [1, 1, 5, 2])])
def test_banded(dtype, width, k, rng):
    n, lower, flag = 75, width // 2, k == 1
    ab, b = normal(rng, (1, width, n), dtype), normal(rng, (2, n, k), dtype)
    agreed(banded.band_of_product, b, b[:1], lower=lower, upper=1)

    ab[:, 0 if flag else -1] += 4 * width  # the Hermitian diagonal, and for LU a reason to pivot
    l = agreed(banded.pbtrf, ab, lower=flag)
    agreed(banded.pbtrf_pullback, l, normal(rng, (2, n, width), dtype), lower=flag)
    ab[:, 0 if flag else -1] -= 4 * width
    ab[:, width - 1 - lower, ::2] += 3
    factors = agreed(banded.gbtrf, ab, lower=lower)
    assert factors[1].any()
    for transpose in False, True:
        agreed(banded.tbtrs, l, b, transpose=transpose)
        agreed(banded.gbtrs, *factors, b, lower=lower, transpose=transpose)
