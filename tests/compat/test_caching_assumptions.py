"""What the caches assume about JAX."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify

from tests.caching.jax_settings import changed, trace_settings
from thunks._caching import _equations as equations
from thunks._caching._tracing import _has_checks
from thunks._compat import outward_effects
from thunks._compat.settings import NUMERICAL, numerical_settings, settings

# These show in the jaxpr, turn a result into an error, or change no more than how it is compiled.
OTHER_SETTINGS = """
    check_vma eager_constant_folding jax2tf_call_tf_canonicalize_symbol_names
    jax_allow_f16_reductions jax_allowed_constants_max_bytes jax_auto_pcast jax_check_static_indices
    jax_custom_jvp3 jax_custom_vjp3 jax_debug_key_reuse jax_disable_jit
    jax_embedded_constants_max_bytes jax_enable_x64 jax_error_checking_behavior_divide
    jax_error_checking_behavior_nan jax_error_checking_behavior_oob jax_explicit_x64_dtypes
    jax_mutable_array_checks jax_numpy_dtype_promotion jax_numpy_rank_promotion
    jax_pallas_enable_debug_checks jax_pallas_tpu_pipeline_explicit_indices
    jax_pallas_use_mosaic_gpu jax_partitioning jax_pgle_profiling_runs
    jax_ragged_dot_use_gpu_pallas_triton_lowering jax_raise_on_ppermute_sort_diff jax_remat3
    jax_remat_barrier_no_cotangents jax_remove_size_one_mesh_axis_from_type jax_scan3
    jax_softmax_custom_jvp jax_threefry_gpu_kernel_lowering jax_to_pallas jax_use_direct_linearize
    jax_use_emit_pipeline_primitive jax_use_shardy_partitioner jax_use_simplified_jaxpr_constants
    jax_xla_profile_version
"""


def test_each_of_jaxs_settings_has_been_classified():
    """A new one that can change the numbers of a given jaxpr belongs in `NUMERICAL`."""
    assert not set(trace_settings()) - set(NUMERICAL) - set(OTHER_SETTINGS.split())


def test_the_defaults_leave_a_key_on_disk_as_it_is():
    assert numerical_settings() == ()


def test_settings_follow_the_trace_context():
    usual = settings()
    for name, value in trace_settings().items():
        with changed(name, value):
            assert settings().options != usual.options, name
    jax.clear_caches()
    assert settings() == usual
    jax.eval_shape(lambda: np.testing.assert_(settings() == usual))
    jax.vmap(lambda _: np.testing.assert_(settings() != usual), axis_name="i")(np.ones(1))


def last_equation(f, *args):
    return jax.make_jaxpr(f)(*args).eqns[-1]


def test_the_names_of_primitives():
    shape = jax.ShapeDtypeStruct((), float)
    assert equations.only_reports(last_equation(lambda: jax.debug.print("")))
    assert equations.only_reports(last_equation(lambda: jax.debug.callback(print)))
    assert not equations.only_reports(last_equation(lambda: jax.pure_callback(float, shape)))
    assert equations.only_weakens(last_equation(lambda x: x.astype(float), 1.0))
    assert equations.only_names_its_code(last_equation(lambda: jax.ffi.ffi_call("name", shape)()))
    exported = last_equation(jax.export.export(jax.jit(lambda: 1))().call)
    assert equations.only_names_its_code(equations.defining_params(exported)["call_jaxpr"].eqns[-1])
    assert [*equations.defining_params(last_equation(jax.jit(jnp.sin), 1.0))] == ["jaxpr"]
    for f, x in [
        (jax.random.key, 0),
        (jax.random.wrap_key_data, np.zeros(2, np.uint32)),
        (lambda x: lax.reduce(x, 0.0, jnp.hypot, [0]), np.ones(2)),
    ]:
        assert equations.spells_out_its_functions(last_equation(f, x))


def test_effects():
    for check, expected in (checkify.check, True), (checkify.debug_check, False):
        jaxpr = jax.make_jaxpr(jax.jit(lambda x, check=check: check(x, "")))(True).jaxpr
        assert _has_checks(jaxpr) == expected
    jaxpr = jax.make_jaxpr(lambda x: jax.new_ref(x)[...])(1.0).jaxpr
    assert jaxpr.effects and not outward_effects(jaxpr)


def test_the_collector_tracks_arrays_and_tracers():
    """`arrays_in` looks at nothing else."""
    tracked = [gc.is_tracked(jax.device_put(1.0)), gc.is_tracked(jax.random.key(0))]
    for transform in jax.jit, jax.grad, jax.vmap, jax.jacfwd:
        transform(lambda x: tracked.append(gc.is_tracked(x)) or x.sum())(np.ones(1))
    assert tracked == [True] * 6
