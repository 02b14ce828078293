"""Read pixels and apply a colour matrix in naive NumPy, on (N, H, W) arrays of int64 or float64."""

from collections.abc import Sequence

import numpy as np

from opkernels._core.dtypes import DType
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.formats import PACKED, PAIRS, SEMIPLANAR
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.pixels.matrix import Matrix, Row


def samples(frame: Frame, arrays: Array) -> list[np.ndarray]:
    """Return each channel at its own resolution, as a view if the arrays are contiguous."""
    fmt, n, height, width = frame.format, frame.images, frame.height, frame.width
    if fmt.layout == PACKED:
        return list(np.moveaxis(arrays.reshape(n, height, width, len(fmt.channels)), 3, 0))
    if fmt.layout == PAIRS:
        both = arrays.reshape(n, height, width, 2)
        chroma = both[..., 1 - fmt.luma_at]
        return [both[..., fmt.luma_at], chroma[:, :, 0::2], chroma[:, :, 1::2]]
    if not isinstance(arrays, tuple):
        luma = height * width
        cuts = [luma] if fmt.layout == SEMIPLANAR else [luma, luma * 5 // 4]
        y, *rest = np.split(arrays.reshape(n, luma * 3 // 2), cuts, axis=1)
        arrays = (y, *(rest[::-1] if fmt.name == "YV12" else rest))
    y, half = arrays[0].reshape(n, height, width), (n, (height + 1) // 2, (width + 1) // 2)
    if fmt.layout == SEMIPLANAR:
        return [y, *np.moveaxis(arrays[1].reshape(*half, 2), 3, 0)]
    return [y, arrays[1].reshape(half), arrays[2].reshape(half)]


def read(frame: Frame, arrays: Array) -> list[np.ndarray]:
    """Return each channel at full resolution, upsampling chroma by repetition."""
    first, *rest = samples(frame, arrays)
    if frame.format.subsampled:
        y, x = np.ogrid[: frame.height, : frame.width]
        rest = [chroma[:, y // frame.format.rows, x // 2] for chroma in rest]
    if frame.dtype.kind == "f":
        return [channel.astype(np.float64) for channel in (first, *rest)]
    unused_bits = 8 * frame.dtype.itemsize - frame.format.bits
    return [channel.astype(np.int64) >> unused_bits for channel in (first, *rest)]


def convert(matrix: Matrix, channels: Sequence[np.ndarray], dst: Frame) -> list[np.ndarray]:
    """Apply `matrix`, and return the channels of `dst`, each at its own resolution."""
    if matrix.floor:
        channels = [np.maximum(channels[0], matrix.floor), *channels[1:]]
    first = _apply(matrix.rows[0], channels, 0, dst.dtype)
    if dst.format.layout == PAIRS:
        channels = [c[:, :, 0::2] + c[:, :, 1::2] for c in channels]
    elif dst.format.subsampled:
        channels = [c[:, ::2, ::2] for c in channels]
    return [first, *(_apply(row, channels, first, dst.dtype) for row in matrix.rows[1:])]


def _apply(row: Row, channels: Sequence[np.ndarray], first: Array, dtype: DType) -> np.ndarray:
    total = np.full_like(channels[0], row.offset)
    with np.errstate(all="ignore"):
        for weight, channel in zip((*row.weights, row.feedback), (*channels, first), strict=True):
            if weight:
                total += weight * channel
    return total if dtype.kind == "f" else np.clip(total >> row.shift, 0, np.iinfo(dtype).max)
