"""Libraries that were written for `jax.custom_vjp` give the same results with our class."""

import json
import subprocess
import sys

import numpy as np
import pytest

MODELS = "odeint", "flax_fp8", "flax_lifted", "equinox", "diffrax", "optimistix"

pytestmark = pytest.mark.slow


def test_results_are_unchanged(pytestconfig):
    def run(cls):
        command = [sys.executable, "-m", "tests.clients.models", cls, *MODELS]
        done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, timeout=280)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    theirs, ours = run("jax"), run("thunks")
    for name in MODELS:
        (unswapped, expected), (calls, got) = theirs[name], ours[name]
        assert calls > unswapped == 0 and np.any(expected), name
        np.testing.assert_allclose(got, expected, rtol=1e-12, equal_nan=False, err_msg=name)
