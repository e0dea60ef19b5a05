"""The native decisions about near pairs are the portable ones."""

import functools

import jax
import numpy as np
import pytest

from tests.helpers import assert_close, normal
from thunks._rewrite._ties._alarm import tie_alarm
from thunks._rewrite._ties._gradient import tie_terms
from thunks._rewrite._ties._kinds import tie_reflection
from thunks.linalg._guard import within_ties

pytestmark = pytest.mark.slow


def agree(kernel, *operands, **options):
    """Whether each matrix has NaN, after checking that both back ends give the same."""
    ours, portable = (
        jax.tree.leaves(jax.jit(functools.partial(f, **options))(*operands))
        for f in (kernel, kernel.portable)
    )
    for x, y in zip(ours, portable, strict=True):
        assert (np.isnan(x) == np.isnan(y)).all()
        assert (np.isinf(x) == np.isinf(y)).all()
        assert_close(*(np.where(np.isfinite(z), z, 0) for z in (x, y)), 1e-6)
    return np.isnan(ours[0]).reshape(len(ours[0]), -1).any(1)


@pytest.mark.parametrize(("tables", "dtype"), [(1, float), (2, complex), (3, float)])
def test_the_back_ends_agree(tables, dtype, rng):
    """For the loss tr(Cᴴ f(A)), to which half the draws add one that tells the vectors apart."""
    gaps = np.repeat([0, 1e-15, 1e-12, 1e-9, 1e-7, 1e-3], 4)[:, None]
    w = np.array([2.0, 1, 1, 0, 0]) + gaps * np.arange(5, 0, -1)
    c, rough = normal(rng, (2, len(w), 7, 5), dtype)
    rough[::2], speeds = 0, np.array([0.1, -0.3, 0.3, 1.2, 0.7]) + 0 * w
    square, mirrored = c[:, :5], c[:, :5].mT.conj()

    def coordinates(f):
        j, k = square * f[:, None], mirrored * f[:, None]
        return [j + k if tables == 1 else j, k, c * f[:, None]]

    j, k, outside = coordinates(np.sinh(w))
    now, errors = [j + rough[:, :5], k, outside], np.full_like(w, 4e-16)
    diagonal = np.diagonal(square, 0, 1, 2).real
    slopes, rates = np.cosh(w) * diagonal, np.sinh(w) * speeds * diagonal

    rings = agree(tie_alarm, *now, w, errors, slopes, tables=tables)
    changes = coordinates(np.cosh(w) * speeds)
    is_lost = agree(tie_terms, *now, *changes, w, errors, speeds, slopes, rates, tables=tables)
    assert rings[:12:2].all()
    assert not rings[-8:].any()
    assert np.flatnonzero(is_lost).tolist() == [1, 3, 5, 7]
    for x in j, now[0], square * w[:, None]:
        sizes = abs(x).max(1)
        agree(within_ties, x, abs(x) < 1e-13, sizes, slopes[:, ::-1], w[:, ::-1], errors)
        agree(within_ties, x, abs(x) < 1e-13, sizes, slopes, w, errors)
    agree(tie_reflection, c[:, :, [0, 1, 2, 3, 4, 0]], w, conjugate=tables == 2)
