"""Values against SciPy, and seeded property tests over shapes and scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from scipy.stats import multivariate_normal

from tests.catalog import arguments, function, spectral
from tests.helpers import adjoint, assert_close, normal, positive_definite
from thunks import linalg


def gaussian(x, mean, cov):
    r = x - mean
    if np.iscomplexobj(cov):  # the same density, on real and imaginary parts
        r, cov = (
            np.concatenate([r.real, r.imag]),
            np.block([[cov.real, -cov.imag], [cov.imag, cov.real]]) / 2,
        )
    return multivariate_normal(cov=cov).logpdf(r)


SCIPY = {
    "gaussian_logpdf": gaussian,
    "solve": sl.solve,
    "inv": sl.inv,
    "det": sl.det,
    "slogdet": np.linalg.slogdet,
    "pinv": sl.pinv,
    "solve_pd": sl.solve,
    "logdet_pd": lambda a: np.linalg.slogdet(a)[1],
    "inv_pd": sl.inv,
    "cholesky": lambda a: sl.cholesky(a, lower=True),
    "least_squares": lambda a, b: sl.lstsq(a, b)[0],
}
EQUATIONS = "solve_sylvester", "solve_continuous_lyapunov", "solve_discrete_lyapunov"
SCIPY |= spectral.SCIPY | {name: getattr(sl, name) for name in ("expm", "sqrtm", *EQUATIONS)}
slow = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [
        (np.float64, 21, 18),
        pytest.param(np.float64, 1, 1, marks=slow),
        pytest.param(np.complex64, 3, 5, marks=slow),
        pytest.param(np.complex128, 18, 21, marks=slow),
    ],
)
@pytest.mark.parametrize("name", SCIPY)
def test_against_scipy(name, dtype, n, k, rng):
    args = arguments(name, rng, dtype, n=n, k=k)
    exact = [x.astype(np.promote_types(x.dtype, float)) for x in args]
    expected = SCIPY[name](*exact)
    for got, right in zip(
        jax.tree.leaves(jax.jit(function(name))(*args)), jax.tree.leaves(expected), strict=True
    ):
        assert got.real.dtype == args[0].real.dtype
        assert_close(got, right, 1e-4 if dtype == np.complex64 else 1e-11)


# f(k x) = kᵈ f(x) when every argument is scaled by k.
DEGREES = {
    "solve_pd": 0, "cholesky": 0.5, "solve": 0, "least_squares": 0, "eigvalsh": 1, "svdvals": 1,
    "sqrtmh": 0.5, "invsqrtmh": -0.5, "sqrtm": 0.5, "solve_sylvester": 0,
    "solve_continuous_lyapunov": 0, "inv_pd": -1, "eigh": 0, "svd": 0, "polar": 0,
    "inv": -1, "pinv": -1,
}  # fmt: skip


@slow
@pytest.mark.parametrize("n", [4, 20])
@pytest.mark.parametrize("name", DEGREES)
def test_results_scale_in_float32(name, n, rng):
    args, degree = arguments(name, rng, np.float32, n=n, k=n - 2), DEGREES[name]

    @jax.jit
    def run(k):
        def f(*args):
            y = function(name)(*args)
            return y[name != "polar"] if isinstance(y, tuple) else y

        y, pullback = jax.vjp(f, *(k * x for x in args))
        weights = jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape)
        return y / k**degree, *(
            dx * k ** (1 - degree / 2) for dx in pullback(weights * k ** (-degree / 2))
        )

    for k in np.float32([1e-20, 1e20]):
        for got, expected in zip(run(k), run(np.float32(1))):
            assert_close(got, expected, 1e-3)


@slow
@pytest.mark.parametrize("n", [1, 3, 6])
@pytest.mark.parametrize("name", ["solve", "solve_pd"])
def test_second_derivatives_scale_in_float32(name, n, rng):
    """Along a itself, the gradient of bᵀ A⁻¹ b changes by 2 x xᵀ."""
    a, b = positive_definite(rng, (n, n), np.float32), normal(rng, n, np.float32)

    @jax.jit
    def change(a, b):
        gradient = jax.grad(lambda a: b @ function(name)(a, b))
        return jax.jvp(gradient, (a,), (a,))[1]

    x = np.linalg.solve(a, b)
    for k in np.float32([1e-20, 1e20]):
        assert_close(change(k * a, k * b), 2 * np.outer(x, x), 1e-4)


@pytest.mark.parametrize("n", [1, 2, 4])
@pytest.mark.parametrize("pivot", [0, -1, np.nan])
def test_any_bad_pivot_spoils_the_whole_factor(n, pivot):
    l = linalg.cholesky(
        np.stack([np.diag(np.roll([pivot, *[1.0] * (n - 1)], i)) for i in range(n)])
    )
    assert (np.isnan(l) == np.tri(n, dtype=bool)[None]).all()


@slow
def test_logarithms_scale_in_float32(rng):
    a = positive_definite(rng, (4, 4), np.float32)
    for k in np.float32([1e-20, 1e20]):
        for f in linalg.logdet_pd, lambda a: linalg.logmh(a).trace():
            value, gradient = jax.value_and_grad(f)(k * a)
            assert_close(value, np.linalg.slogdet(a)[1] + 4 * np.log(k), 1e-5)
            assert_close(gradient * k, sl.inv(a), 1e-4)


@slow
def test_hermitian_input_is_symmetrized(rng):
    a, skew = positive_definite(rng, (3, 3), complex), np.triu(np.ones((3, 3)), 1)
    for f in linalg.cholesky, linalg.inv_pd, linalg.logdet_pd, linalg.eigvalsh, linalg.logmh:
        assert_close(f(a + skew - skew.T), f(a))
        gradient = jax.grad(lambda a, f=f: f(a).ravel()[-1].real)(a)
        assert_close(gradient, adjoint(gradient))


@slow
def test_options_of_jax_numpy(rng):
    a, wide = positive_definite(rng, (3, 3), complex), normal(rng, (2, 4))
    assert_close(linalg.cholesky(np.tril(a), upper=True, symmetrize_input=False), sl.cholesky(a))
    assert_close(linalg.eigh(np.triu(a), "u", False).eigenvalues, sl.eigvalsh(a))
    assert_close(linalg.eigvalsh(np.tril(a), symmetrize_input=False), sl.eigvalsh(a))
    assert [x.shape for x in linalg.svd(wide)] == [(2, 2), (2,), (4, 4)]
    assert [x.shape for x in linalg.svd(wide, subset_by_index=(0, 1))] == [(2, 1), (1,), (1, 4)]
    assert_close(linalg.svd(wide, compute_uv=False), sl.svdvals(wide))
    u, s, vh = linalg.svd(indefinite := a - 2 * np.eye(3), hermitian=True)
    assert_close(s, sl.svdvals(indefinite))
    assert_close((u * s[None]) @ vh, indefinite)
    jax.tree.map(assert_close, linalg.polar(wide, "LEFT"), sl.polar(wide, "left"))
    assert_close(linalg.solve([[2, 0], [0, 4]], [2, 2]), [1, 0.5])


@slow
def test_gaussian_arguments_broadcast(rng):
    x, cov = normal(rng, (5, 3)), positive_definite(rng, (3, 3))
    expected = multivariate_normal(np.full(3, 2), cov).logpdf(x)
    for mean in 2, np.full(1, 2.0), np.full(3, 2), np.full((5, 1), 2.0):
        assert_close(linalg.gaussian_logpdf(x, mean, cov), expected)
        assert_close(linalg.gaussian_logpdf(mean, x, cov), expected)
    dmean = jax.grad(lambda mean: linalg.gaussian_logpdf(x, mean, cov).sum())(2.0)
    assert_close(dmean, sl.solve(cov, (x - 2).T).sum())


@slow
@pytest.mark.parametrize("name", ["cholesky", "logdet_pd", "inv_pd", "logmh", "sqrtmh", "sqrtm"])
def test_outside_the_domain_is_nan(name):
    f, a = getattr(linalg, name), np.array([[1.0, 2.0], [2.0, 1.0]])
    assert all(np.isnan(x).any() for x in jax.jit(jax.value_and_grad(lambda a: f(a).ravel()[0]))(a))


@pytest.mark.parametrize(
    "name", ["det", "expm", "least_squares", "pinv", "polar", "sqrtm", "sqrtmh", "solve_sylvester"]
)
def test_nan_is_not_swallowed(name, rng):
    first, *rest = arguments(name, rng, n=21, k=18)
    first[0, 0] = np.nan
    assert all(np.isnan(y).any() for y in jax.tree.leaves(jax.jit(function(name))(first, *rest)))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda a: linalg.det(a), r"det: a has shape \(2, 3\)"),
        (lambda a: linalg.solve(a @ a.T, a[0]), r"solve: a has shape \(2, 2\), b has shape \(3,\)"),
        (lambda a: linalg.solve(a @ a.T, a, assume_a="pos"), "solve: .*assume_a"),
        (lambda a: linalg.inv(a), r"inv: a has shape \(2, 3\)"),
        (lambda a: linalg.slogdet(a @ a.T, method="svd"), "slogdet: method is 'svd'"),
        (lambda a: linalg.pinv(a, 0.1, rcond=0.1), "pinv: rtol and rcond"),
        (lambda a: linalg.pinv(a, a[0]), r"pinv: rtol has shape \(3,\)"),
        (lambda a: linalg.pinv(a, hermitian=True), r"pinv: a has shape \(2, 3\)"),
        (lambda a: linalg.Cholesky(a), r"Cholesky: a has shape \(2, 3\)"),
        (lambda a: linalg.Cholesky(None), "Cholesky: a is None"),
        (lambda a: linalg.Cholesky(a @ a.T).quad(a), r"Cholesky.quad: .* x has shape \(2, 3\)"),
        (lambda a: linalg.LU(a @ a.T).solve(a.T), r"LU.solve: .* b has shape \(3, 2\)"),
        (lambda a: linalg.LU(a @ a.T).solve(a, "H"), "LU.solve: trans is 'H'"),
        (lambda a: linalg.gaussian_logpdf(a, 0, a @ a.T), "gaussian_logpdf: x has shape"),
        (lambda a: linalg.solve_sylvester(a @ a.T, a.T @ a, a.T), r"q has shape \(3, 2\)"),
        (lambda a: linalg.svd(a[0]), r"svd: a has shape \(3,\)"),
        (lambda a: linalg.polar(a, "up"), "polar: side is 'up'"),
        (lambda a: linalg.eigh(a @ a.T, "X"), "eigh: UPLO is 'X'"),
        (lambda a: linalg.funmh(jnp.sum, a @ a.T), "funmh: .*elementwise"),
        (lambda a: linalg.funmh(a, jnp.sin), r"Write funmh\(f, a\)"),
        (lambda a: linalg.expm((a @ a.T).astype(jnp.bfloat16)), "expm: .*float32"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(attempt, np.ones((2, 3)))
