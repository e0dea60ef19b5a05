import numpy as np
import pytest

from tests.helpers import assert_close, normal
from tests.kernels.backends import both, needs_native
from thunks._kernels.qr import geqrf, orgqr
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
    (q, rank, is_read), portable = both(orgqr, *factors, a, width=k)
    assert_close(q, portable[0], tolerance)
    assert [*rank[:3]] == [k, 2, 0] and (rank == portable[1]).all() and (is_read == portable[2]).all()

    r, s = np.triu(factors[0][..., :k].mT), normal(rng, (n, n), dtype)
    of_gram, other, h = r @ (s + s.conj().T), normal(rng, r.shape, dtype), normal(rng, q.shape, dtype)
    assert_close(*both(r_pullback, q, r, rank, is_read, of_gram), tolerance)
    for kernel, *gradients in [(r_pullback, other), (qr_pullback, other, h)]:
        native, portable = map(np.asarray, both(kernel, q, r, rank, is_read, *gradients))
        assert_close(native[rank == k], portable[rank == k], tolerance)
        assert np.isnan(native[rank < k]).all() and np.isnan(portable[rank < k]).all()
