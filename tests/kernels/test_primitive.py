"""What every kernel gets from the way it is defined, and when each back end is chosen."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.helpers import assert_close, count_primitives, normal
from tests.kernels.backends import native_calls, needs_native
from thunks import blas
from thunks._kernels import native
from thunks._kernels.config import __version__, show_config
from thunks._kernels.native import loader
from thunks._kernels.primitive import kernel
from thunks._kernels.substitution import solve_triangular, trsm

solve = partial(solve_triangular, lower=True)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@kernel("mn,n", linear_in=((1,),))
def sine_times(a, x, *, power):
    return (jnp.sin(a) ** power * x[..., None, :]).sum(-1), 2 * x + 0 * a[..., 0, :1]


def test_default_derivatives_and_batching(rng):
    def run(f, a, x):
        def loss(a, x):
            y, z = jax.vmap(partial(f, power=2), (None, 1))(a, x)
            return (y * z).sum()

        return jax.jvp(jax.grad(loss, (0, 1)), (a, x), (a.T, -x)), jax.grad(loss, 1)(a, x)

    results = jax.jit(lambda *xs: [run(f, *xs) for f in (sine_times, sine_times.portable)])
    jax.tree.map(assert_close, *results(*normal(rng, (2, 3, 3))))


def test_a_linear_operand_keeps_the_kernel_in_its_derivative(rng):
    a, x = normal(rng, (3, 3)), normal(rng, 3)
    counts = count_primitives(lambda x: jax.jvp(partial(sine_times, a, power=1), [x], [x]), x)
    assert (counts["thunks_sine_times"], counts["sin"]) == (2, 0)


@pytest.mark.parametrize("shapes", [[(6, 5), (6, 2)], [(6, 6), (9, 2)], [(6, 6), (6,)]], ids=str)
def test_shapes_that_do_not_fit_the_signature(shapes):
    flags = {"lower": True, "transpose": False, "unit_diagonal": False}
    for f in trsm, trsm.primitive.bind:
        with pytest.raises(ValueError, match=r"thunks_trsm: the shapes .* 'nn,nk'"):
            f(*map(jnp.ones, shapes), **flags)


def test_eager_calls_with_and_without_jit(rng):
    a, b = normal(rng, (6, 6)) + 6 * np.eye(6), normal(rng, (6, 2))
    with jax.disable_jit():
        assert_close(solve(a, b), np.linalg.solve(np.tril(a), b))


@needs_native
@pytest.mark.parametrize(
    ("a", "b", "is_native"),
    [
        (shaped(5, 5), shaped(5, 1), True),
        (shaped(9, 4, 4), shaped(9, 4, 4), False),
        (shaped(0, 5, 5), shaped(0, 5, 1), False),
        (shaped(5, 5, dtype=jnp.bfloat16), shaped(5, 1, dtype=jnp.bfloat16), False),
        (shaped(2**16, 2**16), shaped(2**16, 1), False),
    ],
    ids=["native", "tiny", "empty", "bfloat16", "beyond 32 bits"],
)
def test_which_back_end(a, b, is_native):
    assert native_calls(jax.jit(solve).lower(a, b)) == ["trsm"] * is_native


def test_an_export_is_portable_and_tuned_for_its_own_platform(rng):
    def products(platform):
        exported = jax.export.export(jax.jit(partial(blas.syrk, 1.0)), platforms=[platform])
        text = exported(shaped(1024, 1024)).mlir_module()
        assert "custom_call @thunks" not in text
        return text.count("stablehlo.dot_general")

    assert (products("cpu"), products("cuda")) == (6 * 7 // 2, 4 * 5 // 2)


def test_an_export_with_symbolic_sizes(rng):
    batch, n = jax.export.symbolic_shape("batch, n")
    exported = jax.export.export(jax.jit(partial(blas.trsm, 1.0)))(
        shaped(batch, n, n, dtype=float), shaped(batch, n, 2, dtype=float)
    )
    a, b = normal(rng, (3, 6, 6)) + 6 * np.eye(6), normal(rng, (3, 6, 2))
    assert_close(exported.call(a, b), np.linalg.solve(np.tril(a), b))


@needs_native
def test_a_sharded_batch_stays_native_and_in_place(rng):
    a, b = normal(rng, (4, 6, 6)) + 6 * np.eye(6), normal(rng, (4, 6, 2))
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,))):
        args = jax.device_put((a, b), jax.P("i"))
        compiled = jax.jit(solve).lower(*args).compile()
        assert "f64[1,6,2]{2,1,0} custom-call" in compiled.as_text()
        assert_close(compiled(*args), np.linalg.solve(np.tril(a), b))


@needs_native
def test_a_batch_of_small_matrices_is_shared_between_threads(rng):
    a, b = normal(rng, (3001, 6, 6)) / 6 + np.eye(6), normal(rng, (3001, 6, 2))
    assert_close(jax.jit(solve)(a, b), np.linalg.solve(np.tril(a), b))


@needs_native
def test_a_mistake_in_a_binding_raises():
    @kernel("nn")
    def forgetful(a):
        return a

    forgetful.defnative(lambda a: native.call("symmetrize", [a], [(a.shape, a.dtype)])[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="lacks the flag hermitian"):
        forgetful(np.ones((5, 5))).block_until_ready()


def test_show_config(capsys):
    show_config()
    text, reason = capsys.readouterr().out, loader.why_unavailable()
    assert f"thunks: {__version__}" in text and f"jax: {jax.__version__}" in text
    assert ("back end: native" if reason is None else f"portable, because {reason}") in text
