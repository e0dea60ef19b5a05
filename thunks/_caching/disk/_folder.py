"""Results on disk, in format version 1. notes/caches.md describes it."""

import contextlib
import hashlib
import io
import os
import re
import uuid
import warnings
import zipfile
from pathlib import Path

import numpy as np

from thunks._caching import _bytes
from thunks._caching._computation import Computation
from thunks._caching.disk import _keys
from thunks._caching.disk._earlier import DiskKey
from thunks._compat.settings import Numerical

FORMAT = 1
_OWN_FILE = re.compile(rf"[0-9a-f]{{64}}\.v{FORMAT}\.npz(\.[0-9a-f]{{32}}\.tmp)?")


class Folder:
    """One function's entries. No failure to read or write is more than a warning."""

    def __init__(self, root: Path, function: str) -> None:
        readable = re.sub(r"[^A-Za-z0-9_]", "", function.rpartition(".")[2])[:40]
        self._path = root / f"{readable}-{hashlib.sha256(function.encode()).hexdigest()[:16]}"

    def check(self, c: Computation) -> None:
        """Refuses a computation whose edits could go unnoticed."""
        if c.fingerprint.is_opaque and c.origin.version is None:
            raise ValueError(
                f"memoize: {c.name} calls code that JAX cannot trace, so an edit to it would go "
                "unnoticed on disk. Pass version=, and change it whenever the results change."
            )
        if c.fingerprint.is_opaque:
            _keys.identities(c)

    def _file(self, key: DiskKey, arguments: bytes) -> Path:
        name = hashlib.sha256(repr(key.parts).encode() + arguments).hexdigest()
        return self._path / f"{name}.v{FORMAT}.npz"

    def read(self, c: Computation, settings: Numerical, arguments: bytes) -> bytes | None:
        for key in _keys.keys(c, settings):
            file = self._file(key, arguments)
            try:
                entry = _load(file)
                if entry["format"] != FORMAT or entry["name"] != file.name:
                    raise ValueError("it holds some other entry")
                data = b"".join(entry[f"arr_{i}"].tobytes() for i in range(len(c.out_layouts)))
                if len(data) != c.out_size:
                    raise ValueError("its arrays have the wrong size")
                return None if key.is_first and "exact" in entry else data
            except (FileNotFoundError, NotADirectoryError):
                continue
            except Exception as error:  # a damaged archive can raise nearly anything
                _warn(f"cannot read {file} ({error}). Computing {c.name} again.")
        return None

    def write(self, c: Computation, settings: Numerical, arguments: bytes, data: bytes) -> None:
        file = self._file(_keys.key_after_run(c, settings), arguments)
        unfinished = file.with_name(f"{file.name}.{uuid.uuid4().hex}.tmp")
        arrays = _bytes.split(np.frombuffer(data, np.uint8), c.out_layouts)
        arrays = [x if x.dtype.isbuiltin == 1 else x.view(f"u{x.itemsize}") for x in arrays]
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with unfinished.open("xb") as stream:
                np.savez(stream, *arrays, format=FORMAT, name=file.name, exact=True)
                stream.flush()
                os.fsync(stream.fileno())
            unfinished.replace(file)
        except OSError as error:
            with contextlib.suppress(OSError):
                unfinished.unlink()
            _warn(f"cannot write {file} ({error}). The result is kept in memory only.")

    def clear(self) -> None:
        """Deletes what it can, and raises if anything is left."""
        try:
            files = [file for file in self._path.iterdir() if _OWN_FILE.fullmatch(file.name)]
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise self._not_cleared(error, "All its entries") from None
        errors = []
        for file in files:
            try:
                file.unlink(missing_ok=True)
            except OSError as error:
                errors.append(error)
        if errors:
            raise self._not_cleared(errors[0], f"{len(errors)} of its {len(files)} entries")

    def _not_cleared(self, error: OSError, left: str) -> OSError:
        return OSError(  # which becomes the subclass for this errno
            error.errno,
            f"memoize: cannot clear the folder {self._path} ({error.strerror}). {left} are left "
            "and will still be served; the memory was cleared. Make the folder writable, or "
            "change version=.",
        )


def _load(file: Path) -> dict[str, np.ndarray]:
    """Reads each member to its end, where the checksum is tested, before trusting its header."""
    with zipfile.ZipFile(file) as archive:
        members = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
    return {name: np.load(io.BytesIO(x), allow_pickle=False) for name, x in members.items()}


def _warn(message: str) -> None:
    warnings.warn(f"memoize: {message}", RuntimeWarning, stacklevel=3)
