"""Showing one run: its rows as they are measured, and a chart."""

import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import jax

from benchmarks.harness import OURS, Result, Timing
from thunks.testing._timing import duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Record = dict[str, Any]  # a row as the JSON holds it: a `Result`, a note or a failure

_COLUMNS = [
    "Work",
    "thunks",
    "Fastest baseline",
    "Its time over ours (95% interval)",
    "Compile, s",
    "Temporary MB",
    "Others' times over ours",
]


def machine() -> dict[str, Any]:
    return {
        "JAX": jax.__version__,
        "Python": platform.python_version(),
        "device": f"{jax.devices()[0].device_kind} ({platform.machine()})",
        "cores": os.cpu_count(),
    }


def table_line(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table_header(columns: list[str]) -> str:
    return f"{table_line(columns)}\n|{'---|' * len(columns)}"


def megabytes(nbytes: int | None) -> str:
    size = (nbytes or 0) / 1e6
    return f"{size:.1f}" if size < 9.95 else f"{size:.0f}"


def verdict(timing: Timing, target: float) -> str:
    low, high = timing.interval or (timing.ratio, timing.ratio)
    outcome = "met" if low >= target else "MISSED" if high < target else "too close to call"
    return f"{target:.3g}x, {outcome}"


class Printer:
    """The targets are the project's own business, so they are shown only on request."""

    def __init__(self, out: TextIO, targets: bool = False) -> None:
        self.out, self.targets, self.in_table = out, targets, False

    def note(self, text: str) -> None:
        print(f"\n{text}", file=self.out, flush=True)
        self.in_table = False

    def row(self, result: Result) -> None:
        if not self.in_table:
            self.note(table_header(_COLUMNS + ["Target"] * self.targets))
        self.in_table = True
        others = dict(result.timings)
        ours, best = others.pop(OURS), others.pop(result.baseline)
        costs = ["", ""]
        if ours.compile_seconds is not None:
            costs = [
                f"{ours.compile_seconds:.2f} / {best.compile_seconds:.2f}",
                " / ".join(megabytes(t.temp_bytes) for t in (ours, best)),
            ]
        cells = [
            result.name,
            duration(ours.seconds),
            f"{duration(best.seconds)}, {result.baseline}",
            "**{:.2f}x** ({:.2f} to {:.2f})".format(best.ratio, *best.interval),
            *costs,
            ", ".join(f"{name} {self._other(timing)}" for name, timing in others.items()),
        ]
        if self.targets:
            cells.append(verdict(best, result.target) if result.target else "")
        print(table_line(cells), file=self.out, flush=True)

    def _other(self, timing: Timing) -> str:
        target = f" ({verdict(timing, timing.target)})" if self.targets and timing.target else ""
        return f"{timing.ratio:.2f}x{target}"


def chart(rows: list[Record], machine: dict[str, Any], path: Path) -> "Figure":
    """Each row that has a floor, or else every row, as speed over its fastest baseline."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if "timings" in row]
    rows = [r for r in rows if any(t["role"] == "floor" for t in r["timings"].values())] or rows
    ours = [row["timings"][row["baseline"]]["ratio"] for row in rows]
    figure = Figure(figsize=(9, 1.6 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [f"{row['name']}: {ratio:.1f}x" for row, ratio in zip(rows, ours)]
    axes.barh(range(len(rows)), ours, tick_label=names, color="#8fb3d9", label=OURS)

    peers: dict[str, list[tuple[float, int]]] = {}
    floors = []
    for i, row in enumerate(rows):
        for name, timing in row["timings"].items():
            label, point = name.split(" (")[0], (ours[i] / timing["ratio"], i)
            if timing["role"] == "peer":
                peers.setdefault(label, []).append(point)
            elif timing["role"] == "floor":  # each row has its own, so it is named in place
                floors.append(point)
                beside = {"xytext": (6, 0), "textcoords": "offset points", "va": "center"}
                axes.annotate(label, point, fontsize=8, **beside)
    for k, (label, points) in enumerate(peers.items()):
        marker, color = "osD^v"[k % 5], f"C{k + 1}"
        axes.plot(*zip(*points), marker, markersize=5, color=color, label=label)
    if floors:
        axes.plot(*zip(*floors), "|", markersize=14, mew=2, color="black", label="floor")

    axes.axvline(1, color="gray", linewidth=0.8)
    axes.margins(x=0.25 if floors else 0.05, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed over the fastest baseline on JAX {machine['JAX']}, {machine['device']}")
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
    return figure
