"""Random programs with `defvjp` rules, which can be built on either class."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

# Each maker takes the class and a log, and returns a function (x, y) -> z of vectors. No `bwd` is
# the true derivative, so a rule that is skipped shows.


def product(cls, log):
    f = cls(lambda x, y: jnp.sin(x) * y)
    f.defvjp(lambda x, y: (f(x, y), (x, y)), lambda r, dz: (2 * dz * r[1], 3 * dz * jnp.sin(r[0])))
    return f


def pytrees(cls, log):
    f = cls(lambda p: {"sum": p["a"] + p["b"][0], "unused": (p["a"] * p["b"][0], None)})

    def bwd(p, dy):
        return ({"a": dy["sum"] * p["b"][0] + dy["unused"][0], "b": [dy["sum"] * p["a"]]},)

    f.defvjp(lambda p: (f(p), p), bwd)
    return lambda x, y: f({"a": x, "b": [y]})["sum"]


def integers(cls, log):
    f = cls(lambda x, n: (x * n, n + 1))
    f.defvjp(lambda x, n: (f(x, n), n), lambda n, dy: (dy[0] * (n + 2), None))
    return lambda x, y: functools.reduce(jnp.multiply, f(x, (y > 0).astype(int) + 1)) + y


def keys(cls, log):
    f = cls(lambda key, x: (key, 2 * x))
    f.defvjp(lambda k, x: (f(k, x), k), lambda k, dy: (None, dy[1] * jax.random.key_data(k)[1]))
    return lambda x, y: f(jax.random.key(3), x)[1] * y


def quantized(cls, log):
    dtype = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.float64)

    def straight_through(*dtypes):
        f = cls(lambda x: functools.reduce(lax.convert_element_type, dtypes, x))
        f.defvjp(lambda x: (f(x), None), lambda _, dy: (1.5 * dy,))
        return f

    down, up = straight_through(jnp.int8, dtype), straight_through(jnp.int8, jnp.float64)
    return lambda x, y: up(down(9 * jnp.tanh(x))) * y / 9


def mixed_precision(cls, log):
    f = cls(lambda x, z: (x * z).real)
    f.defvjp(lambda x, z: (f(x, z), z), lambda z, dy: (dy.astype("float32"), dy * z * 1j))
    return lambda x, y: f(x.astype("float32"), y * (1 + 2j))


def none(cls, log):
    f = cls(lambda x, y: x * y)
    f.defvjp(lambda x, y: (f(x, y), y), lambda y, dz: (dz * y, None))
    return f


def clipped(cls, log):
    f = cls(lambda x, y: x + y)
    f.defvjp(lambda x, y: (f(x, y), x), lambda x, dz: (jnp.clip(dz, -0.2, 0.3), dz * dz * x))
    return f


def affine(cls, log):
    f = cls(lambda x: x)
    f.defvjp(lambda x: (f(x), x), lambda x, dy: (dy + x + 7,))
    return lambda x, y: none(cls, log)(x, f(y)) + f(x)


def static(cls, log):
    f = cls(lambda g, x, k: g(x) * k, nondiff_argnums=(0, 2))
    f.defvjp(lambda g, x, k: (f(g, x, k), x), lambda g, k, x, dy: (g(x) * dy + k * dy,))
    return lambda x, y: f(jnp.cos, x, 2) - y


def symbolic_zeros(cls, log):
    f = cls(lambda x, y: (x * y, x - y))

    def fwd(x, y):
        return f(x.value, y.value), (x.value if y.perturbed else None, y.value)

    def bwd(saved, dzs):
        (x, y), dz = saved, sum(dz for dz in dzs if type(dz) is not SymbolicZero)
        return dz * y, None if x is None else dz * x

    f.defvjp(fwd, bwd, symbolic_zeros=True)
    return lambda x, y: f(x, y)[0]


def rematerialized(cls, log):
    f = cls(lambda x, y: x * y)
    f.defvjp(lambda x, y: (x * y, jnp.cos(x)), lambda c, dz: (dz * c, dz), optimize_remat=True)
    return f


def nested(cls, log):
    inner, f = product(cls, log), cls(lambda x, y: x * y)
    f.defvjp(lambda x, y: (f(x, y), inner(x, y)), lambda r, dz: (inner(r, dz), dz * r))
    return f


def effects(cls, log):
    def bwd(x, dz):
        jax.debug.callback(lambda dz: log.append(float(np.sum(dz))), dz)
        return dz * x, 2 * dz

    f = cls(lambda x, y: x - y)
    f.defvjp(lambda x, y: (f(x, y), x), bwd)
    return f


def reference(cls, log):
    f = cls(lambda ref, x, y: ref[...] * x * y)
    f.defvjp(lambda r, x, y: (r[...] * x * y, (x, y)), lambda s, dz: (None, dz * s[1], -dz * s[0]))
    ref = jax.new_ref(1.5)
    return lambda x, y: f(ref, x, y)


RULES = [
    product, pytrees, integers, keys, quantized, mixed_precision, none, clipped, affine, static,
    symbolic_zeros, rematerialized, nested, effects, reference,
]  # fmt: skip

# Each of these makes one such function from two.
COMBINATORS = {
    "jit": lambda f, g: jax.jit(f),
    "checkpoint": lambda f, g: jax.checkpoint(f),
    "compose": lambda f, g: lambda x, y: f(jnp.tanh(g(y, x)), y),
    "constant": lambda f, g: lambda x, y: f(x, jnp.full_like(y, 0.3)) + g(lax.stop_gradient(x), y),
    "argument sets": lambda f, g: functools.partial(_for_each_argument, jax.jit(f)),
    "unused": lambda f, g: lambda x, y: (f(x, y), g(x, y))[0],
    "vmap": lambda f, g: lambda x, y: jax.vmap(f)(jnp.stack([x, y]), jnp.stack([y, -x])).sum(0),
    "shared": lambda f, g: lambda x, y: jax.vmap(f, (1, None))(jnp.stack([x, -y], 1), y).sum(0),
    "scan": lambda f, g: lambda x, y: lax.fori_loop(0, 2, lambda _, c: jnp.tanh(f(c, y)), x),
    "cond": lambda f, g: lambda x, y: lax.cond(x[0] > y[0], f, g, x, y),
    "grad": lambda f, g: jax.grad(lambda x, y: jnp.sin(f(x, y)).sum()),
    "jvp of grad": lambda f, g: lambda x, y: jax.jvp(jax.grad(_total(f), 1), (x, y), (y, x))[1],
}


def _for_each_argument(f, x, y):
    return f(x, jnp.full_like(y, 0.3)) + f(jnp.full_like(x, -0.7), y) + f(x, y)


def _total(f):
    return lambda x, y: jnp.sin(f(x, y)).sum()


def draw(rng, depth):
    """A program as a tree of names."""
    if depth == 0:
        return RULES[rng.integers(len(RULES))].__name__
    name = str(rng.choice(list(COMBINATORS)))
    return name, draw(rng, depth - 1), draw(rng, rng.integers(depth))


def build(program, cls, log):
    if isinstance(program, str):
        return globals()[program](cls, log)
    name, *parts = program
    return COMBINATORS[name](*(build(part, cls, log) for part in parts))
