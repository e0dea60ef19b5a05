"""The version, and a report of the installation."""

import platform
from importlib import metadata

import jax

from thunks._kernels.native.loader import why_unavailable

__version__ = "0.3.0"


def show_config() -> None:
    """Prints the versions, and which back end computes products and factorizations, and why.

    >>> thunks.show_config()  # doctest: +ELLIPSIS
    thunks: ...
    CPU back end: ...
    """
    print(f"thunks: {__version__}")
    print(f"Python: {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in "jax", "jaxlib", "numpy", "scipy":
        print(f"{package}: {metadata.version(package)}")
    print(f"Devices: {jax.device_count()} {jax.default_backend()}")
    reason = why_unavailable()
    native = "native"
    print(f"CPU back end: {native if reason is None else f'portable, because {reason}'}")
