"""Folders that the released versions wrote."""

import shutil
import sys

import jax
import numpy as np
import pytest

from tests.caching import likes_writer as likes
from tests.caching import released_writer as writer
from tests.caching.helpers import assert_served


@pytest.fixture(params=[likes.FIRST, likes.SECOND])
def commit(request):
    return request.param


@pytest.fixture
def folder(tmp_path, commit):
    for written in [writer.FOLDER] * (commit == likes.FIRST) + [likes.FOLDER / commit]:
        shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        yield tmp_path


@pytest.mark.parametrize("name", writer.CALLS)
def test_an_entry_is_still_a_hit(folder, name):
    fn, options, use, expected = writer.CALLS[name]
    f = writer.memoized(fn, folder, options)
    np.testing.assert_allclose(use(f), expected, 1e-6)
    assert_served(f, is_traced="result_shape" not in options)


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


@pytest.mark.parametrize("name", likes.LIKES)
@pytest.mark.parametrize("commit", likes.COMMITS)
def test_an_entry_opens_if_it_was_certainly_its_own_and_never_for_another(folder, commit, name):
    make, options, certain_from = likes.LIKES[name]
    other, own = (writer.memoized(make(k), folder, options) for k in (3, 2))
    assert (other(writer.X), other.cache_info().hits) == (1.5, 0)
    assert own(writer.X) == 1
    if commit == likes.THIRD and sys.version_info[:2] not in likes.PYTHONS:
        pytest.skip("no stored entry has this Python's bytecode: run the writer")
    if likes.COMMITS.index(commit) >= likes.COMMITS.index(certain_from):
        assert_served(own, is_traced="result_shape" not in options)
    else:
        assert not own.cache_info().hits
