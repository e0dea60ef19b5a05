"""Both back ends against NumPy, for every flag and every way of storing the operands."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import adjoint, assert_close, normal
from tests.kernels.backends import DTYPES, both, native_calls, needs_native
from thunks._kernels import products
from thunks._kernels.norms import norm
from thunks._kernels.portable import products as portable
from thunks._kernels.substitution import trsm

pytestmark = needs_native


def star(a, hermitian):
    return adjoint(a) if hermitian else a.mT


def half(a, lower, strict=False):
    return np.tril(a, -strict) if lower else np.triu(a, +strict)


def triangular(a, lower, unit_diagonal):
    return half(a, lower, unit_diagonal) + unit_diagonal * np.eye(a.shape[-1])


def mirrored(a, lower, hermitian):
    diagonal = (a.real if hermitian else a) * np.eye(a.shape[-1])
    return half(a, lower, True) + star(half(a, lower, True), hermitian) + diagonal


def solved(a, b, transpose, **flags):
    t = triangular(a, **flags)
    return np.linalg.solve(t.mT if transpose else t, b)


# A kernel, the axes of its operands, its flags, and what it computes.
KERNELS = {
    products.gemm: ("nk km", "", lambda x, y: x @ y),
    products.gemmt: ("nk kn", "lower strict", lambda x, y, **f: half(x @ y, **f)),
    products.gemms: ("nk kn", "hermitian", lambda x, y, **f: mirrored(x @ y, False, **f)),
    products.syr2k: ("nk kn", "hermitian", lambda x, y, **f: x @ y + star(x @ y, **f)),
    products.syrk: ("nk", "hermitian", lambda a, **f: a @ star(a, **f)),
    products.symm: ("nn nk", "lower hermitian", lambda a, b, **f: mirrored(a, **f) @ b),
    products.trmm: ("nn nk", "lower unit_diagonal", lambda a, b, **f: triangular(a, **f) @ b),
    products.symmetrize: ("nn", "hermitian", lambda a, **f: a + star(a, **f)),
    trsm: ("nn nk", "lower unit_diagonal transpose", solved),
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda k: k.__name__)


def operands(kernel, rng, dtype, batches=((), ()), **sizes):
    sizes = {"n": 7, "k": 5, "m": 6} | sizes

    def make(word, batch):
        x = normal(rng, (*batch, *(sizes[d] for d in word)), dtype)
        return (x / sizes["n"] + np.eye(sizes["n"])).astype(dtype) if word == "nn" else x

    return [*map(make, KERNELS[kernel][0].split(), batches)]


def all_flags(kernel):
    names = KERNELS[kernel][1].split()
    return [dict(zip(names, v)) for v in itertools.product([True, False], repeat=len(names))]


def parameters(kernel, flags):
    return flags if kernel in (trsm, products.symmetrize) else flags | {"precision": None}


@every_kernel
@pytest.mark.parametrize(
    "dtype", [*(pytest.param(t, marks=pytest.mark.slow) for t in DTYPES[:3]), DTYPES[3]]
)
def test_every_flag_and_storage(kernel, dtype, rng):
    xs = operands(kernel, rng, dtype, n=150)
    cases = [*itertools.product(all_flags(kernel), itertools.product([0, 1], repeat=len(xs)))]

    def run(xs, transposes):
        return [
            kernel(
                *(t.mT if turn else x for x, t, turn in zip(xs, transposes, turns)),
                **parameters(kernel, flags),
            )
            for flags, turns in cases
        ]

    args = xs, [x.mT.copy() for x in xs]
    lowered = jax.jit(run).lower(*args)
    assert len(native_calls(lowered)) >= len(cases)
    for y, (flags, _) in zip(lowered.compile()(*args), cases):
        assert y.dtype == dtype
        assert_close(y, KERNELS[kernel][2](*xs, **flags), 100 * np.finfo(dtype).eps)


@every_kernel
@pytest.mark.parametrize(
    "batches", [[(2, 1), (2, 3)], pytest.param([(2, 3), (1, 3)], marks=pytest.mark.slow)]
)
def test_both_back_ends_agree_on_batches_that_broadcast(kernel, batches, rng):
    xs, flags = operands(kernel, rng, np.float32, batches), all_flags(kernel)[-1]
    for y in both(kernel, *xs, **parameters(kernel, flags)):
        assert_close(y, KERNELS[kernel][2](*xs, **flags), 1e-5)


@pytest.mark.slow
@every_kernel
def test_panels(kernel, rng, monkeypatch):
    monkeypatch.setattr(portable, "SMALLEST_PANEL", 2)
    assert len(portable.panels(9, 5)) > 1
    xs = operands(kernel, rng, complex, n=9)
    results = jax.jit(
        lambda *xs: [kernel.portable(*xs, **parameters(kernel, f)) for f in all_flags(kernel)]
    )(*xs)
    for y, flags in zip(results, all_flags(kernel)):
        assert_close(y, KERNELS[kernel][2](*xs, **flags))


@every_kernel
@pytest.mark.parametrize("which", [0, pytest.param(-1, marks=pytest.mark.slow)])
def test_derivatives(kernel, which, rng):
    flags, batches = all_flags(kernel)[which], [(1,), (2,)][:: which or 1]
    xs, dxs = (operands(kernel, rng, complex, batches) for _ in range(2))

    def f(*xs):
        return kernel(*xs, **parameters(kernel, flags))

    def at(t):
        return KERNELS[kernel][2](*(x + t * dx for x, dx in zip(xs, dxs)), **flags)

    slope, dy = (at(1e-6) - at(-1e-6)) / 2e-6, normal(rng, at(0).shape, complex)
    tangent, cotangents = jax.jit(
        lambda xs, dxs, dy: (jax.jvp(f, xs, dxs)[1], jax.vjp(f, *xs)[1](dy))
    )(xs, dxs, dy)
    assert_close(tangent, slope, 1e-8)
    paired = sum((np.asarray(c) * dx).sum().real for c, dx in zip(cotangents, dxs))
    assert_close(paired, (dy * np.asarray(tangent)).sum().real)


def test_a_transposed_operand_is_not_copied(rng):
    def f(a, b):
        x = trsm(a.mT, b.mT, lower=True, transpose=False, unit_diagonal=False)
        return products.matmul(x, a.mT)

    compiled = jax.jit(f).lower(*normal(rng, (2, 128, 128))).compile()
    assert "transpose(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes <= 128 * 128 * 8 + 64


def test_a_batch_that_shares_a_matrix_is_one_call(rng):
    def solve(a, b):
        return trsm(a, b, lower=True, transpose=False, unit_diagonal=False)

    a, b = operands(trsm, rng, float, [(), (9,)], k=1)
    lowered = jax.jit(jax.vmap(solve, (None, 0))).lower(a, b)
    assert "(tensor<1x7x7xf64>, tensor<1x9x7xf64>)" in lowered.as_text()
    assert_close(lowered.compile()(a, b), np.linalg.solve(np.tril(a), b))


def test_a_named_algorithm_is_left_to_xla():
    x = jnp.ones((128, 128), np.float32)
    for precision, calls in ("highest", ["gemm"]), ("BF16_BF16_F32", []):
        with jax.default_matmul_precision(precision):
            assert native_calls(jax.jit(lambda x: products.matmul(x, x, None)).lower(x)) == calls


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_norm(dtype, rng):
    info, x = np.finfo(dtype), normal(rng, (5, 37), dtype)
    scales = np.array(
        [info.tiny * 1e5, info.tiny**0.5, 1, info.max**0.5, info.max / 100], info.dtype
    )
    for y in both(norm, x * scales[:, None]):
        assert_close(np.asarray(y) / scales, np.linalg.norm(x, axis=-1), 10 * info.eps)
    x[0], x[1, 0], x[2, 0] = 0, np.inf, np.nan
    for y in both(norm, x):
        np.testing.assert_array_equal(np.asarray(y)[:3], [0, np.inf, np.nan])
