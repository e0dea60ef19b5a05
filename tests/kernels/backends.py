"""Running a kernel on each back end."""

import ctypes
import os
import re
from functools import partial

import jax
import numpy as np
import pytest

from thunks._kernels.native.loader import library, why_unavailable

needs_native = pytest.mark.skipif(
    os.environ.get("THUNKS_NATIVE") == "0", reason="the native back end is turned off"
)
DTYPES = [np.float32, np.float64, np.complex64, np.complex128]


def native_calls(lowered):
    """The names of the C++ kernels that a lowered function calls."""
    assert why_unavailable() is None, why_unavailable()
    return re.findall(r"custom_call @thunks_(\w+)", lowered.as_text())


def both(kernel, *operands, **parameters):
    """The native and the portable result. The operands must have equally many batch axes."""
    native, portable = (
        jax.jit(partial(f, **parameters)).lower(*operands) for f in (kernel, kernel.portable)
    )
    assert native_calls(native), f"{kernel.__name__} did not choose the native back end"
    assert not native_calls(portable), f"the portable {kernel.__name__} calls native code"
    return [lowered.compile()(*operands) for lowered in (native, portable)]


def each_width():
    """Runs the loop's body with each width of vector that this machine has, in bits.

    The small kernels choose it as they run, so the body must wait for its results.
    """
    limit = ctypes.CDLL(str(library())).thunks_limit_vectors
    try:
        yield from (bits for bits in (128, 256, 512) if limit(bits) == bits)
    finally:
        limit(512)
