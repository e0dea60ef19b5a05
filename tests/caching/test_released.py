"""Folders that version 0.1.0 wrote."""

import shutil

import jax
import numpy as np
import pytest

from tests.caching import released_writer as writer


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(writer.FOLDER, tmp_path, dirs_exist_ok=True)
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        yield tmp_path


@pytest.mark.parametrize("name", writer.CALLS)
def test_an_entry_is_still_a_hit(folder, name):
    fn, options, use, expected = writer.CALLS[name]
    f = writer.memoized(fn, folder, options)
    np.testing.assert_allclose(use(f), expected, 1e-6)
    if "result_shape" in options or jax.__version__ in writer.JAX_VERSIONS:
        assert f.cache_info().hits and not f.cache_info().misses


@pytest.mark.parametrize("name", writer.LOOKALIKES)
def test_an_entry_that_could_be_anothers_is_not_served(folder, name):
    _, other, options, expected = writer.LOOKALIKES[name]
    f = writer.memoized(other, folder, options)
    np.testing.assert_allclose(f(writer.X), expected, 1e-6)
    assert f.cache_info().misses == 1


@pytest.mark.parametrize("name", ["random", "host"])
def test_an_entry_is_not_served_under_another_setting(folder, name):
    fn, options, use, _ = writer.CALLS[name]
    f = writer.memoized(fn, folder, options)
    with jax.threefry_partitionable(False):
        assert use(f) == use(fn)
    assert f.cache_info().misses == 1
