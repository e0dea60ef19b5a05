"""Differentiates a solver by way of the equation that it solves."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._base.flags import boolean
from thunks._base.flat import Arrays, Leaf, PyTree, Template, restrict, scatter, select
from thunks._base.functions import Function, Options, accepted
from thunks._compat import Tracer, flatten, has_tangent, vary_as
from thunks._rules._cotangents import Pullback
from thunks._rules._custom_vjp import custom_vjp
from thunks._rules._jacobian import (
    MOST_DENSE,
    Dense,
    VectorMap,
    at_unit_size,
    has_wrong_entry,
    is_root,
    norm,
    probe,
    real_vector,
    solves,
)
from thunks._thunk import CachedThunk

P = ParamSpec("P")
R = TypeVar("R")

# (whether J is transposed, the product with it, b) -> (the solution, whether to trust it)
Inverse = Callable[[bool, VectorMap, Arrays], tuple[Arrays, Array | bool]]


def implicit(
    solve: Callable[P, R],
    residual: Function,
    *,
    linear_solve: Function | None = None,
    has_aux: bool = False,
    check: bool = True,
    name: str | None = None,
) -> custom_vjp[P, R]:
    """Makes a solver differentiable, given the equation that it solves.

    The function that you get back returns what `solve` returns. It has derivatives of every order,
    in forward and reverse mode. One linear solve serves all the arguments, and only the wanted
    cotangents are computed.

    Args:
        solve: The solver. `solve(*args)` returns the solution `x`, which may be a pytree. It is
            never differentiated, so it may be any code, such as a `while_loop` or a callback.
            Integers in `x` are passed along.
        residual: The equation, as JAX code. `residual(x, *args)` must be zero at the solution, and
            have as many numbers as `x`. If it has a parameter with the name of a keyword-only
            option of `solve`, it gets that option.
        linear_solve: A solver for the linear system, which you need for more than 10,000 real
            unknowns. By default, the residual's Jacobian in `x` is built as a dense matrix.
            `linear_solve(matvec, b)` must return the `y` for which `matvec(y)` is `b`, where both
            are shaped like `x`. If it has a parameter `transpose`, that is true when `matvec`
            applies the transposed Jacobian. It gets options in the same way as `residual`.
        has_aux: Whether `solve` returns `(x, aux)`. The arrays in `aux` have no derivative.
        check: Whether the derivative checks that `x` is a root to about 1%, that the Jacobian is
            invertible and that the linear solve worked. If a check fails, the derivative is NaN.
            Without `jit`, a bad root or Jacobian usually raises an error instead. Pass `False` for
            a solver that you stop early on purpose.
        name: The name that errors and `explain` use for the function.

    >>> cube_root = thunks.implicit(jnp.cbrt, lambda x, a: x**3 - a)
    >>> print(f"{jax.grad(cube_root)(8.0):.4f} {jax.hessian(cube_root)(8.0):.4f}")
    0.0833 -0.0069
    """
    solver = custom_vjp(solve, name=name)
    has_aux, check = boolean("implicit", "has_aux", has_aux), boolean("implicit", "check", check)
    for key, fn in ("residual", residual), ("linear_solve", linear_solve or solve):
        if not callable(fn):
            raise TypeError(f"implicit: `{key}` must be a function, got {type(fn).__name__}.")

    # r(x, θ) = 0 gives J ẋ + ∂r/∂θ θ̇ = 0, with J = ∂r/∂x. So dθ = (∂r/∂θ)ᵀ dr, where Jᵀ dr = -dx.
    # Higher orders follow, since x is the solver's own result and JAX differentiates a linear solve
    # through its matrix.
    @solver.defrule(wanted=True)
    def rule(wanted: PyTree, *args: PyTree, **options: PyTree) -> tuple[R, Pullback]:
        result, name = solver(*args, **options), solver.__name__
        solution, xs = Template.split(
            _without_aux(result, name) if has_aux else result, _is_unknown
        )
        leaves, tree = flatten(args)
        mask = [bool(flag) for flag in jax.tree.leaves(wanted)]

        def r(xs: Arrays, leaves: Arrays, options: Options) -> Arrays:
            x, args = solution.fill(iter(xs)), tree.unflatten(leaves)
            return _shaped_like(xs, residual(x, *args, **accepted(residual, options)), name)

        # In shard_map, JAX differentiates a solve only if all its operands vary alike.
        theta, fixed = _varying_as(xs, (leaves, options))
        at = _varying_as(xs, xs)
        equation = _Equation(name, lambda xs: r(xs, *_held((theta, fixed))), at, check)
        is_solved = equation.is_solved() if check else True
        inverse = (
            equation.inverse_by(linear_solve, solution, fixed)
            if linear_solve
            else equation.dense_inverse()
        )

        def divide(transpose: bool, matvec: VectorMap, b: Arrays) -> Arrays:
            y, is_right = inverse(transpose, matvec, b)
            if not check:
                return y
            # A result that the loss does not use, such as a masked row, spoils no gradient.
            otherwise = jnp.where(norm(b) == 0, 0, jnp.nan)
            return [jnp.where(is_solved & is_right, x, otherwise.astype(x.dtype)) for x in y]

        def pullback(dy: PyTree) -> PyTree:
            dxs = select(jax.tree.leaves(dy[0] if has_aux else dy), solution.holes)
            _, by_jacobian = jax.vjp(lambda xs: r(xs, theta, fixed), at)
            dr = lax.custom_linear_solve(
                lambda dr: by_jacobian(dr)[0],
                [-dx for dx in _varying_as(xs, dxs)],
                functools.partial(divide, True),
                functools.partial(divide, False),
            )
            of_wanted = restrict(lambda *leaves: r(at, leaves, options), leaves, mask)
            return tree.unflatten(scatter(jax.vjp(of_wanted, *select(leaves, mask))[1](dr), mask))

        return result, pullback

    return solver


@dataclass
class _Equation:
    """The residual near a solution. Nothing that is computed here is differentiated."""

    name: str
    residual: VectorMap
    xs: Arrays
    check: bool

    def linearized(self) -> tuple[Arrays, Arrays, VectorMap]:
        """Returns the solution, its residual, and the product with Jᵀ."""
        xs = [*map(jnp.asarray, _held(self.xs))]
        rs, pullback = jax.vjp(self.residual, xs)
        return xs, rs, lambda dr: pullback(dr)[0]

    def is_solved(self) -> Array:
        xs, rs, transposed = self.linearized()
        ok = is_root(self.residual, xs, rs, lambda v: jax.linear_transpose(transposed, rs)(v)[0])
        self._refuse_if(~ok, norm(rs))
        return ok

    def _refuse_if(self, is_no_root: Array | bool, error: Array) -> None:
        """Raises if the values are known. Under a trace, the derivative is NaN instead."""
        if not isinstance(is_no_root, Tracer) and is_no_root and jnp.isfinite(error):
            raise ValueError(
                f"{self.name}: the solver's result is no root: its residual is as large as "
                f"{error:.3g}. Let the solver converge, or correct the residual. If it is stopped "
                "early on purpose, pass check=False to implicit."
            )

    def dense_inverse(self) -> Inverse:
        count = sum(jnp.size(x) * (1 + jnp.iscomplexobj(x)) for x in self.xs)
        if isinstance(count, int) and count > MOST_DENSE:
            raise ValueError(
                f"{self.name}: the solution has {count:,} real numbers, and implicit builds a "
                f"dense Jacobian for at most {MOST_DENSE:,}. Pass a linear_solve, such as "
                "lambda matvec, b: jax.scipy.sparse.linalg.gmres(matvec, b)[0]."
            )

        # Under a trace this is left to the backward pass, so that the matrix is no residual.
        @CachedThunk
        def factorized() -> tuple[Dense, Array, Array | bool]:
            xs, rs, transposed = self.linearized()
            dense = Dense.of(transposed, xs)
            may_hide = self.check and any(x.size != 1 for x in xs)
            return dense, norm(rs), may_hide and has_wrong_entry(self.residual, xs, rs, dense)

        if self.check and not isinstance(norm(_held(self.xs)), Tracer):
            dense, error, is_wrong = factorized()
            if not isinstance(bad := jnp.isfinite(error) & ~dense.is_regular, Tracer) and bad:
                raise ValueError(
                    f"{self.name}: the residual's Jacobian in x is singular at the solution, to "
                    "working precision, so the equation does not say how x moves. If the roots "
                    "form a family, as when a constant may be added, replace a redundant equation "
                    "with one that picks the solver's root."
                )
            self._refuse_if(is_wrong, error)

        def inverse(transpose: bool, _: VectorMap, b: Arrays) -> tuple[Arrays, Array | bool]:
            dense, _error, is_wrong = factorized()
            return dense.solve(b, not transpose), dense.is_regular & jnp.logical_not(is_wrong)

        return inverse

    def inverse_by(self, linear_solve: Function, solution: Template, options: Options) -> Inverse:
        def tree_of(leaves: Arrays) -> PyTree:
            return solution.fill(iter(leaves), lambda _: None)

        def inverse(transpose: bool, matvec: VectorMap, b: Arrays) -> tuple[Arrays, Array | bool]:
            named = accepted(linear_solve, options | {"transpose": transpose})

            def solve(b: Arrays) -> Arrays:
                y = linear_solve(lambda y: tree_of(matvec(jax.tree.leaves(y))), tree_of(b), **named)
                return jax.tree.leaves(y)

            if not self.check:  # a solver that is given factors is direct, and needs no scaling
                return solve(b) if named.keys() & options else at_unit_size(solve, b), True
            is_right = solves(matvec, y := at_unit_size(solve, b), b)
            if not transpose:  # this b is in the range of J even if J is singular, so try another
                other = probe(_held(self.xs))
                is_right &= solves(matvec, solve(other), other)
            return y, is_right

        return inverse


def _without_aux(result: PyTree, name: str) -> PyTree:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{name}: with has_aux=True the solver must return a pair, but returned "
            f"{jax.tree.structure(result)}. End it with `return x, aux`."
        )
    return result[0]


def _held(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, Tracer) else x, tree)


def _is_unknown(x: Leaf) -> bool:
    return has_tangent(jax.typeof(x))


def _varying_as(models: Arrays, tree: PyTree) -> PyTree:
    avals = [*map(jax.typeof, models)]
    return jax.tree.map(lambda x: vary_as(x, *avals) if isinstance(x, jax.Array) else x, tree)


def _shaped_like(xs: Arrays, r: PyTree, name: str) -> Arrays:
    """Returns the residual's numbers in the shapes and dtypes of the unknowns."""

    def layout(arrays: Arrays) -> list[tuple[tuple[int, ...], bool]]:
        return [(jnp.shape(x), jnp.iscomplexobj(x)) for x in arrays]

    rs = [jnp.asarray(r) for r in jax.tree.leaves(r) if _is_unknown(r)]
    if layout(rs) != layout(xs):
        (flat, _), (model, unravel) = real_vector(rs), real_vector(xs)
        if flat.size != model.size:
            raise ValueError(
                f"{name}: the residual has {flat.size} real numbers, but the solution "
                f"has {model.size}. Return one equation for each unknown; for a minimum, the "
                "gradient."
            )
        rs = unravel(flat.astype(model.dtype))
    return [r.astype(jnp.result_type(x)) for r, x in zip(rs, xs)]
