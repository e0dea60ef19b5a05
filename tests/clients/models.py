"""Prints results that pass through other libraries' `custom_vjp` rules, as JSON.

With the argument "thunks", `jax.custom_vjp` is our class before any of them is imported.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import thunks

calls = []


class Counted(thunks.custom_vjp):
    def __call__(self, *args, **kwargs):
        calls.append(self)
        return super().__call__(*args, **kwargs)


def odeint():
    from jax.experimental.ode import odeint

    def loss(y0, t, k):
        return odeint(lambda y, t: jnp.sin(k * t) - k * y, y0, t)[-1].sum()

    args = jnp.ones(2), jnp.linspace(0, 1, 3), 0.7
    return jax.jit(jax.grad(loss, (0, 1, 2)))(*args), jax.grad(loss, 2)(*args)


def flax_fp8():
    from flax import linen

    layer = linen.Dense(4, dot_general_cls=linen.fp8_ops.Fp8DirectDotGeneralOp)
    x = jnp.linspace(-1, 2, 8, dtype="float32").reshape(2, 4)
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    gradient = jax.grad(lambda v: (layer.apply(v, x) ** 2).sum())
    result = jax.jit(gradient)(variables), gradient(variables)
    assert all(x.any() for x in jax.tree.leaves(result))  # the scales come back as cotangents
    return result


def flax_lifted():
    from flax import linen

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x):
            def f(module, x):
                return module(x)

            def bwd(pullback, dy):
                dparams, dx = pullback(dy)
                return jax.tree.map(jnp.sign, dparams), dx

            rule = linen.custom_vjp(f, lambda module, x: linen.vjp(f, module, x), bwd)
            return rule(linen.Dense(2), x).sum()

    x = jnp.arange(-1.0, 2.0)
    variables = jax.jit(Layer().init)(jax.random.key(0), x)
    return jax.jit(jax.grad(Layer().apply, (0, 1)))(variables, x)


def equinox():
    import equinox as eqx
    from equinox.internal import while_loop

    @eqx.filter_custom_vjp
    def run(mlp, x):
        return mlp(x)

    run.def_fwd(lambda perturbed, mlp, x: (mlp(x), None))
    run.def_bwd(lambda _, dy, perturbed, mlp, x: eqx.filter_vjp(lambda m: m(x), mlp)[1](2 * dy)[0])

    def loss(mlp):
        def step(state):
            return state[0] + 1, mlp(state[1])

        start = 0, run(mlp, jnp.ones(2))
        return while_loop(lambda s: s[0] < 3, step, start, max_steps=8, kind="checkpointed")[1][0]

    mlp = eqx.nn.MLP(2, 2, 3, 1, jnp.tanh, key=jax.random.key(0))
    return eqx.filter_jit(eqx.filter_grad(loss))(mlp)


def diffrax():
    import diffrax

    def loss(k, adjoint):
        term = diffrax.ODETerm(lambda t, y, k: -k * y**2)
        solution = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, 1.0, k, adjoint=adjoint)
        return solution.ys[0]

    adjoints = diffrax.RecursiveCheckpointAdjoint(), diffrax.BacksolveAdjoint()
    return [jax.grad(loss)(0.7, adjoint) for adjoint in adjoints]


def optimistix():
    import optimistix as optx

    def root(a):
        newton, adjoint = optx.Newton(1e-10, 1e-10), optx.RecursiveCheckpointAdjoint()
        return optx.root_find(lambda x, a: x**3 - a, newton, 1.0, a, adjoint=adjoint).value

    return jax.vmap(jax.grad(root))(jnp.array([2.0, 8.0]))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if sys.argv[1] == "thunks":
        jax.custom_vjp = Counted
    results = {}
    for name in sys.argv[2:]:
        calls.clear()
        leaves = jax.tree.leaves(globals()[name]())
        results[name] = len(calls), np.hstack([np.ravel(x) for x in leaves]).tolist()
    print(json.dumps(results))
