"""Large host arrays travel through a ring of pinned buffers.

The driver stages pageable memory on one thread, at a tenth of the bus's speed. Here several threads
copy a chunk to or from its buffer, while the bus moves the chunk before.
"""

import itertools
import threading
from typing import Any

import cupy
import numpy as np

from opkernels._backends.cpu.abi import address
from opkernels._backends.cpu.copies import copy_bytes

MIN_BYTES, CHUNK, BUFFERS = 2 << 20, 13 << 18, 6


def is_worthwhile(host: np.ndarray) -> bool:
    """Return whether a contiguous array is large, and is not pinned itself."""
    return (
        host.nbytes >= MIN_BYTES
        and cupy.cuda.runtime.pointerGetAttributes(address(host)).type
        == cupy.cuda.runtime.memoryTypeUnregistered
    )


class Ring:
    """A ring copies contiguous arrays of equal size, in order with the current stream."""

    def __init__(self) -> None:
        self._lock, memory = threading.Lock(), cupy.cuda.PinnedMemory(BUFFERS * CHUNK)
        whole = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, BUFFERS * CHUNK)
        copied = (cupy.cuda.Event(disable_timing=True) for _ in range(BUFFERS))
        self._buffers = itertools.cycle(zip(whole.reshape(BUFFERS, CHUNK), copied, strict=True))

    def write(self, host: np.ndarray, array: Any) -> None:
        """Return once `host` has been read, which may be before `array` is written."""
        stream = cupy.cuda.get_current_stream()
        with self._lock:
            for i, chunk in enumerate(_chunks(host)):
                buffer, copied = self._next()
                # The bus reads memory faster than it reads the cores' caches.
                copy_bytes(buffer, chunk, streams=True)
                (array.data + i * CHUNK).copy_from_host_async(address(buffer), chunk.size, stream)
                copied.record(stream)

    def read(self, array: Any, host: np.ndarray) -> None:
        stream, pending = cupy.cuda.get_current_stream(), list[Any]()
        with self._lock:
            for i, chunk in enumerate(_chunks(host)):
                buffer, copied = self._next()
                (array.data + i * CHUNK).copy_to_host_async(address(buffer), chunk.size, stream)
                copied.record(stream)
                if pending:
                    _collect(*pending)
                pending = [chunk, buffer, copied]
            _collect(*pending)

    def _next(self) -> tuple[np.ndarray, Any]:
        """Return the oldest buffer and its event, once the bus has finished with it."""
        buffer, copied = next(self._buffers)
        copied.synchronize()
        return buffer, copied


def _collect(chunk: np.ndarray, buffer: np.ndarray, copied: Any) -> None:
    copied.synchronize()
    copy_bytes(chunk, buffer[: chunk.size])


def _chunks(host: np.ndarray) -> list[np.ndarray]:
    flat = host.reshape(-1).view(np.uint8)
    return [flat[start : start + CHUNK] for start in range(0, flat.size, CHUNK)]
