"""Turns the JSON of benchmark runs into Markdown tables, with a column for each version of JAX.

A figure is the fastest baseline's time over ours. A † marks one whose 95% interval includes 1, and
any other loss of more than 5% is bold. If two runs have the same row on the same version, the later
file counts, so a suite can be measured again by itself.

With --into, it rewrites each part of a page that lies between two lines like these:

    <!-- table: gaussian linalg -->
    <!-- end -->

After the suites' names, `only TEXT` keeps the rows whose names contain that text, `without TEXT`
leaves them out, and `losses` keeps the rows that are bold on some version.
"""

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks.harness import OURS
from benchmarks.report import Record, chart, megabytes, table_header, table_line
from thunks.testing._timing import duration

Row = dict[str, Record]  # by version of JAX, the newest first

LOSS = 0.95
NOTABLE_BYTES = 5e6  # a smaller difference in temporaries is not shown
NOTABLE_SECONDS = 1.0  # nor a smaller difference in compile time
_PLACE = re.compile(r"(<!-- table: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_SIZED = re.compile(r"(.*), (n = \d+)")


class Figures:
    """The rows of several runs."""

    def __init__(self, runs: list[Record], intervals: bool = False) -> None:
        self.intervals = intervals
        self.machines = {run["machine"]["JAX"]: run["machine"] for run in runs}
        self.versions = sorted(self.machines, key=_numbers_in, reverse=True)
        self.suites: dict[str, dict[str, Row]] = {}
        self.failures: dict[tuple[str, str, str], str] = {}  # by suite, version and row
        for run in runs:
            self._add(run)

    def _add(self, run: Record) -> None:
        version = run["machine"]["JAX"]
        for suite in {record["suite"] for record in run["rows"]}:
            self.failures.pop((suite, version, ""), None)
        for record in run["rows"]:
            suite = record["suite"]
            rows = self.suites.setdefault(suite, {})
            if "failure" in record:
                self.failures[suite, version, record.get("row", "")] = record["failure"]
            elif "timings" in record:
                self.failures.pop((suite, version, record["name"]), None)
                row = rows.get(record["name"], {}) | {version: record}
                rows[record["name"]] = {v: row[v] for v in self.versions if v in row}

    def table(self, request: str) -> str:
        """`request` is the text of a marker, such as "linalg spectral without 3 x 3"."""
        names, *selection = re.split(r"\s+(only|without|losses)\b\s*", request, maxsplit=1)
        suites = self.known(names.split())
        rows = [row for suite in suites for row in self.suites[suite].values()]
        rows = [row for row in rows if _is_selected(row, *selection)]
        missing = [
            f"On JAX {version}: {text}"
            for (suite, version, _), text in self.failures.items()
            if suite in suites
        ]
        tables = [self._by_size(rows) or self._by_row(rows)] if rows else []
        return "\n\n".join(tables + missing)

    def known(self, suites: list[str]) -> list[str]:
        if unknown := [suite for suite in suites if suite not in self.suites]:
            raise ValueError(f"no run has the suite {', '.join(unknown)}. Add its JSON file.")
        return suites

    def _by_row(self, rows: list[Row]) -> str:
        columns = {
            "Work": [_newest(row)["name"] for row in rows],
            OURS: [duration(_newest(row)["timings"][OURS]["seconds"]) for row in rows],
            "Baseline": [_distinct((r["baseline"] for r in row.values()), " / ") for row in rows],
            **{f"JAX {v}": [self._figure(row.get(v)) for row in rows] for v in self.versions},
            "Temporary MB": [_memory(_newest(row)) for row in rows],
            "Compile, s": [_compiling(_newest(row)) for row in rows],
            "Beside": [self._beside(row) for row in rows],
        }
        return _markdown({title: cells for title, cells in columns.items() if any(cells)})

    def _by_size(self, rows: list[Row]) -> str | None:
        """A line for each op and a column for each size, if most of the rows fit such a grid."""
        ops: dict[str, dict[str, Row]] = {}
        for row in rows:
            match = _SIZED.fullmatch(name := _newest(row)["name"])
            op, size = match.groups() if match else (name, "")
            ops.setdefault(op, {})[size] = row
        grid = {op: sizes for op, sizes in ops.items() if len(sizes) > 1 and "" not in sizes}
        sizes = sorted({size for row in grid.values() for size in row}, key=_numbers_in)
        count = sum(map(len, grid.values()))
        if len(grid) < 4 or count < 0.7 * max(len(rows), len(grid) * len(sizes)):
            return None

        def baselines(of_op: dict[str, Row]) -> str:
            return _distinct((r["baseline"] for row in of_op.values() for r in row.values()), ", ")

        def cell(row: Row | None) -> str:
            return " / ".join(self._figure(row.get(v)) or "–" for v in self.versions) if row else ""

        corner = f"JAX {' / '.join(self.versions)}"
        columns = {corner: list(grid), "Baseline": [*map(baselines, grid.values())]}
        columns |= {size: [cell(of_op.get(size)) for of_op in grid.values()] for size in sizes}
        rest = [row for op in ops if op not in grid for row in ops[op].values()]
        return _markdown(columns) + (f"\n\n{self._by_row(rest)}" if rest else "")

    def _figure(self, record: Record | None) -> str:
        if record is None:
            return ""
        timing = record["timings"][record["baseline"]]
        text = f"**{_marked(timing)}**" if _is_loss(record) else _marked(timing)
        if self.intervals:
            text += " ({}–{})".format(*map(_number, timing["interval"]))
        return text

    def _beside(self, row: Row) -> str:
        """The floors and peers, each with its time over ours on each version."""
        figures: dict[str, dict[str, str]] = {}
        for version, record in row.items():
            for name, timing in record["timings"].items():
                if timing["role"]:
                    label = name.split(" (")[0] + " (floor)" * (timing["role"] == "floor")
                    figures.setdefault(label, {})[version] = _marked(timing)
        return "; ".join(
            f"{label} {' / '.join(cells.get(v, '–') for v in row)}"
            for label, cells in figures.items()
        )


def _numbers_in(text: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", text))]


def _newest(row: Row) -> Record:
    return next(iter(row.values()))


def _distinct(names: Iterable[str], separator: str) -> str:
    return separator.join(dict.fromkeys(names))


def _number(x: float) -> str:
    return f"{x:.2f}" if x < 1.995 else f"{x:.1f}" if x < 9.95 else f"{x:.0f}"


def _spans_one(timing: Record) -> bool:
    return timing["interval"] is not None and timing["interval"][0] <= 1 <= timing["interval"][1]


def _marked(timing: Record) -> str:
    return _number(timing["ratio"]) + "†" * _spans_one(timing)


def _is_loss(record: Record) -> bool:
    timing = record["timings"][record["baseline"]]
    return timing["ratio"] < LOSS and not _spans_one(timing)


def _is_selected(row: Row, how: str = "", text: str = "") -> bool:
    if how == "losses":
        return any(map(_is_loss, row.values()))
    return (text.lower() in _newest(row)["name"].lower()) != (how == "without")


def _memory(record: Record) -> str:
    ours, theirs = (record["timings"][name]["temp_bytes"] for name in (OURS, record["baseline"]))
    if ours is None or abs(ours - theirs) < NOTABLE_BYTES:
        return ""
    return f"{megabytes(ours)} against {megabytes(theirs)}"


def _compiling(record: Record) -> str:
    timings = record["timings"]
    ours, theirs = (timings[name]["compile_seconds"] for name in (OURS, record["baseline"]))
    if ours is None or abs(ours - theirs) < NOTABLE_SECONDS:
        return ""
    return f"{ours:.1f} against {theirs:.1f}"


def _markdown(columns: dict[str, list[str]]) -> str:
    lines = [table_line(list(cells)) for cells in zip(*columns.values())]
    return "\n".join([table_header(list(columns)), *lines])


def rewritten(page: str, figures: Figures) -> str:
    page, count = _PLACE.subn(lambda m: f"{m[1]}\n{figures.table(m[2])}\n\n{m[3]}", page)
    if not count:
        raise ValueError("the page has no place for a table. See --help for how to mark one.")
    return page


def load(path: Path) -> Record:
    run = json.loads(path.read_text(encoding="utf-8"))
    if not (isinstance(run, dict) and {"machine", "quick", "rows"} <= set(run)):
        raise ValueError(f"{path} is no run. Make one with python -m benchmarks --json FILE.")
    if run["quick"]:
        raise ValueError(f"{path} is from a run with --quick, whose times mean nothing.")
    return run


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tables",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--into", type=Path, metavar="PAGE", help="rewrite this page's tables")
    parser.add_argument("--intervals", action="store_true", help="give each ratio's interval")
    parser.add_argument("--suites", nargs="+", metavar="SUITE", help="to print or draw")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the first run's version")
    options = parser.parse_args(argv)
    try:
        figures = Figures([*map(load, options.runs)], options.intervals)
        suites = figures.known(options.suites or list(figures.suites))
        if options.into:
            page = rewritten(options.into.read_text(encoding="utf-8"), figures)
            options.into.write_text(page, encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.chart:
        version, machine = next(iter(figures.machines.items()))
        rows = [row.get(version, {}) for suite in suites for row in figures.suites[suite].values()]
        chart(rows, machine, options.chart)
    if not (options.into or options.chart):
        print("\n\n".join(f"## {suite}\n\n{figures.table(suite)}" for suite in suites))


if __name__ == "__main__":
    main()
