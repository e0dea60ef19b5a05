import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.testing.wrong_rules import WRONG, vjp
from thunks.testing import CheckWarning, InconclusiveError, RuleError, check_rule

pytestmark = pytest.mark.filterwarnings("ignore:.*not every check could run")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("0.001% too large", "factor of 1.00001(.|\n)*reference's"),
        ("conjugated cotangent", "conjugate"),
        ("NaN in one entry", "NaN"),
        ("wrong only under jit", "under jit"),
        ("wrong only at second order", "order 2"),
        ("wrong only in forward mode", "forward mode"),
    ],
)
@pytest.mark.slow
def test_wrong_rules_fail(name, message):
    f, args, _ = WRONG[name]
    with pytest.raises(RuleError, match=message):
        check_rule(f, *args, reference=jnp.sin)


def test_the_value_is_checked_too():
    with pytest.raises(RuleError, match="value of output 0 is wrong"):
        check_rule(lambda x: jnp.sin(x) + 1e-3, 1.0, reference=jnp.sin)


def test_a_reference_that_has_no_derivative():
    with pytest.raises(InconclusiveError, match="reference's is NaN"):
        check_rule(jnp.sin, 0.0, reference=lambda x: jnp.sin(x) + 0 * jnp.sqrt(x))


@pytest.mark.slow
def test_an_ill_conditioned_problem_is_allowed_its_rounding(rng):
    q = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    a = np.float32((q * np.logspace(0, -5, 8)) @ q.T)
    f = vjp(lambda a: jnp.linalg.slogdet(a)[1], lambda dy, a: (dy * jnp.linalg.inv(a).T,))

    def naive(a):
        return 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(a))).sum()

    check_rule(f, a, reference=naive, structure="positive_definite", order=1, modes="rev")


def naive_loss(h, w, labels):
    logits = (h @ w).astype(jnp.float32)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def chunked_loss(fault, runs):
    """A linear layer with cross-entropy, whose kernel skips a frozen weight."""
    f = jax.custom_vjp(naive_loss)

    def fwd(h, w, labels):
        values = h.value, w.value, labels.value
        return naive_loss(*values), (*values, () if w.perturbed else None)

    def bwd(residuals, dy):
        h, w, labels, with_dw = residuals
        jax.debug.callback(lambda: runs.append(1))

        def chunk(dw, rows):
            h, labels = rows
            p = jax.nn.softmax((h @ w).astype(jnp.float32))
            dz = (dy * (p - jax.nn.one_hot(labels, w.shape[1], dtype=p.dtype))).astype(h.dtype)
            missing = (dy * p).astype(h.dtype) if fault == "term" else 0
            return dw + h.T @ (dz - missing), dz @ w.T

        chunks = h.reshape(4, -1, h.shape[1]), labels.reshape(4, -1)
        dw, dh = jax.lax.scan(chunk, jnp.zeros_like(w), chunks)
        dh = dh.reshape(h.shape) * (1.3 if fault == "frozen" and with_dw is None else 1)
        return dh / len(h), dw / len(h), None

    f.defvjp(fwd, bwd, symbolic_zeros=True)
    return f


@pytest.mark.slow
def test_a_large_kernel_costs_a_few_gradients(rng):
    dtype = jnp.bfloat16
    h, w = jnp.asarray(rng.normal(size=(512, 16)), dtype), rng.normal(size=(16, 2048)) / 4
    args, runs = (h, jnp.asarray(w, dtype), rng.integers(2048, size=512)), []
    with pytest.warns(CheckWarning, match="at this size") as said:
        check_rule(chunked_loss(None, runs), *args, reference=naive_loss)
    assert len(said) == 1 and len(runs) == 3
    for fault, message in ("term", "`w` is wrong"), ("frozen", r"subset \(h\)"):
        with pytest.raises(RuleError, match=message):
            check_rule(chunked_loss(fault, []), *args, reference=naive_loss)


def apply(layer, x):
    return layer(x)


@pytest.mark.slow
def test_modules_are_arguments():
    def frozen_bias(dy, layer, x):
        dlayer, dx = jax.vjp(apply, layer, x)[1](dy)
        return eqx.tree_at(lambda m: m.bias, dlayer, jnp.zeros(2)), dx

    x, key = jnp.arange(2.0), jax.random.key(0)
    mlp = eqx.nn.MLP(2, 2, 2, 1, jnp.tanh, key=key)
    check_rule(apply, mlp, x, reference=apply, order=1, modes="rev")
    with pytest.raises(RuleError, match=r"`layer.layers\[0\].weight`"):
        check_rule(lambda layer, x: jax.lax.stop_gradient(layer(x)), mlp, x, reference=apply)

    f, layer = vjp(apply, frozen_bias), eqx.nn.Linear(2, 2, key=key)
    check_rule(f, layer, x, only=["layer.weight", "x"], order=1)
    with pytest.raises(RuleError, match=r"`layer\.bias`"):
        check_rule(f, layer, x, only="layer")


@pytest.mark.slow
def test_a_number_that_a_module_branches_on_is_held_fixed():
    with pytest.warns(CheckWarning, match=r"held fixed.*layer\.p"):
        check_rule(apply, eqx.nn.Dropout(0.0), jnp.arange(2.0), order=1)


@pytest.mark.slow
def test_a_flax_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest JAX
    layer, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.arange(2.0)
    check_rule(apply, layer, x, order=1)
    with pytest.raises(RuleError, match=r"`layer\W+kernel"):
        check_rule(lambda layer, x: jax.lax.stop_gradient(layer(x)), layer, x, only="layer.kernel")
