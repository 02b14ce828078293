"""Compiled code on disk, and a bounded table in memory."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVar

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
    target. A file is a checksum and the code. A damaged one is built again, and a folder that
    cannot be written only costs time.
    """
    folder = directory()
    if folder is None:
        return build()
    path = folder / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = build()
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
    return code
