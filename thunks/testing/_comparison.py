"""What `compare` shows: its progress, and then its table."""

import html
import math
import sys
import threading
from collections.abc import Iterator, Mapping
from time import monotonic

from thunks.testing._timing import Timing, duration

_AS_FAST = 0.05  # an interval that stays this close to 1 shows a tie, and not just noise
_MOSTLY_OVERHEAD = 30e-6  # seconds; JAX takes several microseconds to start any call
_QUIET = 3.0  # seconds before any progress is shown
_BETWEEN_UPDATES = 0.5


class Comparison(Mapping[str, Timing]):
    """The timing of each function, by name. It prints as a table."""

    def __init__(self, timings: dict[str, Timing], rounds: int, work: str) -> None:
        self._timings, self.rounds, self._work = timings, rounds, work

    def __getitem__(self, name: str) -> Timing:
        return self._timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]
        return "\n".join([self._title(), "", *lines, "", *self._conclusions()]).rstrip()

    def _repr_html_(self) -> str:
        def within(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, *rows = self._rows()
        body = "".join(f"<tr>{within('td', row)}</tr>" for row in rows)
        table = (
            f"<table><thead><tr>{within('th', header)}</tr></thead><tbody>{body}</tbody></table>"
        )
        return within("p", [self._title()]) + table + within("p", self._conclusions())

    def _title(self) -> str:
        return f"{self._work}, {self.rounds} rounds"

    def _rows(self) -> list[list[str]]:
        """The header, and a row for each function, without the columns that are empty."""
        rows = [["function", "time", "ratio", "95% interval", "compile time", "temporary memory"]]
        for i, (name, t) in enumerate(self.items()):
            interval = " to ".join(map(_number, t.interval)) if i else ""
            compiling = "" if t.compile_seconds is None else duration(t.compile_seconds)
            memory = "" if t.temp_bytes is None else _size(t.temp_bytes)
            cells = duration(t.seconds), _number(t.ratio), interval, compiling, memory
            rows.append([str(name), *cells])
        return [*map(list, zip(*(column for column in zip(*rows) if any(column[1:]))))]

    def _conclusions(self) -> list[str]:
        first, *others = self
        lines = [_conclusion(name, first, self[name]) for name in others]
        if min(t.seconds for t in self.values()) < _MOSTLY_OVERHEAD:
            lines.append("Much of so short a time is the cost of a call. Try larger arguments.")
        return lines


def _conclusion(name: str, first: str, timing: Timing) -> str:
    low, high = timing.interval
    if low >= 1 - _AS_FAST and high <= 1 + _AS_FAST:
        return f"{name} is as fast as {first}, to within {_AS_FAST:.0%}."
    if high < 1:
        return f"{name} is {_number(1 / timing.ratio)} times as fast as {first}."
    if low > 1:
        return f"{name} takes {_number(timing.ratio)} times as long as {first}."
    return (
        f"The noise is too large to tell whether {name} is faster than {first}. "
        "Close other programs, or raise rounds=."
    )


def _number(x: float) -> str:
    return f"{x:.2f}" if 0.1 <= x < 10 else f"{float(f'{x:.3g}'):g}"


def _size(nbytes: int) -> str:
    rounded = float(f"{nbytes:.3g}")
    power = min(3, int(math.log10(max(rounded, 1))) // 3)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB')[power]}"


class Progress:
    """One line on stderr that says what a long run is doing. It is erased at the end."""

    def __init__(self, is_wanted: bool) -> None:
        self._due, self._width = monotonic() + _QUIET if is_wanted else math.inf, 0
        self._text, self._lock = "starting", threading.RLock()
        self._timer = threading.Timer(_QUIET, self._repeat)  # one compilation may take minutes

    def __enter__(self) -> "Progress":
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._timer.join()
        if self._width:
            self._write("", end="\r")

    def show(self, text: str, *, may_skip: bool = False) -> None:
        with self._lock:
            now, self._text = monotonic(), text
            if now >= self._due or (self._width and not may_skip):
                self._write(f"compare: {text}", end="")
                self._due = now + _BETWEEN_UPDATES

    def _repeat(self) -> None:
        with self._lock:
            self.show(self._text, may_skip=True)

    def _write(self, line: str, end: str) -> None:
        print("\r" + line.ljust(self._width), end=end, file=sys.stderr, flush=True)
        self._width = len(line)
