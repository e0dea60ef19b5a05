"""`lazy` and `thunks.grad` around unchanged code, and around programs that they cannot speed up."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

import thunks
from benchmarks import cases, networks
from benchmarks.harness import Case, Function, Result
from benchmarks.networks import Network

TOLERANCE = 2e-4
AS_BY_HAND = 1 / 1.1
NO_LOSS = 0.97
normal = partial(cases.normal, dtype=np.float32)


class Row:
    """A case that is built only if it is measured, so that `--only` skips the others' models."""

    def __init__(self, name: str, build: Callable[..., Case], *args: object) -> None:
        self.name, self._build = name, lambda: build(name, *args)

    def measure(self, quick: bool, patience: float) -> Result:
        return self._build().measure(quick, patience)


def _wrapped(name: str, f: Function, args: list, target: float | None, **options: object) -> Case:
    return Case(
        name, thunks.lazy(f), {"unwrapped": f}, args, target, tolerance=TOLERANCE, **options
    )


def _beside(name: str, f: Function, args: list) -> dict[str, Callable[[], object]]:
    """A peer or a floor, named with its temporaries."""
    args = jax.device_put(args)
    compiled = jax.jit(f).lower(*args).compile()
    megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
    return {f"{name} ({megabytes:.1f} MB)": lambda: jax.block_until_ready(compiled(*args))}


def _ordinary(network: Network) -> dict[str, Callable[[], object]]:
    return _beside("ordinary gradient", jax.grad(network.batch_loss), network.args)


def _mlp(quick: bool, library: str = "Flax") -> Network:
    return networks.mlp(library, *((48, 48, 16) if quick else (784, 512, 128)))


def clipped_mlp(name: str, quick: bool, library: str, clip: Function, target: float) -> Case:
    network = _mlp(quick, library)
    peers = _beside("ghost clipping by hand", networks.ghost_clipping(library), network.args)
    if library == "Equinox" and importlib.util.find_spec("opacus"):
        peers["Opacus"] = networks.in_opacus(network)
    others = {"peers": peers, "peer_target": 1 / 1.25, "floors": _ordinary(network)}
    return _wrapped(name, partial(clip, network), network.args, target, floor_target=None, **others)


def clipped_transformer(name: str, quick: bool, library: str, clip: Function) -> Case:
    sizes = (256, 16, 4, 4, 1) if quick else (8000, 256, 32, 32)
    network = networks.transformer(library, *sizes)
    return _wrapped(name, partial(clip, network), network.args, 1.0, floors=_ordinary(network))


def fisher(name: str, quick: bool) -> Case:
    network = _mlp(quick)

    def diagonal(*args: optax.Params) -> optax.Params:
        return jax.tree.map(lambda g: (g**2).mean(0), network.gradients(*args))

    return _wrapped(name, diagonal, network.args, 5)


def tangent_kernel(name: str, quick: bool, is_centred: bool) -> Case:
    network = _mlp(quick)

    def kernel(params: optax.Params, x: Array) -> Array:
        gradient = jax.grad(lambda params, x: network.apply(params, x)[0])
        j = jax.vmap(lambda x: ravel_pytree(gradient(params, x))[0])(x)
        j = j - j.mean(0) if is_centred else j
        return j @ j.T

    return _wrapped(name, kernel, network.args[:2], 30)


def _against_hand(name: str, f: Function, by_hand: dict[str, Function], args: list) -> Case:
    """The gradient in the first two arguments."""
    baselines = {key: jax.grad(g, (0, 1)) for key, g in by_hand.items()}
    peers = _beside("unwrapped", jax.grad(f, (0, 1)), args)
    options = {"peers": peers, "peer_target": None, "tolerance": TOLERANCE}
    return Case(name, thunks.grad(f, (0, 1)), baselines, args, AS_BY_HAND, **options)


def low_rank(name: str, n: int) -> Case:
    def merged(a: Array, b: Array, w: Array, x: Array) -> Array:
        return jnp.tanh(x @ (w + a @ b)).sum()

    def unmerged(a: Array, b: Array, w: Array, x: Array) -> Array:
        return jnp.tanh(x @ w + (x @ a) @ b).sum()

    args = [normal(n, 8) / n**0.5, normal(8, n) / 8, normal(n, n) / n**0.5, normal(32, n)]
    return _against_hand(name, merged, {"unmerged": unmerged}, args)


def inverse(name: str, n: int) -> Case:
    def loss(solve: Function) -> Function:
        return lambda k, v: jnp.sin(solve(k, v)).sum()

    by_hand = {"solve": loss(jnp.linalg.solve), "thunks' solve": loss(thunks.linalg.solve)}
    args = [cases.positive_definite(n).astype(np.float32), normal(n)]
    return _against_hand(name, loss(lambda k, v: jnp.linalg.inv(k) @ v), by_hand, args)


def trace_of_product(name: str, n: int) -> Case:
    by_hand = {"sum(a * k.T)": lambda a, k: jnp.sum(a * k.T)}
    args = [normal(n, n), normal(n, n, seed=1)]
    return _against_hand(name, lambda a, k: jnp.trace(a @ k), by_hand, args)


def _filled(x: Array) -> Array:
    def body(i: Array, y: Array) -> Array:
        return y.at[i].set(jnp.tanh(y[i - 1] / 2 + x[i]))

    return (lax.fori_loop(1, len(x), body, jnp.zeros_like(x)) ** 2).sum()


def _scanned(x: Array) -> Array:
    def step(row: Array, x: Array) -> tuple[Array, Array]:
        return (jnp.tanh(row / 2 + x),) * 2

    return (lax.scan(step, jnp.zeros_like(x[0]), x[1:])[1] ** 2).sum()


def loop(name: str, rows: int, target: float | None) -> Case:
    args, baselines, peers = [normal(rows, 32)], {"scan by hand": jax.grad(_scanned)}, {}
    if rows <= 4000:  # beyond that, the quadratic gradient would take minutes to time
        peers = _beside("scan by hand", jax.grad(_scanned), args)
        baselines = {"unwrapped": jax.grad(_filled)}
    options = {"peers": peers, "peer_target": None, "tolerance": TOLERANCE}
    return Case(name, thunks.grad(_filled), baselines, args, target, **options)


Program = tuple[Function, list]


def _training(network: Network) -> Program:
    optimizer = optax.sgd(1e-3, momentum=0.9)

    def step(state: optax.OptState, params: optax.Params, *batch: Array) -> optax.Params:
        updates, state = optimizer.update(jax.grad(network.batch_loss)(params, *batch), state)
        return state, optax.apply_updates(params, updates)

    return step, [optimizer.init(network.params), *network.args]


def training_step(quick: bool) -> Program:
    return _training(_mlp(quick))


def long_sequences(quick: bool) -> Program:
    """Each example has more tokens than a layer has columns, so its gradient is the small form."""
    sizes = (16, 8, 64, 2, 1) if quick else (128, 64, 512, 8)
    network = networks.transformer("Flax", *sizes)
    return network.with_optax, network.args


def convolutions(quick: bool) -> Program:
    return _training(networks.convolutions(*((16, 8, 32) if quick else (32, 32, 64))))


def _chain(equations: int) -> Program:
    """Its arrays are large enough for `lazy` to follow every product."""

    def layers(w: Array, x: Array) -> Array:
        for _ in range(equations // 4):
            x = lax.add(lax.mul(lax.tanh(lax.dot(x, w)), x), x)
        return x

    return layers, [normal(128, 128), normal(128, 128, seed=1)]


def no_gain(name: str, program: Callable[[], Program]) -> Case:
    return _wrapped(name, *program(), NO_LOSS)


def tracing(name: str, program: Callable[[], Program]) -> Case:
    def traced(f: Function) -> Function:
        def sizes(*args: Array) -> Array:
            jax.clear_caches()
            return jax.device_put(np.array([y.size for y in jax.make_jaxpr(f)(*args).out_avals]))

        return sizes

    f, args = program()
    return Case(name, traced(thunks.lazy(f)), {"unwrapped": traced(f)}, args, 1 / 1.5, jit=False)


def run(quick: bool) -> Iterator[Row | str]:
    yield "Float32. A clipping step's ratio to the ordinary gradient is its share of that speed."
    clips = {"optax": (Network.with_optax, 20), "jax-privacy": (Network.with_jax_privacy, 10)}
    if not importlib.util.find_spec("jax_privacy"):
        del clips["jax-privacy"]
        yield "For the rows through jax-privacy, install it with: pip install jax-privacy"
    for key, (clip, target) in clips.items():
        for library in "Flax", "Equinox":
            yield Row(f"MLP, {library}, {key}", clipped_mlp, quick, library, clip, target)
    for key, (clip, _) in clips.items():
        for library in "Flax", "Equinox":
            yield Row(f"Transformer, {library}, {key}", clipped_transformer, quick, library, clip)

    yield Row("Diagonal Fisher", fisher, quick)
    yield Row("Tangent kernel, raveled", tangent_kernel, quick, False)
    yield Row("Tangent kernel, centred", tangent_kernel, quick, True)
    n = 128 if quick else 1024
    yield Row(f"LoRA, n = {2 * n}", low_rank, 2 * n)
    yield Row(f"inv(k) @ v, n = {n}", inverse, n)
    yield Row(f"trace(a @ k), n = {n}", trace_of_product, n)
    for rows, target in [(600, None)] if quick else [(1000, None), (4000, 10), (40_000, None)]:
        yield Row(f"Loop, {rows} rows", loop, rows, target)

    programs = {
        f.__name__.replace("_", " "): partial(f, quick)
        for f in (training_step, long_sequences, convolutions)
    }
    for key, program in programs.items():
        yield Row(f"No gain, {key}", no_gain, program)
    for count in [100] if quick else [1000, 10_000]:
        programs[f"{count} equations"] = partial(_chain, count)
    for key, program in programs.items():
        yield Row(f"Tracing, {key}", tracing, program)
