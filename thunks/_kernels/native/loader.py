"""Loads the binary, and hands it the addresses of the BLAS and LAPACK that SciPy ships."""

import ctypes
import functools
import itertools
import os
import threading

import jax

from thunks._kernels.native.build import FOLDER, library

PREFIX = "thunks_"  # of the names under which XLA knows the kernels

_lock = threading.Lock()
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def why_unavailable() -> str | None:
    """Why the native back end is not in use, or None if it is. The first call loads it."""
    with _lock:
        return _load()


@functools.cache
def _load() -> str | None:
    if os.environ.get("THUNKS_NATIVE") == "0":
        return "THUNKS_NATIVE=0 is set"
    if not (path := library()).exists():
        state = "is older than its sources" if any(FOLDER.glob("*.so")) else "was not built"
        return f"the extension {state}. With a C++ compiler, run: python {FOLDER / 'build.py'}"
    try:
        binary = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the extension does not load: {error}"

    from scipy.linalg import cython_blas, cython_lapack  # slow to import

    capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
    if not _name(capsules["dpotrf"]).startswith(b"void (char *, int *"):
        return "SciPy's LAPACK does not take 32-bit integers"
    binary.thunks_define.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int]
    for name, capsule in capsules.items():
        signature = _name(capsule)
        binary.thunks_define(name.encode(), _pointer(capsule, signature), signature.count(b",") + 1)

    binary.thunks_kernel.restype = ctypes.c_char_p
    for kernel in itertools.takewhile(bool, map(binary.thunks_kernel, itertools.count())):
        target = PREFIX + kernel.decode()
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(binary.thunks_handler))
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return None
