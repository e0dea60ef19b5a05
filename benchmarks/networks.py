"""Networks in Flax and Equinox, and the ways to clip their per-example gradients. All float32."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.cases import normal
from benchmarks.harness import Function

CLIP_NORM = 1.0
HEADS = 4


class Network(NamedTuple):
    apply: Function  # of the parameters and one example
    params: optax.Params
    x: np.ndarray  # a batch
    labels: np.ndarray

    @property
    def args(self) -> list[optax.Params]:
        return [self.params, self.x, self.labels]

    def loss(self, params: optax.Params, x: Array, labels: Array) -> Array:
        """Of one example."""
        return optax.softmax_cross_entropy_with_integer_labels(self.apply(params, x), labels).mean()

    def batch_loss(self, params: optax.Params, x: Array, labels: Array) -> Array:
        return jax.vmap(self.loss, (None, 0, 0))(params, x, labels).sum()

    def gradients(self, params: optax.Params, x: Array, labels: Array) -> optax.Params:
        """One for each example."""
        return jax.vmap(jax.grad(self.loss), (None, 0, 0))(params, x, labels)

    def with_optax(self, *args: optax.Params) -> list[Array]:
        gradients = jax.tree.leaves(self.gradients(*args))
        return optax.per_example_global_norm_clip(gradients, CLIP_NORM)[0]

    def with_jax_privacy(self, *args: optax.Params) -> list[Array]:
        import jax_privacy

        clipped = jax_privacy.clipped_grad(
            self.batch_loss, l2_clip_norm=CLIP_NORM, batch_argnums=(1, 2)
        )
        return jax.tree.leaves(clipped(*args))


def _labels(classes: int, *shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(classes, size=shape, dtype=np.int32)


def _in_flax(module: nn.Module, x: np.ndarray, labels: np.ndarray) -> Network:
    return Network(module.apply, jax.jit(module.init)(jax.random.key(0), x[0]), x, labels)


def _in_equinox(build: Callable[[Array], eqx.Module], x: np.ndarray, labels: np.ndarray) -> Network:
    params, static = eqx.partition(eqx.filter_jit(build)(jax.random.key(0)), eqx.is_array)
    return Network(lambda params, x: eqx.combine(params, static)(x), params, x, labels)


class FlaxMLP(nn.Module):
    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


def mlp(library: str, inputs: int, width: int, batch: int) -> Network:
    """Two hidden layers, and ten classes."""
    data = normal(batch, inputs, dtype=np.float32), _labels(10, batch)
    if library == "Flax":
        return _in_flax(FlaxMLP((width, width, 10)), *data)
    return _in_equinox(
        lambda key: eqx.nn.MLP(inputs, 10, width, 2, dtype="float32", key=key), *data
    )


def ghost_clipping(library: str) -> Function:
    """For `mlp`, by hand: an example has the gradient `outer(h, dz)`, of norm |h| |dz|."""
    product, outer = ("bi,io->bo", "bi,bo->io") if library == "Flax" else ("bi,oi->bo", "bi,bo->oi")

    def clipped(params: optax.Params, x: Array, labels: Array) -> list[Array]:
        leaves = jax.tree.leaves(params)
        weights, biases = ([p for p in leaves if p.ndim == ndim] for ndim in (2, 1))

        def loss(shifts: list[Array]) -> tuple[Array, list[Array]]:
            hs = [x]
            for w, b, shift in zip(weights, biases, shifts):
                z = jnp.einsum(product, hs[-1], w) + b[None] + shift
                hs.append(nn.relu(z))
            return optax.softmax_cross_entropy_with_integer_labels(z, labels).sum(), hs[:-1]

        dzs, hs = jax.grad(loss, has_aux=True)(
            [jnp.zeros((len(x), len(b)), b.dtype) for b in biases]
        )
        squares = sum(((h**2).sum(1) + 1) * (dz**2).sum(1) for h, dz in zip(hs, dzs))
        dzs = [jnp.minimum(1, CLIP_NORM / jnp.sqrt(squares))[:, None] * dz for dz in dzs]
        dws, dbs = (jnp.einsum(outer, h, dz) for h, dz in zip(hs, dzs)), (dz.sum(0) for dz in dzs)
        return [next(dws if p.ndim == 2 else dbs) for p in leaves]

    return clipped


def in_opacus(network: Network) -> Callable[[], list[np.ndarray]]:
    """Ghost clipping on the weights of Equinox's `mlp`, which are laid out as PyTorch's."""
    import torch
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    leaves = [torch.tensor(np.asarray(p)) for p in jax.tree.leaves(network.params)]
    first, second, last = (torch.nn.Linear(*w.shape[::-1]) for w in leaves[::2])
    layers = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU(), last)
    layers.load_state_dict(dict(zip(layers.state_dict(), leaves)))
    options = {"max_grad_norm": CLIP_NORM, "loss_reduction": "sum"}
    model = GradSampleModuleFastGradientClipping(layers, use_ghost_clipping=True, **options)
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(model.parameters()), noise_multiplier=0, expected_batch_size=None, **options
    )
    loss = torch.nn.CrossEntropyLoss(reduction="sum")
    loss = DPLossFastGradientClipping(model, optimizer, loss, loss_reduction="sum")
    x, labels = torch.tensor(network.x), torch.tensor(network.labels).long()

    def clipped() -> list[np.ndarray]:
        optimizer.zero_grad()
        loss(model(x), labels).backward()
        return [p.grad.numpy(force=True) for p in model.parameters()]

    return clipped


class FlaxTransformer(nn.Module):
    vocabulary: int
    width: int
    blocks: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        embed = nn.Embed(self.vocabulary, self.width)
        h, mask = embed(tokens), nn.make_causal_mask(tokens)
        for _ in range(self.blocks):
            # The keys' bias would have a gradient of pure rounding error, which cannot be compared.
            h += nn.MultiHeadAttention(HEADS, use_bias=False)(nn.LayerNorm()(h), mask=mask)
            h += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(h))))
        return embed.attend(nn.LayerNorm()(h))


class EquinoxBlock(eqx.Module):
    norms: list[eqx.nn.LayerNorm]
    attention: eqx.nn.MultiheadAttention
    dense: eqx.nn.MLP

    def __init__(self, width: int, key: Array) -> None:
        first, second = jax.random.split(key)
        self.norms = [eqx.nn.LayerNorm(width, dtype="float32") for _ in range(2)]
        self.attention = eqx.nn.MultiheadAttention(HEADS, width, dtype="float32", key=first)
        self.dense = eqx.nn.MLP(width, width, 4 * width, 1, nn.gelu, dtype="float32", key=second)

    def __call__(self, h: Array) -> Array:
        x = jax.vmap(self.norms[0])(h)
        h += self.attention(x, x, x, mask=jnp.tri(len(h), dtype=bool))
        return h + jax.vmap(self.dense)(jax.vmap(self.norms[1])(h))


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: list[EquinoxBlock]

    def __init__(self, vocabulary: int, width: int, blocks: int, key: Array) -> None:
        first, *keys = jax.random.split(key, 1 + blocks)
        table = jax.random.normal(first, (vocabulary, width), "float32") / width**0.5
        self.embed = eqx.nn.Embedding(weight=table)
        self.blocks = [EquinoxBlock(width, key) for key in keys]

    def __call__(self, tokens: Array) -> Array:
        h = jax.vmap(self.embed)(tokens)
        for block in self.blocks:
            h = block(h)
        return h @ self.embed.weight.T


def transformer(
    library: str, vocabulary: int, width: int, tokens: int, batch: int, blocks: int = 2
) -> Network:
    """A language model with tied embeddings."""
    data = (_labels(vocabulary, batch, tokens, seed=seed) for seed in (0, 1))
    if library == "Flax":
        return _in_flax(FlaxTransformer(vocabulary, width, blocks), *data)
    return _in_equinox(lambda key: EquinoxTransformer(vocabulary, width, blocks, key), *data)


class FlaxConvolutions(nn.Module):
    channels: int

    @nn.compact
    def __call__(self, image: Array) -> Array:
        for channels in self.channels, 2 * self.channels:
            image = nn.relu(nn.Conv(channels, (3, 3), strides=2)(image))
        return nn.Dense(10)(image.mean((0, 1)))


def convolutions(size: int, channels: int, batch: int) -> Network:
    images = normal(batch, size, size, 3, dtype=np.float32)
    return _in_flax(FlaxConvolutions(channels), images, _labels(10, batch))
