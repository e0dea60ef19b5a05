"""The benchmarks' own checks and references. Nothing here asserts a time."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.harness import Case
from thunks.linalg import gaussian_logpdf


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
    assert set(timings) == {"thunks", "slogdet"}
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
