"""Trains a classifier of digits by DP-SGD, with and without `lazy`, and saves private.png.

The data are Alpaydin and Kaynak's handwritten digits, as shipped with scikit-learn. Optax clips
each example's gradient and adds noise. No privacy budget is accounted for here.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import thunks
from benchmarks import networks
from benchmarks.harness import Case, Function

BATCH = 128
STEPS_BETWEEN_TESTS = 5
OPTIMIZER = {"learning_rate": 1.0, "l2_norm_clip": 1.0, "noise_multiplier": 1.0}


class Curve(NamedTuple):
    seconds: list[float]  # of training, without compiling and testing
    accuracy: list[float]
    compile_seconds: float


class Training:
    def __init__(self, width: int) -> None:
        pixels, labels = load_digits(return_X_y=True)
        x = ((pixels - 5) / 6).astype(np.float32)  # about the pixels' mean and deviation
        self.x, self.test_x, self.labels, self.test_labels = train_test_split(
            x, labels.astype(np.int32), test_size=0.2, random_state=0
        )
        self.network = networks.mlp("Flax", x.shape[1], width, BATCH)
        self.optimizer = optax.contrib.dpsgd(**OPTIMIZER, key=0)
        self.start = self.network.params, self.optimizer.init(self.network.params)
        self._logits = jax.jit(self.network.apply)

    def step(self, params: optax.Params, state: optax.OptState, x: Array, labels: Array) -> tuple:
        updates, state = self.optimizer.update(self.network.gradients(params, x, labels), state)
        return optax.apply_updates(params, updates), state

    def batch(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.random.default_rng(number).choice(len(self.x), BATCH, replace=False)
        return self.x[rows], self.labels[rows]

    def accuracy(self, params: optax.Params) -> float:
        return float(np.mean(np.argmax(self._logits(params, self.test_x), 1) == self.test_labels))

    def run(self, name: str, step: Function, steps: int) -> Curve:
        state, start = self.start, time.perf_counter()
        step = jax.jit(step).lower(*state, *self.batch(0)).compile()
        curve = Curve([0.0], [], time.perf_counter() - start)
        curve.accuracy.append(self.accuracy(state[0]))
        for first in tqdm(range(0, steps, STEPS_BETWEEN_TESTS), desc=name, unit="test"):
            start = time.perf_counter()
            for number in range(first, first + STEPS_BETWEEN_TESTS):
                state = step(*state, *self.batch(number))
            jax.block_until_ready(state)
            curve.seconds.append(curve.seconds[-1] + time.perf_counter() - start)
            curve.accuracy.append(self.accuracy(state[0]))
        return curve


def plot(curves: dict[str, Curve], path: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(curve.seconds, 100 * np.array(curve.accuracy), ".-", label=name)
    axes.set(xlabel="Seconds of training", ylabel="Test accuracy, %", ylim=(0, 100))
    axes.set_title("The same steps of DP-SGD on handwritten digits")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def run(quick: bool) -> Iterator[Case | str]:
    width, steps = (64, 20) if quick else (512, 100)
    training = Training(width)
    versions = {"thunks.lazy": thunks.lazy(training.step), "unwrapped": training.step}
    curves = {name: training.run(name, step, steps) for name, step in versions.items()}
    ours, plain = (curve.accuracy[-1] for curve in curves.values())
    # Both draw the same batches and noise, so only rounding can tell them apart.
    if not abs(ours - plain) <= 0.01:
        raise AssertionError(f"The accuracy is {ours:.1%} with lazy, but {plain:.1%} without.")
    if not ours > 0.5:
        raise AssertionError(f"The classifier did not learn: its accuracy is {ours:.1%}.")
    plot(curves, "private.png")
    results = "; ".join(
        f"{name}, {curve.accuracy[-1]:.1%} in {curve.seconds[-1]:.2f} s, "
        f"after {curve.compile_seconds:.2f} s to compile"
        for name, curve in curves.items()
    )
    yield (
        f"A 64-{width}-{width}-10 network at batch {BATCH}. Its test accuracy after {steps} steps: "
        f"{results}. The curves are plotted in private.png."
    )

    def new_params(*args: optax.Params) -> optax.Params:
        return training.step(*args)[0]

    args = [*training.start, *training.batch(0)]
    baselines = {"unwrapped": new_params}
    yield Case("One private step", thunks.lazy(new_params), baselines, args, tolerance=1e-4)
