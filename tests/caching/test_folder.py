import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.caching.helpers import assert_served
from thunks import memoize

SCALAR = jax.ShapeDtypeStruct((), np.float64)


def scaled(folder, k=2.0, **options):
    return memoize(
        lambda x: jax.jit(lambda x: jax.nn.relu(x * k))(x).sum(), store=folder, **options
    )


def entries(folder):
    return sorted(folder.rglob("*.npz"))


@pytest.mark.parametrize("k", [2.0, np.full(2000, 2.0)], ids=["literal", "array"])
def test_an_edited_function_never_gets_old_results(tmp_path, k):
    edited = k + (np.arange(np.size(k)) == np.size(k) // 2).reshape(np.shape(k))
    for constant, options, hits in [
        (k, {}, 0),
        (k, {}, 1),
        (edited, {}, 0),
        (k, {"version": 2}, 0),
    ]:
        f = scaled(tmp_path, constant, **options)
        assert f(1.0) == np.sum(constant) and f.cache_info().hits == hits


@pytest.mark.slow
def test_random_keys_and_reductions_need_no_version(tmp_path):
    def draw(seed, impl="threefry2x32", combine=jnp.logaddexp):
        x = jax.random.normal(jax.random.key(seed, impl=impl), 3)
        return jax.lax.reduce(x, 0.0, combine, [0])

    for change, hits in [({}, 0), ({}, 1), ({"impl": "rbg"}, 0), ({"combine": jnp.hypot}, 0)]:
        f = memoize(lambda seed, change=change: draw(seed, **change), store=tmp_path)
        assert f(np.int32(1)) == draw(1, **change) and f.cache_info().hits == hits


def with_slope(k):
    f = thunks.custom_vjp(lambda x: x)
    f.defrule(lambda x: (x, lambda dy: ((dy * k).sum(),)))
    return f


@pytest.mark.parametrize(
    ("shape", "make"),
    [
        (3, lambda k: lambda x: (x * k).sum()),
        (3, lambda k: jax.jit(lambda x: (x * k).sum())),
        (3000, lambda k: jax.jit(jax.checkpoint(jax.jit(lambda x: (x * k).sum())))),
        ((), lambda k: lambda x: jax.lax.cond(x > 0, jax.jit(lambda: x * k), lambda: x)),
        (3, lambda k: lambda x: jax.jvp(with_slope(k), (x,), (x,))[1]),
    ],
    ids=["plain", "jit", "large", "scalar", "rule"],
)
def test_a_constant_changed_in_place_is_not_filed_under_its_old_value(tmp_path, shape, make):
    k = np.ones(shape)
    f = memoize(make(k), store=tmp_path)
    f(1.0)
    k += 1
    f(2.0), jax.jit(f)(3.0)
    g = memoize(make(np.ones(shape)), store=tmp_path)
    assert (g(2.0), g(3.0), g.cache_info().hits) == (2 * k.size, 3 * k.size, 2)


def test_an_edited_rule_never_gets_old_gradients(tmp_path):
    for slope in 2.0, 3.0:
        f = thunks.custom_vjp(lambda x: x)
        f.defrule(lambda x, slope=slope: (x, lambda dy: (slope * dy,)))
        assert jax.grad(memoize(f, store=tmp_path))(1.0) == slope
        assert memoize(jax.jacfwd(f), store=tmp_path)(1.0) == slope


def test_untraceable_code_needs_a_version(tmp_path):
    with pytest.raises(ValueError, match="version="):
        memoize(np.sin, store=tmp_path, result_shape=SCALAR)
    with pytest.raises(ValueError, match="version="):
        memoize(lambda x: jax.pure_callback(np.sin, SCALAR, x), store=tmp_path)(1.0)
    f = memoize(
        lambda x, how: x, store=tmp_path, result_shape=SCALAR, version=1, static_argnames="how"
    )
    with pytest.raises(ValueError, match="repr"):
        f(1.0, object())


@pytest.mark.parametrize(
    ("damage", "wrap"),
    [
        *((x, lambda f: f) for x in ("empty", "truncated", "text", "other entry", "pickle")),
        ("flipped", jax.jit),
    ],
)
def test_a_damaged_file_is_computed_again(tmp_path, damage, wrap):
    scaled(tmp_path)(1.0)
    (file,) = entries(tmp_path)
    scaled(tmp_path)(5.0)
    (other,) = set(entries(tmp_path)) - {file}
    data = file.read_bytes()
    if damage == "pickle":
        np.savez(file, np.array([{}]), format=1, name=file.name)
    else:
        flipped = data.replace(np.float64(2).tobytes(), np.float64(3).tobytes())
        file.write_bytes(
            {
                "empty": b"",
                "truncated": data[:-30],
                "flipped": flipped,
                "text": b"hello",
                "other entry": other.read_bytes(),
            }[damage]
        )
    with pytest.warns(RuntimeWarning, match="cannot read"):
        assert wrap(scaled(tmp_path))(1.0) == 2
    f = scaled(tmp_path)
    assert (f(1.0), f(5.0), f.cache_info().hits) == (2, 10, 2)


@pytest.mark.parametrize("every_byte", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_any_damaged_byte_gives_the_right_value(tmp_path, rng, monkeypatch, every_byte):
    """The entry is larger than what `zipfile` reads ahead. Each byte of each header is tried."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    expected = [rng.normal(size=2500), np.float32(3)]
    f = memoize(lambda: expected, store=tmp_path, maxsize=0)
    f()
    (file,) = entries(tmp_path)
    data = file.read_bytes()
    start = data.index(expected[0].tobytes())
    places = [*range(start + 8), *range(start + expected[0].nbytes - 8, len(data))]
    length = data.rindex(b"\x93NUMPY", 0, start) + 8  # that of the array's header
    sweep = int(os.environ.get("THUNKS_SWEEP", "1"))
    places = places * sweep if every_byte else rng.choice(places, 40 * sweep)
    for i, change in [(length, 16), *((i, 1 << rng.integers(8)) for i in places)]:
        file.write_bytes(data[:i] + bytes([data[i] ^ change]) + data[i + 1 :])
        before = f.cache_info().misses
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = f()
        assert [x.tobytes() for x in got] == [x.tobytes() for x in expected], i
        assert len(caught) == f.cache_info().misses - before >= (i == length), i


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(tmp_path, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    scaled(tmp_path)(1.0)
    monkeypatch.setattr(os, "fsync", fail)
    f = scaled(tmp_path)
    with pytest.warns(RuntimeWarning, match="cannot write"):
        assert f(2.0) == 4
    assert (f(1.0), f(2.0), f.cache_info().misses) == (2, 4, 1)
    assert len([p for p in tmp_path.rglob("*") if p.is_file()]) == 1


def test_clearing_deletes_only_its_own_entries(tmp_path):
    f, g = scaled(tmp_path), memoize(jnp.sin, store=tmp_path)
    f(1.0)
    (mine,) = entries(tmp_path)
    (note := mine.with_name("notes.npz")).write_text("keep")
    g(1.0)
    f.clear_cache()
    thunks.clear_caches()
    assert len(entries(tmp_path)) == 3
    f.clear_cache(disk=True)
    assert note.exists() and not mine.exists() and len(entries(tmp_path)) == 2


def test_clearing_a_read_only_folder(tmp_path, monkeypatch):
    def refuse(*_, **__):  # permissions would not stop root
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    f = scaled(tmp_path)
    f.clear_cache(disk=True)
    f(1.0), f(2.0)
    for method, left in ("unlink", "2 of its 2 entries"), ("iterdir", "All its entries"):
        monkeypatch.setattr(Path, method, refuse)
        with pytest.raises(PermissionError, match=f"{re.escape(str(tmp_path))}.*{left} are left"):
            f.clear_cache(disk=True)
    assert f.cache_info().currsize == 0


WORKER = """
import os, signal, sys, pathlib, jax, thunks
folder = pathlib.Path(sys.argv[1])
f = thunks.memoize(lambda x: jax.nn.softplus(x) + jax.numpy.arange(3), store=folder)
for x in range(20):
    if sys.argv[2] == "die" and x == 10:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    assert abs(f(100.0 + x)[2] - 102 - x) < 1e-3
print(f.cache_info().misses)
"""


@pytest.mark.slow
def test_processes_share_a_folder_and_survive_a_kill(tmp_path):
    def start(mode):
        command = [sys.executable, "-W", "error", "-c", WORKER, tmp_path, mode]
        return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])

    with start("die") as killed:
        assert killed.wait(120) == -signal.SIGKILL
    assert len(entries(tmp_path)) == 10
    with start("live") as first, start("live") as second:
        misses = [int(process.communicate(timeout=120)[0]) for process in (first, second)]
    assert max(misses) <= 10 <= sum(misses) and len(entries(tmp_path)) == 20


def released(folder):
    """The function whose results are in `format_1`. Those files are never written again."""

    def simulate(x, options, *, mode):
        pytest.fail("a stored result was computed again")

    simulate.__module__ = "released"
    shapes = {"mean": SCALAR, "path": jax.ShapeDtypeStruct((2,), jnp.bfloat16)}
    f = memoize(simulate, store=folder, version="1", result_shape=shapes, static_argnames="mode")
    return f(np.array([1.0, 2.0]), {"steps": np.int32(3)}, mode="fast")


def traced(folder):
    def model(x):
        return jnp.sin(x) * np.array([1.0, 2.0]) + 0.5

    model.__module__ = "released"
    return memoize(model, store=folder)


def test_format_1_still_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    result = released(tmp_path)
    assert result["mean"] == 1.5 and result["path"].tolist() == [3, 6]
    f = traced(tmp_path)
    assert f(np.zeros(2)).tolist() == [0.5, 0.5]
    for file in entries(tmp_path):
        with np.load(file, allow_pickle=False) as entry:
            assert entry["format"] == 1
    assert_served(f, is_traced=True, versions=("0.10.2", "0.11.2", "0.12.1", "0.12.2"))
