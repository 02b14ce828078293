"""Grid sampling interpolates NHWC maps at (x, y) coordinates, in which the map spans -1 to 1.

The grid is (N, height, width, 2), and may be of another float type than the maps. The padding rule
applies to each tap. A NaN coordinate gives NaN.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOATS
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.param import BaseParam, one_of
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.indexing import family
from opkernels._kernels.indexing.family import GROUP, Indexing
from opkernels._runtime.operator import Input

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
PADDINGS = ("zeros", "border", "reflection")
FARTHEST = 1 << 24  # Positions are clamped to so many pixels, past which float32 skips some.
SHARPNESS = -0.75


@dataclass(frozen=True)
class Problem(family.Problem):
    taps: int
    padding: str
    align_corners: bool

    def reference(self, *arrays: Any) -> np.ndarray:
        maps, grid = (array.astype(np.float64) for array in arrays)
        images, result = np.arange(len(maps))[:, None, None], np.zeros(self.result.shape)
        columns = self._taps(grid[..., 0], maps.shape[2])
        for y, y_weight in self._taps(grid[..., 1], maps.shape[1]):
            for x, x_weight in columns:
                term = maps[images, y, x] * (y_weight * x_weight)[..., None]
                result += np.where(((y >= 0) & (x >= 0))[..., None], term, 0)
        return np.where(np.isnan(grid).any(-1, keepdims=True), np.nan, result)

    def _taps(self, given: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each tap's pixels, which are -1 where it reads zero, and its weights."""
        aligned, taps = self.align_corners, []
        at = ((given + 1) * (size - aligned) - (not aligned)) / 2
        at = np.nan_to_num(at).clip(-FARTHEST, FARTHEST)
        first = np.rint(at) if self.taps == 1 else np.floor(at) + 1 - self.taps // 2
        for i in (first.astype(np.int64) + tap for tap in range(self.taps)):
            d, a = abs(at - i), SHARPNESS
            cubic = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
            if self.padding == "reflection":
                i = i % (period := max(2 * (size - aligned), 1))
                i = np.where(i < size, i, period - i - (not aligned))
            inside = i.clip(0, size - 1)
            pixels = np.where((i == inside) | (self.padding != "zeros"), inside, -1)
            taps.append((pixels, {1: np.ones_like(d), 2: 1 - d, 4: cubic}[self.taps]))
        return taps


class Param(BaseParam):
    """The settings are those of PyTorch's `grid_sample`."""

    method: str
    padding: str
    align_corners: bool

    def __init__(self, method: str, padding: str, align_corners: bool) -> None:
        self._freeze(
            method=one_of("mode", method, tuple(TAPS)),
            padding=one_of("padding_mode", padding, PADDINGS),
            align_corners=align_corners,
        )

    def _problem(self, maps: TensorSpec, grid: TensorSpec) -> Problem:
        if len(maps.shape) != 4 or len(grid.shape) != 4 or grid.shape[::3] != (maps.shape[0], 2):
            raise ValueError(
                f"its grid must be ({maps.shape[0]}, height, width, 2), not {grid.shape}"
            )
        if not all(0 < size <= FARTHEST for size in maps.shape[1:3]):
            raise ValueError(f"the sides of its maps must be from 1 to {FARTHEST:,}")
        result = TensorSpec((*grid.shape[:3], maps.shape[3]), maps.dtype)
        return Problem((maps, grid), result, TAPS[self.method], self.padding, self.align_corners)


class Sizes(NamedTuple):
    height: Index
    width: Index
    channels: Index
    points: Index  # in all the images
    points_per_image: Index
    padding: Index
    aligned: Index
    block: Index  # points per task on the CPU, and otherwise channels per thread

    @classmethod
    def of(cls, p: Problem, block: int) -> "Sizes":
        points = (math.prod(p.result.shape[i:3]) for i in (0, 1))
        settings = PADDINGS.index(p.padding), p.align_corners, block
        return cls._make((*p.operands[0].shape[1:], *points, *settings))


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    grid: Annotated[Array, CType.pointer("const GRID")]
    sizes: Sizes


class _Blocks(Indexing):
    def prepare(self, p: Problem, param: Any, device: Cpu) -> Launch:
        isa, threads, _ = device.traits
        sizes = Sizes.of(p, ceil_div(1 << 14, p.result.shape[3] + 32))
        kernel = self.function("sample", isa, p.dtype, p.operands[1].dtype, p.taps)
        parallel = Parallel(kernel, sizes, ceil_div(sizes.points, sizes.block), threads)
        return family.on_cpu(parallel, 256 * parallel.threads)


class _Points(Indexing):
    def sources(self, p: Problem) -> tuple[Source]:
        width = 8 if self.device == "opencl" else 1 if p.result.shape[3] % 4 else 4
        types = {"SRC": p.dtype, "DST": p.dtype, "GRID": p.operands[1].dtype}
        return (self.source(TAPS=p.taps, WIDTH=width, **types),)

    def prepare(self, p: Problem, param: Any, device: Accelerator) -> Launch:
        (source,) = self.sources(p)
        sizes = Sizes.of(p, 256 if device.is_cpu else source.constant("WIDTH"))
        items = sizes.points * ceil_div(sizes.channels, sizes.block)
        arguments = Arguments(PER_CALL, PER_CALL, PER_CALL, sizes)
        bind = device.binder(source, items, 8 if device.is_cpu else GROUP, arguments)
        return Launch(lambda src, dst, _: bind(dst, *src))


OPERATOR = family.operator(
    Param,
    [
        _Blocks("sample", "cpu", "blocks", FLOATS),
        *(_Points("sample", device, "points", FLOATS) for device in SUFFIXES),
    ],
    [Input("maps"), Input("grid")],
)
