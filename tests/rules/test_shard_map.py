"""A replicated argument's cotangent is summed over the devices, or else refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import thunks

W, X = 3.0, np.arange(4.0)
styles = pytest.mark.parametrize("style", ["defrule", "defvjp"])


def gradient(style, fun, pullback, out_specs):
    """Of the sum of all outputs, for a replicated `w` and a sharded `x`."""
    f = thunks.custom_vjp(fun)
    if style == "defrule":
        f.defrule(lambda w, x: (f(w, x), lambda dy: pullback(w, x, dy)))
    else:
        f.defvjp(lambda w, x: (f(w, x), (w, x)), lambda args, dy: pullback(*args, dy))
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=(P(), P("i")), out_specs=out_specs)
    dw, dx = jax.jit(
        jax.grad(lambda w, x: sum(map(jnp.sum, jax.tree.leaves(mapped(w, x)))), (0, 1))
    )(W, X)
    return dw.item(), dx.tolist()


@styles
def test_a_replicated_output_counts_once(style):
    def run(total):
        def pullback(w, x, dys):
            return total((dys[0] * x).sum()) + 2 * w * dys[1], w * dys[0]

        return gradient(style, lambda w, x: (w * x, w**2), pullback, (P("i"), P()))

    assert run(lambda part: lax.psum(part, "i")) == (X.sum() + 2 * W, [W] * 4)
    with pytest.raises(TypeError, match=r"replicated `w`.*psum"):
        run(lambda part: part)


INSIDE = {
    "cond": lambda f, w, x: lax.cond(w > 0, f, lambda: 0 * f()),
    "cond by device": lambda f, w, x: lax.cond(x[0] >= 0, f, lambda: 0 * f()),
    "scan": lambda f, w, x: lax.scan(lambda c, _: (c, f()), None, length=1)[1][0],
    "second step": lambda f, w, x: lax.fori_loop(0, 2, lambda _, c: (c[1], f()), (0 * x[0],) * 2)[
        0
    ],
    "while": lambda f, w, x: lax.fori_loop(0, w.astype(int), lambda _, c: f(), 0 * x[0]),
}


@pytest.mark.parametrize("inside", INSIDE)
def test_a_replicated_output_counts_once_in_branches_and_loops(inside):
    def run(inner, outer):
        def pullback(w, x, dys):
            part, whole = (dys[0] * x).sum(), 2 * w * dys[1]
            dw = INSIDE[inside](lambda: part + whole if inner else part, w, x)
            return lax.psum(dw, "i") + whole if outer else dw, w * dys[0]

        return gradient("defrule", lambda w, x: (w * x, w**2), pullback, (P("i"), P()))[0]

    assert run(False, False) == X.sum()
    assert run(False, True) == X.sum() + 2 * W
    with pytest.raises(TypeError, match=r"replicated `w`.*psum"):
        run(True, False)


@styles
def test_a_term_that_jax_has_summed_counts_once(style):
    def run(total):
        def pullback(w, x, dy):
            return jax.vjp(lambda w: w * x, w)[1](dy)[0] + total(dy.sum()), w * dy

        return gradient(style, lambda w, x: w * x + w, pullback, P("i"))

    assert run(lambda part: lax.psum(part, "i")) == (X.sum() + 4, [W] * 4)
    with pytest.raises(TypeError, match=r"replicated `w`.*psum"):
        run(lambda part: part)


@styles
@pytest.mark.parametrize(
    "weight", [lambda x: x[0], lambda x: lax.axis_index("i").astype(float)], ids=["x", "index"]
)
def test_a_function_that_sums_over_devices(style, weight):
    def pullback(w, x, dy):
        return jax.jit(jnp.multiply)(dy, weight(x)), (w * dy)[None]

    assert gradient(style, lambda w, x: lax.psum(w * x[0], "i"), pullback, P()) == (6, [W] * 4)


@styles
def test_callbacks(style):
    def unmarked(a, b):
        return jax.pure_callback(np.multiply, jax.ShapeDtypeStruct((1,), float), a, b)

    def marked(a, b):
        return lax.pcast(unmarked(a, b), "i", to="varying")

    def run(forward, backward):
        return gradient(style, forward, lambda w, x, dy: (backward(dy, x), backward(dy, w)), P("i"))

    assert run(marked, marked) == (X.sum(), [W] * 4)
    with pytest.raises(TypeError, match=r"the value.*pcast"):
        run(unmarked, marked)
    with pytest.raises(TypeError, match=r"cotangent of `a`.*pcast"):
        run(marked, unmarked)
