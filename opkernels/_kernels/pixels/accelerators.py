"""This module turns a conversion into the macros of a CUDA or OpenCL build."""

import functools
import itertools
from typing import Annotated, Any, NamedTuple

from opkernels._backends import expression_code
from opkernels._core.expressions import INT, Number, Value, lifted, variable
from opkernels._core.structs import PER_CALL, CType, Repeated
from opkernels._kernels.pixels import pixel
from opkernels._kernels.pixels.cell import Cell, Row
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.formats import Component
from opkernels._kernels.pixels.frame import Pitches
from opkernels._kernels.pixels.pixel import number_of, sample


class DeviceFrame(NamedTuple):
    """This is a frame in a CUDA kernel's arguments. `Frame.locator` supplies both fields."""

    planes: Annotated[Any, Repeated(CType.pointer("void"), 3)]
    pitches: Pitches


PER_CALL_FRAME = DeviceFrame([PER_CALL] * 3, PER_CALL)


def sample_defines(c: Conversion) -> dict[str, object]:
    return {"SRC": c.dtype, "FLOATS": c.dtype.kind == "f"}


def border_defines(c: Conversion) -> dict[str, object]:
    planes = c.dst.planes
    return sample_defines(c._replace(dtype=c.result)) | {
        "PLANES": len(planes),
        "STEP": planes[0].step,
    }


def cell_defines(c: Conversion, cell: Cell) -> dict[str, object]:
    """Return a cell's macros.

    CELL reads `GET(name, index)` and writes `PUT(name, index, value)`. EACH_INPUT(DO) and
    EACH_OUTPUT(DO) call DO for each row, with its name and then its fields: plane, rows, offset,
    step, before, after, and its plane's step, period, x_shift and y_shift.
    """

    def each(prefix: str, rows: tuple[Row, ...]) -> str:
        fields = ((row.plane, *row[2:], *row.layout) for row in rows)
        return " ".join(f"DO({prefix}{i}, {str(f)[1:-1]})" for i, f in enumerate(fields))

    names = [
        f"PUT(out{n}, {i}, {{}})" for n, row in enumerate(cell.results) for i in range(len(row))
    ]
    code = expression_code.statements(list(itertools.chain(*cell.results)), names)
    for n, row in enumerate(cell.inputs):
        code = code.replace(f"SAMPLE({row.plane}, {row.offset},", f"GET(in{n},")
    return sample_defines(c) | {
        "DST": c.result,
        "EACH_INPUT(DO)": each("in", cell.inputs),
        "EACH_OUTPUT(DO)": each("out", cell.outputs),
        "CELL": code,
    }


@functools.lru_cache(64)
def pixel_defines(c: Conversion) -> dict[str, object]:
    """Return PIXEL, which sets `colour[c]` for each channel of the pixel at `y` and `x`.

    It reads `VARIABLE(name)` for those two and for the frame's `height` and `width`, and
    `FETCH(plane, offset, row, start)` for a sample.
    """

    def fetch(plane: int, row: Number, start: Number, offset: int) -> Value:
        return sample(c, "fetch", (row, start), (plane, offset))

    y, x, height, width = (variable(name, INT) for name in ("y", "x", "height", "width"))
    colour = pixel.colour(c, fetch, (height, width), y, x)
    return sample_defines(c) | {"PIXEL": _setting_colour(c, colour)}


@functools.lru_cache(64)
def component_defines(c: Conversion) -> dict[str, object]:
    """Return TRANSFORM, which sets `colour[c]` from one pixel's `COMPONENT(i)`, and their places.

    Components share a 32-bit word if all the samples that repeat in their plane fit in one.
    """
    parts, planes = c.src.components, c.src.planes
    owners = [part.plane for part in parts]

    def load(part: Component, row: int, column: int) -> Value:
        return sample(c, "component", (), (parts.index(part),))

    def word(i: int) -> int:
        return owners.index(owners[i]) if planes[owners[i]].period * c.dtype.itemsize <= 4 else i

    colour = [
        pixel.saturated(pixel.stored(c, load, part, 0, 0), c.result) for part in c.dst.components
    ]
    return {
        "SRC_CHANNELS": len(parts),
        "Y_SHIFT": c.src.y_shift,
        "COMPONENTS": tuple((*part[1:5], word(i)) for i, part in enumerate(parts)),
        "TRANSFORM": _setting_colour(c, colour),
    }


def _setting_colour(c: Conversion, colour: list[Number]) -> str:
    names = [f"colour[{i}] = {{}}" for i in range(len(colour))]
    return expression_code.statements([lifted(x, number_of(c.dtype)) for x in colour], names)
