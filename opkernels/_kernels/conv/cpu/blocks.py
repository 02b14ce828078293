"""This module lays out the patch that holds a block's input, and helps to choose block sizes."""

import functools
from typing import NamedTuple

import numpy as np

from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div
from opkernels._kernels.conv.cpu.abi import LINE, Bands, Blocks
from opkernels._kernels.conv.problem import Problem


class Window(NamedTuple):
    """A Window is one axis of a patch: one band of pixels, or several that take every `step`th.

    Where stride or dilation skip pixels that no tap reads, each tap gets its own band, so the patch
    stays small however large the stride or dilation is. Where neighbouring outputs must read
    neighbouring inputs (`unit_stride`), each phase of the stride gets its own band. The fields are
    those of `abi.Bands`.
    """

    bands: int
    spacing: int
    step: int
    stride: int
    reach: int
    length: int  # of a band

    @classmethod
    def of(cls, axis: Axis, outputs: int, unit_stride: bool = False) -> "Window":
        if unit_stride:
            reach = (axis.reach - 1) // axis.stride + 1
            usual = cls(axis.stride, 1, axis.stride, 1, reach, outputs + reach - 1)
        else:
            usual = cls(1, 1, 1, axis.stride, axis.reach, (outputs - 1) * axis.stride + axis.reach)
        by_tap = cls(axis.taps, axis.dilation, axis.stride, 1, 1, outputs)
        return by_tap if by_tap.size < usual.size else usual

    @property
    def size(self) -> int:
        return self.bands * self.length

    def as_bands(self, pitch: int) -> Bands:
        return Bands(self.bands, self.spacing, self.step, self.stride, self.reach, pitch)

    def places(self, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
        """Return each tap's band, and the position in that band of the first output's input."""
        taps = np.arange(axis.taps)
        if self.reach == 1 and self.bands == axis.taps and self.spacing == axis.dilation:
            return taps, 0 * taps
        return taps * axis.dilation % self.step, taps * axis.dilation // self.step


class Patch(NamedTuple):
    """A patch holds `channels` channels of input for `images` × `rows` × `columns` outputs."""

    blocks: Blocks
    size: int  # in elements, with room for vectors that run past the end
    offsets: np.ndarray  # (channels, taps): the offset of each input from the window's start

    @classmethod
    def of(
        cls,
        p: Problem,
        images: int,
        rows: int,
        columns: int,
        channels: int,
        *,
        planar: bool,
        unit_stride: bool = False,
    ) -> "Patch":
        y, x = Window.of(p.y, rows, unit_stride), Window.of(p.x, columns, unit_stride)
        row = x.length if planar else odd_line_pitch(x.length * channels)
        band = y.length * row
        area = y.bands * x.bands * band
        pitch = odd_line_pitch(area + LINE) if planar else channels
        image = channels * pitch if planar else area
        down, across = y.as_bands(x.bands * band), x.as_bands(band)
        counts = ceil_div(p.y.out, rows), ceil_div(p.x.out, columns)
        blocks = Blocks(images, rows, columns, *counts, down, across, image, row, pitch)

        (y_band, y_place), (x_band, x_place) = y.places(p.y), x.places(p.x)
        channel_pitch, column_pitch = (pitch, 1) if planar else (1, pitch)
        taps = np.add.outer(
            y_band * down.pitch + y_place * row, x_band * band + x_place * column_pitch
        )
        offsets = np.add.outer(np.arange(channels) * channel_pitch, taps.ravel())
        return cls(blocks, images * image + 2 * LINE, offsets.astype(np.int64))

    @classmethod
    def in_place(cls, p: Problem, images: int, rows: int, columns: int, channels: int) -> "Patch":
        """Describe the NHWC source itself as the patch. The kernel must handle any padding."""
        pitch = p.src_pixel_stride
        y, x = (Bands(1, 1, 1, axis.stride, axis.reach, 0) for axis in (p.y, p.x))
        row, counts = p.x.size * pitch, (ceil_div(p.y.out, rows), ceil_div(p.x.out, columns))
        blocks = Blocks(images, rows, columns, *counts, y, x, p.y.size * row, row, pitch)
        down, across = p.y.dilation * row, p.x.dilation * pitch
        taps = [r * down + s * across for r in range(p.y.taps) for s in range(p.x.taps)]
        return cls(blocks, 0, np.arange(channels, dtype=np.int64)[:, None] + taps)


def odd_line_pitch(floats: int) -> int:
    """Round a pitch up to an odd number of cache lines, to spread rows over the cache's sets."""
    return (ceil_div(floats, LINE) | 1) * LINE


@functools.lru_cache(1024)
def splits(total: int, most: int | None = None) -> tuple[int, ...]:
    """Return the sizes up to `most` that cut `total` into 1, 2, 3, 4, 6, 8, 12 ... even parts."""
    sizes = {-(-total // (n << power)) for power in range(total.bit_length() + 1) for n in (1, 3)}
    return tuple(sorted([size for size in sizes if most is None or size <= most], reverse=True))


def even_part(total: int, most: int, unit: int = 1) -> int:
    """Return the size that cuts `total` evenly into the fewest parts of at most about `most`.

    The size is a multiple of `unit`, unless it is the whole of `total`.
    """
    parts = ceil_div(total, max(most // unit, 1) * unit)
    return min(total, ceil_div(ceil_div(total, parts), unit) * unit)


def finishing_time(task: float, tasks: int, threads: int) -> float:
    """Estimate the time that `threads` threads need for `tasks` tasks that each take `task`.

    The last tasks rarely end together, so a tenth of a task is added for the wait.
    """
    return task * (-(-tasks // threads) + 0.1 * (threads > 1))
