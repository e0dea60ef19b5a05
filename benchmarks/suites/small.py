"""Every linear-algebra op at sizes 2, 3 and 8, once for each of 100 steps of a scan."""

from collections.abc import Iterator

from benchmarks.cases import Row, gradient_case, in_scan, normal, positive_definite
from benchmarks.harness import Case
from benchmarks.suites import equations, linalg, spectral
from benchmarks.suites.gaussian import SPELLINGS
from thunks.linalg import gaussian_logpdf


def run(quick: bool) -> Iterator[Case]:
    for n in [1] if quick else [2, 3, 8]:
        args = [normal(n), normal(n, seed=1), positive_definite(n)]
        rows = {"gaussian_logpdf": Row(gaussian_logpdf, args, SPELLINGS)}
        if not quick:
            rows |= linalg.rows(n) | spectral.rows(n) | equations.rows(n)
        for name, row in rows.items():
            yield gradient_case(
                f"{name}, n = {n}",
                in_scan(row.ours),
                {key: in_scan(f) for key, f in row.plain.items()},
                [x[None].repeat(100, 0) for x in row.args],
            )
