"""Every op is about as accurate as the better of JAX and SciPy, on small and hard matrices.

Each op is compiled once for a shape and a dtype, and every kind of input goes through that.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import mpmath as mp
import numpy as np
import pytest

from tests.accuracy import exact
from tests.accuracy.judge import DRAWS, along_a_line, leniently, outputs, shortfalls, wide
from tests.accuracy.matrices import KINDS, arguments
from tests.accuracy.table import BLAS, COMPOSED, JAX, ROWS, SCIPY, TABLE, ours, theirs
from thunks import blas, linalg

SWEEP = int(os.environ.get("THUNKS_SWEEP", 1))
DTYPES = np.float32, np.complex128, np.complex64, np.float64
QUICK = "nrm2", "det", "solve_pd", "eigvalsh"
# Each further order triples the compile. These share their rules with ops that go to the third.
SECOND_ORDER = {
    *("expmh", "logmh", "invsqrtmh", "powmh", "funmh", "trace_funmh", "Spectral", "low_rank"),
    *("BandedCholesky", "Cholesky", "LU", "eigvals", "solve_continuous_lyapunov", *COMPOSED),
    *("solve_continuous_are", "solve_discrete_are"),
}


def test_no_op_is_missing():
    assert set(ROWS) == {*blas.__all__, *linalg.__all__}


def exact_values(name, dtype):
    """SciPy's in double precision for an op in single, and mpmath's for an op in double."""

    def truth(*args):
        if np.finfo(dtype).bits == 32:
            with leniently():
                return outputs(theirs(name, SCIPY)(*map(wide, args)))
        with mp.workdps(60):
            return [*map(exact.rounded, outputs(theirs(name, exact)(*map(exact.lift, args))))]

    return remembering(truth)


def remembering(truth):
    known = {}

    def remembered(*args):
        if (key := b"".join(x.tobytes() for x in args)) not in known:
            known[key] = truth(*args)
        return known[key]

    return remembered


def fits(truth, dtype):
    info = np.finfo(dtype)
    return all(float(info.tiny / info.eps) < np.max(abs(y)) < float(info.max) for y in truth)


def with_gaps(name, kinds):
    row = TABLE[name]
    is_spectral = row.has_batch_path or name.endswith("mh") or name in (*COMPOSED, "Spectral")
    return [kind for kind in [*kinds, *["small gap"] * is_spectral] if kind not in row.without]


def value_cases():
    """Up to n = 4 the kernels are formulas. Each size takes one precision real and one complex."""
    for name, row in ROWS.items():
        sizes = [(3, 1), (5, 1), *((n, 1) for n in row.sizes)]
        for k, (n, batch) in enumerate(sizes + [(3, 256), (2, 256)] * row.has_batch_path):
            dtypes = DTYPES if SWEEP > 1 else DTYPES[2 * (k % 2) :][:2]
            for dtype in dtypes if n < 16 or SWEEP > 1 else [np.float32, np.float64]:
                marks = [] if name in QUICK and batch == 1 else pytest.mark.slow
                yield pytest.param(name, n, batch, dtype, marks=marks)


def value_faults(name, op, n, batch, dtype, rng):
    compiled, truth = jax.jit(op if batch == 1 else jax.vmap(op)), exact_values(name, dtype)
    rivals = jax.jit(theirs(name, JAX)), theirs(name, SCIPY)

    def last_of_batch(*args):
        ys = outputs(compiled(*(np.stack([x] * batch) for x in args)))
        return [np.asarray(y)[-1] for y in ys]

    run, found = compiled if batch == 1 else last_of_batch, []
    kinds = with_gaps(name, KINDS) if n < 16 or SWEEP > 1 else ["graded"]
    for kind in kinds:
        is_scaled = kind in ("huge", "tiny")
        count = SWEEP * (1 if n >= 16 or is_scaled else 3)
        samples = [arguments(TABLE[name].words, rng, n, dtype, kind) for _ in range(count)]
        if all(fits(truth(*args), dtype) for args in samples):
            found += shortfalls(kind, run, truth, samples, rivals)
        else:
            assert kind != kinds[0], "the first kind is always compared"
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n", "batch", "dtype"), list(value_cases()))
def test_values(name, n, batch, dtype, rng):
    assert not (found := value_faults(name, ours(name), n, batch, dtype, rng)), "\n".join(found)


def exact_derivatives(name, order, *args):
    """The outputs and their derivatives, from the arguments followed by directions."""
    with mp.workdps(90):
        h, args = mp.mpf(10) ** -16, [*map(exact.lift, args)]
        pairs = list(zip(args, args[len(args) // 2 :]))
        values = [
            outputs(theirs(name, exact)(*(x + k * h * v for x, v in pairs))) for k in (-3, -1, 1, 3)
        ]
        stencils = [
            ((0, 1, 1, 0), 2),
            ((0, -1, 1, 0), 2 * h),
            ((1, -1, -1, 1), 8 * h**2),
            ((-1, 3, -3, 1), 8 * h**3),
        ]
        sums = (
            exact.rounded(sum(w * y for w, y in zip(weights, ys)) / step)
            for weights, step in stencils[: order + 1]
            for ys in zip(*values)
        )
        return [np.where(abs(y) < 1e-25, 0, y) for y in sums]


def derivative_cases():
    """By default, the ops take turns at the sizes and the precisions."""
    settings = [(3, np.float64), (5, np.float32), (5, np.float64), (3, np.float32)]
    for k, name in enumerate(TABLE):
        for n, dtype in (settings * 2)[k % 4 :][: min(SWEEP, 4)]:
            yield pytest.param(name, n, dtype, marks=[] if name == "nrm2" else pytest.mark.slow)


def derivative_faults(name, op, n, dtype, order, rng):
    words, found = TABLE[name].words, []
    mine, rival = along_a_line(op, order), along_a_line(theirs(name, JAX), order)
    truth = functools.partial(exact_derivatives, name, order)
    for kind in with_gaps(name, KINDS[: 1 if name in BLAS else 3]):
        condition = float(np.finfo(dtype).eps) ** (-0.4 if kind == "small gap" else -0.25)
        samples = [
            arguments(words, rng, n, dtype, kind, condition) + arguments(words, rng, n, dtype)
            for _ in range(SWEEP + (DRAWS if kind == "small gap" else 2))
        ]
        found += shortfalls(kind, mine, truth, samples, [rival], np.inf, name not in COMPOSED)
    return found


@pytest.mark.parametrize(("name", "n", "dtype"), list(derivative_cases()))
def test_derivatives_to_third_order(name, n, dtype, rng):
    """Outputs are counted through the values, then the first derivatives, and so on."""
    order = 2 if name in SECOND_ORDER and SWEEP == 1 else 3
    found = derivative_faults(name, ours(name), n, dtype, order, rng)
    assert not found, "\n".join(found)


@pytest.mark.slow
def test_nan_and_infinity_never_hang():
    command = [sys.executable, "-m", "tests.accuracy.not_finite"]
    root = Path(__file__).parents[2]
    try:
        result = subprocess.run(command, cwd=root, capture_output=True, timeout=280)
    except subprocess.TimeoutExpired as error:
        pytest.fail(f"it hung at {error.stdout.splitlines()[-1]}")
    assert result.returncode == 0, (result.stdout.splitlines()[-1:], result.stderr.decode())
    assert len(result.stdout.splitlines()) >= 2 * len(ROWS)
