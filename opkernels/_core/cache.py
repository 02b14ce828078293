"""This module has the disk cache for compiled code, and a bounded in-memory cache."""

import contextlib
import hashlib
import os
import platform
import stat
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import TypeVar

from opkernels._core import progress

Value = TypeVar("Value")
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600


class BoundedCache(dict[Hashable, Value]):
    """This dict evicts its oldest entries when it holds more than `limit`.

    It takes no lock, so a hit is a plain lookup and a fork cannot leave it locked. Threads that
    miss together each make a value, and one is kept. `on_eviction` gets each evicted value.
    """

    def __init__(self, limit: int, on_eviction: Callable[[Value], None] | None = None) -> None:
        self._limit, self._on_eviction = limit, on_eviction

    def fetch(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value = self.get(key)
        if value is None:
            value = self.setdefault(key, make())
            for old in list(self)[: -self._limit] if len(self) > self._limit else ():
                if (evicted := self.pop(old, None)) is not None and self._on_eviction:
                    self._on_eviction(evicted)
        return value


def directory() -> Path | None:
    """Return the folder for compiled code, or None if the user has no home directory."""
    if chosen := os.environ.get("OPKERNELS_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "opkernels") if os.path.isabs(base) else None


def compiled(name: str, inputs: object, build: Callable[[], bytes]) -> bytes:
    """Return the result of `build`, from disk if it was built before from the same `inputs`.

    `repr(inputs)` must cover everything that affects the result: sources, options, compiler and
    target. A cache file holds a checksum of its name and the code, followed by the code. Files are
    written atomically, and a damaged one is rebuilt. A read-only cache only costs compile time.
    """
    if (code := stored(name, inputs)) is None:
        with progress.compiling(name):
            code = build()
        file = _file(name, inputs)
        for folder in _folders():
            if _store(folder / file, _with_checksum(file, code)):
                break
    return code


def stored(name: str, inputs: object) -> bytes | None:
    """Return what `compiled` has kept for these inputs, if anything."""
    file = _file(name, inputs)
    for folder in _folders():
        with contextlib.suppress(OSError):
            content = (folder / file).read_bytes()
            if content == _with_checksum(file, content[_DIGEST_BYTES:]):
                return content[_DIGEST_BYTES:]
    return None


def _file(name: str, inputs: object) -> str:
    return f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.bin"


def _with_checksum(file: str, code: bytes) -> bytes:
    return hashlib.sha256(file.encode() + code).digest() + code


def _store(path: Path, content: bytes) -> bool:
    draft = path.with_suffix(f".{os.urandom(8).hex()}.{_machine()}.{os.getpid()}.tmp")
    try:
        # An explicitly chosen folder may be meant for other users too, as in a container image.
        mode = 0o777 if os.environ.get("OPKERNELS_CACHE_DIR") else 0o700
        path.parent.mkdir(mode, parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            draft.unlink(missing_ok=True)
            for other in filter(_is_abandoned, path.parent.glob(f"{path.stem}.*.tmp")):
                other.unlink()
    return True


def _machine() -> str:
    return hashlib.sha256(os.fsencode(platform.node())).hexdigest()[:8]


def _is_abandoned(draft: Path) -> bool:
    """Return whether a temporary file is old, or its writer was on this machine and has died."""
    machine, process = draft.name.split(".")[-3:-1]
    if os.name == "posix" and machine == _machine() and process.isdecimal():
        try:
            os.kill(int(process), 0)  # Signal 0 only asks whether the process exists.
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS


def _folders() -> Iterator[Path]:
    if usual := directory():
        yield usual
    if not is_writable(usual) and (fallback := _fallback_folder()):
        yield fallback


def is_writable(folder: Path | None) -> bool:
    """Return whether `folder` can be written to, or could be created if it does not exist."""
    nearest = next(filter(os.path.exists, (folder, *folder.parents)), None) if folder else None
    return nearest is not None and nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _fallback_folder() -> Path | None:
    """Return a private cache folder in the system's temporary directory, or None.

    Code is loaded from this folder, so it is rejected if any other user has access to it.
    """
    import tempfile

    try:
        folder = Path(tempfile.gettempdir(), f"opkernels-{os.geteuid()}")
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
    except (OSError, AttributeError):
        return None
    is_owned = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return folder if is_owned and not status.st_mode & 0o077 else None


def redirect_library_caches(kind: str) -> None:
    """Redirect or disable the caches of CuPy, PoCL and PyOpenCL if they cannot be written.

    Those libraries would fail otherwise. `kind` is "cuda" or "opencl".
    """
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"

    def unwritable(folder: str) -> bool:
        return not is_writable(Path(os.path.expanduser(folder)))

    variable, folder = ("CUPY_CACHE_DIR", "~/.cupy") if kind == "cuda" else ("POCL_CACHE_DIR", base)
    if unwritable(folder) and (writable := next(filter(is_writable, _folders()), None)):
        os.environ.setdefault(variable, str(writable / kind))
    if kind == "opencl" and unwritable(base):
        os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
        if loaded := sys.modules.get("pyopencl"):  # PyOpenCL read the variable at import.
            vars(loaded)["_PYOPENCL_NO_CACHE"] = True
