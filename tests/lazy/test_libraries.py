"""Flax and Equinox models, clipped by optax and jax-privacy as they are."""

import jax
import pytest

import thunks
from tests.lazy.helpers import assert_same
from thunks._jaxprs import equations

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:optax.global_norm is deprecated"),  # jax-privacy calls it
]

BATCH = 24
MODELS = {
    "dense": lambda networks, library: networks.mlp(library, 160, 128, BATCH),
    "attention and tied embeddings": lambda networks, library: networks.transformer(
        library, vocabulary=1000, width=128, tokens=8, batch=BATCH, blocks=1
    ),
}


def per_example_gradients(f, network):
    """The program's arrays that have the batch axis and the size of a large weight's gradients."""
    sizes = {BATCH * p.size for p in jax.tree.leaves(network.params) if p.size >= 128 * 128}
    avals = (v.aval for eqn in equations(jax.make_jaxpr(f)(*network.args)) for v in eqn.outvars)
    return {a.shape for a in avals if BATCH in a.shape and a.size in sizes}


@pytest.mark.parametrize("clipping", ["with_optax", "with_jax_privacy"])
@pytest.mark.parametrize("library", ["Flax", "Equinox"])
@pytest.mark.parametrize("model", MODELS)
def test_clipping_holds_no_gradient_of_an_example(model, library, clipping):
    from benchmarks import networks  # it imports the libraries, which the quick tests do not need

    network = MODELS[model](networks, library)
    step = getattr(network, clipping)
    assert per_example_gradients(step, network)
    assert not per_example_gradients(thunks.lazy(step), network)
    assert_same(jax.jit(thunks.lazy(step))(*network.args), jax.jit(step)(*network.args))
