"""Unchanged libraries."""

import jax
import pytest

from tests.helpers import assert_close
from tests.rewrite.helpers import decisions
from thunks import explain, with_rules


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in_tinygp", "in_numpyro", "in_flowjax"])
def test_a_gaussian_process(name):
    from benchmarks.suites import rewrite

    f, args = getattr(rewrite, name), rewrite.regression(40)
    assert "cholesky" in decisions(with_rules(f), *args)[0]
    results = [jax.jit(jax.value_and_grad(g))(*args) for g in (with_rules(f), f)]
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-9), *results)


@pytest.mark.slow
def test_another_librarys_primitive_is_listed():
    import lineax

    def f(a):
        operator = lineax.MatrixLinearOperator(a, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, a[0], lineax.Cholesky()).value.sum()

    text = str(explain(with_rules(f), jax.numpy.eye(32)))
    assert "does not look inside linear_solve" in text and "No thunks rule" not in text
