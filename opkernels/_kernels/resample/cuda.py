"""Launch kernels_cuda/image/resample.cu."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import address, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.accelerators import PER_CALL_FRAME, DeviceFrame
from opkernels._kernels.resample.accelerators import defines
from opkernels._kernels.resample.problem import DTYPES, Problem, Settings

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

COLUMNS, ROWS = 32, 4  # the shape of a thread block


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("RESULT")]
    views: Annotated[Array, CType.pointer("const View")]
    src: DeviceFrame
    settings: Settings


class Resample(Kernel):
    family, device, name = "resample", "cuda", "resample_pixels"
    dtypes, tile = DTYPES, (ROWS, COLUMNS)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if max(_blocks(problem), problem.size[1] * problem.depth) >= 2**31:
            return "it takes fewer than 2**31 tiles, and fewer than 2**31 samples in a result row"
        return None

    def sources(self, problem: Problem) -> tuple[Source]:
        return (Source.of("image/resample.cu", COLUMNS=COLUMNS, ROWS=ROWS, **defines(problem)),)

    def prepare(self, problem: Problem, param: Any, device: "CudaDevice") -> Launch:
        launch = device.launcher(
            *self.sources(problem), _blocks(problem), COLUMNS * ROWS, dependent=True
        )
        locate = problem.source.locator()
        pack = packer(Arguments(PER_CALL, PER_CALL, PER_CALL_FRAME, problem.settings()))

        def bind(
            src: Array, dst: Array, workspace: None, views: Array = None
        ) -> Callable[[], None]:
            planes, pitches = locate(src)
            return functools.partial(launch, pack(*map(address, (dst, views, *planes)), pitches))

        return Launch(bind)


def _blocks(p: Problem) -> int:
    return p.images * ceil_div(p.size[0], ROWS) * ceil_div(p.size[1] * p.slices, COLUMNS)


KERNELS = (Resample(),)
