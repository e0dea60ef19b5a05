"""Showing results: Markdown tables, and a chart."""

import os
import platform
from pathlib import Path
from typing import Any, TextIO

import jax

from benchmarks.harness import Result, Timing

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


def _against(timing: Timing) -> str:
    is_missed = timing.target is not None and timing.ratio < timing.target
    return f"{timing.ratio:.2f}x" + (f" (MISSED {timing.target:.2g}x)" if is_missed else "")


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
            ", ".join(f"{name} {_against(timing)}" for name, timing in others.items()),
        ]
        print("| " + " | ".join(cells) + " |", file=self.out, flush=True)


def chart(rows: list[dict[str, Any]], machine: dict[str, Any], path: Path) -> None:
    """Each row that has a floor, or else every row, as speed over the fastest plain JAX."""
    from matplotlib.figure import Figure

    def having(role: str, row: dict[str, Any]) -> list[float]:
        return [t["ratio"] for t in row["timings"].values() if t["role"] == role]

    rows = [row for row in rows if "timings" in row]
    rows = [row for row in rows if having("floor", row)] or rows
    ours = [row["timings"][row["baseline"]]["ratio"] for row in rows]
    figure = Figure(figsize=(8, 1.6 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [f"{row['name']}: {ratio:.1f}x" for row, ratio in zip(rows, ours)]
    axes.barh(names, ours, color="#8fb3d9", label="thunks")
    for role, label, style in [("peer", "PyTorch", "o"), ("floor", "LAPACK's calls alone", "|")]:
        points = [(ours[i] / x, i) for i, row in enumerate(rows) for x in having(role, row)]
        if points:
            size, color = (5, "#c4442a") if role == "peer" else (14, "black")
            axes.plot(*zip(*points), style, markersize=size, mew=2, color=color, label=label)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        f"Speed over the fastest plain JAX\n(JAX {machine['JAX']}, {machine['device']})"
    )
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
