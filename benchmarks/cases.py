"""Ways to turn an op into a benchmark of its value and gradient."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from benchmarks.harness import Case, Function


def normal(*shape: int, dtype: Any = float, seed: int = 0) -> np.ndarray:
    re, im = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return np.asarray(re + 1j * im if dtype is complex else re, dtype)


def positive_definite(n: int) -> np.ndarray:
    x = normal(n, n)
    return x @ x.T / n + np.eye(n)


def symmetric(a: Any) -> Any:
    return (a + a.mT) / 2


def value_and_vjp(f: Function, argnums: Sequence[int] | None = None) -> Function:
    """The cotangent is an argument, so that the compiler cannot simplify it away."""

    def run(dy: Any, *args: Any) -> Any:
        wanted = range(len(args)) if argnums is None else argnums

        def of_wanted(*xs: Any) -> Any:
            given = dict(zip(wanted, xs))
            return f(*(given.get(i, x) for i, x in enumerate(args)))

        y, pullback = jax.vjp(of_wanted, *(args[i] for i in wanted))
        return y, pullback(dy)

    return run


def gradient_case(
    name: str,
    ours: Function,
    baselines: dict[str, Function],
    args: Sequence[Any],
    target: float | None = 0.95,
    *,
    argnums: Sequence[int] | None = None,
    torch: Function | None = None,
    **options: Any,
) -> Case:
    """`torch` takes the module and then the arguments. It is a peer if PyTorch is installed."""
    shapes = jax.eval_shape(ours, *args)
    dy = jax.tree.map(
        lambda y: normal(*y.shape, dtype=complex if y.dtype.kind == "c" else y.dtype, seed=9),
        shapes,
    )
    others = {key: value_and_vjp(f, argnums) for key, f in baselines.items()}
    case = Case(name, value_and_vjp(ours, argnums), others, [dy, *args], target, **options)
    if torch and importlib.util.find_spec("torch") and jax.default_backend() == "cpu":
        case.peers["PyTorch"] = _in_torch(torch, dy, args)
    return case


class Row(NamedTuple):
    """An op with its arguments and its other spellings."""

    ours: Function
    args: list[Any]
    plain: dict[str, Function]
    torch: Function | None = None
    target: float = 0.95

    def case(self, name: str) -> Case:
        return gradient_case(
            name, self.ours, self.plain, self.args, self.target, torch=self.torch, tolerance=1e-6
        )


def _in_torch(f: Function, dy: Any, args: Sequence[Any]) -> Callable[[], Any]:
    import torch

    xs = [torch.tensor(np.asarray(x), requires_grad=True) for x in args]
    dys = [torch.tensor(x).conj() for x in jax.tree.leaves(dy)]

    def run() -> Any:
        ys = jax.tree.leaves(f(torch, *xs))
        dxs = torch.autograd.grad(ys, xs, dys)
        return [y.numpy(force=True) for y in ys], [dx.conj().numpy(force=True) for dx in dxs]

    return run


def in_scan(f: Function) -> Function:
    """`f` once for each entry of the leading axis, one after the other."""
    return lambda *args: lax.map(lambda row: f(*row), args)
