"""Launch kernels_cl/image/resample.cl and resample_cpu.cl."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opkernels._backends.opencl.traits import Traits
from opkernels._core import structs
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.accelerators import component_defines
from opkernels._kernels.resample.accelerators import defines
from opkernels._kernels.resample.problem import DTYPES, Problem

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

WIDTH, TILE_ROWS = 16, 32  # the result columns and rows of one work-item in resample_cpu.cl


class Pixels(Kernel):
    family, device, name = "resample", "opencl", "resample_pixels"
    dtypes, tile = DTYPES, (4, 8)

    def _launcher(self, p: Problem, device: "OpenClDevice") -> Any:
        source = Source.of("image/resample.cl", **defines(p))
        return device.launcher(source, p.images * math.prod(p.size) * p.slices)

    def prepare(self, problem: Problem, param: Any, device: "OpenClDevice") -> Launch:
        launch = self._launcher(problem, device)
        locate, settings = problem.source.locator(), structs.pack(problem.settings())

        def bind(
            src: Array, dst: Array, workspace: None, views: Array = None
        ) -> Callable[[], None]:
            planes, pitches = locate(src)
            return functools.partial(
                launch, device.queue(planes[0]), (dst,), (views, *planes), pitches, settings
            )

        return Launch(bind)


class Columns(Pixels):
    name, tile = "resample_columns", (TILE_ROWS, WIDTH)

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.is_cpu else "its work-items need too much private memory for a GPU"

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.conversion.has_neighbours:
            return "it reads one pixel at a time, and these pixels depend on their neighbours"
        samples = problem.source.width * problem.depth
        return None if 8 <= samples < 2**27 else "it takes rows of 8 to 2**27 samples"

    def cost(self, problem: Problem, traits: Traits) -> float:
        return -1.0

    def _launcher(self, p: Problem, device: "OpenClDevice") -> Any:
        source = Source.of(
            "image/resample_cpu.cl",
            WIDTH=WIDTH,
            TILE_ROWS=TILE_ROWS,
            **defines(p),
            **component_defines(p.conversion),
        )
        tiles = ceil_div(p.size[0], TILE_ROWS) * ceil_div(p.size[1], WIDTH)
        return device.launcher(source, p.images * tiles * p.slices)


KERNELS = (
    Pixels(),
    Columns(),
)
