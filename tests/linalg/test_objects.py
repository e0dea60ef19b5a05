"""`Cholesky` and `LU`: one factorization and at most one inverse, however they are used."""

import pickle
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from jax import lax
from jax.extend.core import jaxprs_in_params
from scipy.stats import multivariate_normal

import thunks
from tests.helpers import adjoint, assert_close, count_primitives, normal, positive_definite
from tests.kernels.backends import needs_native
from thunks._kernels import cholesky, lu
from thunks.linalg import LU, Cholesky

N = 6
each_class = pytest.mark.parametrize("cls", [Cholesky, LU])
KERNELS = {Cholesky: (cholesky.potrf, cholesky.potri), LU: (lu.getrf, lu.getri)}


def logdet(k):
    return k.logdet() if isinstance(k, Cholesky) else k.slogdet().logabsdet


def everything(k, b):
    """Its gradient is 2 Z - Z Z - x xᵀ, for a symmetric matrix with the inverse Z and x = Z b."""
    return logdet(k) + k.inverse().trace() + logdet(k) + b @ k.solve(b)


@pytest.fixture
def problem(rng):
    a, b = positive_definite(rng, (N, N)), normal(rng, N)
    z = sl.inv(a)
    return a, b, 2 * z - z @ z - np.outer(z @ b, z @ b)


def test_the_methods_of_cholesky(rng):
    a, x = positive_definite(rng, (N, N)), normal(rng, (3, N))

    @jax.jit
    def methods(k, x):
        values = k.factor, k.solve(x.T), k.logdet(), k.inverse(), k.quad(x)
        return *values, k.gaussian_logpdf(x, 2), k.solve(1j * x[0]), k.quad(1j * x[0])

    z, density = sl.inv(a), multivariate_normal(np.full(N, 2), a).logpdf(x)
    quad = (x @ z * x).sum(1)
    expected = (
        sl.cholesky(a).T,
        z @ x.T,
        np.log(sl.det(a)),
        z,
        quad,
        density,
        1j * z @ x[0],
        quad[0],
    )
    jax.tree.map(assert_close, methods(jax.jit(Cholesky)(a + np.tri(N) - np.tri(N).T), x), expected)


def test_the_methods_of_lu(rng):
    a, b = normal(rng, (2, N, N), complex), normal(rng, (N, 3))

    @jax.jit
    def methods(a):
        k = jax.vmap(LU)(a)
        return [k.solve(b, trans) for trans in "NtC"], tuple(k.slogdet()), k.inverse()

    z = np.linalg.inv(a)
    expected = [z @ b, z.mT @ b, adjoint(z) @ b], tuple(np.linalg.slogdet(a)), z
    jax.tree.map(assert_close, methods(a), expected)


@needs_native
@each_class
def test_a_compiled_gradient_factorizes_and_inverts_once(cls, problem):
    a, b, gradient = problem
    compiled = jax.jit(jax.value_and_grad(lambda a: everything(cls(a), b))).lower(a).compile()
    calls = Counter(re.findall(r'custom_call_target="thunks_(\w+)"', compiled.as_text()))
    assert [calls[kernel.__name__] for kernel in KERNELS[cls]] == [1, 1]
    assert_close(compiled(a)[1], gradient)


@pytest.mark.slow
@each_class
def test_an_eager_gradient_factorizes_once_and_inverts_only_if_it_must(cls, problem, monkeypatch):
    a, b, gradient = problem
    runs = Counter()
    for kernel in KERNELS[cls]:

        def counted(*args, kernel=kernel, portable=kernel.portable, **flags):
            jax.debug.callback(lambda: runs.update([kernel]))
            return portable(*args, **flags)

        counts_its_runs(monkeypatch, kernel, counted)

    def count(f):
        runs.clear()
        result = jax.block_until_ready(f(a))
        jax.effects_barrier()
        return result, [runs[kernel] for kernel in KERNELS[cls]]

    jax.clear_caches()
    try:
        for wrap in (lambda f: f), jax.jit:
            got, counts = count(jax.grad(wrap(lambda a: everything(cls(a), b))))
            assert_close(got, gradient)
            assert counts == [1, 1]
        assert count(jax.grad(lambda a: cls(a).solve(b).sum()))[1] == [1, 0]
        assert count(lambda a: logdet(cls(a)))[1] == [1, 0]
    finally:
        jax.clear_caches()


def counts_its_runs(monkeypatch, kernel, counted):
    monkeypatch.setattr(kernel, "_native", None)
    monkeypatch.setattr(kernel, "portable", counted)


def in_loops(jaxpr, inside=False):
    for eqn in jaxpr.eqns:
        if inside:
            yield eqn.primitive.name
        for inner in jaxprs_in_params(eqn.params):
            yield from in_loops(inner, inside or eqn.primitive.name == "scan")


@pytest.mark.slow
@pytest.mark.parametrize("carried", [False, True])
@each_class
def test_a_step_of_a_loop_only_substitutes(cls, carried, rng):
    a, bs = positive_definite(rng, (N, N)), normal(rng, (4, N))

    def loss(a):
        def step(k, b):
            return k, b @ (k if carried else outer).solve(b) + logdet(k if carried else outer)

        outer = cls(a)
        return lax.scan(step, outer if carried else None, bs)[1].sum()

    traced, z = jax.jit(jax.grad(loss)).trace(a), sl.inv(a)
    names = set(in_loops(traced.jaxpr.jaxpr))
    assert names & {"thunks_potrs", "thunks_getrs"}
    assert not names & {kernel.primitive.name for kernel in KERNELS[cls]}
    assert_close(traced.lower().compile()(a), 4 * z - z @ bs.T @ bs @ z)


@pytest.mark.slow
@each_class
def test_a_gradient_passes_through_the_pytree(cls, problem):
    """The second derivative of log det(t A) is -n / t², and that of the other two is 2 / t³."""
    a, b, gradient = problem

    def loss(a):
        return jax.jit(everything)(jax.jit(cls)(a), b)

    got, change = jax.jit(lambda a: jax.jvp(jax.grad(loss), (a,), (a,)))(a)
    assert_close(got, gradient)
    assert_close((change * a).sum(), -2 * N + 2 * (sl.inv(a).trace() + b @ sl.solve(a, b)))


@each_class
def test_an_object_pickles_and_prints(cls, problem):
    k = cls(problem[0])
    copy = pickle.loads(pickle.dumps(k))
    jax.tree.map(np.testing.assert_array_equal, copy, k)
    assert repr(copy) == f"<thunks.linalg.{cls.__name__} of float64[6, 6]>"


def test_explain_names_the_methods(problem):
    a, b, _ = problem
    report = thunks.explain(lambda a: everything(Cholesky(a), b), a)
    assert sorted(r.name for r in report.rules) == [
        f"Cholesky.{name}" for name in ("inverse", "logdet", "solve")
    ]


@pytest.mark.slow
def test_every_method_is_nan_outside_the_domain():
    def methods(a, x):
        k = Cholesky(a)
        return k.factor[-1], k.solve(x), k.logdet(), k.inverse(), k.quad(x), k.gaussian_logpdf(x, 0)

    assert all(np.isnan(y).all() for y in jax.jit(methods)(-jnp.eye(N), jnp.ones(N)))


def is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def on_floats(f, *trees):
    return jax.tree.map(lambda x, *rest: f(x, *rest) if is_inexact(x) else x, *trees)


E = np.eye(N)
LOSSES = {
    "logdet": logdet,
    "off the diagonal": lambda k: k.solve(E[0])[2] - k.solve(E[1])[2],
    "inverse": lambda k: k.inverse()[1, 2],
}


@pytest.mark.parametrize("name", LOSSES)
@each_class
def test_a_step_along_the_gradient_makes_the_object_nan(cls, name):
    """However small it is, and although it may change no entry that is sampled."""
    loss = jax.jit(jax.value_and_grad(LOSSES[name], allow_int=True))
    k = cls(2 * E)
    value, gradient = loss(k)
    assert np.isfinite(value) and all(np.isfinite(x).all() for x in jax.tree.leaves(gradient._a))
    value, gradient = loss(on_floats(lambda x, dx: x - 1e-20 * dx, k, gradient))
    assert np.isnan(value) and np.isnan(gradient._seal.step)


@each_class
def test_other_changes_to_the_leaves_give_nan(cls, rng):
    a, other = positive_definite(rng, (2, N, N))
    k, (_, *rest), tree = cls(a), *jax.tree.flatten(cls(a))
    inside = np.outer(E[1], E[2]) + np.outer(E[2], E[1])
    for stale in [
        *(on_floats(lambda x, c=c: c * x, k) for c in (0.999, 2, -1)),
        on_floats(lambda x, y: (x + y) / 2, k, cls(other)),
        *(tree.unflatten([x, *rest]) for x in (other, -a, a + 1e-5 * E, a + inside)),
    ]:
        assert all(np.isnan(y).all() for y in (stale.solve(a[0]), logdet(stale), stale.inverse()))


@each_class
def test_an_object_holds_one_square_array_and_so_stands_for_one_matrix(cls, problem):
    a, b, _ = problem
    (packed, *rest), tree = jax.tree.flatten(cls(a))
    assert all(x.ndim < 2 or x.shape == (3, N) for x in rest)
    k = tree.unflatten([packed.at[2, 1].add(0.1), *rest])
    edited = sl.inv(k.inverse())
    assert abs(edited - a).max() > 0.01
    assert_close(k.solve(b), sl.solve(edited, b))
    assert_close(logdet(k), np.linalg.slogdet(edited)[1])


@each_class
def test_casting_stacking_and_indexing_the_leaves_keep_them_right(cls, problem):
    a, b, _ = problem
    stacked = jax.tree.map(lambda *xs: np.stack(xs), cls(a), cls(np.nan * a))
    single = on_floats(lambda x: x.astype("f"), jax.tree.map(lambda x: x[0], stacked))
    for x in stacked.solve(b)[0], single.solve(b), on_floats(np.float64, single).solve(b):
        assert_close(x, sl.solve(a, b), 1e-5)


@each_class
def test_leaves_that_do_not_fit_raise(cls, problem):
    (leaves, tree), larger = jax.tree.flatten(cls(problem[0])), jax.tree.leaves(cls(np.eye(N + 1)))
    for i, leaf in enumerate(larger):
        k = tree.unflatten([*leaves[:i], leaf if leaf.ndim else leaf[None], *leaves[i + 1 :]])
        with pytest.raises(ValueError, match=f"{cls.__name__}: its leaves do not belong together"):
            k.solve(problem[1])


@each_class
def test_the_matrix_may_be_donated_afterwards(cls, problem):
    a, b = jnp.array(problem[0]), problem[1]
    k = cls(a)
    jax.jit(lambda a: 2 * a, donate_argnums=0)(a).block_until_ready()
    assert a.is_deleted()
    assert_close(k.solve(b), sl.solve(problem[0], b))


@each_class
def test_an_object_that_was_never_taken_apart_is_not_checked(cls, problem):
    a, b, _ = problem
    assert count_primitives(jax.grad(lambda a: everything(cls(a), b)), a)["sqrt"] == 0
    through_jit = jax.value_and_grad(lambda a: jax.jit(everything)(cls(a), b))
    counts = count_primitives(through_jit, a)
    assert counts["sqrt"] == 1 and counts["cos"] == 0
