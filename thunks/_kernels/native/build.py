"""Compiles the native back end in place: `python thunks/_kernels/native/build.py`.

Installing runs this too, so it imports only the standard library.
"""

import hashlib
import importlib.util
import os
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math"]  # they change no result, and let loops vectorize


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]


def library() -> Path:
    """The binary is named after its sources, so a stale one is never loaded."""
    return FOLDER / f"kernels-{_digest([*FOLDER.glob('*.h'), *FOLDER.glob('*.cc')])}.so"


def build(objects: Path, *flags: str) -> Path:
    """Compiles each source whose object is not in the folder `objects` yet, and links them."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise FileNotFoundError("jaxlib, which has XLA's headers, is not installed")
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *flags]
    headers = ["-isystem", str(Path(jaxlib.origin).parent / "include")]

    def make(target: Path, *arguments: str | Path) -> Path:
        if not target.exists():
            partial = target.with_suffix(".partial")
            subprocess.run([*compiler, *arguments, "-o", partial], check=True)
            partial.replace(target)
        return target

    objects.mkdir(parents=True, exist_ok=True)
    parts = [
        make(objects / f"{_digest([source, *FOLDER.glob('*.h')])}.o", *headers, "-c", source)
        for source in sorted(FOLDER.glob("*.cc"))
    ]
    binary = make(library(), "-shared", *parts)
    for stale in set(FOLDER.glob("*.so")) - {binary}:
        stale.unlink()
    return binary


def get_build_hook() -> type:
    """Hatchling's entry. Where compiling fails, the package installs with the portable back end."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Hook(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            try:
                with tempfile.TemporaryDirectory() as objects:
                    binary = build(Path(objects))
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"thunks: installing without the native back end: {error}")
                return
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["artifacts"].append(binary.name)

    return Hook


if __name__ == "__main__":
    print(build(FOLDER.parents[2] / "build" / "native", "-Werror"))
