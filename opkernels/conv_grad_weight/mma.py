"""Launch kernels_cuda/conv/grad_mma.cu, which sums a weight gradient on tensor cores."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import FLOAT32, FLOATS, DType
from opkernels._core.geometry import BORDERS
from opkernels._core.integers import ceil_div, even_part
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType
from opkernels._core.tensor import Array
from opkernels._kernels.conv.cuda.formats import SLICE, formats_of
from opkernels._kernels.conv.cuda.kernel import tensor_slowness
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._kernels.conv.structs import Axis
from opkernels.conv_grad_weight.param import Problem, over_result
from opkernels.conv_grad_weight.tensor_cores import (
    MAX_SLICES,
    OnTensorCores,
    PartialSums,
    padded_channels,
)

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

THREADS, STAGES, STEP_BYTES = 256, 4, 64
MAX_STEPS = MAX_SLICES * SLICE // STEP_BYTES


class Arguments(NamedTuple):
    sums: Annotated[Array, CType.pointer("float")]
    src: Annotated[Array, CType.pointer("const ELEMENT")]
    gradient: Annotated[Array, CType.pointer("const ELEMENT")]
    z: Axis
    y: Axis
    x: Axis
    border: int
    ins: int
    outs: int
    padded_ins: Divisor  # In the arrays, this and the next are whole pieces.
    padded_outs: int
    pixels: int
    split_pixels: int
    out_x: Divisor
    out_y: Divisor
    out_z: Divisor
    across: Divisor  # tiles
    down: Divisor
    groups: Divisor


@dataclass(frozen=True, repr=False)
class Mma(OnTensorCores):
    warps_down: int
    dtypes = FLOATS

    @property
    def name(self) -> str:
        return f"grad_weight_mma_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return 32, self.height, 16

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.capability >= 80 else f"it needs Ampere, not {traits.architecture}"

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem.layer
        if self._shared_bytes > traits.shared_bytes or (self._is_large and p.dtype == FLOAT32):
            return "its tile is too large for this dtype or this card"
        return super().refusal(problem, traits)

    def microseconds(self, problem: Problem, traits: Traits) -> float:
        return self._best_split(problem.layer, traits)[0]

    def sources(self, problem: Problem) -> Iterator[Source]:
        p = problem.layer
        yield Source.of(
            "conv/grad_mma.cu", ELEMENT=p.dtype, FORMAT=formats_of(p.dtype, p.precision)[0],
            BM=self.height, BN=self.width, WARPS_M=self.warps_down, VOLUME=p.is_volume,
            BORDERED=p.border != "zeros", BLOCKS=self._resident(p),
        )  # fmt: skip
        yield from super().sources(problem)

    def partial_sums(self, problem: Problem, device: "CudaDevice", dtype: DType) -> PartialSums:
        p, source = problem.layer, next(self.sources(problem))
        pixels = self._best_split(p, device.traits)[1]
        splits, pack = ceil_div(p.pixels, pixels), packer(self._arguments(p, pixels))
        blocks = self._tiles(p) * splits
        launch = device.launcher(source, blocks, THREADS, self._shared_bytes, dependent=True)
        return PartialSums(lambda *starts: functools.partial(launch, pack(*starts)), splits)

    def _arguments(self, p: Forward, split_pixels: int) -> Arguments:
        (z, y, x), (down, across) = map(Axis.of, (p.z, p.y, p.x)), self._grid(p)
        return Arguments(
            PER_CALL, PER_CALL, PER_CALL, z, y, x, BORDERS.index(p.border), p.group_in, p.group_out,
            divisor(padded_channels(p)), padded_channels(over_result(p)), p.pixels, split_pixels,
            *map(divisor, (x.out, y.out, z.out, across, down, p.groups)),
        )  # fmt: skip

    def _best_split(self, p: Forward, traits: Traits) -> tuple[float, int]:
        """Return the estimated microseconds on an H100, and the pixels in a split."""
        step, tiles, area = STEP_BYTES // p.dtype.itemsize, self._tiles(p), self.height * self.width
        products = 3 if formats_of(p.dtype, p.precision) == ("TF32X3",) else 1
        step_time = 1.8e-5 * area * products * tensor_slowness(traits)
        step_time += 0.04 + 6e-4 * (self.height + self.width)
        steps = ceil_div(p.pixels, step)

        def timed(blocks_each: int) -> tuple[float, int]:
            wanted = max(blocks_each * traits.processors // tiles, 1)
            each = even_part(steps, min(max(ceil_div(steps, wanted), STAGES), MAX_STEPS))
            blocks = tiles * ceil_div(steps, each)
            rounds = ceil_div(blocks, traits.processors)
            alone = 1.25 if min(rounds, self._resident(p)) == 1 and not self._is_large else 1
            return 5 + rounds * (each + 2) * step_time * alone + blocks * area / 4e5, each * step

        return min(map(timed, (1, 2, 4)))

    @property
    def _is_large(self) -> bool:
        return self.height * self.width > 128 * 128

    def _resident(self, p: Forward) -> int:
        return 1 if self._is_large or p.dtype == FLOAT32 else 2

    def _grid(self, p: Forward) -> tuple[int, int]:
        return ceil_div(p.group_out, self.height), ceil_div(p.taps * padded_channels(p), self.width)

    def _tiles(self, p: Forward) -> int:
        down, across = self._grid(p)
        return p.groups * down * across

    @property
    def _shared_bytes(self) -> int:
        return STAGES * STEP_BYTES * (self.height + self.width + 16)


TILES = [
    (128, 256, 2),
    (128, 128, 2),
    (64, 256, 1),
    (128, 64, 4),
    (64, 64, 2),
    (32, 256, 1),
    (16, 128, 1),
]
KERNELS = tuple(Mma(*tile) for tile in TILES)
