"""Values against SciPy's BLAS over all flags, and BLAS's promises about what is never read."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg.blas import dzasum, get_blas_funcs

from tests.catalog import BLAS, arguments
from tests.helpers import adjoint, assert_close, mostly_slow, normal
from thunks import blas, linalg

CHOICES = {"side": "LR", "lower": [True, False], "unit_diagonal": [True, False]}
CHOICES |= dict.fromkeys(["trans", "trans_a", "trans_b"], "NTC")


def all_flags(name):
    choices = {
        key: CHOICES[key]
        for key in inspect.signature(getattr(blas, name)).parameters
        if key in CHOICES
    }
    if name.endswith("k"):  # what the reference BLAS allows
        choices["trans"] = "NC" if name.startswith("he") else "NT"
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


def oriented(name, args, flags):
    """The catalog's arguments, transposed to suit the flags."""
    turn = {1: flags.get("trans", flags.get("trans_a", "N")) != "N" and not name.startswith("tr")}
    turn[2] = (
        flags.get("trans_b", "N") != "N"
        or flags.get("side") == "R"
        or (name.endswith("2k") and turn[1])
    )
    turn[4] = flags.get("side") == "R"
    return [x.mT if turn.get(i) else x for i, x in enumerate(args)]


def reference(name, args, flags):
    dtype = args[-1].dtype
    is_complex = dtype.kind == "c"
    if name == "symv" and is_complex:  # not in BLAS
        alpha, a, x, beta, y = args
        return reference("symm", [alpha, a, x[:, None], beta, y[:, None]], flags)[:, 0]
    if name == "asum" and is_complex:
        return dzasum(*args)
    real_name = name.replace("her", "syr").replace("hem", "sym").removesuffix("c")
    f = get_blas_funcs(
        {"dot": "dotu", "ger": "geru"}.get(name, name) if is_complex else real_name, dtype=dtype
    )
    options = {key: "NTCLR".index(x) % 3 if isinstance(x, str) else x for key, x in flags.items()}
    if "unit_diagonal" in options:
        options["diag"] = options.pop("unit_diagonal")
    if name in ("trmm", "trsm"):
        options["trans_a"] = options.pop("trans")
    args = [np.array(x) for x in args]
    if name == "axpy":
        return f(args[1], args[2], a=args[0])
    if name.startswith("ger"):
        return f(*args[:3], a=args[3])
    result = f(*args, **options)
    if name.endswith("k"):
        half = np.tril(result, -1) if flags["lower"] else np.triu(result, 1)
        result = (
            half + (adjoint(half) if name.startswith("he") else half.T) + np.diag(result.diagonal())
        )
    return result


@pytest.mark.slow
@pytest.mark.parametrize("dtype", mostly_slow([np.float32, np.complex128], np.complex128))
@pytest.mark.parametrize("name", BLAS)
def test_against_scipy(name, dtype, rng):
    args, f = arguments(name, rng, dtype), getattr(blas, name)
    cases = [(oriented(name, args, flags), flags) for flags in all_flags(name)]
    results = jax.jit(lambda all_args: [f(*a, **flags) for a, (_, flags) in zip(all_args, cases)])(
        [a for a, _ in cases]
    )
    for result, case in zip(results, cases):
        assert result.real.dtype == args[-1].real.dtype
        assert_close(result, reference(name, *case), 100 * np.finfo(dtype).eps)


HALVES = [(name, 6) for name in BLAS if name[:2] in ("sy", "he", "tr")] + [("trsm", 3), ("trsv", 3)]


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("case", mostly_slow(HALVES, ("hemm", 6), ("trsm", 6)), ids=str)
def test_the_other_triangle_is_never_read(case, lower, rng):
    name, n = case
    clean, unit = arguments(name, rng, complex, n=n), name.startswith("tr") and lower
    i = -1 if name.endswith("k") else 0 if name in ("trmv", "trsv") else 1
    unread = np.triu(np.ones((n, n), bool), 1 - unit) if lower else np.tri(n, k=-1, dtype=bool)
    dirty = list(clean)
    dirty[i] = np.where(unread, np.nan, clean[i])
    flags = {"lower": lower, **({"unit_diagonal": True} if unit else {})}

    @jax.jit
    def run(args):
        y, pullback = jax.vjp(lambda *args: getattr(blas, name)(*args, **flags), *args)
        return y, *pullback(y)

    for got, expected in zip(run(dirty), run(clean)):
        assert_close(got, expected)
    assert not run(dirty)[1:][i][unread].any()


@pytest.mark.parametrize(
    "name", mostly_slow(["gemv", "hemv", "gemm", "symm", "syrk", "her2k"], "gemm")
)
def test_c_is_not_read_when_beta_is_zero(name, rng):
    *args, _, c = arguments(name, rng)
    f = getattr(blas, name)
    y, pullback = jax.vjp(lambda c, *args: f(*args, 0, c), c * np.nan, *args)
    expected, expected_pullback = jax.vjp(f, *args)
    for got, right in zip([y, *pullback(y)], [expected, 0 * c, *expected_pullback(y)]):
        assert_close(got, right)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (np.float64, 1e300),
        (np.float64, 1e-300),
        (np.float32, 1e37),
        (np.float32, 1e-36),
        (np.float16, 1e4),
    ],
)
def test_nrm2_neither_overflows_nor_underflows(dtype, scale):
    value, gradient = jax.value_and_grad(blas.nrm2)((np.array([3, 4]) * scale).astype(dtype))
    assert value.dtype == dtype
    assert_close(np.float64(value) / scale, 5, 4 * np.finfo(dtype).eps)
    assert_close(gradient, [0.6, 0.8], 4 * np.finfo(dtype).eps)


def test_nrm2_scales_each_vector_by_itself():
    k = np.array([1e-300, 1e-100, 1, 1e100, 1e300])
    for f in blas.nrm2, jax.vmap(blas.nrm2):
        np.testing.assert_allclose(f(np.outer(k, [3, 4j])), 5 * k, rtol=1e-15)


def test_norms_at_zero_and_infinity():
    for f in blas.nrm2, blas.asum:
        assert not jax.grad(f)(jnp.zeros(3)).any()
        assert f(jnp.array([jnp.inf, 1])) == jnp.inf and jnp.isnan(f(jnp.array([jnp.nan, 1])))


@pytest.mark.parametrize("dtype", mostly_slow([jnp.bfloat16, jnp.float16], jnp.bfloat16))
@pytest.mark.parametrize(
    "name",
    mostly_slow(["dot", "nrm2", "asum", "gemv", "ger", "symm", "syrk", "trmm", "trsm"], "trsm"),
)
def test_half_precision(name, dtype, rng):
    args = [abs(x).astype(dtype) for x in arguments(name, rng)]  # so that sums do not cancel
    f = jax.jit(jax.value_and_grad(lambda args: (getattr(blas, name)(*args) ** 2).sum()))
    for got, expected in zip(
        jax.tree.leaves(f(args)), jax.tree.leaves(f([x.astype(float) for x in args]))
    ):
        assert got.dtype == dtype
        assert_close(got.astype(float), expected, 16 * float(jnp.finfo(dtype).eps))


def test_tiny_half_precision_products_round_once(rng):
    a = normal(rng, (5, 5)).astype(jnp.bfloat16)
    exact = np.float64(a) @ np.float64(a)
    assert (blas.gemm(1, a, a, precision=jax.lax.Precision.HIGHEST) == exact.astype(a.dtype)).all()


def test_promotion_and_loose_input():
    ints, singles = np.array([[1, 2], [3, 4]], np.int32), np.float32([[1, 2], [3, 4]])
    for alpha, a, b in [
        (2, ints, ints),
        (2.0, ints, singles),
        (2j, singles, singles),
        (np.float64(2), singles, ints),
        (2, ints.tolist(), singles),
    ]:
        expected = alpha * jnp.asarray(a) @ jnp.asarray(b).T
        result = blas.gemm(alpha, a, b, trans_b="t")
        assert result.dtype == expected.dtype and (result == expected).all()
    np.testing.assert_array_equal(blas.trsm(1, ints, ints, side="l"), [[1, 2], [0, -0.5]])
    np.testing.assert_array_equal(blas.syrk(1, ints), ints @ ints.T)
    assert blas.nrm2([3, 4]) == 5


def test_precision_reaches_every_product(rng):
    def loss(a):
        return sum(
            f(1.0, a, a, precision="highest").sum()
            for f in (blas.gemm, blas.symm, blas.trmm, blas.syr2k)
        )

    text = str(jax.make_jaxpr(jax.grad(loss))(normal(rng, (3, 3))))
    assert text.count("dot_general") == text.count("precision=(Precision.HIGHEST") > 0


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda a: blas.gemm(1, a, a), r"gemm: a has shape \(2, 3\), b has shape \(2, 3\)"),
        (lambda a: blas.gemm(1, a, a.T, 1, a), r"gemm: .*c has shape \(2, 3\)"),
        (lambda a: blas.dot(a, np.ones((4, 3))), "dot: .*broadcast"),
        (lambda a: blas.trsv(a, a[0]), r"trsv: a has shape \(2, 3\)"),
        (lambda a: blas.nrm2(1.0), r"nrm2: x has shape \(\)"),
        (lambda a: blas.gemv(1, a, a[0], trans="X"), "gemv: trans is 'X'. Choose"),
        (lambda a: blas.symm(1, a, a, side="left"), "symm: side is 'left'"),
        (lambda a: blas.syrk(1, a, lower="U"), "syrk: lower is 'U'"),
        (lambda a: blas.herk(1j, a), "herk: alpha is complex"),
        (lambda a: blas.gemm(1, a, None), "gemm: b is None"),
        (lambda a: blas.syrk(1, a, uplo="L"), "syrk: .*'uplo'. Pass alpha, a, beta, c, and by key"),
        (lambda a: blas.trmv(a, a, True), "trmv: too many .* by keyword only lower, trans"),
        (lambda a: blas.dot(a), "dot: missing .*'y'"),
        (lambda a: blas.syrk(1, a, lower=a), "syrk: lower is an array.* such as True"),
        (lambda a: blas.gemm(1, a, a, "T"), "gemm: beta is 'T'. Pass an array"),
        (lambda a: linalg.solve(a, a, assume_a="pos"), "solve: .*'assume_a'. Pass a, b"),
        (lambda a: linalg.eigh(a, a), "eigh: UPLO is an array"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(attempt, np.ones((2, 3)))
