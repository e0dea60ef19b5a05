"""The calls whose entries are in `released/`, as commit 224a63d stored them by default settings.

Entries are never written again. To add a call or a version of JAX, run this file with that commit
first on the path:

    PYTHONPATH=<a checkout of 224a63d> python tests/caching/released_writer.py
"""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import thunks

FOLDER = Path(__file__).with_name("released")
JAX_VERSIONS = "0.10.2", "0.12.2"  # another may trace differently, which is a miss by design
SCALAR = jax.ShapeDtypeStruct((), np.float32)
X = np.float32(0.5)
WEIGHTS = np.array([1.0, 2.0], np.float32)


@thunks.custom_vjp
def with_defrule(x, y):
    return x * y


@with_defrule.defrule
def _(x, y):
    return with_defrule(x, y), lambda dz: (thunks.Thunk(lambda: dz * y), dz * x)


@thunks.custom_vjp
def with_defvjp(x):
    return x**3


with_defvjp.defvjp(lambda x: (with_defvjp(x), x), lambda x, dy: (3 * x**2 * dy,))


def model(x):
    return jax.jit(lambda x: jax.nn.relu(x * WEIGHTS))(jnp.sin(x)).sum()


def power(x, n):
    return x**n


def ruled(x):
    return with_defrule(x, x + 1) + with_defvjp(x)


def draw(seed):
    return jax.random.uniform(jax.random.key(seed))


def simulate(x, k=2):
    return np.float32(np.sum(k) * x)


def configured(x, config):
    return np.float32(config.k * x)


def called_back(x):
    return jax.pure_callback(np.sin, SCALAR, x) + 1


def closure(k):
    def scale(x):
        return k * x

    return scale


@dataclasses.dataclass(frozen=True)
class Config:
    k: float


Config.__module__ = "released"


class Stateless:
    def run(self, x):
        return -x


def value(f):
    return f(X)


def gradient(f):
    return jax.grad(f)(X)


def jvp(f):
    return jax.jvp(f, (X,), (np.float32(2),))[1]


HOST = {"result_shape": SCALAR, "version": 1}

# The function, memoize's options, what is done with it, and the right value.
CALLS = {
    "value": (model, {}, value, 3 * np.sin(0.5)),
    "gradient": (model, {}, gradient, 3 * np.cos(0.5)),
    "jvp": (model, {}, jvp, 6 * np.cos(0.5)),
    "second": (power, {"static_argnames": "n"}, lambda f: gradient(jax.grad(lambda x: f(x, 3))), 3),
    "static": (power, {"static_argnames": "n", "version": "b"}, lambda f: f(X, n=2), 0.25),
    "compiled": (model, {}, lambda f: jax.jit(f)(X + 1), 3 * np.sin(1.5)),
    "rule value": (ruled, {}, value, 0.875),
    "rule gradient": (ruled, {}, gradient, 2.75),
    "rule jvp": (ruled, {}, jvp, 5.5),
    "random": (draw, {}, lambda f: f(np.int32(0)), 0.947667),
    "callback": (called_back, {"version": 1}, value, np.sin(0.5) + 1),
    "host": (simulate, HOST, value, 1),
    "host static": (simulate, HOST | {"static_argnames": "k"}, lambda f: f(X, k=(1, 2.0)), 1.5),
    "host dataclass": (
        configured,
        HOST | {"static_argnames": "config"},
        lambda f: f(X, Config(5.0)),
        2.5,
    ),
    "host partial": (functools.partial(simulate, k=4.0), HOST, value, 2),
    "host integers": (functools.partial(simulate, k=np.arange(4)), HOST, value, 3),
    "host method": (Stateless().run, HOST, value, -0.5),
}


class Sim:
    def __init__(self, k):
        self.k = k

    def run(self, x):
        return self.k * x


def magnify(x, k):
    return (k[0] - 1) * 2.0**40 * x


def nesting(version):
    inner = thunks.memoize(lambda x: version * x, result_shape=SCALAR, version=version)

    def outer(x):
        return inner(x)

    return outer


# Entries that could be another function's: the one that wrote it, that other, and its right value.
LOOKALIKES = {
    "method": (Sim(2).run, Sim(3).run, HOST, 1.5),
    "rounded": (
        functools.partial(magnify, k=np.array([1 + 2.0**-40])),
        functools.partial(magnify, k=np.array([1 + 2.0**-39])),
        HOST,
        1,
    ),
    "closure": (closure(8), closure(3), HOST, 1.5),
    "nested": (nesting(2), nesting(3), {"version": 1}, 1.5),
}


def memoized(fn, folder, options):
    inner = getattr(fn, "func", None) or getattr(fn, "__func__", fn)
    inner.__module__ = "released"  # which is part of the key
    return thunks.memoize(fn, store=folder, **options)


if __name__ == "__main__":
    for fn, options, use, expected in CALLS.values():
        np.testing.assert_allclose(use(memoized(fn, FOLDER, options)), expected, 1e-6)
    for fn, _, options, _ in LOOKALIKES.values():
        memoized(fn, FOLDER, options)(X)
