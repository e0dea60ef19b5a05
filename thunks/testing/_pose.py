"""Reading `check_rule`'s function and arguments as a problem."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from thunks._base.functions import name_of, signature_of
from thunks._compat import Aval
from thunks._jaxprs import Equation, equations
from thunks.testing._problem import Array, Arrays, Function, Leaf, Problem, coarsest_eps, wide
from thunks.testing._structure import Structure, by_position, projection
from thunks.testing._verdict import Reservations, RuleError


@dataclass(frozen=True)
class Inputs:
    """The arguments of a call, and which of their leaves move."""

    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    moving: dict[int, tuple[Leaf, jax.Array]]  # by place among the leaves
    settings: frozenset[int]  # the places of Python numbers that are attributes of a module

    @property
    def xs(self) -> list[jax.Array]:
        return [x for _, x in self.moving.values()]

    def flatten(self, f: Callable[..., object]) -> Function:
        """`f` as a function from the moving leaves to its floating-point outputs."""
        flat, tree = jax.tree.flatten(self.args)

        def fn(*xs: Array) -> list[jax.Array]:
            given = dict(zip(self.moving, map(jnp.asarray, xs)))
            args = jax.tree.unflatten(tree, (given.get(place, x) for place, x in enumerate(flat)))
            outputs = jax.tree.leaves(f(*args, **self.kwargs))
            return [jnp.asarray(y) for y in outputs if is_inexact(y)]

        return fn


def read(
    f: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    argnums: int | Sequence[int] | None,
    only: str | Sequence[str] | None,
    structure: Structure,
) -> Inputs:
    name, count = name_of(f), len(args)
    if argnums is None:
        fixed = getattr(f, "nondiff_argnums", ())
        argnums = [i for i in range(count) if i not in fixed and i - count not in fixed]
    positions = np.atleast_1d(argnums).tolist()
    if any(not -count <= i < count for i in positions):
        raise ValueError(
            f"check_rule: argnums is {argnums}, but {name} was given {count} positional "
            "arguments. Positions count from 0."
        )
    names = argument_names(f, count)
    kinds = by_position([structure] * count if isinstance(structure, str) else structure, names)

    candidates = {
        names[path[0].idx] + jax.tree_util.keystr(path[1:]): (place, path, x)
        for place, (path, x) in enumerate(jax.tree.leaves_with_path(args))
        if {path[0].idx, path[0].idx - count} & {*positions} and is_inexact(x) and np.size(x)
    }
    if not candidates:
        raise ValueError(
            f"check_rule: {name} has no floating-point argument to differentiate. Pass floats, "
            "such as 2.0 for 2."
        )
    moving, settings, structured = {}, set(), False
    for label in _chosen(list(candidates), only):
        place, path, given = candidates[label]
        i, x = path[0].idx, jnp.asarray(given, jnp.result_type(given))
        project = projection(kinds[i], wide(x), coarsest_eps([x])) if i in kinds else None
        if project is None and i in kinds and not isinstance(structure, str):
            raise ValueError(
                f"check_rule: structure says that `{label}` is {kinds[i]}, but it is not. "
                "Pass a matrix with that structure."
            )
        structured |= project is not None
        moving[place] = Leaf(label, i, project or np.asarray), x
        if type(given) is float and isinstance(path[-1], jax.tree_util.GetAttrKey):
            settings.add(place)
    if isinstance(structure, str) and not structured:
        raise ValueError(
            f"check_rule: structure is {structure!r}, but no input is such a matrix. Pass one."
        )
    return Inputs(args, kwargs, moving, frozenset(settings))


def argument_names(f: Callable[..., object], count: int) -> list[str]:
    parameters = signature_of(f).parameters.values()
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][:count]
    return names + [f"args[{i}]" for i in range(len(names), count)]


def _chosen(labels: list[str], only: str | Sequence[str] | None) -> list[str]:
    """The labels that are among `only`, or lie inside one of them."""
    if only is None:
        return labels
    names = [only] if isinstance(only, str) else list(only)
    inside = [
        {s for s in labels if s == name or s.startswith((f"{name}.", f"{name}["))} for name in names
    ]
    if not inside or not all(inside):
        raise ValueError(f"check_rule: only is {only!r}. Choose from {', '.join(labels)}.")
    return [label for label in labels if any(label in found for found in inside)]


def pose(
    f: Callable[..., object], inputs: Inputs, rtol: float | None, seed: int, max_step: float | None
) -> tuple[Problem, Inputs]:
    """The problem, and the inputs as it reads them."""
    name, reservations = name_of(f), Reservations()
    eqns = traced(inputs.flatten(f), inputs.xs)
    arrays = {place: m for place, m in inputs.moving.items() if place not in inputs.settings}
    if eqns is None and inputs.settings and arrays:  # such as a dropout rate, read by an `if`
        fixed = dataclasses.replace(inputs, moving=arrays)
        if (eqns := traced(fixed.flatten(f), fixed.xs)) is not None:
            labels = ", ".join(inputs.moving[place][0].label for place in sorted(inputs.settings))
            reservations.skip(f"Python numbers were held fixed, so that it can be traced: {labels}")
            inputs = fixed

    fn, xs = inputs.flatten(f), inputs.xs
    ys = fn(*xs)
    if not ys:
        raise ValueError(
            f"check_rule: {name} has no floating-point output, so no derivative. Return one."
        )
    if not all(np.isfinite(wide(y)).all() for y in ys):
        raise RuleError(
            f"{name}: the value is NaN or infinite. Choose a point inside the function's domain."
        )
    eps = coarsest_eps([*xs, *ys, *intermediates(eqns)])
    problem = Problem(
        name=name,
        fn=fn,
        xs=xs,
        leaves=[leaf for leaf, _ in inputs.moving.values()],
        rng=np.random.default_rng(seed),
        reservations=reservations,
        eps=eps,
        rtol=default_rtol(eps) if rtol is None else rtol,
        traceable=eqns is not None,
        eager=True,
        max_step=max_step,
        may_hang=eqns is None,
    )
    problem.ys = ys
    return problem, inputs


def default_rtol(eps: float) -> float:
    return 1e-6 if eps < 1e-10 else 5e-4 if eps < 1e-5 else 3e-2 if eps < 5e-3 else 1e-1


def traced(fn: Function, xs: Arrays) -> list[Equation] | None:
    """All that `fn` computes, or None if it has Python control flow or NumPy."""
    try:
        return list(equations(jax.make_jaxpr(fn)(*xs).jaxpr))
    except Warning:
        raise
    except Exception:  # an error that has another cause comes again in the eager call
        return None


def intermediates(eqns: list[Equation] | None) -> list[Aval]:
    return [v.aval for eqn in eqns or () for v in eqn.outvars]


def is_inexact(x: Any) -> bool:
    return isinstance(x, float | complex) or (
        hasattr(x, "shape") and hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)
    )
