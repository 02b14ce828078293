"""Resampling on OpenCL: the launcher of kernels_cl/resample.cl."""

import functools
import math
from collections.abc import Callable
from typing import Any

from opkernels.image.device_code import OPENCL_TYPES
from opkernels.resample.device_code import defines
from opkernels.resample.problem import DTYPES, Problem
from opkernels.runtime.device import Array
from opkernels.runtime.kernel import Kernel, Launch, register
from opkernels.runtime.sources import Source


class Resample(Kernel):
    family, device, name = "resample", "opencl", "resample_pixels"
    dtypes, tile = DTYPES, (4, 8)

    def prepare(self, problem: Problem, param: Any, device: Any) -> Launch:
        source = Source.of("resample.cl", **defines(problem, OPENCL_TYPES))
        items = problem.images * math.prod(problem.size) * problem.slices
        launch = device.launcher(source, items)
        locate, settings = problem.source.locator(), problem.settings()

        def bind(
            src: Array, dst: Array, workspace: None, views: Array = None
        ) -> Callable[[], None]:
            planes, pitches = locate(src)
            return functools.partial(
                launch, device.queue(planes[0]), (dst,), (views, *planes), pitches, settings
            )

        return Launch(bind)


KERNELS = register(Resample())
