"""Loads the binary and registers its kernels with XLA.

That happens on import, so that an executable that was compiled in another process finds them.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from thunks._compat.lowering import register_cpu_handler

PREFIX = "thunks_"  # of the names under which XLA knows the kernels

_TURNED_OFF = "THUNKS_NATIVE=0 is set"
_REINSTALL = "Install thunks again with a C++17 compiler. `pip install -v` shows the build's errors"


def library() -> Path:
    """The binary that was built from these sources. CMakeLists.txt names it in the same way."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.cc"), *here.glob("*.h")], key=str)
    digest = hashlib.sha1(b"".join(map(Path.read_bytes, sources)).hex().encode()).hexdigest()
    # An editable install keeps what it built in a second folder of the package.
    folders = [Path(folder, "lib") for folder in sys.modules[__package__].__path__]
    built = [path for folder in folders for path in folder.glob("kernels-*.so")]
    for path in built:
        if path.stem == f"kernels-{digest}":
            return path
    raise FileNotFoundError("it is older than its sources" if built else "it was not built")


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """OpenBLAS reads this as it loads, and would otherwise start a thread for each core."""
    name = "OPENBLAS_NUM_THREADS"
    theirs = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ.pop(name) if theirs is None else os.environ.update({name: theirs})


def _load() -> str | None:
    if os.environ.get("THUNKS_NATIVE") == "0":
        return _TURNED_OFF
    try:
        with _one_blas_thread():
            binary = ctypes.CDLL(str(library()))
    except OSError as error:
        return f"the extension does not load: {error}. {_REINSTALL}"

    binary.thunks_kernel.restype = ctypes.c_char_p
    for kernel in itertools.takewhile(bool, map(binary.thunks_kernel, itertools.count())):
        try:
            register_cpu_handler(PREFIX + kernel.decode(), binary.thunks_handler)
        except RuntimeError as error:
            return f"XLA refuses the extension ({error}). {_REINSTALL}"
    return None


_reason = _load()


def why_unavailable() -> str | None:
    """Why the native back end is not in use, or None if it is."""
    return _reason


@functools.cache
def is_available() -> bool:
    """For a kernel that would use it. Says once why not, since pip hides a failed build."""
    if _reason not in (None, _TURNED_OFF):
        logging.getLogger("thunks").warning(
            "thunks uses its slower, portable back end, because %s. THUNKS_NATIVE=0 hides this.",
            _reason,
        )
    return _reason is None
