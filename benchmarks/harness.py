"""Fair timing: check agreement first, interleave the runs, and repeat until the ratio is clear."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

Function = Callable[..., Any]

FEWEST_ROUNDS = 6  # fewer cannot bound a median with 95% confidence
PEER_ROUNDS = 3
SHORTEST_SAMPLE = 0.01  # seconds; a faster function is called in a loop
PATIENCE = 15.0  # seconds for one row, once it has the fewest rounds


@dataclass
class Timing:
    seconds: float
    compile_seconds: float | None
    temporary_bytes: int | None
    ratio: float = 1.0  # this time over ours: the median over the rounds
    interval: tuple[float, float] = (1.0, 1.0)  # 95% for that median; a peer's whole range
    role: str = ""  # "peer" or "floor", if it is not JAX
    target: float | None = None  # of a peer's or a floor's ratio


@dataclass
class Result:
    name: str
    baseline: str  # the fastest one
    target: float | None
    verdict: str
    rounds: int
    timings: dict[str, Timing]


@dataclass
class Case:
    """`ours` against the fastest of `baselines`. All return the same thing for `args`.

    `peers` and `floors` take no arguments, and have targets of their own. A floor does only part
    of the work, so its result is not compared.
    """

    name: str
    ours: Function
    baselines: dict[str, Function]
    args: Sequence[Any]
    target: float | None = None
    jit: bool = True
    peers: dict[str, Callable[[], Any]] = field(default_factory=dict)
    floors: dict[str, Callable[[], Any]] = field(default_factory=dict)
    tolerance: float = 1e-8
    peer_target: float | None = 0.8
    floor_target: float | None = 0.85

    def measure(self, quick: bool = False, patience: float = PATIENCE) -> Result:
        args = jax.device_put(self.args)
        calls = self.peers | self.floors
        timings = {
            name: Timing(0, None, None, role=role, target=None if quick else target)
            for role, names, target in [
                ("peer", self.peers, self.peer_target),
                ("floor", self.floors, self.floor_target),
            ]
            for name in names
        }
        for name, fn in {"thunks": self.ours, **self.baselines}.items():
            timings[name] = Timing(0, None, None)
            if self.jit:
                fn, timings[name] = _compile(fn, args)
            calls[name] = lambda fn=fn: _wait(fn(*args))

        expected = calls["thunks"]()
        for name in *self.baselines, *self.peers:
            require_agreement(
                f"{self.name}: thunks and {name}", expected, calls[name](), self.tolerance
            )

        samples: dict[str, list[float]] = {name: [] for name in calls}
        loops = dict.fromkeys(calls, 1)
        running, start = list(calls), time.perf_counter()
        for round_ in range(1000):
            if round_ == PEER_ROUNDS:  # whatever cannot be the baseline only disturbs the rest
                limit = 2 * min(statistics.median(samples[name]) for name in self.baselines)
                close = [name for name in self.baselines if min(samples[name]) < limit]
                running = ["thunks", *self.floors, *close]
            for name in np.random.default_rng(round_).permutation(running):
                samples[name].append(_time(calls[name], loops[name]))
                loops[name] = 1 if quick else max(1, int(SHORTEST_SAMPLE / min(samples[name])))
            if round_ + 1 < FEWEST_ROUNDS:
                continue
            best = min(close, key=lambda name: statistics.median(samples[name]))
            _, (low, high) = _ratio(samples[best], samples["thunks"])
            is_decided = self.target is None or not low < self.target < high
            is_tight = high - low < (0.1 if is_decided else 0.02) * low
            if (
                quick
                or is_tight
                or time.perf_counter() - start > patience * (0.3 if is_decided else 1)
            ):
                break

        for name, timing in timings.items():
            timing.seconds = statistics.median(samples[name])
            timing.ratio, timing.interval = _ratio(samples[name], samples["thunks"])
        target, verdict = None if quick else self.target, ""
        if target is not None:
            verdict = "met" if low >= target else "MISSED" if high < target else "too close to call"
        return Result(self.name, best, target, verdict, round_ + 1, timings)


def _compile(fn: Function, args: Sequence[Any]) -> tuple[Function, Timing]:
    jax.clear_caches()  # so that neither side reuses the other's traces
    start = time.perf_counter()
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled, Timing(
        0, time.perf_counter() - start, compiled.memory_analysis().temp_size_in_bytes
    )


def _wait(result: Any) -> Any:
    """`jax.block_until_ready` takes microseconds itself, which would pull small ratios toward 1."""
    for leaf in jax.tree_util.tree_leaves(result):
        leaf.block_until_ready()
    return result


def _time(call: Callable[[], Any], loops: int) -> float:
    start = time.perf_counter()
    for _ in range(loops):
        call()
    return (time.perf_counter() - start) / loops


def _ratio(theirs: list[float], ours: list[float]) -> tuple[float, tuple[float, float]]:
    from scipy.stats import quantile_test

    ratios = np.divide(theirs, ours[: len(theirs)])
    low, high = ratios.min(), ratios.max()
    if len(ratios) >= FEWEST_ROUNDS:
        low, high = quantile_test(ratios).confidence_interval(0.95)
    return float(np.median(ratios)), (float(low), float(high))


def require_agreement(what: str, expected: Any, actual: Any, tolerance: float) -> float:
    """The largest difference, relative to the largest entry of its array."""
    errors = [
        np.abs(np.asarray(x) - np.asarray(y)).max() / (np.abs(np.asarray(x)).max() or 1)
        for x, y in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True)
    ]
    if not np.max(errors) <= tolerance:
        raise AssertionError(
            f"{what} differ by {np.max(errors):.1e}, which is over {tolerance:.0e}."
        )
    return float(np.max(errors))
