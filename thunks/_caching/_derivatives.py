"""The derivatives of a computation, as further computations: of a point, then of a direction."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from thunks._base.flat import Arrays, Mask, restrict, scatter, select
from thunks._caching._computation import Computation
from thunks._compat import Aval, Jaxpr, Literal, eval_jaxpr, trace


class Direction:
    """The point is the arguments, so each derivative runs the function again."""

    def __init__(self, c: Computation, wanted: Mask) -> None:
        self._c, self._wanted = c, wanted
        self.inexact = [jnp.issubdtype(a.dtype, jnp.inexact) for a in c.out_avals]
        self.in_avals = [a.to_tangent_aval() for a in select(c.in_avals, wanted)]
        self.out_avals = [a.to_tangent_aval() for a in select(c.out_avals, self.inexact)]

    def _of_wanted(self, args: Arrays, used: Mask) -> Callable[..., Arrays]:
        return restrict(
            lambda *args: select(select(self._c(*args), self.inexact), used), args, self._wanted
        )

    def vjp(self, used: Mask) -> Computation:
        c, wanted, count = self._c, self._wanted, len(self._c.in_avals)

        def vjp(*xs: jax.Array) -> Arrays:
            pullback = jax.vjp(self._of_wanted(xs[:count], used), *select(xs, wanted))[1]
            return pullback(list(xs[count:]))

        return c.derive(("vjp", wanted, used), vjp, [*c.in_avals, *select(self.out_avals, used)])

    def jvp(self) -> Computation:
        c, wanted, count = self._c, self._wanted, len(self._c.in_avals)

        def jvp(*xs: jax.Array) -> Arrays:
            fn = self._of_wanted(xs[:count], [True] * len(self.out_avals))
            return jax.jvp(fn, select(xs, wanted), list(xs[count:]))[1]

        return c.derive(("jvp", wanted), jvp, [*c.in_avals, *self.in_avals])


class ForwardPass(Direction):
    """The point is the residuals, which `forward` returns after the function's results."""

    def __init__(self, c: Computation, wanted: Mask) -> None:
        super().__init__(c, wanted)
        jaxpr, consts, self._linear = linearize(c, wanted)
        count = len(c.out_avals)
        # A residual that is a constant or an argument need not be stored.
        self._consts = dict(zip(jaxpr.invars, consts))
        self._args = {v: i for i, v in enumerate(jaxpr.invars[len(consts) :])}
        self._residuals = jaxpr.outvars[count:]
        self._varies = [
            not isinstance(v, Literal) and v not in self._consts for v in self._residuals
        ]
        self._point = select(self._residuals, self._varies)
        self._is_stored = [v not in self._args for v in self._point]

        def forward(*args: jax.Array) -> Arrays:
            ys = eval_jaxpr(jaxpr, (), *consts, *args)
            return [*ys[:count], *select(select(ys[count:], self._varies), self._is_stored)]

        self.forward = c.derive(("forward", wanted), forward, c.in_avals, extends=c)
        stored = self.forward.out_avals
        self._point_avals: Sequence[Aval] = self.split(c.in_avals, stored)[1]

    def split(self, args: Arrays, found: Arrays) -> tuple[Arrays, Arrays]:
        """The function's results and the point, given what `forward` returned."""
        count = len(self._c.out_avals)
        stored = scatter(found[count:], self._is_stored)
        point = [args[self._args[v]] if x is None else x for v, x in zip(self._point, stored)]
        return found[:count], point

    def _at(self, point: Arrays) -> Callable[..., Arrays]:
        residuals = [
            x if x is not None else v.val if isinstance(v, Literal) else self._consts[v]
            for v, x in zip(self._residuals, scatter(point, self._varies))
        ]
        return lambda *dxs: eval_jaxpr(self._linear, (), *residuals, *dxs)

    def vjp(self, used: Mask) -> Computation:
        count = len(self._point)

        def pull(*xs: jax.Array) -> Arrays:
            linear = self._at(xs[:count])
            transposed = jax.linear_transpose(
                lambda *dxs: select(linear(*dxs), used), *self.in_avals
            )
            return transposed(list(xs[count:]))

        avals = [*self._point_avals, *select(self.out_avals, used)]
        return self._c.derive(("pull", self._wanted, used), pull, avals)

    def jvp(self) -> Computation:
        count = len(self._point)
        return self._c.derive(
            ("push", self._wanted),
            lambda *xs: self._at(xs[:count])(*xs[count:]),
            [*self._point_avals, *self.in_avals],
        )


def linearize(c: Computation, wanted: Mask) -> tuple[Jaxpr, Arrays, Jaxpr]:
    """A jaxpr for the results and the residuals, its constants, and the linear map of tangents."""
    inexact = [jnp.issubdtype(a.dtype, jnp.inexact) for a in c.out_avals]
    linear = []

    def with_all_results(*args: jax.Array) -> tuple[Arrays, Arrays]:
        ys = c(*args)
        return select(ys, inexact), ys

    def forward(*args: jax.Array) -> Arrays:
        fn, xs = restrict(with_all_results, args, wanted), select(args, wanted)
        _, push, ys = jax.linearize(fn, *xs, has_aux=True)
        jaxpr, residuals = trace(push, [jax.typeof(x).to_tangent_aval() for x in xs])
        linear.append(jaxpr)
        return [*ys, *residuals]

    return *trace(forward, c.in_avals), linear[0]
