import importlib

import pytest


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::statsmodels")
@pytest.mark.parametrize(("suite", "says"), [("sunspots", "-566.838983"), ("spline", "5.582")])
def test_they_match_their_references(suite, says):
    """Each raises before its first line if it disagrees with statsmodels or SciPy."""
    assert says in next(importlib.import_module(f"benchmarks.suites.{suite}").run(quick=True))
