"""Formats and matrices as the build options of CUDA and OpenCL kernels."""

import numpy as np

from opkernels._kernels.pixels.formats import Format
from opkernels._kernels.pixels.matrix import Matrix

CUDA_TYPES = {"uint8": "Byte", "uint16": "Word", "float16": "Half", "float32": "float"}
OPENCL_TYPES = {"uint8": "uchar", "uint16": "ushort", "float16": "half", "float32": "float"}


def format_defines(prefix: str, fmt: Format) -> dict[str, object]:
    values = {"LAYOUT": fmt.layout, "CHANNELS": len(fmt.channels), "LUMA_AT": fmt.luma_at}
    return {f"{prefix}_{name}": value for name, value in values.items()}


def reader_defines(fmt: Format, dtype: np.dtype, matrix: Matrix) -> dict[str, object]:
    """What kernels_cuda/image/image.cuh and kernels_cl/image/image.clh need, but for the type of a sample."""
    rows = tuple(((*r.weights, 0, 0, 0)[:4], r.offset, r.shift, r.feedback) for r in matrix.rows)
    floats = dtype.kind == "f"
    return {
        **format_defines("SRC", fmt),
        "FLOATS": floats,
        "UNUSED_BITS": 0 if floats else 8 * dtype.itemsize - fmt.bits,
        "MATRIX": rows,
        "FLOOR": matrix.floor,
    }
