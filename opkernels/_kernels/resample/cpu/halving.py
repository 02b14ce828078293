"""Launch the resize by a half, opkernels/_kernels/resample/cpu/halving_kernel.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opkernels._backends.cpu import abi, compiler
from opkernels._backends.cpu.target import streams
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.cpu.frame import packer
from opkernels._kernels.resample.problem import DTYPES, Problem
from opkernels._kernels.resample.view import ONE

FACTORY = "opkernels._kernels.resample.cpu.halving_kernel:halver"
TASK_BYTES = 1 << 16  # of the result


class Arguments(NamedTuple):
    out_height: int
    out_width: int
    task_rows: int
    image_tasks: int
    non_temporal: int


class Halving(Kernel):
    family, device, name = "resample", "cpu", "resample_halves"
    dtypes, tile = DTYPES, (2, 64)

    @property
    def needs(self) -> dict[str, Any]:
        return {"resize": ("linear", "area"), "halves": True}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        p = problem
        takes_pairs = p.filter.method == "area" or p.filter.most_taps == 2
        halves = all((view.origin, view.step) == (ONE // 2, 2 * ONE) for view in p.views)
        able = p.plain and p.depth <= 4 and takes_pairs and halves
        return None if able else "it only takes the mean of each 2×2, in up to four channels"

    def cost(self, problem: Problem, traits: Any) -> float:
        return -2.0

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, kernel = problem, compiler.function(FACTORY, problem.conversion, device.traits.isa)
        task_rows = ceil_div(TASK_BYTES, p.size[1] * p.depth * p.source.dtype.itemsize)
        image_tasks = ceil_div(p.size[0], task_rows)
        arguments = Arguments(
            *p.size, task_rows, image_tasks, streams(p.source.nbytes, p.dst.nbytes)
        )
        tasks = Parallel(kernel, arguments, p.images * image_tasks, device.traits.threads)
        pack = packer(p.source)

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            return tasks.bind_words(pack(src) + abi.pack((dst,)))

        return Launch(bind)


KERNELS = (Halving(),)
