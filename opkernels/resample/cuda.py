"""Resampling on CUDA: the launcher of kernels_cuda/resample.cu."""

import functools
from collections.abc import Callable
from typing import Any

from opkernels.image.device_code import CUDA_TYPES
from opkernels.resample.device_code import defines
from opkernels.resample.problem import DTYPES, Problem
from opkernels.runtime.cuda.arguments import pointers
from opkernels.runtime.cuda.traits import Traits
from opkernels.runtime.device import Array
from opkernels.runtime.integers import ceil_div
from opkernels.runtime.kernel import Kernel, Launch, register
from opkernels.runtime.sources import Source

COLUMNS, ROWS = 32, 4  # of a block


class Resample(Kernel):
    family, device, name = "resample", "cuda", "resample_pixels"
    dtypes, tile = DTYPES, (ROWS, COLUMNS)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if max(_blocks(problem), problem.size[1] * problem.depth) >= 2**31:
            return "it takes fewer than 2**31 tiles, and samples in a row"
        return None

    def sources(self, problem: Problem) -> tuple[Source]:
        return (
            Source.of("resample.cu", COLUMNS=COLUMNS, ROWS=ROWS, **defines(problem, CUDA_TYPES)),
        )

    def prepare(self, problem: Problem, param: Any, device: Any) -> Launch:
        launch = device.launcher(*self.sources(problem), _blocks(problem), COLUMNS * ROWS)
        locate, settings = problem.source.locator(), problem.settings()

        def bind(
            src: Array, dst: Array, workspace: None, views: Array = None
        ) -> Callable[[], None]:
            planes, pitches = locate(src)
            return functools.partial(launch, pointers(dst, views, *planes) + pitches + settings)

        return Launch(bind)


def _blocks(p: Problem) -> int:
    return p.images * ceil_div(p.size[0], ROWS) * ceil_div(p.size[1] * p.slices, COLUMNS)


KERNELS = register(Resample())
