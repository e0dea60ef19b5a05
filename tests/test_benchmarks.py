"""The benchmarks' own checks and references. Nothing here asserts a time."""

import dataclasses
import importlib
import io
import json
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import report, tables
from benchmarks.harness import Case, Result, Timing
from thunks.linalg import gaussian_logpdf
from thunks.testing import _timing


def benchmarks(*args, cwd):
    code = f"import runpy, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); "
    code += "runpy.run_module('benchmarks', run_name='__main__')"
    command = [sys.executable, "-c", code, *args]
    return subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", timeout=240)


@pytest.mark.slow
def test_the_main_job_from_the_command_line(tmp_path):
    done = benchmarks("--quick", "--chart", "chart.png", "--json", "co2", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    timings = json.loads(done.stdout)["rows"][-1]["timings"]
    assert set(timings) == {"thunks", "custom_vjp"}
    assert {path.name for path in tmp_path.iterdir()} == {"co2.png", "chart.png"}


@pytest.mark.slow
def test_the_baselines_agree_with_the_ops(tmp_path):
    done = benchmarks("equations", "rules", "loss", "small", "--quick", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "solve_sylvester, n = 9" in done.stdout and "gaussian_logpdf, n = 1" in done.stdout


@pytest.mark.slow
def test_the_busy_suite_ends_its_competitors(tmp_path):
    """They would hold the pipes open, and this call would time out."""
    done = benchmarks("busy", "--quick", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "| wrapped logpdf" in done.stdout and "| 4 processes" in done.stdout


@pytest.mark.slow
def test_list_and_an_unknown_suite(tmp_path):
    assert "Mauna Loa" in benchmarks("--list", cwd=tmp_path).stdout
    assert "Choose from" in benchmarks("co3", cwd=tmp_path).stderr


@pytest.mark.slow
def test_only_picks_rows_in_either_case_or_says_that_it_found_none(tmp_path):
    done = benchmarks("gaussian", "--quick", "--only", "VMAP", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.count("| gaussian_logpdf") == 1
    done = benchmarks("gaussian", "--quick", "--only", "pmap", cwd=tmp_path)
    assert done.returncode == 2 and "no row contains 'pmap'" in done.stderr


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_sides_that_disagree_are_not_timed(wrong):
    with pytest.raises(AssertionError, match="differ"):
        Case("row", lambda x: x, {"plain": lambda x: wrong * x}, [1.0]).measure(quick=True)


def test_the_fastest_baseline_counts_and_a_slow_one_gets_few_rounds(monkeypatch):
    calls = []
    monkeypatch.setattr(_timing, "perf_counter", lambda: sum(calls))
    monkeypatch.setattr(_timing, "process_time", lambda: 0)

    def taking(seconds):
        return lambda: calls.append(seconds) or 1.0

    baselines = {"far": taking(16), "near": taking(3), "nearest": taking(2)}
    case = Case("row", taking(1), baselines, [], jit=False, floors={"least": taking(0.5)})
    result = case.measure(patience=65)
    assert (result.baseline, result.rounds) == ("nearest", 10)
    assert (calls.count(2), calls.count(16)) == (12, 4)  # with one to check, and one to warm up
    assert [t.interval for t in result.timings.values()] == [
        (1, 1),
        None,
        (3, 3),
        (2, 2),
        (0.5, 0.5),
    ]


def test_a_baseline_that_the_warm_up_misjudged_is_timed_afresh(monkeypatch):
    calls, times = [], iter([9, 9, *[2] * 8])
    monkeypatch.setattr(_timing, "perf_counter", lambda: sum(calls))
    monkeypatch.setattr(_timing, "process_time", lambda: 0)
    baselines = {
        "steady": lambda: calls.append(3) or 1,
        "late": lambda: calls.append(next(times)) or 1,
    }
    result = Case("row", lambda: calls.append(1) or 1, baselines, [], jit=False).measure()
    assert result.baseline == "late" and result.timings["late"].interval == (2, 2)


def result(name, ratio, interval=None, baseline="plain", temp_bytes=0, **beside):
    timings = {
        "thunks": Timing(0.002, 1, (1, 1), 0.1, 1_100_000),
        baseline: Timing(0.002 * ratio, ratio, interval or (ratio, ratio), 0.1, temp_bytes),
    }
    for role, (label, x) in beside.items():
        timings[label] = Timing(0.002 * x, x, (x, x), None, None, role, 0.85)
    return Result(name, baseline, 2, 6, timings)


def saved(path, version, *results, quick=False, failure=None):
    rows = [{"suite": "ops", **dataclasses.asdict(r)} for r in results]
    rows += [{"suite": "ops", "failure": failure}] if failure else []
    machine = {"JAX": version, "device": "cpu"}
    path.write_text(json.dumps({"machine": machine, "quick": quick, "rows": rows}))
    return str(path)


@pytest.mark.parametrize("targets", [False, True])
def test_targets_are_shown_only_on_request(targets):
    out = io.StringIO()
    report.Printer(out, targets).row(result("row", 1.5, floor=("potrf", 0.5)))
    assert "**1.50x**" in out.getvalue() and "potrf 0.50x" in out.getvalue()
    assert out.getvalue().count("MISSED") == 2 * targets
    assert ("target" in out.getvalue().lower()) == targets


def test_a_run_goes_on_after_a_failure(monkeypatch, tmp_path, capsys):
    def missing(quick):
        yield importlib.import_module("a_client_library")

    def wrong(quick):
        yield Case("bad", lambda: 1.0, {"plain": lambda: 2.0}, [], jit=False)
        yield Case("good", lambda: 1.0, {"plain": lambda: 1.0}, [], jit=False)

    for run in missing, wrong:
        suite = types.SimpleNamespace(run=run)
        monkeypatch.setitem(sys.modules, f"benchmarks.suites.{run.__name__}", suite)
    monkeypatch.setattr(command, "NAMES", ["missing", "wrong"])
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--quick", "--json", str(tmp_path / "run")])
    with pytest.raises(
        SystemExit, match=r"(?s)missing needs a_client_library.*'bad' failed.*differ"
    ):
        command.main()
    assert "| good |" in capsys.readouterr().out
    assert json.loads((tmp_path / "run").read_text())["rows"][-1]["name"] == "good"


def test_tables_are_written_into_a_page(tmp_path):
    old = [
        result("solve", 12.3, baseline="qr", floor=("lu", 0.9)),
        result("inv", 0.5, (0.4, 1.1)),
    ]
    new = [result("solve", 2.34, temp_bytes=548e6, floor=("lu", 0.8)), result("inv", 9)]
    runs = [
        saved(tmp_path / "old", "0.9.2", *old, result("det", 0.97), failure="It needs optax."),
        saved(tmp_path / "new", "0.12.2", *new, failure="It crashed."),
        saved(tmp_path / "again", "0.12.2", result("inv", 0.8, (0.7, 0.9))),
    ]
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- table: ops -->\nstale\n<!-- end -->\nAfter")
    for _ in range(2):
        tables.main([*runs, "--into", str(page)])
        assert page.read_text(encoding="utf-8").splitlines() == [
            "Before",
            "<!-- table: ops -->",
            "",
            "| Work | thunks | Baseline | JAX 0.12.2 | JAX 0.9.2 | Temporary MB | Beside |",
            "|---|---|---|---|---|---|---|",
            "| solve | 2 ms | plain / qr | 2.3 | 12 | 1.1 against 548 | lu (floor) 0.80 / 0.90 |",
            "| inv | 2 ms | plain | **0.80** | 0.50† |  |  |",
            "| det | 2 ms | plain |  | 0.97 |  |  |",
            "",
            "On JAX 0.9.2: It needs optax.",
            "",
            "<!-- end -->",
            "After",
        ]
    figures = tables.Figures([tables.load(Path(run)) for run in runs], intervals=True)
    for request, names in {"losses": "inv", "only SOL": "solve", "without v": "det"}.items():
        assert figures.table(f"ops {request}").split("\n\n")[0].split("\n| ")[1].startswith(names)
    assert "**0.80** (0.70–0.90)" in figures.table("ops")


def test_ops_at_several_sizes_share_a_line(tmp_path, capsys):
    rows = [result(f"{op}, n = {n}", n) for n in (16, 3) for op in "abcd"]
    odd = result("odd", 2)
    odd.timings["thunks"].compile_seconds = 2.5
    tables.main([saved(tmp_path / v, v, *rows, odd) for v in ("0.10.2", "0.12.2")])
    out = capsys.readouterr().out
    assert "| JAX 0.12.2 / 0.10.2 | Baseline | n = 3 | n = 16 |" in out
    assert "| d | plain | 3.0 / 3.0 | 16 / 16 |" in out
    assert "| odd | 2 ms | plain | 2.0 | 2.0 | 2.5 against 0.1 |" in out


def test_tables_refuse_what_is_no_measurement(tmp_path, capsys):
    run, quick = (saved(tmp_path / str(q), "1", result("a", 2), quick=q) for q in (False, True))
    for args, says in [
        ([quick], "--quick"),
        ([run, "--suites", "blas"], "no run has the suite blas"),
        ([run, "--into", run], "no place for a table"),
        ([str(tmp_path / "absent")], "absent"),
    ]:
        with pytest.raises(SystemExit):
            tables.main(args)
        assert says in capsys.readouterr().err


@pytest.mark.slow
def test_the_chart_names_each_floor_and_peer(tmp_path):
    row = result("MLP", 20, floor=("ordinary gradient (0.8 MB)", 0.5), peer=("Opacus", 4))
    machine = {"JAX": "1", "device": "cpu"}
    (axes,) = report.chart([dataclasses.asdict(row)], machine, tmp_path / "chart.png").axes
    assert [(text.get_text(), text.xy) for text in axes.texts] == [("ordinary gradient", (40, 0))]
    assert (axes.lines[0].get_label(), *axes.lines[0].get_xdata()) == ("Opacus", 5)


@pytest.mark.slow
def test_co2_at_full_size():
    """The reference is scikit-learn 1.9.1."""
    from benchmarks.suites import co2

    t, ppm = co2.load()
    value, gradient = jax.jit(co2.step(gaussian_logpdf))(co2.START.theta, t, ppm - ppm.mean())
    expected = [
        0.07890885, -2.81081933, 1.70659109, -0.34055581, -17.92445918, 0.51429065,
        -1.02568274, -6.43558787, 91.422434, -394.41498828, 1874.84705792,
    ]  # fmt: skip
    np.testing.assert_allclose([value, *gradient], [-1809.48365909, *expected], atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::statsmodels")
@pytest.mark.parametrize(
    ("suite", "says"),
    [
        ("kalman", "-641.585578"),
        ("lqr", "Riccati"),
        ("bures", "gradient is nan"),
        ("ising", "Onsager"),
        ("elasticity", "closed form"),
        ("opaque", "closed form"),
    ],
)
def test_workloads_match_their_references(suite, says):
    """Each raises before its first line if it disagrees with its outside reference."""
    assert says in next(importlib.import_module(f"benchmarks.suites.{suite}").run(quick=True))
