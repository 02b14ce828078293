"""These kernel helpers find a line's rows, and stage the cells at its ends through the stack."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import address_of, inline, pointer_to, rows, rowwise
from opkernels._backends.cpu.simd import (
    load,
    load_part,
    prefetch,
    prefetch_to_l1,
    store,
    store_part,
)
from opkernels._core.dtypes import DType
from opkernels._kernels.pixels.cell import Row

PREFETCH_BYTES = 2048  # the prefetch distance along a row


def row_finder(sample: type) -> Any:
    @inline
    def find(frame: Longs, plane: int, image: int, y: int) -> Any:
        """Return the start of a plane's row `y`. cpu/frame.py packs `frame`."""
        pitch = frame + (3 + 3 * plane)
        return pointer_to(sample, frame[plane]) + (pitch[0] + y * pitch[1] + image * pitch[2])

    return find


class Rows:
    """These helpers act on a tuple of pointers, with one for each of a cell's input or output rows.

    A staged copy has room for `cells`, with `margin` more on either side.
    """

    def __init__(self, listed: Sequence[Row], dtype: DType, cells: int, margin: int = 0) -> None:
        self._sample, self._count = dtype.numpy.type, len(listed)
        self._listed, self._cells, self._margin = listed, cells, margin
        self._vector = 64 // dtype.itemsize
        self._steps = tuple(row.step for row in listed)
        self._pixels = tuple(row.layout.step for row in listed)
        self._x_shifts = tuple(row.layout.x_shift for row in listed)

    def locator(self) -> Any:
        find = row_finder(self._sample)
        planes, _, counts, offsets, *_ = zip(*self._listed, strict=True)
        shifts = tuple(row.layout.y_shift for row in self._listed)

        @rowwise
        def start(frame: Longs, plane: int, image: int, y: int) -> Any:
            return find(frame, plane, image, y)

        @rowwise
        def number(line: int, count: int, offset: int, height: int, shift: int) -> int:
            return max(min(line * count + offset, (height - 1) >> shift), 0)

        @inline
        def locate(frame: Longs, image: int, line: int, height: int) -> Any:
            return start(frame, planes, image, number(line, counts, offsets, height, shifts))

        return locate

    def mover(self) -> Any:
        steps = self._steps

        @inline
        def moved(starts: Any, cells: int) -> Any:
            return _moved(starts, steps, cells)

        return moved

    def prefetcher(self, distance: int = PREFETCH_BYTES) -> Any:
        sizes = tuple(step * self._cells * 64 // self._vector for step in self._steps)

        @rowwise
        def prefetch_row(start: Any, size: int) -> None:
            for at in range(0, size, 64):
                prefetch_to_l1(pointer_to(np.uint8, start) + (at + distance))

        @inline
        def prefetch_all(starts: Any) -> None:
            prefetch_row(starts, sizes)

        return prefetch_all

    def aligner(self) -> Any:
        """Return a helper that counts the cells since the first row was last on a cache line.

        It gives 0 if a step's cells do not fill whole lines.
        """
        size = self._steps[0] * 64 // self._vector
        unit = math.gcd(size, 64)
        period = 64 // unit if unit * self._cells >= 64 else 1
        inverse = pow(size // unit, -1, period)

        @inline
        def past_a_line(starts: Any) -> int:
            return address_of(starts[0]) // unit * inverse % period

        return past_a_line

    def spares(self) -> tuple[type, int, Any]:
        """Return the arguments of `on_stack`, and a helper that gives each row its part of that.

        The helper cannot allocate it, since its own stack frame ends when it returns.
        """
        count, lead = self._count, self._margin * self._vector
        pitch = max(self._steps) * self._cells + 2 * (lead + self._vector)

        @inline
        def divided(area: Any) -> Any:
            return _moved(area + lead, rows(count), pitch)

        return self._sample, count * pitch, divided

    def stager(self) -> Any:
        steps, pixels, shifts, vector = self._steps, self._pixels, self._x_shifts, self._vector
        periods, cells, margin = (
            tuple(r.layout.period for r in self._listed),
            self._cells,
            self._margin,
        )

        @rowwise
        def stage_row(dst: Any, src: Any, x: int, step: int, period: int, length: int) -> None:
            first, room = x * step, (cells + margin) * step
            rest = length - first
            for i in range(0, min(rest, room), vector):
                store(dst + i, load_part(src + (first + i), vector, rest - i))
            for i in range(rest, min(rest + -rest % step + margin * step, room)):
                dst[i] = src[length - period + (i - rest) % period]
            for i in range(-margin * step, 0):
                dst[i] = src[first + i if x else i % period]

        @inline
        def stage(spare: Any, starts: Any, x: int, width: int) -> None:
            """Copy the cells from `x` on, and repeat the rows' ends beyond them."""
            stage_row(spare, starts, x, steps, periods, _length(width, shifts, pixels))

        return stage

    def unstager(self) -> Any:
        vector, cells = self._vector, self._cells
        steps, pixels, shifts = (each[::-1] for each in (self._steps, self._pixels, self._x_shifts))

        @rowwise
        def unstage_row(dst: Any, src: Any, x: int, step: int, length: int) -> None:
            count = min(length - x * step, cells * step)
            for i in range(0, count, vector):
                store_part(dst + (x * step + i), load(src + i, vector), count - i)

        @inline
        def unstage(starts: Any, spare: Any, x: int, width: int) -> None:
            """Copy what the rows have room for. Like a step, this writes the first row last."""
            unstage_row(starts[::-1], spare[::-1], x, steps, _length(width, shifts, pixels))

        return unstage


@rowwise
def _moved(start: Any, step: int, count: int) -> Any:
    return start + step * count


@rowwise
def _length(width: int, shift: int, step: int) -> int:
    return ((width + shift) >> shift) * step


@rowwise
def prefetch_ahead(start: Any, size: int, distance: int) -> None:
    for at in range(0, size, 64):
        prefetch(pointer_to(np.uint8, start) + (at + distance))
