"""Gives each op and its pullback a NaN and an infinity. A hang in LAPACK cannot be interrupted."""

import jax
import numpy as np

from tests.accuracy.matrices import arguments, hardest
from tests.accuracy.table import BLAS, ROWS, ours


def main():
    jax.config.update("jax_enable_x64", True)
    rng, believable = np.random.default_rng(0), []
    for name, row in ROWS.items():

        @jax.jit
        def value_and_pullback(*args, name=name):
            y, pullback = jax.vjp(ours(name), *args)
            return y, pullback(y)

        for n in 3, 5, *(n for n in row.sizes if n > 5 and name not in BLAS):
            print(name, n, flush=True)
            args = arguments(row.words, rng, n, float)
            k = hardest(args)
            for entry in np.nan, np.inf, -np.inf:
                for place in 0, -n % args[k].size, slice(None):
                    bad = args[k].copy()
                    bad.flat[place] = entry
                    y, _ = value_and_pullback(*args[:k], bad, *args[k + 1 :])
                    if np.isnan(entry) and all(np.isfinite(x).all() for x in jax.tree.leaves(y)):
                        believable.append((name, n, place))
    assert not believable, f"a NaN gave a finite result: {believable}"


if __name__ == "__main__":
    main()
