"""The emulated card's global memory, and the arrays in it."""

import weakref
from types import SimpleNamespace

import numpy as np

ALIGNMENT, POISON = 256, 0xFF
_live: weakref.WeakValueDictionary[tuple[int, int], np.ndarray] = weakref.WeakValueDictionary()


class Array:
    """As much of a CuPy array as the library uses. `host` is a NumPy view of its elements."""

    def __init__(self, host: np.ndarray, allocation: np.ndarray) -> None:
        self.host, self._allocation = host, allocation
        self.shape, self.dtype, self.strides = host.shape, host.dtype, host.strides
        self.ndim, self.size, self.nbytes, self.flags = (
            host.ndim,
            host.size,
            host.nbytes,
            host.flags,
        )
        self.data = SimpleNamespace(ptr=host.ctypes.data)

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: np.dtype) -> "Array":
        """It holds poison, and kernels may touch it for as long as it or a view of it lives."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        allocation = np.full(size + 2 * ALIGNMENT, POISON, np.uint8)
        start = -allocation.ctypes.data % ALIGNMENT
        array = cls(np.ndarray(shape, dtype, allocation, start), allocation)
        _live[array.data.ptr, size] = allocation
        return array

    def part(self, offset: int, shape, dtype: np.dtype, strides) -> "Array":
        """It starts `offset` bytes past the first element."""
        start = self.data.ptr - self._allocation.ctypes.data + offset
        return Array(np.ndarray(shape, dtype, self._allocation, start, strides), self._allocation)

    def __getitem__(self, index) -> "Array":
        return Array(self.host[index], self._allocation)

    def transpose(self, *axes) -> "Array":
        return Array(self.host.transpose(*axes), self._allocation)


def allocations() -> np.ndarray:
    """The address and the size of each, in order."""
    return np.array(sorted(_live), np.uintp)
