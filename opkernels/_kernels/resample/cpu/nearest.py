"""Launch the nearest-neighbour resize, opkernels/_kernels/resample/cpu/nearest_kernel.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import abi, compiler
from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.cpu.frame import packer
from opkernels._kernels.resample.problem import DTYPES, Problem
from opkernels._kernels.resample.view import FRACTION, ONE, View

FACTORY = "opkernels._kernels.resample.cpu.nearest_kernel:nearest"
ROWS = 16  # result rows per task


class Arguments(NamedTuple):
    rows: Longs  # the source row of each row of the result
    starts: Longs  # the offset of each column's pixel in a source row, in samples
    out_height: int
    out_width: int
    depth: int
    safe_columns: int  # leading columns whose vectors stay inside the source and result rows
    image_tasks: int


class Nearest(Kernel):
    family, device, name = "resample", "cpu", "resample_nearest"
    dtypes, tile = DTYPES, (ROWS, 8)

    @property
    def needs(self) -> dict[str, Any]:
        return {"resize": ("nearest",)}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        copies = problem.plain and problem.filter.method == "nearest"
        return None if copies else "it only does a plain nearest-neighbour resize"

    def cost(self, problem: Problem, traits: Any) -> float:
        return -1.0

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p = problem
        rows, columns = map(_neighbours, p.views, p.size)
        lanes = min(1 << (p.depth - 1).bit_length(), 4)
        overhangs = p.depth % lanes > 0
        safe_columns = min(int((columns < p.source.width - overhangs).sum()), p.size[1] - overhangs)
        image_tasks = ceil_div(p.size[0], ROWS)
        arguments = Arguments(rows, columns * p.depth, *p.size, p.depth, safe_columns, image_tasks)
        kernel = compiler.function(FACTORY, p.source.dtype.name, lanes, p.depth <= lanes)
        tasks = Parallel(kernel, arguments, p.images * image_tasks, device.traits.threads)
        pack = packer(p.source)

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            return tasks.bind_words(pack(src) + abi.pack((dst,)))

        return Launch(bind)


def _neighbours(view: View, outputs: int) -> np.ndarray:
    centres = view.origin + np.arange(outputs) * view.step
    return np.clip((centres + ONE // 2) >> FRACTION, view.first, view.last)


KERNELS = (Nearest(),)
