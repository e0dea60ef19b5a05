"""The ops that rest on eigenvalues or singular values: value and gradient, large and tiny."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import Row, gradient_case, normal, positive_definite, symmetric
from benchmarks.floors import with_floor
from benchmarks.harness import Case, Function
from thunks import linalg

jnl = jnp.linalg


def _signless_eigh(w: Any, v: Any) -> Any:
    return w, v * v[..., :1, :]


def _signless_svd(u: Any, s: Any, vh: Any) -> Any:
    return s, u * u[..., :1, :], vh * vh[..., :1]


def _by_eigh(f: Function, a: Any) -> Any:
    w, v = jnl.eigh(a)
    return (v * f(w)[None]) @ v.T


def _lowest(k: int, a: Any) -> Any:
    v = jnl.eigh(a)[1][:, :k]
    return v @ v.T


def _polar(module: Any, a: Any) -> Any:
    u, s, vh = module.svd(a, full_matrices=False)
    return u @ vh, (vh.mT * s[..., None, :]) @ vh


def _truncated(module: Any, k: int, a: Any) -> Any:
    u, s, vh = module.svd(a, full_matrices=False)
    return (u[:, :k] * s[None, :k]) @ vh[:k]


def rows(n: int) -> dict[str, Row]:
    p, g, k = positive_definite(n), normal(n, n) / np.sqrt(n), max(1, n // 32)

    def hermitian(ours: Function, f: Function) -> Row:
        return Row(ours, [p], {"eigh": partial(_by_eigh, f)})

    return {
        "eigvalsh": Row(
            linalg.eigvalsh, [p], {"plain": jnl.eigvalsh}, lambda t, a: t.linalg.eigvalsh(a), 1.1
        ),
        "eigh": Row(
            lambda a: _signless_eigh(*linalg.eigh(a)),
            [p],
            {"plain": lambda a: _signless_eigh(*jnl.eigh(a))},
            lambda t, a: _signless_eigh(*t.linalg.eigh(symmetric(a))),
        ),
        "svdvals": Row(
            linalg.svdvals, [g], {"plain": jnl.svdvals}, lambda t, a: t.linalg.svdvals(a)
        ),
        "svd": Row(
            lambda a: _signless_svd(*linalg.svd(a)),
            [g],
            {"plain": lambda a: _signless_svd(*jnl.svd(a))},
            lambda t, a: _signless_svd(*t.linalg.svd(a)),
        ),
        "polar": Row(
            linalg.polar,
            [np.eye(n) + g / 4],
            {"svd": partial(_polar, jnl)},
            lambda t, a: _polar(t.linalg, a),
        ),
        "low_rank": Row(
            lambda a: linalg.low_rank(a, k),
            [g],
            {"svd": partial(_truncated, jnl, k)},
            lambda t, a: _truncated(t.linalg, k, a),
            1.2,
        ),
        "projector": Row(lambda a: linalg.projector(a, k), [p], {"eigh": partial(_lowest, k)}),
        "trace_funmh": Row(
            partial(linalg.trace_funmh, jnp.tanh),
            [p],
            {"eigvalsh": lambda a: jnp.tanh(jnl.eigvalsh(a)).sum()},
        ),
        "funmh": hermitian(partial(linalg.funmh, jnp.tanh), jnp.tanh),
        "expmh": hermitian(linalg.expmh, jnp.exp),
        "logmh": hermitian(linalg.logmh, jnp.log),
        "sqrtmh": hermitian(linalg.sqrtmh, jnp.sqrt),
        "invsqrtmh": hermitian(linalg.invsqrtmh, jax.lax.rsqrt),
        "powmh": hermitian(lambda a: linalg.powmh(a, 0.3), lambda w: w**0.3),
    }


SIZES = dict.fromkeys(["eigvalsh", "eigh"], 1024) | dict.fromkeys(
    ["svdvals", "svd", "low_rank", "polar", "projector", "trace_funmh", "funmh", "sqrtmh"], 512
)


def _newton(a: Any) -> Any:
    """Six steps of U ← (U + U⁻ᵀ) / 2 with the inverse by cofactors, as simulators do."""
    u = a
    for _ in range(6):
        x, y, z = (u[..., i, :] for i in range(3))
        cofactors = jnp.stack([jnp.cross(y, z), jnp.cross(z, x), jnp.cross(x, y)], -2)
        u = (u + cofactors / (x * cofactors[..., 0, :]).sum(-1)[..., None, None]) / 2
    return u, symmetric(u.mT @ a)


def tiny(count: int) -> Iterator[Case]:
    """The values are well apart, or JAX's own gradients would have no digits to compare."""
    u, v = (np.linalg.qr(normal(count, 3, 3, seed=seed))[0] for seed in (0, 1))
    s = np.array([0.6, 1, 1.6]) * np.exp(normal(count, 1, 3).clip(-2, 2) / 12)
    general, hermitian, small = (u * s) @ v, (u * s) @ u.mT, rows(1)
    for name, row, a, target in [
        ("eigh", small["eigh"], hermitian, 4),
        ("svd", small["svd"], general, 4),
        ("polar", small["polar"], general, 4),
        ("polar against Newton", small["polar"]._replace(plain={"6 steps": _newton}), general, 1),
    ]:
        title = f"{name}, {count:,} of 3 x 3, float32"
        yield gradient_case(title, row.ours, row.plain, [np.float32(a)], target, tolerance=1e-4)


def run(quick: bool) -> Iterator[Case]:
    for name, size in SIZES.items():
        n = 6 if quick else size
        row = rows(n)[name]
        case = row.case(f"{name}, n = {n}" + f", k = {max(1, n // 32)}" * (name == "low_rank"))
        yield with_floor(case, name, row.args[0])
    yield from tiny(300 if quick else 100_000)
