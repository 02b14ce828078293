"""Resampling on CUDA: the launcher of kernels_cuda/image/resample.cu."""

import functools
from collections.abc import Callable
from typing import Any

from opkernels._backends.cuda.arguments import pointers
from opkernels._backends.cuda.traits import Traits
from opkernels._core.device import Array
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch, register
from opkernels._core.sources import Source
from opkernels._kernels.pixels.accelerators import CUDA_TYPES
from opkernels._kernels.resample.accelerators import defines
from opkernels._kernels.resample.problem import DTYPES, Problem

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
            Source.of(
                "image/resample.cu", COLUMNS=COLUMNS, ROWS=ROWS, **defines(problem, CUDA_TYPES)
            ),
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
