"""A layout declares, as data, how a kernel wants a matrix of weights packed.

The host packs it with NumPy. Weights that live on a device are packed there from the same tables,
by kernels_cuda/gemm/pack.cu or kernels_cl/gemm/pack.cl, and get the same bits.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._core import dtypes
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, Shape

PADDING = -1  # In a table, this stands for a row or a column of zeros.
CACHED = 1 << 17  # The host packs about this many weights at a time, which stay in its cache.
GROUP = 256


class Layout(NamedTuple):
    """A layout's tables list a matrix's rows (output channels) and columns (the depth) in order.

    `rows` is (panels, A, B) and `depth` is (steps, C, D). The packed array is (panels, steps,
    parts, A, C, B, D), so a step of a panel is made of blocks of B rows by D columns. Only the
    tensor cores have an A, a C or a D above 1.
    """

    rows: np.ndarray
    depth: np.ndarray
    dtype: Any = FLOAT32
    tf32_parts: int = 0  # 1 rounds the weights to TF32, and 2 adds the low parts for 3xTF32

    @classmethod
    def of_panels(cls, rows: np.ndarray, depth: np.ndarray, dtype: Any = FLOAT32) -> "Layout":
        """Return the layout (panels, depth, width), for `rows` of shape (panels, width)."""
        return cls(rows[:, None], depth.reshape(-1, 1, 1), dtype)

    @property
    def shape(self) -> Shape:
        (panels, a, b), (steps, c, d) = self.rows.shape, self.depth.shape
        return panels, steps, max(self.tf32_parts, 1), a, c, b, d

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        packed = np.empty(self.shape, self.dtype)
        _, steps, _, a, c, b, d = packed.shape
        run, count = f"V{d * packed.itemsize}", max(CACHED // packed[0].size, 1)
        for first in range(0, len(packed), count):
            rows = self.rows[first : first + count].ravel()
            start = rows.min(where=rows != PADDING, initial=len(matrix) - 1)
            block = matrix[start : max(rows.max(), start) + 1].astype(self.dtype, copy=False)
            block = _taken(_taken(block, rows - start, 0), self.depth.ravel(), 1)
            for i, part in enumerate(_tf32_parts(block, self.tf32_parts)):
                target = packed[first : first + count, :, i]
                if d > 1:  # NumPy moves a run far faster as one element.
                    target, part = target.view(run), np.ascontiguousarray(part).view(run)
                target[...] = part.reshape(-1, a, b, steps, c, 1).transpose(0, 3, 1, 4, 2, 5)
        return packed


def padded(table: np.ndarray, multiple: int, axis: int = -1) -> np.ndarray:
    """Return a table with one axis padded to a multiple of `multiple`."""
    spare = [(0, 0)] * table.ndim
    spare[axis] = 0, -table.shape[axis] % multiple
    return np.pad(table, spare, constant_values=PADDING) if spare[axis][1] else table


def _taken(block: np.ndarray, table: np.ndarray, axis: int) -> np.ndarray:
    """Select rows or columns. A negative entry gives zeros."""
    if np.array_equal(table, np.arange(block.shape[axis])):
        return block
    taken = block.take(table, axis, mode="clip")
    taken.swapaxes(0, axis)[table < 0] = 0
    return taken


def _tf32_parts(values: np.ndarray, count: int) -> list[np.ndarray]:
    high = _to_tf32(values) if count else values
    if count < 2:
        return [high]
    return [high, _to_tf32(np.subtract(values, high, np.zeros_like(high), where=np.isfinite(high)))]


def _to_tf32(values: np.ndarray) -> np.ndarray:
    """Round to TF32, or truncate where rounding would overflow."""
    bits, kept = values.view(np.uint32), np.uint32(0xFFFFE000)
    with np.errstate(invalid="ignore"):
        rounded = np.where(np.abs(values) < 3.4e38, bits + np.uint32(0x1000), bits) & kept
    return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))


class Offsets(NamedTuple):
    """Element (i, k) of a matrix on a device is element `rows[i] + depth[k]` of its array."""

    rows: np.ndarray
    depth: np.ndarray


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    rows: Annotated[Array, CType.pointer("const int")]
    depth: Annotated[Array, CType.pointer("const int")]
    items: Index
    steps: Index
    blocks: Index  # A
    width: Index  # B
    lanes: Index  # the work-items that share a block's rows


def source(kind: str, layout: Layout, src: DType, rounding: DType) -> Source:
    _, halves, run = layout.depth.shape
    return Source.of(
        f"gemm/pack{SUFFIXES[kind]}", SRC=src, DST=dtypes.of(layout.dtype), ELEMENT=rounding,
        HALVES=halves, RUN=run, TF32_PARTS=layout.tf32_parts,
    )  # fmt: skip


class Packer:
    """A packer fills its `array` from a matrix on the device, which it first rounds to a dtype."""

    def __init__(
        self, layout: Layout, offsets: Offsets, rounding: DType, device: Accelerator, like: Array
    ) -> None:
        self.array = device.empty((int(np.prod(layout.shape)),), np.dtype(layout.dtype), like)
        self._layout, self._rounding, self._device = layout, rounding, device
        self._tables = [
            device.upload_constant(np.where(table == PADDING, table, at[table]).astype("i4"), like)
            for table, at in zip((layout.rows.ravel(), layout.depth.ravel()), offsets, strict=True)
        ]
        self._binders: dict[np.dtype, Callable[..., Callable[[], None]]] = {}

    def __call__(self, src: Array) -> None:
        if src.dtype not in self._binders:
            device, (panels, steps, _, a, c, b, _) = self._device, self._layout.shape
            lanes = 1 if device.kind == "opencl" and device.is_cpu else b
            items = panels * steps * a * c * lanes
            code = source(device.kind, self._layout, dtypes.of(src.dtype), self._rounding)
            arguments = Arguments(PER_CALL, PER_CALL, PER_CALL, PER_CALL, items, steps, a, b, lanes)
            self._binders[src.dtype] = device.binder(code, items, GROUP, arguments)
        self._binders[src.dtype](self.array, src, *self._tables)()
