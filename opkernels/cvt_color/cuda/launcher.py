"""Launch kernels_cuda/image/cvt_color.cu."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, address, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import UINT8, DType
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.pixels import cell
from opkernels._kernels.pixels.accelerators import (
    PER_CALL_FRAME,
    DeviceFrame,
    border_defines,
    cell_defines,
)
from opkernels._kernels.pixels.conversion import Conversion
from opkernels.cvt_color.param import DTYPES, Param, Problem, Sizes

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

WARPS = 4
BORDER_THREADS = 128
WIDE_GAIN = 1.07  # The wide kernel is about this much faster for each lane, idle or not.


class Arguments(NamedTuple):
    src: DeviceFrame
    dst: DeviceFrame
    sizes: Sizes
    segments: Divisor  # in a line
    lines: Divisor


class Convert(Kernel):
    family, device, name = "cvt_color", "cuda", "cvt_color_warps"
    dtypes: tuple[DType, ...] = DTYPES
    tile, thread_bytes = (2, 512), 16  # The second is a thread's share of one channel of a row.

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        fits = self._blocks(problem) * WARPS < 2**31
        return None if fits else "it takes fewer than 2**31 row segments"

    def sources(self, problem: Problem) -> tuple[Source, ...]:
        return _sources(problem.conversion, self._thread_cells(problem.conversion))

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, sizes, (convert, *border) = problem, problem.sizes(), self.sources(problem)
        border_blocks = ceil_div(p.border_pixels, BORDER_THREADS)
        launches = [device.launcher(convert, self._blocks(p), 32 * WARPS, dependent=True)]
        launches += [
            device.launcher(each, border_blocks, BORDER_THREADS, dependent=True) for each in border
        ]
        divisors = divisor(self._segments(p)), divisor(sizes.lines)
        pack = packer(Arguments(PER_CALL_FRAME, PER_CALL_FRAME, sizes, *divisors))
        locate_src, locate_dst = p.source.locator(), p.target.locator()

        def launch_all(arguments: bytes) -> None:
            for each in launches:
                each(arguments)

        launch = launch_all if border else launches[0]

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            (inputs, src_pitches), (outputs, dst_pitches) = locate_src(src), locate_dst(dst)
            fields = *map(address, inputs), src_pitches, *map(address, outputs), dst_pitches
            return functools.partial(launch, pack(*fields))

        return Launch(bind)

    def _thread_cells(self, c: Conversion) -> int:
        """A mosaic's gray moves so few bytes that it takes twice as many cells."""
        size = self.thread_bytes * (2 if c.src.mosaic and c.dst.model == "GRAY" else 1)
        return size // max(c.dtype.itemsize, c.result.itemsize) // cell.size_of(c)[1]

    def _segments(self, p: Problem) -> int:
        return ceil_div(p.sizes().cells, 32 * self._thread_cells(p.conversion))

    def _blocks(self, p: Problem) -> int:
        return ceil_div(p.source.images * p.sizes().lines, WARPS) * self._segments(p)


class Wide(Convert):
    """Twice the cells halve the cost of finding rows, which pays where a formula is long."""

    name, dtypes = "cvt_color_wide_warps", (UINT8,)
    tile, thread_bytes = (2, 1024), 32

    def cost(self, problem: Problem, traits: Traits) -> float:
        c = problem.conversion
        # Lab and its like are so long that twice the code is slower.
        has_hue = any(fmt.model.startswith(("HSV", "HLS")) for fmt in (c.src, c.dst))
        is_long = c.src.mosaic or c.chroma == "linear" or has_hue
        fills_lanes = 2 * self._segments(problem) <= WIDE_GAIN * Convert()._segments(problem)
        is_regular = problem.sizes().cells % self._thread_cells(c) == 0  # Other rows load by words.
        fills_card = self._blocks(problem) * WARPS >= 32 * traits.processors
        return -1.0 if is_long and is_regular and fills_lanes and fills_card else 1.0


@functools.lru_cache(64)
def _sources(c: Conversion, cells: int) -> tuple[Source, ...]:
    defines = cell_defines(c, cell.traced(c))
    convert = Source.of("image/cvt_color.cu", WARPS=WARPS, CELLS=cells, **defines)
    if not c.src.mosaic:
        return (convert,)
    return convert, Source.of("image/repeat_border.cu", **border_defines(c))


KERNELS = (Convert(), Wide())
