"""First layers on tensor cores: the launcher of kernels_cuda/conv_gemm_patch.cu."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels.conv import cuda
from opkernels.conv.param import Param
from opkernels.conv.problem import Problem
from opkernels.conv_gemm import cuda_slices
from opkernels.conv_gemm.cuda_slices import SLICE, Panel
from opkernels.runtime.cuda.arguments import ints
from opkernels.runtime.cuda.traits import Traits
from opkernels.runtime.integers import ceil_div
from opkernels.runtime.kernel import Kernel, Launch, register
from opkernels.runtime.sources import Source

# Pixels by output channels, and how many blocks the registers let share a processor
TILES = [(64, 32, 5), (64, 64, 4), (128, 32, 4), (128, 64, 3), (256, 32, 3), (128, 96, 2)]
COLUMNS, THREADS = 16, 128
UNIT = 8  # bytes of a pixel's channels


@dataclass(frozen=True, repr=False)
class Gemm(Kernel):
    height: int
    width: int
    blocks: int
    family, device = "conv", "cuda"
    dtypes = tuple(cuda.ELEMENTS)

    @property
    def name(self) -> str:
        return f"gemm_patch_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return COLUMNS, self.width, 4

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if self._shared_bytes(problem) > traits.shared_bytes:
            return "its weights and its patch of inputs do not fit in shared memory"
        return cuda_slices.refusal(problem, traits)

    def cost(self, problem: Problem, traits: Traits) -> float:
        p = problem
        rounds = ceil_div(self._tiles(p) * self._columns(p), traits.processors)
        return 2.5 + rounds * (_slices(p) * self.height * self.width / 100000 + 0.5)

    def sources(self, problem: Problem) -> Iterator[Source]:
        return (self._source(problem, form) for form in cuda_slices.formats(problem))

    def prepare(self, problem: Problem, param: Param, device: Any) -> Launch:
        p, columns = problem, self._columns(problem)
        form, layer = cuda_slices.tensor_layer(p, param, device, self._panel, _by_unit)
        most = max(self._sharing(p, device.traits) * device.traits.processors // columns, 1)
        blocks = min(self._tiles(p), most) * columns
        launch = device.launcher(
            self._source(p, form), blocks, THREADS, self._shared_bytes(p), dependent=True
        )
        sizes = ints(_slices(p), _units(p), *self._patch(p), *self._grid(p))
        return cuda.single(launch, layer + sizes)

    def _grid(self, p: Problem) -> tuple[int, int]:
        """An image's tiles, across and down."""
        return ceil_div(p.x.out, COLUMNS), ceil_div(p.y.out, self.height // COLUMNS)

    def _tiles(self, p: Problem) -> int:
        across, down = self._grid(p)
        return p.batch * across * down

    def _columns(self, p: Problem) -> int:
        return p.groups * ceil_div(p.group_out, self.width)

    def _patch(self, p: Problem) -> tuple[int, int]:
        lines = self.height // COLUMNS
        return (lines - 1) * p.y.stride + p.y.reach, (COLUMNS - 1) * p.x.stride + p.x.reach

    def _shared_bytes(self, p: Problem) -> int:
        height, width = self._patch(p)
        weights = _slices(p) * (cuda_slices.slice_bytes(p, self.width) + 4 * SLICE // UNIT)
        return weights + height * width * _units(p) * UNIT

    def _sharing(self, p: Problem, traits: Traits) -> int:
        return min(self.blocks, (traits.shared_bytes + 1024) // (self._shared_bytes(p) + 1024))

    @property
    def _panel(self) -> Panel:
        return Panel(self.width, self.width)

    def _source(self, p: Problem, form: str) -> Source:
        defines = self._panel.defines(p, form)
        return Source.of("conv_gemm_patch.cu", **defines, BM=self.height, BLOCKS=self.blocks)


def _by_unit(weight: np.ndarray) -> np.ndarray:
    """A thread reads one unit, which `mma` takes for four bytes in each half of the slice."""
    groups, out, size = *weight.shape[:2], weight.itemsize
    units = cuda_slices.filled(weight, 3, UNIT // size).reshape(groups, out, -1)
    slices = cuda_slices.filled(units, 2, SLICE // size).reshape(groups, out, -1, 4, 2, 4 // size)
    return slices.swapaxes(3, 4).reshape(groups, out, -1)


def _units(p: Problem) -> int:
    return ceil_div(p.group_in * p.dtype.itemsize, UNIT)


def _slices(p: Problem) -> int:
    return ceil_div(p.taps * _units(p) * UNIT, SLICE)


KERNELS = register(*(Gemm(*tile) for tile in TILES))
