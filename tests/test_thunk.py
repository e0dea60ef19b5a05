import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from thunks import CachedThunk, Thunk, not_implemented, unthunk


def counted(kind, fn):
    calls = []
    return kind(lambda: calls.append(1) or fn()), calls


@pytest.mark.parametrize(("kind", "runs"), [(Thunk, 3), (CachedThunk, 1)])
@pytest.mark.parametrize("value", [None, 0, "text"])
def test_how_often_the_body_runs(kind, runs, value):
    t, calls = counted(kind, lambda: value)
    assert not calls
    assert [t(), t(), t()] == [value] * 3
    assert len(calls) == runs


@pytest.mark.parametrize("kind", [Thunk, CachedThunk, Thunk[int]])
def test_repr_tells_site_and_state(kind):
    @kind
    def t():
        return 1

    assert "test_thunk.py:" in repr(t) and "not run" in repr(t)
    t()
    assert "has run" in repr(t)


def test_clear_cache():
    t, calls = counted(CachedThunk, lambda: 1)
    assert not t.is_cached
    t()
    assert t.is_cached
    t.clear_cache()
    assert not t.is_cached
    assert (t(), len(calls)) == (1, 2)


def test_many_threads_run_the_body_once():
    start = threading.Barrier(16)
    t, calls = counted(CachedThunk, lambda: threading.Event().wait(0.05) or object())
    with ThreadPoolExecutor(16) as pool:
        values = list(pool.map(lambda _: (start.wait(), t())[1], range(16)))
    assert len(calls) == 1 and all(v is values[0] for v in values)


def test_two_thunks_run_in_parallel():
    both_running = threading.Barrier(2, timeout=20)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda t: t(), [CachedThunk(both_running.wait) for _ in range(2)])
        assert sorted(results) == [0, 1]


def test_a_hit_takes_no_lock():
    t = CachedThunk(lambda: 1)
    t()
    with ThreadPoolExecutor(1) as pool, t._slot._lock:
        assert pool.submit(t).result(timeout=20) == 1


def test_a_failure_can_be_retried():
    divisors = [1, 0]
    t = CachedThunk(lambda: 1 / divisors.pop())
    with pytest.raises(ZeroDivisionError):
        t()
    assert not t.is_cached and t() == 1


def test_forcing_itself_raises():
    t = CachedThunk(lambda: t())
    with pytest.raises(RecursionError, match="needs its own value"):
        t()
    u = Thunk(lambda: u)
    with pytest.raises(RecursionError, match="returns itself"):
        unthunk(u)


def test_a_cycle_across_threads_raises():
    started = [threading.Event(), threading.Event()]

    def body(i):
        started[i].set()
        started[1 - i].wait(20)
        return pair[1 - i]()

    pair = [CachedThunk(lambda: body(0)), CachedThunk(lambda: body(1))]
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(t) for t in pair]:
            assert isinstance(future.exception(timeout=20), RecursionError)


@pytest.mark.parametrize("check_leaks", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_value_from_a_branch_is_not_served_after_it(check_leaks, hidden):
    def f(x):
        def compute():
            y = jnp.sin(x)
            return (lambda: y) if hidden else y

        t = CachedThunk(compute)
        read = (lambda: t()()) if hidden else t
        return lax.cond(x > 0, read, lambda: x) + read()

    with jax.check_tracer_leaks(check_leaks):
        np.testing.assert_allclose(jax.jit(f)(1.0), 2 * np.sin(1))


def test_an_outer_value_is_served_inside_a_branch():
    def f(x):
        t, calls = counted(CachedThunk, lambda: jnp.sin(x))
        y = t() + lax.cond(x > 0, t, lambda: x) + t()
        assert len(calls) == 1
        return y

    np.testing.assert_allclose(jax.jit(f)(1.0), 3 * np.sin(1))


def test_outliving_a_trace_is_no_leak():
    t = CachedThunk(lambda: jnp.arange(3.0) + 1)
    with jax.checking_leaks():
        jax.jit(lambda x: x * t())(1.0)
    np.testing.assert_array_equal(t(), [1, 2, 3])


def test_a_deleted_array_is_not_served():
    t = CachedThunk(lambda: {"x": jnp.arange(3.0)})
    t()["x"].delete()
    np.testing.assert_array_equal(t()["x"], [0, 1, 2])


def test_freed_without_the_collector():
    gc.disable()
    try:
        t = CachedThunk(lambda: jnp.ones(3))
        refs = weakref.ref(t), weakref.ref(t())
        del t
        assert [ref() for ref in refs] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t + 1,
        lambda t: 2 * t,
        lambda t: -t,
        lambda t: t[0],
        lambda t: t.T,
        lambda t: t.sum(),
        lambda t: jnp.ones(2) @ t,
        lambda t: np.ones(2) * t,
        np.asarray,
        jnp.asarray,
        jnp.sum,
        jnp.sin,
        lambda t: jnp.dot(t, t),
        float,
        bool,
    ],
)
def test_a_thunk_is_no_array(use):
    with pytest.raises(TypeError, match="Call it"):
        use(Thunk(lambda: jnp.ones(2)))


def test_a_value_is_no_body():
    with pytest.raises(TypeError, match=r"Thunk\(lambda"):
        Thunk(jnp.ones(2))


def test_unthunk():
    tree = {"a": Thunk(lambda: (CachedThunk(lambda: 1), None)), "b": "text"}
    assert unthunk(tree) == {"a": (1, None), "b": "text"}
    chain = 7
    for _ in range(2000):
        chain = Thunk(lambda rest=chain: rest)
    assert unthunk(chain) == 7


def test_not_implemented():
    missing = not_implemented("not yet")
    with pytest.raises(NotImplementedError, match="not yet"):
        unthunk([missing])
