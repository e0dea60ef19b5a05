"""Where `with_rules` is exact at ties, where it gives NaN, and what `explain` says of each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from jax import lax

import thunks
from tests.helpers import assert_close, mostly_slow, normal, with_spectrum
from thunks import linalg, with_rules

slow = pytest.mark.slow
la = jnp.linalg

C, E = normal(np.random.default_rng(1), (2, 4, 4))
E = E + E.T
UNITS = np.eye(16).reshape(4, 4, 4, 4)
TIED = [np.zeros((4, 4)), with_spectrum(np.random.default_rng(2), [1, 1, 1, 2])]


def exp(a):
    w, v = la.eigh(a)
    return (v * jnp.exp(w)[None]) @ v.T


def loss(a):
    return (exp(a) * C).sum()


def exact_gradient(a):
    return sl.expm_frechet(a, (C + C.T) / 2)[1]


@jax.custom_vjp
def with_a_pullback(x):
    return x


with_a_pullback.defvjp(lambda x: (with_a_pullback(x), None), lambda _, dy: (dy,))


def through_a_carry(a):
    """Each step takes a root of the last step's matrix."""

    def root(a, _):
        w, v = la.eigh(a)
        return (v * jnp.sqrt(w)[None]) @ v.T, None

    return (lax.scan(root, exp(4 * a), length=2)[0] * C).sum()


def in_a_scan(a):
    return lax.scan(lambda t, x: (t + loss(x) / 2, t), 0.0, jnp.stack([a, a]))[0]


def shared(a):
    return jax.vmap(with_rules(lambda a, t: t * loss(a)), (None, 0))(a, np.array([0.2, 0.8])).sum()


GRADIENTS = {
    "jit": thunks.grad(jax.jit(loss)),
    "jit within": thunks.grad(lambda a: 2 * jax.jit(loss)(a) / 2),
    "vmap": thunks.grad(lambda a: jax.vmap(loss, 2)(jnp.stack([a, a], 2)).mean()),
    "vmap around": lambda a: jax.vmap(thunks.grad(loss))(jnp.stack([E, a]))[1],
    "vmap between": jax.grad(shared),
    "scan": thunks.grad(in_a_scan),
    "scan around": jax.grad(lambda a: lax.map(with_rules(loss), jnp.stack([a, a])).mean()),
    "carry": thunks.grad(through_a_carry),
    "cond": thunks.grad(lambda a: lax.cond(a[0, 0] < 9, loss, lambda a: la.svd(a)[0][0, 0], a)),
    "checkpoint": thunks.grad(jax.checkpoint(loss)),
    "twice wrapped": thunks.grad(lambda a: (with_rules(exp)(a) * C).sum()),
    "custom_vjp": thunks.grad(lambda a: (with_a_pullback(exp(a)) * C).sum()),
    "vectors as aux": lambda a: thunks.grad(lambda a: (loss(a), la.eigh(a)), has_aux=True)(a)[0],
    "matrix result": jax.grad(lambda a: (with_rules(exp)(a) * C).sum()),
    "jacfwd": jax.jacfwd(with_rules(loss)),
    "jacrev": lambda a: (jax.jacrev(with_rules(exp))(a) * C[..., None, None]).sum((0, 1)),
    "linearize": lambda a: jax.vmap(jax.vmap(jax.linearize(with_rules(loss), a)[1]))(UNITS),
}  # fmt: skip


@pytest.mark.parametrize("name", mostly_slow(GRADIENTS, "scan"))
def test_the_gradient_is_exact(name):
    gradient = jax.jit(GRADIENTS[name])
    for a in TIED:
        assert_close(gradient(a), exact_gradient(a), 1e-13)


def by_svd(a):
    u, s, _ = lax.linalg.svd((a + a.T) / 2 + np.eye(4), algorithm=lax.linalg.SvdAlgorithm.QR)
    return s - 1, u


@slow
@pytest.mark.parametrize(
    ("eigh", "fold"),
    [
        (lambda a: la.eigh(a, symmetrize_input=False), lambda g: np.tril(g) + np.tril(g, -1)),
        (lambda a: la.eigh(a, "U", symmetrize_input=False), lambda g: np.triu(g) + np.triu(g, 1)),
        (lambda a: lax.linalg.eigh(a, sort_eigenvalues=False)[::-1], np.asarray),
        (lambda a: lax.linalg.eigh(a, subset_by_index=(0, 4))[::-1], np.asarray),
        (by_svd, np.asarray),
    ],
)
def test_every_option_is_covered(eigh, fold):
    def f(a):
        w, v = eigh(a)
        return ((v * jnp.exp(w)[None]) @ v.T * C).sum()

    gradient = jax.jit(thunks.grad(f))
    for a in TIED:
        assert_close(gradient(a), fold(exact_gradient(a)), 1e-13)


@slow
def test_without_jit_and_with_one_print(capsys):
    def talks(a):
        y = loss(a)
        jax.debug.print("once")
        return y

    assert_close(thunks.grad(talks)(TIED[1]), exact_gradient(TIED[1]), 1e-13)
    jax.effects_barrier()
    assert capsys.readouterr().out == "once\n"


@slow
def test_a_pencil(rng):
    """V exp(w) Vᵀ is exp(B⁻¹ A) B⁻¹."""
    root = np.eye(4) + normal(rng, (4, 4)) / 4
    a, b, db = root @ TIED[1] @ root.T, root @ root.T, C @ C.T

    def by_vectors(t):
        w, v = linalg.eigh(a + t * E, b=b + t * db)
        return ((v * jnp.exp(w)[None]) @ v.T * C).sum()

    def by_values(t):
        return jnp.exp(linalg.eigvalsh(a + t * E, b=b + t * db)).sum()

    def plain(t):
        inverse = la.inv(b + t * db)
        y = jax.scipy.linalg.expm(inverse @ (a + t * E))
        return (y @ inverse * C).sum(), y.trace()

    got = jax.jit(lambda t: (thunks.grad(by_vectors)(t), jax.hessian(with_rules(by_values))(t)))(
        0.0
    )
    expected = jax.jit(lambda t: (jax.jacfwd(plain)(t)[0], jax.jacfwd(jax.jacfwd(plain))(t)[1]))(
        0.0
    )
    assert_close(got, expected, 1e-11)


def trace_of_exp(a):
    return jnp.exp(la.eigvalsh(a)).sum()


def forward(f):
    return lambda t: jax.jvp(f, (t,), (1.0,))[1]


@slow
@pytest.mark.parametrize(
    ("inner", "outer", "f"),
    [
        (forward, forward, trace_of_exp),
        (forward, jax.grad, lambda a: jnp.exp(la.eigh(a)[0]).sum()),
        (jax.grad, jax.grad, lambda a: lax.map(trace_of_exp, jnp.stack([a, a])).mean()),
        (forward, forward, lambda a: jax.vmap(trace_of_exp)(jnp.stack([a, a])) / 2),
    ],
)
def test_hessians_of_the_values_in_every_mode(inner, outer, f):
    @jax.jit
    def second(a):
        return outer(inner(lambda t: with_rules(f)(a + t * E).sum()))(0.0)

    for a in TIED:
        assert_close(second(a), (sl.expm_frechet(a, E)[1] * E).sum(), 1e-13)


@slow
def test_other_higher_derivatives_are_right_or_nan(rng):
    def along(f, a):
        return lambda t: f(a + t * E, 1 + t)

    def by_vectors(a, scale, exp=exp):
        return jnp.sin(scale * exp(a) * C).sum()

    @jax.jit
    def derivatives(a):
        vectors, values = with_rules(by_vectors), with_rules(lambda a, s: s * trace_of_exp(a))
        return jnp.array([
            forward(jax.grad(along(vectors, a)))(0.0),
            jax.grad(forward(along(vectors, a)))(0.0),
            (jax.grad(lambda a: jax.grad(vectors, 1)(a, 1.0))(a) * E).sum(),
            forward(forward(jax.grad(along(values, a))))(0.0),
        ])  # fmt: skip

    @jax.jit
    def expected(a):
        def series(a):
            return lax.fori_loop(0, 40, lambda k, y: jnp.eye(4) + a @ y / (40 - k), jnp.eye(4))

        second = forward(forward(along(lambda a, s: by_vectors(a, s, series), a)))(0.0)
        mixed = forward(lambda t: forward(lambda s: by_vectors(a + t * E, s, series))(1.0))(0.0)
        third = forward(forward(forward(along(lambda a, s: s * series(a).trace(), a))))(0.0)
        return jnp.array([second, second, mixed, third])

    for gap in 0, 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-2:
        a = with_spectrum(rng, [0.5, 0.5 + gap, 1, -1])
        errors = abs(derivatives(a) / expected(a) - 1)
        assert not (errors[: 3 if gap > 1e-8 else 4] > 1e-4).any(), gap  # a third has JAX's digits
    assert (errors < 1e-10).all()


def with_bare_vectors(a):
    w, v = with_rules(la.eigh)(a)
    return ((v * jnp.exp(w)[None]) @ v.T * C).sum()


def with_scaled_vectors(a):
    w, v = with_rules(lambda a: [2 * x for x in la.eigh(a)])(a)
    return ((v * jnp.exp(w)[None]) @ v.T * C).sum()


def before_a_tie_that_turns(a):
    """The second matrix turns with the first one's vectors, and has a tie that the input opens."""
    w, v = la.eigh(a)
    return (v @ exp(jnp.diag(w) + v.T @ (C[:, :1] * C[:, :1].T) @ v) @ v.T * C).sum()


NO_GRADIENT = {
    "one vector": thunks.grad(lambda a: la.eigh(a)[1][0, 0] ** 2),
    "a cut": thunks.grad(lambda a: (la.svd(a)[0][:, :2] @ la.svd(a)[2][:2] * C).sum()),
    "a faint vector": thunks.grad(lambda a: loss(a) + 1e-4 * la.eigh(a)[1][0, 0] ** 2),
    "a later vector": thunks.grad(lambda a: la.eigh(exp(a))[1][0, 0] ** 2),
    "forward": jax.jacfwd(with_rules(lambda a: la.eigh(a)[1][0, 0] ** 2)),
    "bare vectors": jax.grad(with_bare_vectors),
    "scaled vectors": jax.grad(with_scaled_vectors),
    "a later tie": thunks.grad(before_a_tie_that_turns),
    "a kink": jax.hessian(with_rules(lambda a: la.eigvalsh(a)[0] ** 2 + la.eigvalsh(a)[0])),
}


@pytest.mark.parametrize("name", mostly_slow(NO_GRADIENT, "one vector"))
def test_nan_where_there_is_no_derivative_or_it_cannot_be_known(name):
    derivative = jax.jit(NO_GRADIENT[name])
    for a in TIED:
        assert np.isnan(derivative(a)).any()


@slow
@pytest.mark.parametrize("f", [with_bare_vectors, with_scaled_vectors])
def test_beside_a_tie_vectors_that_leave_are_right_or_nan(f, rng):
    gradient = jax.jit(jax.grad(f))
    for gap in 10.0 ** np.arange(-15, -5):
        a = with_spectrum(rng, [1, 1 + gap, 0, 2])
        expected = exact_gradient(a) if f is with_bare_vectors else 8 * exact_gradient(2 * a)
        error = np.linalg.norm(gradient(a) - expected) / np.linalg.norm(expected)
        assert not error > 3e-7
    assert error < 1e-9


@slow
def test_nan_stays_in_its_own_matrix():
    found = jax.jit(thunks.grad(lambda a: (la.eigh(a)[1][:, 0, 0] ** 2).sum()))(
        np.stack([TIED[1], E])
    )
    assert np.isnan(found[0]).all()
    assert_close(found[1], jax.grad(lambda a: la.eigh(a)[1][0, 0] ** 2)(E))


@slow
def test_where_jax_is_right_beside_a_tie(rng):
    """A steep function of small values, and a loss that tells two near vectors apart."""

    def f(a, p):
        w, v = la.eigh(a)
        return ((v * jnp.log(w)[None]) @ v.T * C).sum() + p * v[:2, 0].prod()

    ours, plain = jax.jit(thunks.grad(f)), jax.jit(jax.grad(f))
    for w, p in (
        ([1e-10, 2e-10, 1, 2], 0.0),
        ([1, 1 + 1e-9, 2, 3], 1.0),
        (1e-20 * np.arange(1, 5), 0.0),
    ):
        assert_close(ours(np.diag(w), p), plain(np.diag(w), p), 1e-9)


@slow
def test_a_loss_without_second_derivatives_keeps_what_it_had():
    def by_numpy(x):
        return jax.pure_callback(np.cos, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (dy * by_numpy(x),))
    gradient = jax.jit(thunks.grad(lambda a: sine(loss(a))))
    assert np.isnan(gradient(TIED[1])).all()
    (found,) = thunks.explain(with_rules(lambda a: sine(loss(a))), E).decompositions
    assert not found.covered
    assert "no second derivative" in found.reason
    assert_close(gradient(E), np.cos(loss(E)) * exact_gradient(E))


@slow
def test_strict_promotion_and_explicit_sharding():
    with jax.numpy_dtype_promotion("strict"):
        a, e = (x.astype(np.complex64) for x in (TIED[1], E))
        found = jax.jit(lambda a: jax.jvp(thunks.grad(trace_of_exp), (a,), (e,))[1])(a)
    assert_close(found, sl.expm_frechet(TIED[1], E)[1], 1e-5)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        found = jax.jit(thunks.grad(trace_of_exp))(jax.device_put(np.stack(TIED), jax.P("i")))
    assert_close(found, [*map(sl.expm, TIED)])


def in_a_while_loop(a):
    return lax.while_loop(lambda t: t < 1, lambda t: t + loss(a) ** 2, 0.0)


@pytest.mark.parametrize(
    ("f", "covered", "reason"),
    [
        (jax.jit(loss), True, "first derivatives are exact"),
        (trace_of_exp, True, "first and second derivatives are exact"),
        (lambda a: la.eigh(a)[1][:, :2].T, False, "its vectors leave the wrapped function"),
        (la.eigvalsh, False, "its values leave the wrapped function"),
        (in_a_while_loop, False, "it is inside while"),
    ],
)
def test_explain_says_what_is_covered(f, covered, reason):
    report = thunks.explain(thunks.lazy(with_rules(f)), E)
    assert [(x.name, x.covered, x.reason) for x in report.decompositions] == [
        ("eigh", covered, reason)
    ]
    assert reason in str(report)
