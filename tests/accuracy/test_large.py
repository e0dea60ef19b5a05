"""Values and derivatives in float32 at sizes in the hundreds, and with many rows.

mpmath is too slow here. The truth is SciPy in double precision, and differences of that.
"""

import numpy as np
import pytest

from tests.accuracy.judge import DRAWS, along_a_line, leniently, outputs, shortfalls, wide
from tests.accuracy.matrices import arguments, hardest
from tests.accuracy.table import COMPOSED, JAX, NEEDS_GAPS, SCIPY, TABLE, ours, theirs

ANY_SPECTRUM = "plain", "graded spectrum", "small gap"
# The ops, their size n, the kinds of matrix, and the highest order of derivative.
SQUARE = [
    ("eigh eigvalsh svd svdvals projector low_rank", 200, ANY_SPECTRUM, 1),
    ("logmh invsqrtmh powmh polar", 200, ANY_SPECTRUM, 1),
    ("eigh_recomposed svd_recomposed", 200, ANY_SPECTRUM, 2),
    ("sqrtmh", 100, ANY_SPECTRUM, 2),
    ("gaussian_logpdf cholesky Cholesky LU qr", 300, ("graded", "graded spectrum"), 1),
    ("expm sqrtm logm solve_sylvester solve_discrete_lyapunov", 100, ("plain",), 0),
]
TALL = "least_squares", "pinv", "svdvals", "polar", "qr"
LONG = "dot", "nrm2", "asum"
MANY = 100_000


def step(name, a, da):
    """A hundredth of the way to a singular matrix, or to a tie where that matters."""
    s = np.linalg.svdvals(a)
    way = s[0] if name in COMPOSED else s[-1]  # a composed op is a polynomial
    if name in NEEDS_GAPS:
        way = min(way, abs(np.diff(s)).min())
    return 0.01 * way / np.linalg.norm(da, 2)


def differences(name, order):
    def truth(*args):
        xs, vs = [*map(wide, args[: len(args) // 2])], [*map(wide, args[len(args) // 2 :])]
        h = step(name, xs[hardest(xs)], vs[hardest(xs)]) if order else 0

        def at(t):
            with leniently():
                return outputs(theirs(name, SCIPY)(*(x + t * h * v for x, v in zip(xs, vs))))

        if not order:
            return at(0)
        values = [at(t) for t in range(-2, 3)]
        stencils = [0, 0, 12, 0, 0], [1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]
        return [
            sum(w * y for w, y in zip(weights, ys)) / (12 * h**m)
            for m, weights in enumerate(stencils[: order + 1])
            for ys in zip(*values)
        ]

    return truth


def faults(name, op, rng, kinds, order, n, rows=None):
    """One compile of `op`, and every kind of input through it. NaN never passes."""
    words, found = TABLE[name].words, []
    if rows and words == "nn":
        words = "mn"
    mine, rival = along_a_line(op, order), along_a_line(theirs(name, JAX), order)
    truth, is_stable = differences(name, order), name not in COMPOSED
    for kind in kinds:
        # The smallest gap is about 100 eps of the norm: no tie, but less than n eps.
        condition = 1e3 if name in NEEDS_GAPS or name in COMPOSED or rows else 1e5
        condition = 5e4 if kind == "small gap" else condition
        samples = [
            arguments(words, rng, n, np.float32, kind, condition, rows)
            + arguments(words, rng, n, np.float32, rows=rows)
            for _ in range(DRAWS)
        ]
        found += shortfalls(kind, mine, truth, samples, [rival], np.inf, is_stable)
    return found


@pytest.mark.parametrize(
    ("name", "n", "kinds", "order"),
    [pytest.param(name, *rest, id=name) for names, *rest in SQUARE for name in names.split()],
)
@pytest.mark.slow
def test_sizes_in_the_hundreds(name, n, kinds, order, rng):
    assert not (found := faults(name, ours(name), rng, kinds, order, n)), "\n".join(found)


@pytest.mark.parametrize("name", TALL)
@pytest.mark.slow
def test_many_rows(name, rng):
    found = faults(name, ours(name), rng, ("plain", "graded spectrum"), 1, 3, rows=MANY)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", LONG)
@pytest.mark.slow
def test_long_vectors(name, rng):
    assert not (found := faults(name, ours(name), rng, ["plain"], 0, MANY)), "\n".join(found)
