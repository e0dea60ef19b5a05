"""Times thunks against plain JAX. Run it with nothing else running."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import sys
from pathlib import Path

import jax

from benchmarks import harness, report, suites


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", type=str.lower, help="default: all")
    parser.add_argument("--list", action="store_true", help="describe the suites")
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
        help="how long to time a row that is close to its target (default: %(default)s)",
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON (default: stdout)"
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the rows that have a floor"
    )
    options = parser.parse_args()
    if options.json in names:  # as in `--json blas`
        options.suites, options.json = [options.json, *options.suites], "-"
    if unknown := [name for name in options.suites if name not in names]:
        parser.error(f"no suite is called {', '.join(unknown)}. Choose from {', '.join(names)}.")
    for path in options.chart, options.json:
        if path and not Path(path).parent.is_dir():
            parser.error(f"the folder of {path} does not exist. Create it first.")

    jax.config.update("jax_enable_x64", True)
    modules = {
        name: importlib.import_module(f"benchmarks.suites.{name}")
        for name in options.suites or names
    }
    if options.list:
        for name, module in modules.items():
            print(f"{name:10}{module.__doc__.splitlines()[0]}")
        return

    jax.numpy.linalg.cholesky(jax.numpy.eye(2))  # start-up must not count as anyone's compile time
    out = sys.stderr if options.json == "-" else sys.stdout
    machine, rows = report.machine(), []
    print(", ".join(f"{key} {value}" for key, value in machine.items()), file=out)
    for name, module in modules.items():
        print(f"\n## {name}", file=out)
        printer = report.Printer(out)
        for item in module.run(options.quick):
            if isinstance(item, str):
                printer.note(item)
                rows.append({"suite": name, "note": item})
            elif options.only.lower() in item.name.lower():
                result = item.measure(options.quick, options.patience)
                printer.row(result)
                rows.append({"suite": name, **dataclasses.asdict(result)})
    if not any("name" in row for row in rows):
        parser.error(f"no row contains {options.only!r}. Run with --quick to see the rows.")

    text = json.dumps({"machine": machine, "quick": options.quick, "rows": rows}, indent=1)
    if options.json == "-":
        print(text)
    elif options.json:
        Path(options.json).write_text(text)
    if options.chart:
        report.chart(rows, machine, options.chart)


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f"The benchmarks need {error.name}. Install it with: pip install -e '.[bench]'")
