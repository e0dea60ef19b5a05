"""What we assume about JAX's traces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from thunks._compat import traces
from thunks._compat.traces import Fate

X = np.ones(2)


def seen_under(transform, question):
    answers = []
    transform(lambda x: answers.append(question(x)) or jnp.sum(x))(X)
    return answers[0]


def scanned(f):
    return lambda x: lax.map(f, x)


@pytest.mark.parametrize(
    ("transform", "fate"),
    [
        (lambda f: f, Fate.EVALUATED),
        (jax.vmap, Fate.EVALUATED),
        (lambda f: jax.grad(lambda x: f(lax.stop_gradient(x))), Fate.EVALUATED),
        (jax.grad, Fate.DIFFERENTIATED),
        (jax.jacfwd, Fate.DIFFERENTIATED),
        (lambda f: jax.jit(jax.grad(f)), Fate.DIFFERENTIATED),
        (lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()), Fate.DIFFERENTIATED),
        (jax.jit, Fate.STAGED),
        (jax.checkpoint, Fate.STAGED),
        (scanned, Fate.STAGED),
        (lambda f: jax.grad(jax.jit(f)), Fate.STAGED),
        (lambda f: jax.jit(jax.vmap(f)), Fate.STAGED),
    ],
)
def test_the_fate_of_a_call(transform, fate):
    assert seen_under(transform, lambda x: traces.fate_of([x])) is fate


@pytest.mark.parametrize(
    ("transform", "is_eager", "is_staging"),
    [
        (lambda f: f, True, False),
        (jax.vmap, False, False),
        (jax.grad, False, False),
        (jax.jit, False, True),
        (lambda f: jax.jit(jax.vmap(jax.grad(f))), False, True),
    ],
)
def test_eager_and_staging(transform, is_eager, is_staging):
    answers = seen_under(transform, lambda x: (traces.is_eager(), traces.is_staging()))
    assert answers == (is_eager, is_staging)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad, jax.jacfwd])
def test_a_tracer_is_open_until_its_transformation_ends(transform):
    def from_inside(x):
        return x, seen_under(jax.jit, lambda _: traces.is_open(x))

    tracer, was_open = seen_under(transform, from_inside)
    assert was_open and not seen_under(transform, lambda _: traces.is_open(tracer))


def test_only_named_axes_are_listed():
    def twice(f):
        return jax.vmap(lambda x: jax.vmap(f)(x[None]), axis_name="i")

    assert seen_under(twice, lambda x: traces.named_batch_axes()) == [("i", 2)]


def test_shared_dispatch_entries_still_trace_every_call():
    x, negate = jnp.ones(2), jax.jit(lambda x: -x)

    def f():
        with traces.sharing_dispatch_entries():
            with jax.ensure_compile_time_eval():
                assert negate(x)[0] == -1
            return negate(x)

    assert [len(jax.make_jaxpr(lambda: f())().eqns) for _ in range(3)] == [1, 1, 1]
    assert negate._cache_size() <= 3
