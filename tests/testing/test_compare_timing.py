"""How `compare` times functions and shows the result. The functions move a clock of their own."""

import itertools
import math
import time

import numpy as np
import pytest
import scipy.stats

from thunks.testing import _comparison, _timing, compare

X = np.array([0.3, -1.2, 2.0])


class Clock:
    def __init__(self):
        self.now, self.calls, self.spins_until = 0.0, [], 0.0
        self.spun = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.spun += np.clip(self.spins_until - self.now, 0, seconds)
        self.now += seconds

    def taking(self, *seconds, name=None):
        """A function whose calls take these times, in turn."""
        times = itertools.cycle(seconds)

        def f(x):
            self.now += next(times)
            self.calls.append(name)
            return x

        return f

    def compare(self, functions, **options):
        return compare(functions, X, mode="value", jit=False, **options)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(_timing, "perf_counter", clock)
    monkeypatch.setattr(_timing, "sleep", clock.sleep)
    monkeypatch.setattr(_timing, "process_time", lambda: clock.spun)
    monkeypatch.setattr(_comparison, "monotonic", clock)
    return clock


def test_the_table(clock):
    result = clock.compare(
        {
            "plain": clock.taking(0.02),
            "fast": clock.taking(0.001),
            "slow": clock.taking(0.05, 0.06, 0.07),
            "twin": clock.taking(0.0202, 0.0198, 0.02),
            "noisy": clock.taking(0.01, 0.03, 0.04),
        },
        rounds=9,
    )
    assert str(result).splitlines() == [
        "Value, without jit, 9 rounds",
        "",
        "function   time  ratio  95% interval",
        "plain     20 ms   1.00",
        "fast       1 ms   0.05  0.05 to 0.05",
        "slow      60 ms   3.00  2.50 to 3.50",
        "twin      20 ms   1.00  0.99 to 1.01",
        "noisy     30 ms   1.50  0.50 to 2.00",
        "",
        "fast is 20 times as fast as plain.",
        "slow takes 3.00 times as long as plain.",
        "twin is as fast as plain, to within 5%.",
        "The noise is too large to tell whether noisy is faster than plain. "
        "Close other programs, or raise rounds=.",
    ]
    slow = result["slow"]
    np.testing.assert_allclose([slow.seconds, slow.ratio, *slow.interval], [0.06, 3, 2.5, 3.5])
    assert slow.compile_seconds is None and slow.temp_bytes is None


def test_a_notebook_gets_html(clock):
    page = clock.compare({"a<b": clock.taking(1), "c": clock.taking(2)})._repr_html_()
    assert "<td>a&lt;b</td><td>1 s</td>" in page and "2.00 times as long as a&lt;b" in page
    assert page.count("<tr>") == 3


@pytest.mark.parametrize("times", [[0.12], [0.12, 0.12, 0.001, 0.9]], ids=["steady", "noisy"])
def test_the_rounds_are_fixed_by_the_warm_up_alone(clock, times):
    functions = {"a": clock.taking(0.12, name="a"), "b": clock.taking(*times, name="b")}
    result = clock.compare(functions)
    assert result.rounds == 8  # two seconds, at nearly a quarter of a second for each round
    rounds = list(zip(clock.calls[-16::2], clock.calls[-15::2]))
    assert set(rounds) == {("a", "b"), ("b", "a")}  # each once in a round, in either order
    assert clock.compare(functions | {"b": clock.taking(9)}).rounds == 6


def test_slow_first_calls_are_not_counted(clock):
    result = clock.compare({"a": clock.taking(1), "b": clock.taking(50, 9, *[2] * 6)})
    np.testing.assert_allclose(result["b"].interval, 2)


def test_threads_that_one_function_leaves_spinning_do_not_slow_the_next(clock):
    def spinning(x):
        clock.now += 0.02
        clock.spins_until = clock.now + 0.105
        return x

    def disturbed(x):
        clock.now += 0.02 if clock.now < clock.spins_until else 0.01
        return x

    result = clock.compare({"a": spinning, "b": disturbed})
    np.testing.assert_allclose(result["b"].interval, 0.5)
    assert result.rounds == 13  # the rests count toward the two seconds


def test_a_drift_in_the_machines_speed_cancels(clock):
    def slowing(work):
        return lambda x: clock.taking(work * 1.01 ** len(clock.calls))(x)

    result = clock.compare({"a": slowing(1), "b": slowing(2)}, rounds=100)
    np.testing.assert_allclose(result["b"].interval, 2, rtol=0.011)


def test_only_a_long_run_shows_progress(clock, capsys):
    clock.compare({"a": clock.taking(0.1)})
    clock.compare({"a": clock.taking(5)}, progress=False)
    assert capsys.readouterr() == ("", "")
    clock.compare({"a": clock.taking(5), "b": clock.taking(5)})
    out, err = capsys.readouterr()
    assert not out and "running b" in err and "warming up a" in err and "round 6 of 6" in err
    assert err.endswith(" \r") and "\n" not in err


@pytest.mark.slow
def test_progress_appears_during_a_long_first_step(monkeypatch, capsys):
    monkeypatch.setattr(_comparison, "_QUIET", 0.5)
    printed, deadline = "", time.monotonic() + 20
    with _comparison.Progress(True) as bar:
        bar.show("compiling a")
        while not printed and time.monotonic() < deadline:
            time.sleep(0.05)
            printed = capsys.readouterr().err
    assert printed == "\rcompare: compiling a"


def test_the_interval_is_scipys(rng):
    for n in [6, 7, 8, 9, 20, 101, 1500]:
        ratios = rng.lognormal(size=n)
        expected = scipy.stats.quantile_test(ratios).confidence_interval(0.95)
        assert _timing.median_interval(ratios) == tuple(expected)
    assert _timing.median_interval([1, 2, 3, 4, 5]) == (0, math.inf)


def test_units():
    times = [2.5e-7, 9.996e-4, 0.0123, 0.9996, 1234]
    assert [*map(_timing.duration, times)] == ["0.25 µs", "1 ms", "12.3 ms", "1 s", "1230 s"]
    sizes = [0, 999, 999_900, 5.48e8, 2e12]
    assert [*map(_comparison._size, sizes)] == ["0 B", "999 B", "1 MB", "548 MB", "2000 GB"]
