"""Formats and matrices as the build options of CUDA and OpenCL kernels."""

from typing import Annotated, Any, NamedTuple

from opkernels._core.dtypes import DType
from opkernels._core.structs import PER_CALL, CType, Repeated
from opkernels._kernels.pixels.formats import Format
from opkernels._kernels.pixels.frame import Pitches
from opkernels._kernels.pixels.matrix import Matrix


class DeviceFrame(NamedTuple):
    """A frame in a CUDA kernel's struct. `Frame.locator` gives both fields."""

    planes: Annotated[Any, Repeated(CType.pointer("Sample"), 3)]
    pitches: Pitches


PER_CALL_FRAME = DeviceFrame([PER_CALL] * 3, PER_CALL)
_NUMBER = CType("Number", "i", 4)  # It is a float if the samples are.


class DeviceRow(NamedTuple):
    """A `matrix.Row`, as an element of the initialiser MATRIX."""

    weights: Annotated[Any, Repeated(_NUMBER, 4)]
    offset: Annotated[Any, _NUMBER]
    shift: int
    feedback: int


def format_defines(prefix: str, fmt: Format) -> dict[str, object]:
    values = {"LAYOUT": fmt.layout, "CHANNELS": len(fmt.channels), "LUMA_AT": fmt.luma_at}
    return {f"{prefix}_{name}": value for name, value in values.items()}


def reader_defines(fmt: Format, dtype: DType, matrix: Matrix) -> dict[str, object]:
    """What kernels_cuda/image/image.cuh and kernels_cl/image/image.clh need."""
    rows = tuple(
        DeviceRow((*r.weights, 0, 0, 0)[:4], r.offset, r.shift, r.feedback) for r in matrix.rows
    )
    floats = dtype.kind == "f"
    return {
        **format_defines("SRC", fmt),
        "SAMPLE": dtype,
        "FLOATS": floats,
        "UNUSED_BITS": 0 if floats else 8 * dtype.itemsize - fmt.bits,
        "MATRIX": rows,
        "FLOOR": matrix.floor,
    }
