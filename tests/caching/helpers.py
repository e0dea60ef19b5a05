import jax
import pytest

from tests.caching.released_writer import JAX_VERSIONS


def assert_served(f, *, is_traced, versions=JAX_VERSIONS):
    """That every call was a hit. Another JAX may trace differently, which is a miss by design."""
    hits, misses, *_ = f.cache_info()
    if misses and is_traced and jax.__version__ not in versions:
        pytest.skip(f"no stored entry has the trace of JAX {jax.__version__}: run the writer")
    assert hits and not misses
