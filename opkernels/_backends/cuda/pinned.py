"""Large host arrays travel through a ring of pinned buffers.

The driver stages pageable memory on one thread, at a tenth of the bus's speed. Here every thread
copies a chunk to or from its buffer, while the bus moves the chunk before.
"""

import threading
from typing import Any

import cupy
import numpy as np

from opkernels._backends.cpu.copies import copy_bytes

MIN_BYTES, CHUNK, BUFFERS = 4 << 20, 5 << 20, 4


def is_worthwhile(host: np.ndarray) -> bool:
    """Return whether a contiguous array is large, and is not pinned itself."""
    return (
        host.nbytes >= MIN_BYTES
        and cupy.cuda.runtime.pointerGetAttributes(host.ctypes.data).type
        == cupy.cuda.runtime.memoryTypeUnregistered
    )


class Ring:
    """A ring copies contiguous arrays of equal size, in order with the current stream."""

    def __init__(self) -> None:
        self._lock, memory = threading.Lock(), cupy.cuda.PinnedMemory(BUFFERS * CHUNK)
        whole = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, BUFFERS * CHUNK)
        self._buffers = list(whole.reshape(BUFFERS, CHUNK))
        self._copied = [cupy.cuda.Event(disable_timing=True) for _ in range(BUFFERS)]

    def write(self, host: np.ndarray, array: Any) -> None:
        """Return once `host` has been read, which may be before `array` is written."""
        stream = cupy.cuda.get_current_stream()
        with self._lock:
            for i, chunk in enumerate(_chunks(host)):
                # The bus reads memory faster than it reads the cores' caches.
                copy_bytes(buffer := self._ready(i), chunk, streams=True)
                (array.data + i * CHUNK).copy_from_host_async(
                    buffer.ctypes.data, chunk.size, stream
                )
                self._copied[i % BUFFERS].record(stream)

    def read(self, array: Any, host: np.ndarray) -> None:
        stream, chunks = cupy.cuda.get_current_stream(), _chunks(host)
        with self._lock:
            for i in range(len(chunks) + 1):
                if i < len(chunks):
                    start, size = self._ready(i).ctypes.data, chunks[i].size
                    (array.data + i * CHUNK).copy_to_host_async(start, size, stream)
                    self._copied[i % BUFFERS].record(stream)
                if i:
                    copy_bytes(chunks[i - 1], self._ready(i - 1)[: chunks[i - 1].size])

    def _ready(self, chunk: int) -> np.ndarray:
        """Return a chunk's buffer, once the bus has finished with it."""
        self._copied[chunk % BUFFERS].synchronize()
        return self._buffers[chunk % BUFFERS]


def _chunks(host: np.ndarray) -> list[np.ndarray]:
    flat = host.reshape(-1).view(np.uint8)
    return [flat[start : start + CHUNK] for start in range(0, flat.size, CHUNK)]
