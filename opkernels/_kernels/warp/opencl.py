"""Launch kernels_cl/image/warp.cl."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opkernels._core import structs
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.warp.accelerators import defines
from opkernels._kernels.warp.problem import DTYPES, Problem

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

CPU_RUN = 64  # A CPU's work-item computes this many pixels of a row, and a GPU's one.


class Warp(Kernel):
    family, device, name = "warp", "opencl", "warp_pixels"
    dtypes, tile = DTYPES, (4, CPU_RUN)

    def prepare(self, problem: Problem, param: Any, device: "OpenClDevice") -> Launch:
        p, run = problem, CPU_RUN if device.traits.is_cpu else 1
        items = math.prod((p.images, p.size[0], ceil_div(p.size[1], run), p.build.slices))
        launch = device.launcher(Source.of("image/warp.cl", RUN=run, **defines(p.build)), items)
        locate, settings = p.source.locator(near=True), structs.pack(p.settings())

        def bind(src: Array, dst: Array, workspace: None, *extras: Array) -> Callable[[], None]:
            planes, pitches = locate(src)
            queue = device.queue(planes[0])
            return functools.partial(launch, queue, (dst,), (*extras, *planes), pitches, settings)

        return Launch(bind)


KERNELS = (Warp(),)
