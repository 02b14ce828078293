"""The two devices that work on NumPy arrays: "cpu" and "reference"."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from opkernels._backends.cpu import abi, target, threads
from opkernels._core import limits
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device, FastPath
from opkernels._core.kernel import Launch
from opkernels._core.tensor import Array, Shape, TensorSpec

_LINE, _BYTE = 64, np.dtype(np.uint8)
_PLAIN = 0x101  # NumPy's flags for C-contiguous and aligned
_SMALL = 1 << 15  # bytes; aligning a smaller result takes longer than it saves


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) >= limits.LARGE:
        limits.check_room(size, f"a {np.dtype(dtype)} array of shape {shape}")
    raw = np.empty(size + _LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -abi.address(raw) % _LINE)


class Host(Device):
    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> np.ndarray:
        small = math.prod(shape) * dtype.itemsize < _SMALL
        return np.empty(shape, dtype) if small else aligned_empty(shape, dtype)

    def upload(self, host: np.ndarray, like: Array = None) -> np.ndarray:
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
        """Calls on the host have finished when they return."""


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
        return f"{self.model}, {self.traits.threads} threads"

    @property
    def model(self) -> str:
        return f"{target.host().cpu}, {self.traits.isa.upper()}"

    def workspace(self, size: int, like: Array) -> np.ndarray:
        """Each calling thread keeps its own, which stays warm in the cache."""
        local = self._local
        if local.size < size:
            array = aligned_empty((size,), np.uint8)
            local.array, local.size, local.address = array, size, abi.address(array)
        return local.array

    def record(self, run: Callable[[], object]) -> Callable[[], object]:
        return threads.joined(run)

    def fast_path(self, launch: Launch, src: TensorSpec, dst: TensorSpec) -> FastPath:
        """Written flat, since each Python call here is a tenth of a small convolution."""
        if dst.nbytes >= limits.LARGE:
            return super().fast_path(launch, src, dst)
        src_shape, src_dtype, src_bytes = src.shape, src.dtype.numpy, src.nbytes
        shape, dtype, dst_bytes = dst.shape, dst.dtype.numpy, dst.nbytes
        empty, ndarray, address, local = np.empty, np.ndarray, abi.address, self._local
        size, small, padded = launch.workspace, dst_bytes < _SMALL, dst_bytes + _LINE
        bound: BoundedCache[Callable[[], object]] = BoundedCache(32)  # buffers tend to come back

        def call(x: Array, out: Array, extras: tuple[None, ...]) -> Array:
            if type(x) is not ndarray or x.shape != src_shape or x.dtype != src_dtype:
                return None
            if x.flags.num & _PLAIN != _PLAIN:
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
                out, at = ndarray(shape, dtype, raw, -at % _LINE), at + -at % _LINE
            if local.size < size:
                self.workspace(size, x)
            key = (start, at, local.address)
            run = bound.get(key) or bound.fetch(
                key, lambda: launch.bind(x, out, local.array, *extras)
            )
            run()
            return out

        return call


CPU, REFERENCE = Cpu(), Reference()
