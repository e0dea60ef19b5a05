"""A benchmark's row: check that the sides agree, and then time them as `testing.compare` does."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from thunks.testing._timing import FEWEST_ROUNDS, Contender, interleave, rounds_within
from thunks.testing._timing import Timing as Measured

Function = Callable[..., Any]

OURS = "thunks"
PATIENCE = 0.5  # seconds for one row. A slow row takes longer, since it needs the fewest rounds
OUTSIDER_ROUNDS = 2


@dataclass
class Timing:
    """The record that `compare` gives, with ours as the first function."""

    seconds: float
    ratio: float  # this time over ours
    interval: tuple[float, float] | None  # 95%, if it had enough rounds
    compile_seconds: float | None
    temp_bytes: int | None
    role: str = ""  # "peer" or "floor", if it is neither ours nor a baseline
    target: float | None = None  # of a peer's or a floor's ratio


@dataclass
class Result:
    name: str
    baseline: str  # the fastest one
    target: float | None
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
        contenders = self._contenders()
        for contender in contenders.values():
            contender.warm_up()
        rounds = self._rounds(contenders, 0 if quick else patience)
        measured = interleave(contenders, rounds)
        if rounds[self._fastest(measured)] < FEWEST_ROUNDS:  # the warm-up misjudged it
            rounds |= dict.fromkeys(self.baselines, rounds[OURS])
            measured = interleave(contenders, rounds)

        timings = {name: Timing(**dataclasses.asdict(t)) for name, t in measured.items()}
        for name, timing in timings.items():
            if rounds[name] < FEWEST_ROUNDS:
                timing.interval = None
            if name in self.peers:
                timing.role, timing.target = "peer", self.peer_target
            if name in self.floors:
                timing.role, timing.target = "floor", self.floor_target
        return Result(self.name, self._fastest(measured), self.target, rounds[OURS], timings)

    def _fastest(self, measured: dict[str, Measured]) -> str:
        return min(self.baselines, key=lambda name: measured[name].ratio)

    def _contenders(self) -> dict[str, Contender]:
        """Each has run once, and has agreed with ours."""
        args, contenders = jax.device_put(self.args), {}
        for name, fn in {OURS: self.ours, **self.baselines}.items():
            if self.jit:
                jax.clear_caches()  # so that no side's compile time gains from another's traces
            contenders[name] = (Contender.compiled if self.jit else Contender.eager)(fn, args)
        contenders |= {name: Contender(call) for name, call in (self.peers | self.floors).items()}

        expected = contenders[OURS].call()
        for name in *self.baselines, *self.peers:
            actual = contenders[name].call()
            require_agreement(f"{self.name}: thunks and {name}", expected, actual, self.tolerance)
        return contenders

    def _rounds(self, contenders: dict[str, Contender], patience: float) -> dict[str, int]:
        """An outsider is too slow to be the fastest baseline, and to be timed in every round."""
        fastest = min(contenders[name].estimate for name in self.baselines)
        limit = max(2 * fastest, patience / FEWEST_ROUNDS)
        outsiders = [n for n in (*self.baselines, *self.peers) if contenders[n].estimate > limit]
        count = rounds_within(patience, [c for n, c in contenders.items() if n not in outsiders])
        return {name: OUTSIDER_ROUNDS if name in outsiders else count for name in contenders}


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
