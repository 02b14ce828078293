"""This module traces a conversion over one cell: the smallest block of pixels that repeats.

A kernel then needs to know nothing of formats. It walks along the cell's input and output rows, and
gives the formula the samples that it asks for. A line is a row of cells.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from opkernels._core.expressions import Value, in_order, lifted
from opkernels._kernels.pixels import pixel
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.formats import Component, Format, Plane


class Row(NamedTuple):
    """Line n has this row at n * rows + offset in its plane, and a cell has `step` of its samples.

    A cell also reads up to `before` and `after` samples of its neighbours. A row or a sample beyond
    the plane stands for the nearest one of its kind, and is never written.
    """

    plane: int
    layout: Plane
    rows: int
    offset: int
    step: int
    before: int = 0
    after: int = 0


class Cell(NamedTuple):
    """The formula's inputs are nodes named "sample", set to (plane, row's offset, index)."""

    height: int
    width: int
    inputs: tuple[Row, ...]
    outputs: tuple[Row, ...]
    results: tuple[tuple[Value, ...], ...]  # the samples of each output row, not yet saturated


def size_of(c: Conversion) -> tuple[int, int]:
    """Return the cell's height and width, in pixels."""
    height = 2 if c.src.y_shift or c.dst.y_shift or c.src.mosaic else 1
    width = 2 if c.src.x_shift or c.dst.x_shift or c.src.mosaic else 1
    return height, width


@functools.lru_cache(64)
def traced(c: Conversion, height: int = 0, width: int = 0) -> Cell:
    """Return the conversion's cell, or one of the size given.

    A cell of 4:2:0 can be one row high only if its chroma is "nearest".
    """
    height, width = height or size_of(c)[0], width or size_of(c)[1]

    def load(part: Component, row: int, column: int) -> Value:
        return pixel.sample(c, "sample", (), (part.plane, row, column * part.step + part.offset))

    def row_of(fmt: Format, plane: int, offset: int) -> Row:
        layout = fmt.planes[plane]
        return Row(plane, layout, layout.rows(height), offset, layout.columns(width) * layout.step)

    written: dict[tuple[int, int], dict[int, Value]] = {}
    for part in c.dst.components:
        ys, xs = range(0, height, 1 + part.y_shift), range(0, width, 1 + part.x_shift)
        for y, x in itertools.product(ys, xs):
            row = written.setdefault((part.plane, y >> part.y_shift), {})
            value = pixel.stored(c, load, part, y, x)
            row[(x >> part.x_shift) * part.step + part.offset] = lifted(
                value, pixel.number_of(c.dtype)
            )
    results = tuple(tuple(row[i] for i in sorted(row)) for row in written.values())

    read: dict[tuple[int, int], list[int]] = {}
    for value in in_order(itertools.chain(*results)):
        if value.op == "sample":
            read.setdefault(value.setting[:2], []).append(value.setting[2])
    inputs = []
    for place, indices in sorted(read.items()):
        source = row_of(c.src, *place)
        before, after = np.maximum([-min(indices), max(indices) + 1 - source.step], 0).tolist()
        inputs.append(source._replace(before=before, after=after))
    outputs = tuple(row_of(c.dst, *place) for place in written)
    return Cell(height, width, tuple(inputs), outputs, results)
