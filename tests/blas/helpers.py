import pytest


def mostly_slow(values, *quick):
    """Parameters, of which the quick suite runs only those named."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in values]
