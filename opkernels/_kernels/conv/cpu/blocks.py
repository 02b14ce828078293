"""This module lays out the patch that holds a block's input, and helps to choose block sizes."""

import functools
from collections.abc import Sequence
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
        stride, reach = axis.stride, axis.reach
        if unit_stride:
            reach = (reach - 1) // stride + 1
            usual = stride, 1, stride, 1, reach, outputs + reach - 1
        else:
            usual = 1, 1, 1, stride, reach, (outputs - 1) * stride + reach
        if axis.taps * outputs < usual[0] * usual[-1]:
            return cls(axis.taps, axis.dilation, stride, 1, 1, outputs)
        return cls(*usual)

    @property
    def size(self) -> int:
        return self.bands * self.length

    def as_bands(self, pitch: int) -> Bands:
        return Bands(self.bands, self.spacing, self.step, self.stride, self.reach, pitch)

    def offsets(self, axis: Axis, band_pitch: int, pitch: int) -> list[int]:
        """Return the offset of each tap's input for the first output."""
        if self.reach == 1 and self.bands == axis.taps and self.spacing == axis.dilation:
            return [tap * band_pitch for tap in range(axis.taps)]
        places = range(0, axis.reach, axis.dilation)
        return [at % self.step * band_pitch + at // self.step * pitch for at in places]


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

        channel_pitch, column_pitch = (pitch, 1) if planar else (1, pitch)
        taps = y.offsets(p.y, down.pitch, row), x.offsets(p.x, band, column_pitch)
        return cls(blocks, images * image + 2 * LINE, _offsets(channels, channel_pitch, *taps))

    @classmethod
    def in_place(cls, p: Problem, images: int, rows: int, columns: int, channels: int) -> "Patch":
        """Describe the NHWC source itself as the patch. The kernel must handle any padding."""
        pitch = p.src_pixel_stride
        y, x = (Bands(1, 1, 1, axis.stride, axis.reach, 0) for axis in (p.y, p.x))
        row, counts = p.x.size * pitch, (ceil_div(p.y.out, rows), ceil_div(p.x.out, columns))
        blocks = Blocks(images, rows, columns, *counts, y, x, p.y.size * row, row, pitch)
        down, across = p.y.dilation * row, p.x.dilation * pitch
        planes = range(0, p.z.reach * blocks.image_pitch, p.z.dilation * blocks.image_pitch)
        lines = [plane + tap * down for plane in planes for tap in range(p.y.taps)]
        return cls(blocks, 0, _offsets(channels, 1, lines, range(0, p.x.taps * across, across)))


def _offsets(channels: int, pitch: int, down: Sequence[int], across: Sequence[int]) -> np.ndarray:
    starts = np.arange(0, channels * pitch, pitch, dtype=np.int64)[:, None]
    if len(down) == len(across) == 1:  # The first tap's offset is 0.
        return starts
    return starts + np.add.outer(down, across).ravel()


def odd_line_pitch(floats: int) -> int:
    """Round a pitch up to an odd number of cache lines, to spread rows over the cache's sets."""
    return (ceil_div(floats, LINE) | 1) * LINE


@functools.lru_cache(1024)
def splits(total: int, most: int | None = None) -> tuple[int, ...]:
    """Return the sizes up to `most` that cut `total` into 1, 2, 3, 4, 6, 8, 12 ... even parts."""
    sizes = {-(-total // (n << power)) for power in range(total.bit_length() + 1) for n in (1, 3)}
    return tuple(sorted([size for size in sizes if most is None or size <= most], reverse=True))


def finishing_time(task: float, tasks: int, threads: int) -> float:
    """Estimate the time that `threads` threads need for `tasks` tasks that each take `task`.

    The last tasks rarely end together, so a tenth of a task is added for the wait.
    """
    return task * (-(-tasks // threads) + 0.1 * (threads > 1))
