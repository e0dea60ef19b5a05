"""`check_rule` rejects each mutant of a real rule, or says that it cannot tell."""

import itertools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.testing.wrong_rules import jvp, vjp
from thunks.testing import CheckWarning, InconclusiveError, RuleError, check_rule

SWEEP = int(os.environ.get("THUNKS_SWEEP", 1))
SHAPE = 8 * min(SWEEP, 4), 32 * min(SWEEP, 4)
LABELS = np.eye(SHAPE[1], dtype=bool)[np.arange(SHAPE[0]) * 3]


def softmax(xp, x):
    e = xp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def rms(xp, x):
    return xp.sqrt((x * x).mean(-1, keepdims=True))


def sigmoid(xp, x):
    return 1 / (1 + xp.exp(-x))


# The function and its cotangent, in NumPy or JAX.
RULES = {
    "squares": (lambda xp, x: (x * x).sum(), lambda xp, dy, x: 2 * dy * x),
    "swish": (
        lambda xp, x: x * sigmoid(xp, 1.7 * x),
        lambda xp, dy, x: dy * (s := sigmoid(xp, 1.7 * x)) * (1 + 1.7 * x * (1 - s)),
    ),
    "cross-entropy": (
        lambda xp, x: -xp.where(LABELS, xp.log(softmax(xp, x)), 0).sum() / len(x),
        lambda xp, dy, x: dy * (softmax(xp, x) - LABELS.astype(x.dtype)) / len(x),
    ),
    "rms norm": (
        lambda xp, x: x / rms(xp, x),
        lambda xp, dy, x: (dy - x * (dy * x).mean(-1, keepdims=True) / (r := rms(xp, x)) ** 2) / r,
    ),
}
# The dtypes of the input, and of the arithmetic and the output.
PRECISIONS = {
    "float32": ("float32", "float32"),
    "bfloat16": ("bfloat16", "bfloat16"),
    "cast up": ("bfloat16", "float32"),
    "cast down": ("float32", "bfloat16"),
}
MUTANTS = {
    "zero": lambda at: np.zeros(SHAPE),
    "sign": lambda at: -np.ones(SHAPE),
    "doubled": lambda at: np.full(SHAPE, 2),
    "1.3-fold": lambda at: np.full(SHAPE, 1.3),
    "one entry zero": lambda at: 1 - at,
    "one entry doubled": lambda at: 1 + at,
}


def compute(fn, dtype, is_opaque, *args):
    args = [x.astype(dtype) for x in args]
    if not is_opaque:
        return fn(jnp, *args)
    shape = jax.eval_shape(lambda *args: fn(jnp, *args), *args)

    def kernel(*args):
        return np.asarray(fn(np, *(np.asarray(x, np.float32) for x in args))).astype(dtype)

    return jax.pure_callback(kernel, shape, *args, vmap_method="sequential")


def verdict(name, precision, is_opaque, has_reference, mutant=None, seed=0):
    (value, pull), (outer, inner) = RULES[name], PRECISIONS[precision]
    rng = np.random.default_rng(seed)
    x = rng.normal(size=SHAPE).astype(jnp.dtype(outer))
    # Any entry but the smallest, which rounding in their neighbours hides from every method.
    sizes = abs(pull(np, np.ones(np.shape(value(np, np.float64(x)))), np.float64(x)))
    entry = rng.choice(np.flatnonzero(sizes > sizes.max() / 4))
    at = (np.arange(x.size) == entry).reshape(SHAPE)
    factors = np.asarray(MUTANTS[mutant](at) if mutant else np.ones(SHAPE), np.float32)

    def naive(x):
        return compute(value, inner if outer != inner else x.dtype, False, x)

    def function(x):
        return compute(value, inner if outer != inner else x.dtype, is_opaque, x)

    def pullback(dy, x):
        dx = compute(pull, inner if outer != inner else x.dtype, is_opaque, dy, x)
        return (dx.astype(x.dtype) * factors.astype(x.dtype),)

    options = {"reference": naive} if has_reference else {}
    with jax.enable_x64(False), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", CheckWarning)
        try:
            check_rule(vjp(function, pullback), x, order=1, modes="rev", seed=seed, **options)
        except InconclusiveError:
            return "cannot tell"
        except RuleError:
            return "wrong"
    return "cannot tell" if any("cannot tell" in str(w.message) for w in said) else "right"


SETTINGS = list(itertools.product(RULES, PRECISIONS, [False, True], [False, True]))
# A sample in which each pair of a rule and a precision appears. THUNKS_SWEEP=4 takes them all.
SAMPLE = [s for i, s in enumerate(SETTINGS) if (i + i // 4 + i // 16) % 4 < SWEEP]


@pytest.mark.parametrize(("name", "precision", "is_opaque", "has_reference"), SAMPLE)
@pytest.mark.slow
def test_no_mutant_passes(name, precision, is_opaque, has_reference):
    setting = name, precision, is_opaque, has_reference
    may_abstain = ["cannot tell"] if is_opaque and not has_reference else []
    for seed in range(1 + SWEEP // 8):
        assert verdict(*setting, seed=seed) in ["right", *may_abstain]
        for mutant in MUTANTS:
            assert verdict(*setting, mutant, seed) in ["wrong", *may_abstain], mutant


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, -1, 0, 2, 1.3])
def test_a_float32_sum_of_bfloat16_squares(factor, rng):
    x = rng.normal(size=4096).astype(jnp.bfloat16)
    f = vjp(
        lambda x: (x.astype("float32") ** 2).sum(),
        lambda dy, x: ((2 * factor * dy * x).astype(x.dtype),),
    )
    if factor == 1:
        check_rule(f, x, modes="rev")
    else:
        with pytest.raises(RuleError, match="is wrong in reverse mode"):
            check_rule(f, x)


@pytest.mark.parametrize("mutant", [None, *MUTANTS])
@pytest.mark.slow
def test_forward_rules(mutant, rng):
    x = rng.uniform(0.5, 2, SHAPE).astype(jnp.bfloat16)
    at = (np.arange(x.size) == 77).reshape(SHAPE)
    factors = np.float32(MUTANTS[mutant](at) if mutant else np.ones(SHAPE))
    f = jvp(
        lambda x: (x.astype("float32") ** 2).sum(),
        lambda dx, x: (2 * factors * x.astype("float32") * dx.astype("float32")).sum(),
    )
    if mutant is None:
        check_rule(f, x, modes="fwd", order=1)
    else:
        with pytest.raises(RuleError, match="is wrong in forward mode"):
            check_rule(f, x, modes="fwd", order=1)
