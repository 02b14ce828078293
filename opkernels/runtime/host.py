"""The two devices that work on NumPy arrays: "cpu" and "reference"."""

import math
import threading

import numpy as np

from opkernels.runtime.cpu import abi, target, threads
from opkernels.runtime.device import Array, Device, Operand, Shape

_LINE = 64
_SMALL = 1 << 15  # bytes; aligning a smaller result takes longer than it saves


def aligned_empty(shape: Shape, dtype: np.dtype | type) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -abi.address(raw) % _LINE)


class Host(Device):
    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> np.ndarray:
        if math.prod(shape) * dtype.itemsize < _SMALL:
            return np.empty(shape, dtype)
        return aligned_empty(shape, dtype)

    def upload(self, host: np.ndarray, like: Array = None) -> np.ndarray:
        return host

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def view(self, raw: Array, offset: int, shape: Shape, dtype: np.dtype, strides: Shape) -> Array:
        return np.ndarray(shape, dtype, raw, offset, strides)

    def address(self, array: np.ndarray) -> tuple[None, int]:
        return None, abi.address(array)

    def plain_address(self, array: Array, operand: Operand, written: bool = False) -> int:
        if type(array) is np.ndarray and array.shape == operand.shape and array.dtype == operand.dtype:
            flags = array.flags
            if flags.c_contiguous and flags.aligned and (flags.writeable or not written):
                return abi.address(array)
        return 0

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
        return f"{target.host().cpu}, {self.traits.isa.upper()}, {self.traits.threads} threads"

    def workspace(self, size: int, like: Array) -> np.ndarray:
        """Each calling thread keeps its own, which stays warm in the cache."""
        kept = getattr(self._local, "workspace", None)
        if kept is None or kept.size < size:
            kept = self._local.workspace = aligned_empty((size,), np.uint8)
        return kept


CPU, REFERENCE = Cpu(), Reference()
