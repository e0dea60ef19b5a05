"""How an op's error is measured, and how much of it is too much."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np

FACTOR = 10
ROUNDING = 16  # an error of this many eps needs no comparison
TWO_DIGITS = 0.01
DRAWS = 6  # on one, the errors of two equally good methods can differ by a factor of 30


def outputs(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def wide(x):
    return np.asarray(x, np.promote_types(x.dtype, float))


@contextlib.contextmanager
def leniently():
    """For formulas, which broadcast, and for SciPy, which warns of hard input."""
    with warnings.catch_warnings(), jax.numpy_rank_promotion("allow"):
        warnings.simplefilter("ignore")
        yield


def along_a_line(fn, order):
    """Compiles the outputs and their derivatives, from the arguments followed by directions."""

    def deeper(f):
        def with_next(t):
            ys, dys = jax.jvp(f, (t,), (jnp.ones_like(t),))
            return [*ys, dys[-1]]

        return with_next

    @jax.jit
    def derivatives(*args):
        def line(t):
            moved = (x + t.astype(x.dtype) * v for x, v in zip(args, args[len(args) // 2 :]))
            return [outputs(fn(*moved))]

        for _ in range(order):
            line = deeper(line)
        return [y for ys in line(jnp.zeros((), args[-1].real.dtype)) for y in ys]

    return derivatives


def errors(results, truths):
    """For each output, the worst over the samples of the error relative to the largest entry."""

    def error(y, truth):
        assert np.isfinite(truth).all(), "the reference failed"
        with np.errstate(all="ignore"):
            relative = abs(np.asarray(y) - truth).max() / (np.abs(truth).max() or 1)
        return relative if np.isfinite(relative) else np.inf

    pairs = zip(map(outputs, results), truths, strict=True)
    return np.max([[error(*pair) for pair in zip(*both, strict=True)] for both in pairs], 0)


def _rounded(x, eps, k, size):
    """Each entry moved by eps * size, up or down. A Hermitian matrix stays so."""
    return wide(x) + eps * size * np.sign(np.sin(1e4 * k * abs(wide(x)) / (abs(x).max() or 1)))


def _norm(x):
    return np.linalg.norm(wide(x), 2) if x.ndim == 2 else abs(x).max()


def _rival_errors(fn, samples, truths, eps):
    """Infinite if the rival lacks the function or its derivative, or refuses the input.

    SciPy solves some equations in double precision, where single would round the input once more.
    One rounding may cancel by luck, so the errors of several are averaged.
    """
    with contextlib.suppress(NotImplementedError, np.linalg.LinAlgError), leniently():
        results = [outputs(fn(*args)) for args in samples]
        if all(np.finfo(np.asarray(y).dtype).eps == eps for y in results[0]):
            return errors(results, truths)
        draws = ([fn(*(_rounded(x, eps, k, x) for x in xs)) for xs in samples] for k in range(1, 9))
        return np.mean([errors(results, truths) for results in draws], 0)
    return np.full(len(truths[0]), np.inf)


def shortfalls(label, op, truth, samples, rivals, hopeless=TWO_DIGITS, is_stable=True):
    """The outputs of `op` that are further from those of `truth` than they need be.

    The bar is the best rival's error. Where no rival has two correct digits, it is no more than
    what moving each entry by eps times the norm does to the truth: LAPACK's reflectors move some
    entries that far. That cannot be asked of a formula that cancels, which is not `is_stable`.
    Only if the bar is `hopeless` is nothing asked.
    """
    eps = float(np.finfo(samples[0][-1].dtype).eps)
    truths = [truth(*args) for args in samples]
    error = errors([op(*args) for args in samples], truths)
    if (error <= ROUNDING * eps).all():
        return []
    bar = np.full(len(error), np.inf)
    for rival in rivals:
        bar = np.minimum(bar, _rival_errors(rival, samples, truths, eps))
    if is_stable and (alone := (bar >= TWO_DIGITS) & (error > ROUNDING * eps)).any():
        shaken = [truth(*(_rounded(x, eps, 1, _norm(x)) for x in args)) for args in samples]
        bar = np.where(alone, np.minimum(bar, errors(shaken, truths)), bar)
    bad = np.flatnonzero((error > FACTOR * bar + ROUNDING * eps) & (bar < hopeless))
    return [f"{label}, output {j}: error {error[j]:.1e}, against {bar[j]:.1e}" for j in bad]
