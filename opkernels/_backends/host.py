"""This module defines the two devices that work on NumPy arrays: "cpu" and "reference"."""

import contextlib
import ctypes
import math
import mmap
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from opkernels._backends.cpu import abi, compiler, target, threads
from opkernels._core import limits
from opkernels._core.cache import BoundedCache
from opkernels._core.device import WORKSPACE_BYTES_KEPT, Device, FastPath
from opkernels._core.kernel import Launch
from opkernels._core.tensor import Array, Shape, TensorSpec

_CACHE_LINE, _BYTE = 64, np.dtype(np.uint8)
_CONTIGUOUS_ALIGNED = 0x101  # NumPy's flags for C-contiguous and aligned
_HUGE_BYTES = 4 << 20
_SMALL_BYTES = 1 << 15  # Aligning a smaller result takes longer than it saves.


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Allocate an array that starts on a cache line, so that no vector straddles two lines."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) >= limits.LARGE:
        limits.check_room(size, f"a {np.dtype(dtype)} array of shape {shape}")
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -abi.address(raw) % _CACHE_LINE)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask Linux for huge pages, as NumPy does. Faults on small ones can outlast a convolution."""
    if size >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)


class Host(Device):
    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> np.ndarray:
        small = math.prod(shape) * dtype.itemsize < _SMALL_BYTES
        return np.empty(shape, dtype) if small else aligned_empty(shape, dtype)

    def upload(self, host: np.ndarray, like: Array = None) -> np.ndarray:
        return host

    def constant(self, host: np.ndarray) -> np.ndarray:
        return host

    def write(self, host: np.ndarray, array: np.ndarray) -> None:
        np.copyto(array, host)

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def view(self, raw: Array, offset: int, shape: Shape, dtype: np.dtype, strides: Shape) -> Array:
        return np.ndarray(shape, dtype, raw, offset, strides)

    def address(self, array: np.ndarray) -> tuple[None, int]:
        return None, abi.address(array)

    def copy(self, src: np.ndarray, dst: np.ndarray) -> None:
        np.copyto(dst, src)

    def synchronize(self) -> None:
        """Do nothing, because calls on the host are synchronous."""


class Reference(Host):
    kind = name = "reference"
    description = "naive NumPy, for checking"
    traits = ()


class _Workspace(threading.local):
    array: Any = None
    size = address = 0


class Cpu(Host):
    kind = name = "cpu"

    def __init__(self) -> None:
        self._local = _Workspace()

    @property
    def traits(self) -> target.Traits:
        return target.traits(threads.get_num_threads())

    @property
    def description(self) -> str:
        unit = " and AMX" * (self.traits.matrix_unit == "AMX")
        return f"{self.model}{unit}, {self.traits.threads} threads"

    @property
    def model(self) -> str:
        """Return the name under which tunings are saved. An emulation's must stay apart."""
        emulation = " and emulated AMX" * self.traits.emulates_tiles
        return f"{target.host().cpu}, {self.traits.isa.upper()}{emulation}"

    def workspace(self, size: int, like: Array) -> np.ndarray:
        """Return the calling thread's workspace, which is reused so that it stays in the cache."""
        if size > WORKSPACE_BYTES_KEPT:
            return aligned_empty((size,), np.uint8)
        local = self._local
        if local.size < size:
            array = aligned_empty((size,), np.uint8)
            local.array, local.size, local.address = array, size, abi.address(array)
        return local.array

    def compiling_together(self) -> contextlib.AbstractContextManager[object]:
        return compiler.together(self.traits.threads)

    def record(self, run: Callable[[], object]) -> Callable[[], object]:
        return threads.joined(run)

    def fast_path(self, launch: Launch, src: TensorSpec, dst: TensorSpec) -> FastPath:
        """Return a function that runs a call on contiguous, aligned NumPy arrays at once.

        The checks are written inline, because each Python call costs a tenth of a small
        convolution's time.
        """
        if dst.nbytes >= limits.LARGE or launch.workspace > WORKSPACE_BYTES_KEPT:
            return super().fast_path(launch, src, dst)
        src_shape, src_dtype, src_bytes = src.shape, src.dtype.numpy, src.nbytes
        shape, dtype, dst_bytes = dst.shape, dst.dtype.numpy, dst.nbytes
        empty, ndarray, address, local = np.empty, np.ndarray, abi.address, self._local
        size, small, padded = launch.workspace, dst_bytes < _SMALL_BYTES, dst_bytes + _CACHE_LINE
        # Bound launches are cached by address, because the same buffers tend to recur.
        bound: BoundedCache[Callable[[], object]] = BoundedCache(32)

        def call(x: Array, out: Array, extras: tuple[None, ...]) -> Array:
            if type(x) is not ndarray or x.shape != src_shape or x.dtype != src_dtype:
                return None
            if x.flags.num & _CONTIGUOUS_ALIGNED != _CONTIGUOUS_ALIGNED:
                return None
            start = address(x)
            if out is not None:
                if type(out) is not ndarray or out.shape != shape or out.dtype != dtype:
                    return None
                if (
                    not out.flags.carray
                    or start - dst_bytes < (at := address(out)) < start + src_bytes
                ):
                    return None
            elif small:
                at = address(out := empty(shape, dtype))
            else:
                at = address(raw := empty(padded, _BYTE))
                out, at = ndarray(shape, dtype, raw, -at % _CACHE_LINE), at + -at % _CACHE_LINE
            if local.size < size:
                self.workspace(size, x)
            # This frame holds the workspace, since Python drops a daemon thread's `local` at exit.
            key, workspace = (start, at, local.address), local.array
            run = bound.get(key) or bound.fetch(
                key, lambda: launch.bind(x, out, workspace, *extras)
            )
            run()
            return out

        return call


CPU, REFERENCE = Cpu(), Reference()
