"""Showing results: Markdown tables, and a chart."""

import os
import platform
from pathlib import Path
from typing import Any, TextIO

import jax

from benchmarks.harness import Result

_HEADER = (
    "| Work | thunks | Fastest baseline | Ratio (95% interval) | Target "
    "| Compile, s | Temporary MB | Others, over thunks |\n|---|---|---|---|---|---|---|---|"
)


def machine() -> dict[str, Any]:
    return {
        "JAX": jax.__version__,
        "Python": platform.python_version(),
        "device": f"{jax.devices()[0].device_kind} ({platform.machine()})",
        "cores": os.cpu_count(),
    }


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


class Printer:
    def __init__(self, out: TextIO) -> None:
        self.out, self.in_table = out, False

    def note(self, text: str) -> None:
        print(f"\n{text}", file=self.out, flush=True)
        self.in_table = False

    def row(self, result: Result) -> None:
        if not self.in_table:
            self.note(_HEADER)
        self.in_table = True
        others = dict(result.timings)
        ours, best = others.pop("thunks"), others.pop(result.baseline)
        costs = ["", ""]
        if ours.compile_seconds is not None:
            costs = [
                f"{ours.compile_seconds:.2f} / {best.compile_seconds:.2f}",
                " / ".join(f"{(t.temporary_bytes or 0) / 1e6:.0f}" for t in (ours, best)),
            ]
        cells = [
            result.name,
            duration(ours.seconds),
            f"{duration(best.seconds)}, {result.baseline}",
            f"**{best.ratio:.2f}x** ({best.interval[0]:.2f} to {best.interval[1]:.2f})",
            f"{result.target:.3g}x, {result.verdict}" if result.target else "",
            *costs,
            ", ".join(f"{name} {timing.ratio:.2f}x" for name, timing in others.items()),
        ]
        print("| " + " | ".join(cells) + " |", file=self.out, flush=True)


def chart(rows: list[dict[str, Any]], machine: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if "timings" in row]
    rows = [row for row in rows if 1 < (row["target"] or 0) < 10] or rows
    best = [row["timings"][row["baseline"]] for row in rows]
    ratios = [timing["ratio"] for timing in best]
    spread = [[abs(t["interval"][side] - t["ratio"]) for t in best] for side in (0, 1)]
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["name"] for row in rows], ratios, xerr=spread, color="#4878a8")
    axes.bar_label(bars, fmt="%.1fx", padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        f"Speed over the fastest plain JAX\n(JAX {machine['JAX']}, {machine['device']})"
    )
    figure.savefig(path, dpi=110)
