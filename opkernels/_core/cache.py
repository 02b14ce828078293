"""Compiled code on disk, and a bounded table in memory."""

import contextlib
import hashlib
import os
import stat
import sys
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import TypeVar

from opkernels._core import progress

Value = TypeVar("Value")
_DIGEST_BYTES = 32


class BoundedCache(dict[Hashable, Value]):
    """A dict that forgets its oldest entries.

    It takes no lock, so a hit is a plain lookup and a fork cannot leave it locked. Threads that
    miss together each make a value, and one is kept.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def fetch(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value = self.get(key)
        if value is None:
            value = self.setdefault(key, make())
            for old in list(self)[: -self._limit]:
                self.pop(old, None)
        return value


def directory() -> Path | None:
    """Where compiled code is kept, or None for a user with no home."""
    if chosen := os.environ.get("OPKERNELS_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "opkernels") if os.path.isabs(base) else None


def compiled(name: str, inputs: object, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, from disk if it was built before from the same `inputs`.

    `repr(inputs)` must cover everything that shapes the result: sources, options, compiler and
    target. A file is a checksum, of its name too, and the code. It appears whole or not at all, a
    damaged one is built again, and folders that cannot be written only cost time.
    """
    file = f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.bin"

    def sealed(code: bytes) -> bytes:
        return hashlib.sha256(file.encode() + code).digest() + code

    for folder in _folders():
        with contextlib.suppress(OSError):
            stored = (folder / file).read_bytes()
            if stored == sealed(stored[_DIGEST_BYTES:]):
                return stored[_DIGEST_BYTES:]
    with progress.compiling(name):
        code = build()
    for folder in _folders():
        if _store(folder / file, sealed(code)):
            break
    return code


def _store(path: Path, content: bytes) -> bool:
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        # A folder that was named may be meant for other users, as in a container's image.
        mode = 0o777 if os.environ.get("OPKERNELS_CACHE_DIR") else 0o700
        path.parent.mkdir(mode, parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):  # those of killed processes too
            for stale in path.parent.glob(f"{path.stem}.*.tmp"):
                stale.unlink()
    return True


def _folders() -> Iterator[Path]:
    if usual := directory():
        yield usual
    if not is_writable(usual) and (spare := _spare()):
        yield spare


def is_writable(folder: Path | None) -> bool:
    """Or whether it could be made."""
    nearest = next(filter(os.path.exists, (folder, *folder.parents)), None) if folder else None
    return nearest is not None and nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _spare() -> Path | None:
    """Among the temporary files. Code is loaded from it, so nobody else may have a hand in it."""
    import tempfile

    try:
        folder = Path(tempfile.gettempdir(), f"opkernels-{os.geteuid()}")
        folder.mkdir(0o700, exist_ok=True)
        facts = folder.lstat()
    except (OSError, AttributeError):
        return None
    is_ours = stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.geteuid()
    return folder if is_ours and not facts.st_mode & 0o077 else None


def make_room_for(kind: str) -> None:
    """The libraries under a kind of device fail where their own caches cannot be written."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"

    def lacks(folder: str) -> bool:
        return not is_writable(Path(os.path.expanduser(folder)))

    variable, folder = ("CUPY_CACHE_DIR", "~/.cupy") if kind == "cuda" else ("POCL_CACHE_DIR", base)
    if lacks(folder) and (ours := next(filter(is_writable, _folders()), None)):
        os.environ.setdefault(variable, str(ours / kind))
    if kind == "opencl" and lacks(base):
        os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
        if loaded := sys.modules.get("pyopencl"):  # it has read that variable already
            vars(loaded)["_PYOPENCL_NO_CACHE"] = True
