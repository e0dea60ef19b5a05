"""Type checkers see through the decorators."""

from pathlib import Path

import pytest

PROGRAM = """
from typing import assert_type
from jax import Array
import thunks

def f(x: Array, *, power: int = 2) -> Array:
    return x**power

@thunks.custom_vjp
def ruled(x: Array, *, power: int = 2) -> Array:
    return x**power

class Model:
    @thunks.cached_property
    def size(self) -> int:
        return 1

    @thunks.memoize
    def energy(self, x: Array) -> Array:
        return x

    @thunks.lru_cache(3)
    def plan(self, n: int) -> int:
        return n

def use(x: Array) -> None:
    assert_type(ruled(x, power=3), Array)
    assert_type(thunks.memoize(f)(x), Array)
    assert_type(thunks.memoize(maxsize=3)(f)(x), Array)
    assert_type(thunks.lru_cache(3)(f)(x), Array)
    assert_type(Model().size, int)
    assert_type(Model().energy(x), Array)
    assert_type(Model().plan(2), int)
    assert_type(thunks.CachedThunk(lambda: 1)(), int)
    assert_type(thunks.linalg.eigh(x).eigenvalues, Array)
    ruled(x, power="3")  # type: ignore[arg-type]
    thunks.memoize(f)(x, powr=3)  # type: ignore[call-arg]
    thunks.memoize(maxsize=3)(f)()  # type: ignore[call-arg]
    thunks.lru_cache(3)(f)(x, power=None)  # type: ignore[arg-type]
    thunks.blas.gemm(1.0, x, x, trans_a=True)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_decorated_functions_keep_their_signatures(tmp_path, monkeypatch):
    """Each `ignore` marks a wrong call, and fails the check if the call is accepted."""
    import mypy.api

    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(PROGRAM)
    report, _, status = mypy.api.run(
        ["program.py", "--warn-unused-ignores", "--follow-imports=silent"]
    )
    assert status == 0, report
