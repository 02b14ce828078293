"""Launch kernels_cuda/image/cvt_color.cu."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, address, divisor, packer
from opkernels._backends.cuda.traits import Traits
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


class Arguments(NamedTuple):
    src: DeviceFrame
    dst: DeviceFrame
    sizes: Sizes
    segments: Divisor  # in a line
    lines: Divisor


class Convert(Kernel):
    family, device, name = "cvt_color", "cuda", "cvt_color_warps"
    dtypes = DTYPES
    tile = (2, 512)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        fits = _blocks(problem) * WARPS < 2**31
        return None if fits else "it takes fewer than 2**31 row segments"

    def sources(self, problem: Problem) -> tuple[Source, ...]:
        return _sources(problem.conversion)

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, sizes, (convert, *border) = problem, problem.sizes(), self.sources(problem)
        border_blocks = ceil_div(p.border_pixels, BORDER_THREADS)
        launches = [device.launcher(convert, _blocks(p), 32 * WARPS)]
        launches += [device.launcher(each, border_blocks, BORDER_THREADS) for each in border]
        divisors = divisor(_segments(p)), divisor(sizes.lines)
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


@functools.lru_cache(64)
def _sources(c: Conversion) -> tuple[Source, ...]:
    defines = cell_defines(c, cell.traced(c))
    convert = Source.of("image/cvt_color.cu", WARPS=WARPS, CELLS=_thread_cells(c), **defines)
    if not c.src.mosaic:
        return (convert,)
    return convert, Source.of("image/repeat_border.cu", **border_defines(c))


def _thread_cells(c: Conversion) -> int:
    """Return a thread's cells, which have 16 bytes of a channel in the wider of the two dtypes.

    A mosaic's gray moves so few bytes that it takes twice as many, to pay for finding its rows.
    """
    size = 32 if c.src.mosaic and c.dst.model == "GRAY" else 16
    return size // max(c.dtype.itemsize, c.result.itemsize) // cell.size_of(c)[1]


def _segments(p: Problem) -> int:
    return ceil_div(p.sizes().cells, 32 * _thread_cells(p.conversion))


def _blocks(p: Problem) -> int:
    return ceil_div(p.source.images * p.sizes().lines, WARPS) * _segments(p)


KERNELS = (Convert(),)
