"""Every op is about as accurate as the better of JAX and SciPy, measured against mpmath."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import mpmath as mp
import numpy as np
import pytest

from tests.accuracy import exact
from tests.accuracy.matrices import KINDS, arguments
from tests.accuracy.table import BLAS, JAX, ROWS, SCIPY, ours, theirs
from thunks import blas, linalg
from thunks.testing._program import Program

SWEEP = int(os.environ.get("THUNKS_SWEEP", 1))
FACTOR = 10
ROUNDING = 16  # an error of this many eps needs no comparison
DTYPES = np.float32, np.complex128, np.complex64, np.float64
QUICK = "nrm2", "det", "solve_pd", "eigvalsh"


def test_no_op_is_missing():
    assert set(ROWS) == {*blas.__all__, *linalg.__all__}


def outputs(result):
    return list(result) if isinstance(result, tuple) else [result]


def errors(results, truths):
    """For each output, the worst over the samples of the error relative to the largest entry."""

    def error(y, truth):
        with np.errstate(all="ignore"):
            relative = abs(np.asarray(y) - truth).max() / (abs(truth).max() or 1)
        return np.nan_to_num(relative, nan=np.inf)

    return np.max([[*map(error, ys, true)] for ys, true in zip(results, truths, strict=True)], 0)


def errors_in_own_precision(fn, samples, truths):
    """SciPy solves some equations in double precision. Single would round the input once more.

    One rounding may cancel by luck, so the errors of several are averaged.
    """
    results, eps = [outputs(fn(*args)) for args in samples], np.finfo(samples[0][-1].dtype).eps
    if all(np.finfo(y.dtype).eps == eps for y in results[0]):
        return errors(results, truths)

    def rounded(x, k):
        return x + np.float64(eps) * np.sign(np.sin(1e4 * k * abs(x))) * x  # still Hermitian

    draws = ([outputs(fn(*(rounded(x, k) for x in args))) for args in samples] for k in range(1, 9))
    return np.mean([errors(results, truths) for results in draws], 0)


def rival_errors(fn, samples, truths):
    """Infinite if the rival lacks the function or its derivative, or refuses the input."""
    refusals = NotImplementedError, np.linalg.LinAlgError
    with (
        contextlib.suppress(*refusals),
        warnings.catch_warnings(),
        jax.numpy_rank_promotion("allow"),
    ):
        warnings.simplefilter("ignore")
        return errors_in_own_precision(fn, samples, truths)
    return np.full(len(truths[0]), np.inf)


def shortfalls(label, results, samples, truths, rivals):
    """Where no rival has two correct digits, nothing is asked."""
    error = errors(results, truths)
    floor = ROUNDING * np.finfo(samples[0][-1].dtype).eps
    if (error <= floor).all():
        return []
    best = np.min([rival_errors(fn, samples, truths) for fn in rivals], 0)
    bad = np.flatnonzero((error > FACTOR * best + floor) & (best < 0.01))
    return [f"{label}, output {j}: error {error[j]:.1e}, against {best[j]:.1e}" for j in bad]


def fits(truth, dtype):
    info = np.finfo(dtype)
    return all(
        mp.mpf(float(info.tiny / info.eps)) < np.max(abs(y)) < float(info.max) for y in truth
    )


def value_cases():
    """Up to n = 4 the kernels are formulas. Each size takes one precision real and one complex."""
    for name, row in ROWS.items():
        sizes = [(3, 1), (5, 1), *((n, 1) for n in row.sizes)]
        for k, (n, batch) in enumerate(sizes + [(3, 256), (2, 256)] * row.has_batch_path):
            dtypes = DTYPES if SWEEP > 1 else DTYPES[2 * (k % 2) :][:2]
            for dtype in dtypes if n < 16 or SWEEP > 1 else [np.float32, np.float64]:
                marks = [] if name in QUICK and batch == 1 else pytest.mark.slow
                yield pytest.param(name, n, batch, dtype, marks=marks)


@pytest.mark.parametrize(("name", "n", "batch", "dtype"), list(value_cases()))
def test_values(name, n, batch, dtype, rng):
    row, found, compared = ROWS[name], [], 0
    compiled = jax.jit(ours(name) if batch == 1 else jax.vmap(ours(name)))
    rivals = jax.jit(theirs(name, JAX)), theirs(name, SCIPY)

    def run(args):
        if batch == 1:
            return outputs(compiled(*args))
        return [
            np.asarray(y)[-1] for y in outputs(compiled(*(np.stack([x] * batch) for x in args)))
        ]

    kinds = KINDS if n < 16 or SWEEP > 1 else ["graded"]
    for kind in (kind for kind in kinds if kind not in row.without):
        count = SWEEP * (1 if n >= 16 or kind in ("huge", "tiny") else 3)
        samples = [arguments(row.words, rng, n, dtype, kind) for _ in range(count)]
        with mp.workdps(60):
            truths = [outputs(theirs(name, exact)(*map(exact.lift, args))) for args in samples]
            if not all(fits(truth, dtype) for truth in truths):
                continue
        truths = [[*map(exact.rounded, truth)] for truth in truths]
        found += shortfalls(kind, [*map(run, samples)], samples, truths, rivals)
        compared += 1
    assert compared and not found, "\n".join(found)


def along_a_line(fn, count):
    """The first three derivatives of each output, from the arguments followed by directions."""

    def derivatives(*args):
        def line(t):
            moved = (x + t.astype(x.dtype) * v for x, v in zip(args[:count], args[count:]))
            return [outputs(fn(*moved))]

        def deeper(f):
            def with_next(t):
                ys, dys = jax.jvp(f, (t,), (np.ones((), t.dtype),))
                return [*ys, dys[-1]]

            return with_next

        orders = deeper(deeper(deeper(line)))(jax.numpy.zeros((), args[-1].real.dtype))
        return tuple(y for order in orders[1:] for y in order)

    program = functools.cache(
        lambda *types: Program(derivatives, [np.zeros(*t) for t in types], x64=True, promoted=False)
    )
    return lambda *args: program(*((x.shape, x.dtype) for x in args))(*args)


def exact_derivatives(name, args, directions):
    with mp.workdps(90):
        h, args, directions = (
            mp.mpf(10) ** -16,
            *([*map(exact.lift, x)] for x in (args, directions)),
        )
        points = ([x + k * h * v for x, v in zip(args, directions)] for k in (-3, -1, 1, 3))
        values = [outputs(theirs(name, exact)(*point)) for point in points]
        stencils = [(0, -1, 1, 0), 2 * h], [(1, -1, -1, 1), 8 * h**2], [(-1, 3, -3, 1), 8 * h**3]
        sums = (
            exact.rounded(sum(w * y for w, y in zip(weights, ys)) / step)
            for weights, step in stencils
            for ys in zip(*values)
        )
        return [np.where(abs(y) < 1e-25, 0, y) for y in sums]


def derivative_cases():
    """By default, the ops take turns at the sizes and the precisions."""
    settings = [(3, np.float64), (5, np.float32), (5, np.float64), (3, np.float32)]
    for k, name in enumerate(ROWS):
        for n, dtype in (settings * 2)[k % 4 :][: min(SWEEP, 4)]:
            yield pytest.param(name, n, dtype, marks=[] if name == "nrm2" else pytest.mark.slow)


@pytest.mark.parametrize(("name", "n", "dtype"), list(derivative_cases()))
def test_derivatives_to_third_order(name, n, dtype, rng):
    words, found = ROWS[name].words, []
    count = len(words.split())
    mine, rival = along_a_line(ours(name), count), along_a_line(theirs(name, JAX), count)
    condition = float(np.finfo(dtype).eps) ** -0.25
    for kind in KINDS[: 1 if name in BLAS else 3]:
        samples = [
            arguments(words, rng, n, dtype, kind, condition) + arguments(words, rng, n, dtype)
            for _ in range(2 + SWEEP)
        ]
        truths = [exact_derivatives(name, args[:count], args[count:]) for args in samples]
        results = [mine(*args) for args in samples]
        found += shortfalls(kind, results, samples, truths, [rival])
        # This holds where JAX has no derivative too.
        assert kind != "plain" or errors(results, truths).max() < np.finfo(dtype).eps ** 0.5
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
