"""This module turns pixel formats and colour matrices into CUDA and OpenCL build options."""

from typing import Annotated, Any, NamedTuple

from opkernels._core.dtypes import DType
from opkernels._core.structs import PER_CALL, CType, Repeated
from opkernels._kernels.pixels.formats import Format
from opkernels._kernels.pixels.frame import Pitches
from opkernels._kernels.pixels.matrix import Matrix


class DeviceFrame(NamedTuple):
    """This is a frame in a CUDA kernel's arguments. `Frame.locator` supplies both fields."""

    planes: Annotated[Any, Repeated(CType.pointer("Sample"), 3)]
    pitches: Pitches


PER_CALL_FRAME = DeviceFrame([PER_CALL] * 3, PER_CALL)
_NUMBER = CType("Number", "i", 4)  # Device code defines Number as float if the samples are floats.


class DeviceRow(NamedTuple):
    """This is a `matrix.Row` in device code. The macro MATRIX initialises an array of them."""

    weights: Annotated[Any, Repeated(_NUMBER, 4)]
    offset: Annotated[Any, _NUMBER]
    shift: int
    feedback: int


def format_defines(prefix: str, fmt: Format) -> dict[str, object]:
    values = {"LAYOUT": fmt.layout, "CHANNELS": len(fmt.channels), "LUMA_AT": fmt.luma_at}
    return {f"{prefix}_{name}": value for name, value in values.items()}


def reader_defines(fmt: Format, dtype: DType, matrix: Matrix) -> dict[str, object]:
    """Return the macros that kernels_cuda/image/image.cuh and kernels_cl/image/image.clh need."""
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
