"""Timing functions against each other, for `compare` and for the project's benchmarks.

The functions take turns in a shuffled order, so that a drift in the machine's speed touches all of
them alike. The number of rounds is fixed beforehand: a run that stops when its interval looks good
has no 95% interval.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter, process_time, sleep

import jax
import numpy as np

from thunks._base.flat import PyTree
from thunks._base.functions import Function

FEWEST_ROUNDS = 6  # fewer cannot bound a median with 95% confidence
SHORTEST_TURN = 0.005  # seconds; a faster function is called in a loop
_GLANCE = 0.01  # seconds; the CPU time of other threads is counted no more finely
_LONGEST_REST = 0.25


@dataclass(frozen=True)
class Timing:
    """What one function cost."""

    seconds: float  # for one call: the median over the rounds
    ratio: float  # its time over the first function's in the same round: the median of those
    interval: tuple[float, float]  # holds the true median ratio with 95% confidence
    compile_seconds: float | None  # to trace and compile it; None without `jit`
    temp_bytes: int | None  # of XLA's temporary buffers; None without `jit`


@dataclass
class Contender:
    """A function with its arguments, ready to be timed."""

    call: Callable[[], PyTree]  # it returns when its result is ready
    compile_seconds: float | None = None
    temp_bytes: int | None = None
    drain: Callable[[], object] = lambda: None  # waits for work whose result was dropped
    calls_per_turn: int = 1
    estimate: float = math.inf  # of the seconds for one call, from the warm-up
    rest: float = 0.0  # the seconds for which its threads stay busy after a turn

    @classmethod
    def compiled(cls, fn: Function, args: Sequence[PyTree]) -> "Contender":
        start = perf_counter()
        compiled = jax.jit(fn).lower(*args).compile()
        seconds, memory = perf_counter() - start, compiled.memory_analysis()
        temp_bytes = None if memory is None else memory.temp_size_in_bytes
        return cls(lambda: _when_ready(compiled(*args)), seconds, temp_bytes)

    @classmethod
    def eager(cls, fn: Function, args: Sequence[PyTree]) -> "Contender":
        """A cotangent that is dispatched and dropped must not be charged to the next function."""
        last = cls.compiled(lambda x: x + 1, [jax.numpy.zeros(4096)])  # a device works in order
        return cls(lambda: _when_ready(fn(*args)), drain=last.call)

    def turn(self) -> float:
        """The seconds for one call."""
        start = perf_counter()
        for _ in range(self.calls_per_turn):
            self.call()
        self.drain()
        return (perf_counter() - start) / self.calls_per_turn

    def warm_up(self) -> None:
        """Finds how many calls make a turn long enough to time. These times are not reported."""
        _wait_until_idle()
        self.estimate = self.turn()
        while self.estimate * self.calls_per_turn < SHORTEST_TURN:
            self.calls_per_turn *= 2
            self.estimate = self.turn()
        self.rest = _wait_until_idle()


def _wait_until_idle() -> float:
    """Returns how long this process stayed busy.

    OpenBLAS's threads spin for about a tenth of a second after a call. A function that ran in that
    time would have fewer cores, and so be charged for the one before it.
    """
    waited = 0.0
    while waited < _LONGEST_REST:
        before = process_time()
        sleep(_GLANCE)
        if process_time() - before < _GLANCE / 5:
            break
        waited += _GLANCE
    return waited and waited + _GLANCE


def _when_ready(result: PyTree) -> PyTree:
    """`jax.block_until_ready` takes microseconds itself, which would pull small ratios toward 1."""
    for leaf in jax.tree_util.tree_leaves(result):
        if hasattr(leaf, "block_until_ready"):
            leaf.block_until_ready()
    return result


def rounds_within(seconds: float, contenders: Iterable[Contender]) -> int:
    """How many rounds fit in that time, judged by the warm-up, or else the fewest that will do."""
    one_round = sum(c.estimate * c.calls_per_turn + c.rest for c in contenders)
    return max(FEWEST_ROUNDS, int(seconds / one_round))


def interleave(
    contenders: Mapping[str, Contender],
    rounds: Mapping[str, int],
    on_round: Callable[[int], None] = lambda number: None,
) -> dict[str, Timing]:
    """Times each contender in its number of rounds. The first must take part in all of them."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    rng = np.random.default_rng(0)
    for number in range(max(rounds.values())):
        on_round(number)
        names = [name for name in contenders if number < rounds[name]]
        for i in rng.permutation(len(names)):
            contender = contenders[names[i]]
            samples[names[i]].append(contender.turn())
            sleep(contender.rest)

    first, timings = next(iter(samples.values())), {}
    for name, c in contenders.items():
        ratios = [theirs / ours for theirs, ours in zip(samples[name], first)]
        seconds, ratio = statistics.median(samples[name]), statistics.median(ratios)
        interval = median_interval(ratios)
        timings[name] = Timing(seconds, ratio, interval, c.compile_seconds, c.temp_bytes)
    return timings


def median_interval(ratios: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the median of independent positive samples, whatever their distribution.

    The number of samples below the median is binomial. So the k-th smallest lies above the median
    with probability Σ_{i<k} C(n, i) / 2ⁿ, and k is the largest that keeps this within 1 / 40.
    """
    n, ordered = len(ratios), [0.0, *sorted(ratios), math.inf]
    k, term, tail = 0, 1, 1
    while 40 * tail <= 2**n:
        k += 1
        term = term * (n - k + 1) // k
        tail += term
    return ordered[k], ordered[-1 - k]


def duration(seconds: float) -> str:
    """Three digits, and a unit."""
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "µs")
    return f"{rounded * scale:g} {unit}"
