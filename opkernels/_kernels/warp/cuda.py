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
MOST_PASSES = 8


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("RESULT")]
    coordinates: Annotated[Array, CType.pointer("const float")]
    map_y: Annotated[Array, CType.pointer("const float")]
    background: Annotated[Array, CType.pointer("const RESULT")]
    src: DeviceFrame
    settings: Settings
    images: Divisor
    across: Divisor  # tiles


class Warp(Kernel):
    family, device, name = "warp", "cuda", "warp_tiles"
    dtypes, tile = DTYPES, (ROWS * MOST_PASSES, COLUMNS)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        return None if _blocks(problem) < 2**31 else "it takes fewer than 2**31 tiles"

    def sources(self, problem: Problem) -> tuple[Source]:
        shape = {"COLUMNS": COLUMNS, "ROWS": ROWS, "PASSES": _passes(problem)}
        return (Source.of("image/warp.cu", **shape, **defines(problem.build)),)

    def prepare(self, problem: Problem, param: Any, device: "CudaDevice") -> Launch:
        launch = device.launcher(*self.sources(problem), _blocks(problem), COLUMNS * ROWS)
        locate, divisors = problem.source.locator(near=True), (problem.images, _tiles(problem)[0])
        fields = *[PER_CALL] * 4, PER_CALL_FRAME, problem.settings(), *map(divisor, divisors)
        pack = packer(Arguments._make(fields))

        def bind(src: Array, dst: Array, workspace: None, *extras: Array) -> Callable[[], None]:
            planes, pitches = locate(src)
            return functools.partial(launch, pack(*map(address, (dst, *extras, *planes)), pitches))

        return Launch(bind)


def _passes(p: Problem) -> int:
    """Return a thread's pixels, which lie ROWS apart. Fewer suit a cubic's registers, and a map."""
    return MOST_PASSES // (2 if p.build.method == "cubic" or p.build.is_mapped else 1)


def _tiles(p: Problem) -> tuple[int, int]:
    return ceil_div(p.size[1], COLUMNS), ceil_div(p.size[0], ROWS * _passes(p))


def _blocks(p: Problem) -> int:
    across, down = _tiles(p)
    return p.images * down * across * p.build.slices


KERNELS = (Warp(),)
