"""Times thunks against plain JAX. Run it with nothing else running."""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import json
import pkgutil
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax

from benchmarks import harness, report, suites

NAMES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", type=str.lower, help="default: all")
    parser.add_argument("--list", action="store_true", help="describe the suites")
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="SUITE", type=str.lower, help="leave these out"
    )
    parser.add_argument(
        "--quick", action="store_true", help="small sizes: a check, not a measurement"
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="time only rows that contain this"
    )
    parser.add_argument(
        "--patience",
        type=float,
        default=harness.PATIENCE,
        metavar="SECONDS",
        help="how long to time each row, which fixes its rounds: at least 6 (default: %(default)s)",
    )
    parser.add_argument(
        "--targets", action="store_true", help="show the project's own targets, met or missed"
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write JSON, which python -m benchmarks.tables reads (default: stdout)",
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the rows that have a floor"
    )
    return parser


class Run:
    """A failure is reported in one line, and the run goes on with the next row or suite."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.machine = options, report.machine()
        self.out = sys.stderr if options.json == "-" else sys.stdout
        self.printer = report.Printer(self.out, targets=options.targets and not options.quick)
        self.rows: list[report.Record] = []
        self.seconds: dict[str, float] = {}

    def suite(self, suite: str) -> None:
        options, start = self.options, time.perf_counter()
        self.printer.note(f"## {suite}")
        with self._surviving(suite, f"The suite {suite}"):
            for item in importlib.import_module(f"benchmarks.suites.{suite}").run(options.quick):
                if isinstance(item, str):
                    self.printer.note(item)
                    self._record(suite, note=item)
                elif options.only.lower() in item.name.lower():
                    with self._surviving(suite, f"The row {item.name!r}", row=item.name):
                        result = item.measure(options.quick, options.patience)
                        self.printer.row(result)
                        self._record(suite, **dataclasses.asdict(result))
        self.seconds[suite] = round(time.perf_counter() - start, 1)
        self._save()

    def as_json(self) -> str:
        about = {"machine": self.machine, "quick": self.options.quick, "seconds": self.seconds}
        return json.dumps(about | {"rows": self.rows}, indent=1)

    def _record(self, suite: str, **fields: object) -> None:
        self.rows.append({"suite": suite, **fields})
        self._save()

    def _save(self) -> None:
        """After each row, so that a run that is stopped keeps what it has measured."""
        if self.options.json not in (None, "-"):
            Path(self.options.json).write_text(self.as_json())

    @contextlib.contextmanager
    def _surviving(self, suite: str, what: str, **fields: str) -> Iterator[None]:
        try:
            yield
            return
        except ModuleNotFoundError as error:
            text = f"{what} needs {error.name}. Install it with: pip install -e '.[bench]'"
        except Exception as error:
            frame, cause = traceback.extract_tb(error.__traceback__)[-1], str(error).split("\n")[0]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            text = f"{what} failed at {place}. {type(error).__name__}: {cause}"
        self.printer.note(text)
        self._record(suite, failure=text, **fields)


def description(suite: str) -> str:
    """Read from the source, because importing a suite needs its libraries."""
    source = Path(suites.__path__[0], f"{suite}.py").read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source)).splitlines()[0]


def main() -> None:
    parser = command_line()
    options = parser.parse_args()
    if options.json in NAMES:  # as in `--json blas`
        options.suites, options.json = [options.json, *options.suites], "-"
    if unknown := [name for name in options.suites + options.skip if name not in NAMES]:
        parser.error(f"no suite is called {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    if not 0 <= options.patience < float("inf"):
        parser.error(f"--patience is {options.patience}. Give a number of seconds.")
    for path in options.chart, options.json:
        if path and not Path(path).parent.is_dir():
            parser.error(f"the folder of {path} does not exist. Create it first.")
    chosen = [name for name in options.suites or NAMES if name not in options.skip]
    if options.list:
        for name in chosen:
            print(f"{name:12}{description(name)}")
        return

    jax.config.update("jax_enable_x64", True)
    jax.numpy.linalg.cholesky(jax.numpy.eye(2))  # start-up must not count as anyone's compile time
    run = Run(options)
    print(", ".join(f"{key} {value}" for key, value in run.machine.items()), file=run.out)
    for name in chosen:
        run.suite(name)

    failures = [row["failure"] for row in run.rows if "failure" in row]
    has_timings = any("timings" in row for row in run.rows)
    if not has_timings and not failures:
        parser.error(f"no row contains {options.only!r}. Run with --quick to see the rows.")
    if options.json == "-":
        print(run.as_json())
    if options.chart and has_timings:
        report.chart(run.rows, run.machine, options.chart)
    if failures:
        sys.exit("\n".join(["", "Not everything was measured:", *failures]))


if __name__ == "__main__":
    main()
