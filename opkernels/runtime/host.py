"""The two devices that work on NumPy arrays: "cpu" and "reference"."""

import math
import threading
from collections.abc import Callable

import numpy as np

from opkernels.runtime.cache import BoundedCache
from opkernels.runtime.cpu import abi, target, threads
from opkernels.runtime.device import Array, Device, Operand, Shape, ShortCut
from opkernels.runtime.kernel import Launch

_LINE = 64
_PLAIN = 0x101  # NumPy's flags for C-contiguous and aligned
_SMALL = 1 << 15  # bytes; aligning a smaller result takes longer than it saves


def aligned_empty(shape: Shape, dtype: np.dtype | type) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -abi.address(raw) % _LINE)


def _allocator(operand: Operand) -> Callable[[Shape, np.dtype], np.ndarray]:
    return np.empty if operand.nbytes < _SMALL else aligned_empty


class Host(Device):
    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> np.ndarray:
        return _allocator(Operand(shape, dtype))(shape, dtype)

    def upload(self, host: np.ndarray, like: Array = None) -> np.ndarray:
        return host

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


class Cpu(Host):
    kind = name = "cpu"

    def __init__(self) -> None:
        self._local = threading.local()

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
        kept = getattr(self._local, "workspace", None)
        if kept is None or kept.size < size:
            kept = self._local.workspace = aligned_empty((size,), np.uint8)
        return kept

    def short_cut(self, launch: Launch, src: Operand, dst: Operand) -> ShortCut:
        """Written flat, since each Python call here is a tenth of a small convolution."""
        src_bytes, dst_bytes, allocate, address = (
            src.nbytes,
            dst.nbytes,
            _allocator(dst),
            abi.address,
        )
        bound: BoundedCache[Callable[[], object]] = BoundedCache(32)  # buffers tend to come back

        def call(x: Array, out: Array, extras: tuple[None, ...]) -> Array:
            if (
                type(x) is not np.ndarray
                or (x.shape, x.dtype) != src[:2]
                or x.flags.num & _PLAIN != _PLAIN
            ):
                return None
            if out is None:
                out = allocate(dst.shape, dst.dtype)
            elif (
                type(out) is not np.ndarray
                or (out.shape, out.dtype) != dst[:2]
                or not out.flags.carray
            ):
                return None
            start, at = address(x), address(out)
            if start - dst_bytes < at < start + src_bytes:
                return None
            workspace = self.workspace(launch.workspace, x) if launch.workspace else None
            key = (start, at, workspace is None or address(workspace))
            (bound.get(key) or bound.fetch(key, lambda: launch.bind(x, out, workspace, *extras)))()
            return out

        return call


CPU, REFERENCE = Cpu(), Reference()
