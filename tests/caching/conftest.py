"""The stores that a test of `memoize` runs on."""

import pytest


@pytest.fixture(params=["host", pytest.param("device", marks=pytest.mark.slow)])
def options(request):
    return {"store": request.param, "maxsize": 16}


@pytest.fixture(params=["folder", pytest.param("device", marks=pytest.mark.slow)])
def lasting(request, tmp_path):
    """A folder has a host store in front, so this tests both."""
    return {"store": tmp_path if request.param == "folder" else request.param, "maxsize": 16}
