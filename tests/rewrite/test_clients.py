"""Unchanged libraries."""

import jax
import pytest

from tests.helpers import assert_close
from tests.rewrite.helpers import decisions
from thunks import with_rules


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in_tinygp", "in_numpyro", "in_flowjax"])
def test_a_gaussian_process(name):
    from benchmarks.suites import rewrite

    f, args = getattr(rewrite, name), rewrite.regression(40)
    assert "cholesky" in decisions(with_rules(f), *args)[0]
    results = [jax.jit(jax.value_and_grad(g))(*args) for g in (with_rules(f), f)]
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-9), *results)
