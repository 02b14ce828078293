"""Launch kernels_cuda/image/cvt_color.cu."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from opkernels._backends.cuda.arguments import address, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.accelerators import (
    PER_CALL_FRAME,
    DeviceFrame,
    format_defines,
    reader_defines,
)
from opkernels.cvt_color.param import DTYPES, Param, Problem, Sizes

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

WARPS = 4


class Arguments(NamedTuple):
    src: DeviceFrame
    dst: DeviceFrame
    sizes: Sizes


class Convert(Kernel):
    family, device, name = "cvt_color", "cuda", "cvt_color_warps"
    dtypes = DTYPES
    tile = (2, 512)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        return None if _segments(problem) < 2**31 else "it takes fewer than 2**31 row segments"

    def sources(self, problem: Problem) -> tuple[Source]:
        fmt, dtype = problem.source.format, problem.source.dtype
        defines = reader_defines(fmt, dtype, problem.matrix) | format_defines(
            "DST", problem.target.format
        )
        return (Source.of("image/cvt_color.cu", WARPS=WARPS, **defines),)

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, source, target = problem, problem.source, problem.target
        launch = device.launcher(*self.sources(p), ceil_div(_segments(p), WARPS), 32 * WARPS)
        pack = packer(Arguments(PER_CALL_FRAME, PER_CALL_FRAME, p.sizes()))
        locate_src, locate_dst = source.locator(), target.locator()

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            (inputs, src_pitches), (outputs, dst_pitches) = locate_src(src), locate_dst(dst)
            fields = *map(address, inputs), src_pitches, *map(address, outputs), dst_pitches
            return functools.partial(launch, pack(*fields))

        return Launch(bind)


def _segments(p: Problem) -> int:
    """Count the line segments. A warp converts one, with 16 bytes of each channel per thread."""
    return p.source.images * p.lines * ceil_div(p.source.width * p.source.dtype.itemsize, 32 * 16)


KERNELS = (Convert(),)
