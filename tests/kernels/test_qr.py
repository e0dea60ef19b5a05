import numpy as np
import pytest

from tests.helpers import assert_close, normal
from tests.kernels.backends import both, needs_native
from thunks._kernels.qr import geqrf, orgqr, qr_with_rank
from thunks._kernels.qr_pullback import qr_pullback, r_pullback

pytestmark = [needs_native, pytest.mark.slow]


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(9, 5, np.float32), (6, 6, np.complex64), (5, 11, np.float64), (150, 70, np.complex128)],
)
def test_the_back_ends_agree_at_each_rank(m, n, dtype, rng):
    k, tolerance = min(m, n), 3e3 * np.finfo(dtype).eps
    a = normal(rng, (4, m, n), dtype)
    a[1, :, 2], a[2, :, 0], a[3, 1] = a[1, :, 0], 0, 0
    factors, portable = both(geqrf, a)
    for x, y in zip(factors, portable):
        assert_close(x[0], y[0], tolerance)
    assert_close(*both(orgqr, *factors), tolerance)
    (q, r, ranks), portable = both(qr_with_rank, a)
    assert_close(q[0], portable[0][0], tolerance)
    assert_close(q @ r, a, tolerance)
    rank = np.asarray(ranks[:, 0])
    assert [*rank[:3]] == [k, 2, 0] and (ranks == portable[2]).all()

    s = normal(rng, (1, n, n), dtype)
    of_gram, other, h = (
        r @ (s + s.conj().mT),
        normal(rng, r.shape, dtype),
        normal(rng, q.shape, dtype),
    )
    assert_close(*both(r_pullback, q, r, ranks, of_gram), tolerance)
    for kernel, *gradients in [(r_pullback, other), (qr_pullback, other, h)]:
        native, portable = map(np.asarray, both(kernel, q, r, ranks, *gradients))
        assert_close(native[rank == k], portable[rank == k], tolerance)
        assert np.isnan(native[rank < k]).all() and np.isnan(portable[rank < k]).all()
