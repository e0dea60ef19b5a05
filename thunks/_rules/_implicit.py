"""Derivatives of a solver, from the equation that it solves."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from thunks._compat import flatten, has_tangent, vary_as
from thunks._flat import Arrays, Template, restrict, scatter, select
from thunks._functions import accepted
from thunks._rules._cotangents import Pullback
from thunks._rules._custom_vjp import custom_vjp

P = ParamSpec("P")
R = TypeVar("R")


def implicit(
    solve: Callable[P, R],
    residual: Callable[..., Any],
    *,
    linear_solve: Callable[..., Any] | None = None,
    check: bool = True,
    name: str | None = None,
) -> custom_vjp[P, R]:
    """`solve`, with derivatives in both modes and to any order from the equation that it solves.

    One adjoint solve serves all the arguments, and only the wanted cotangents are computed.

    Args:
        solve: `solve(*args)` returns a pytree `x`. It is never differentiated, so it may be any
            code, such as a `while_loop` or a callback. Integers in `x` are passed along.
        residual: JAX code for which `residual(x, *args)` is zero, with as many numbers as `x`. It
            also receives those keyword-only options of `solve` that it names.
        linear_solve: `linear_solve(matvec, b)` returns the `y` with `matvec(y) = b`, both shaped
            like `x`. `matvec` is the residual's Jacobian in `x`, or its transpose. By default it
            is built as a dense matrix. This function too receives the options that it names, such
            as factors, and `transpose`, which says which of the two it has.
        check: Pass `False` for a solver that is stopped early on purpose.
        name: What errors and `explain` call the function.

    >>> cube_root = thunks.implicit(jnp.cbrt, lambda x, a: x**3 - a)
    >>> print(f"{jax.grad(cube_root)(8.0):.4f} {jax.hessian(cube_root)(8.0):.4f}")
    0.0833 -0.0069
    """
    solver, linear_solve = custom_vjp(solve, name=name), linear_solve or _dense
    for key, fn in ("residual", residual), ("linear_solve", linear_solve):
        if not callable(fn):
            raise TypeError(f"implicit: `{key}` must be a function, got {type(fn).__name__}.")

    # r(x, θ) = 0 gives J ẋ + ∂r/∂θ θ̇ = 0, with J = ∂r/∂x. So dθ = (∂r/∂θ)ᵀ dr, where Jᵀ dr = -dx.
    # Higher orders follow, since x is the solver's own result and JAX differentiates a linear solve
    # through its matrix.
    @solver.defrule(wanted=True)
    def rule(wanted: Any, *args: Any, **options: Any) -> tuple[R, Pullback]:
        x = solver(*args, **options)
        solution, xs = Template.split(x, _is_unknown)
        leaves, tree = flatten(args)
        mask = [bool(flag) for flag in jax.tree.leaves(wanted)]

        def r(xs: Arrays, leaves: Arrays, options: dict[str, Any]) -> Arrays:
            x, args = solution.fill(iter(xs)), tree.unflatten(leaves)
            return _shaped_like(xs, residual(x, *args, **accepted(residual, options)), solver)

        def inverse(options: dict[str, Any], transpose: bool, matvec: Any, b: Arrays) -> Arrays:
            def tree_of(leaves: Arrays) -> Any:
                return solution.fill(iter(leaves), lambda _: None)

            named = accepted(linear_solve, options | {"transpose": transpose})
            y = linear_solve(lambda y: tree_of(matvec(jax.tree.leaves(y))), tree_of(b), **named)
            return jax.tree.leaves(y)

        def pullback(dx: Any) -> Any:
            dxs = select(jax.tree.leaves(dx), solution.holes)
            # In shard_map, JAX differentiates a solve only if all its operands vary alike.
            at, theta, fixed = _varying_as(dxs, (xs, leaves, options))
            _, by_jacobian = jax.vjp(lambda xs: r(xs, theta, fixed), at)
            dr = lax.custom_linear_solve(
                lambda dr: by_jacobian(dr)[0],
                [-dx for dx in _varying_as(dxs, dxs)],
                functools.partial(inverse, fixed, True),
                functools.partial(inverse, fixed, False),
            )
            of_wanted = restrict(lambda *leaves: r(at, leaves, options), leaves, mask)
            return tree.unflatten(scatter(jax.vjp(of_wanted, *select(leaves, mask))[1](dr), mask))

        return x, pullback

    return solver


def _is_unknown(x: Any) -> bool:
    return has_tangent(jax.typeof(x))


def _varying_as(models: Arrays, tree: Any) -> Any:
    avals = [*map(jax.typeof, models)]
    return jax.tree.map(lambda x: vary_as(x, *avals) if isinstance(x, jax.Array) else x, tree)


def _shaped_like(xs: Arrays, r: Any, solver: custom_vjp[..., Any]) -> Arrays:
    """The residual's numbers, in the shapes and dtypes of the unknowns."""

    def layout(arrays: Arrays) -> list[Any]:
        return [(jnp.shape(x), jnp.iscomplexobj(x)) for x in arrays]

    rs = [jnp.asarray(r) for r in jax.tree.leaves(r) if _is_unknown(r)]
    if layout(rs) != layout(xs):
        (flat, _), (model, unravel) = _real_vector(rs), _real_vector(xs)
        if flat.size != model.size:
            raise ValueError(
                f"{solver.__name__}: the residual has {flat.size} real numbers, but the solution "
                f"has {model.size}. Return one equation for each unknown; for a minimum, the "
                "gradient."
            )
        rs = unravel(flat.astype(model.dtype))
    return [r.astype(jnp.result_type(x)) for r, x in zip(rs, xs)]


def _real_vector(tree: Any) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
    """`ravel_pytree` over the real numbers, since a complex residual may take conjugates."""
    parts = jax.tree.map(lambda z: (z.real, z.imag) if jnp.iscomplexobj(z) else (z,), tree)
    flat, unravel = ravel_pytree(parts)

    def joined(_: Any, part: Any) -> jax.Array:
        return lax.complex(*part) if len(part) == 2 else part[0]

    return flat, lambda v: jax.tree.map(joined, tree, unravel(v))


def _dense(matvec: Callable[[Any], Any], b: Any) -> Any:
    flat, unravel = _real_vector(b)
    basis = vary_as(jnp.eye(flat.size, dtype=flat.dtype), jax.typeof(flat))
    matrix = jax.vmap(lambda v: _real_vector(matvec(unravel(v)))[0], out_axes=1)(basis)
    wide = jnp.promote_types(flat.dtype, jnp.float32)  # LAPACK has no half precision
    return unravel(jnp.linalg.solve(matrix.astype(wide), flat.astype(wide)).astype(flat.dtype))
