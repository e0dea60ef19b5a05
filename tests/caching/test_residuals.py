import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import thunks
from tests.helpers import assert_close
from thunks import memoize

slow = pytest.mark.slow
X = np.array([0.5, 1.0, 2.0])


class Sine:
    """Logs each real run of its forward and its backward pass."""

    def __init__(self, **options):
        self._log = log = []

        def forward(x):
            jax.debug.callback(lambda: log.append("forward"))
            return jnp.sin(x), jnp.cos(x)

        def pullback(slope, dy):
            jax.debug.callback(lambda: log.append("backward"))
            return (slope * dy,)

        sine = jax.custom_vjp(lambda x: forward(x)[0])
        sine.defvjp(forward, pullback)
        self.f = memoize(lambda x: sine(x), residuals=True, **options)

    @property
    def runs(self):
        jax.effects_barrier()
        return self._log.count("forward"), self._log.count("backward")


@pytest.mark.parametrize(
    ("store", "wrap"),
    [
        ("host", jax.jit),
        ("host", lambda f: f),
        pytest.param("device", jax.jit, marks=slow),
        pytest.param("device", lambda f: f, marks=slow),
    ],
)
def test_the_function_runs_once_for_any_number_of_cotangents(store, wrap):
    sine = Sine(store=store, maxsize=16)
    step = wrap(jax.value_and_grad(sine.f))
    for _ in range(2):
        assert_close(step(1.0), [np.sin(1), np.cos(1)])
        assert sine.runs == (1, 1)
    assert_close(jax.vjp(sine.f, 1.0)[1](2.0), [2 * np.cos(1)])
    assert sine.runs == (1, 2)
    if store == "host":
        assert sine.f(1.0) == np.sin(1) and sine.runs == (1, 2)


@pytest.mark.parametrize("options", [{}, pytest.param({"maxsize": 0}, marks=slow)])
def test_jacrev_runs_it_once(options):
    sine = Sine(**options)
    assert_close(jax.jit(jax.jacrev(sine.f))(X), np.diag(np.cos(X)))
    assert sine.runs == (1, 3)


def test_a_forward_pass_on_disk_serves_a_new_cotangent(tmp_path):
    for dy, runs in (1.0, (1, 1)), (2.0, (0, 1)), (2.0, (0, 0)):
        sine = Sine(store=tmp_path)
        assert_close(jax.vjp(sine.f, 1.0)[1](dy), [dy * np.cos(1)])
        assert sine.runs == runs


def test_arguments_and_constants_are_not_stored(tmp_path):
    a = np.ones((40, 40))
    f = memoize(lambda b, x: x @ a @ b @ x, store=tmp_path, residuals=True)
    jax.vjp(lambda x: f(a, x), np.ones(40))
    (file,) = tmp_path.rglob("*.npz")
    assert file.stat().st_size < a.nbytes / 2


def test_an_unused_result_gives_no_nan():
    f = memoize(lambda x: (2 * x, jnp.sqrt(x)), residuals=True)
    assert jax.grad(lambda x: f(x)[0])(0.0) == 2


@thunks.custom_vjp
def times(x, y):
    return x * y


times.defrule(lambda x, y: (times(x, y), lambda dz: (dz * y, thunks.Thunk(lambda: dz * x))))


def program(x, w, n):
    y = lax.scan(lambda y, _: (times(jnp.sin(y), x), None), w, length=2)[0]
    y = lax.cond(n > 0, jax.checkpoint(jnp.tanh), jnp.cos, y)
    return y * X[1], n + 1


@slow
@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        jax.jacfwd,
        lambda f: jax.grad(jax.grad(f)),
        lambda f: jax.hessian(jax.jit(f)),
        lambda f: jax.grad(jax.jacfwd(f)),
        lambda f: jax.grad(lambda x: lax.map(jax.checkpoint(f), x * X).sum()),
        lambda f: lambda x: jax.vmap(jax.grad(lambda x: lax.cond(x > 1, f, jnp.sin, x)))(x * X),
    ],
    ids=["grad", "jacfwd", "grad of grad", "hessian", "grad of jacfwd", "scan", "vmap of cond"],
)
def test_every_mode(transform):
    got, expected = (
        jax.jit(transform(lambda x, f=f: f(x, 0.3, 1)[0]))
        for f in (memoize(program, residuals=True), program)
    )
    assert_close([got(0.7), got(0.7)], [expected(0.7)] * 2)


@slow
def test_in_shard_map():
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    f = memoize(lambda w, x: jnp.sin(w * x), residuals=True)
    mapped = jax.shard_map(f, mesh=mesh, in_specs=(jax.P(), jax.P("i")), out_specs=jax.P("i"))
    x = np.arange(4.0)
    dw, dx = jax.jit(jax.grad(lambda w, x: mapped(w, x).sum(), (0, 1)))(2.0, x)
    assert_close([dw, *dx], [x @ np.cos(2 * x), *(2 * np.cos(2 * x))])


def test_an_untraced_function_has_none():
    with pytest.raises(ValueError, match="residuals"):
        memoize(np.sin, result_shape=jax.ShapeDtypeStruct((), float), residuals=True)
