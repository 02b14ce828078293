"""Launch kernels_cuda/image/warp.cu."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, address, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.accelerators import PER_CALL_FRAME, DeviceFrame
from opkernels._kernels.warp.accelerators import defines
from opkernels._kernels.warp.problem import DTYPES, Problem, Settings

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

COLUMNS, ROWS = 32, 4  # the shape of a thread block
PASSES = 4  # A thread computes this many pixels, ROWS apart.


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("RESULT")]
    coordinates: Annotated[Array, CType.pointer("const float")]
    map_y: Annotated[Array, CType.pointer("const float")]
    background: Annotated[Array, CType.pointer("const RESULT")]
    src: DeviceFrame
    settings: Settings
    across: Divisor  # tiles
    down: Divisor


class Warp(Kernel):
    family, device, name = "warp", "cuda", "warp_tiles"
    dtypes, tile = DTYPES, (ROWS * PASSES, COLUMNS)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        return None if _blocks(problem) < 2**31 else "it takes fewer than 2**31 tiles"

    def sources(self, problem: Problem) -> tuple[Source]:
        shape = {"COLUMNS": COLUMNS, "ROWS": ROWS, "PASSES": PASSES}
        return (Source.of("image/warp.cu", **shape, **defines(problem.build)),)

    def prepare(self, problem: Problem, param: Any, device: "CudaDevice") -> Launch:
        launch = device.launcher(*self.sources(problem), _blocks(problem), COLUMNS * ROWS)
        locate, (across, down) = problem.source.locator(near=True), map(divisor, _tiles(problem))
        fields = *[PER_CALL] * 4, PER_CALL_FRAME, problem.settings(), across, down
        pack = packer(Arguments._make(fields))

        def bind(src: Array, dst: Array, workspace: None, *extras: Array) -> Callable[[], None]:
            planes, pitches = locate(src)
            return functools.partial(launch, pack(*map(address, (dst, *extras, *planes)), pitches))

        return Launch(bind)


def _tiles(p: Problem) -> tuple[int, int]:
    return ceil_div(p.size[1], COLUMNS), ceil_div(p.size[0], ROWS * PASSES)


def _blocks(p: Problem) -> int:
    across, down = _tiles(p)
    return p.images * down * across * p.build.slices


KERNELS = (Warp(),)
