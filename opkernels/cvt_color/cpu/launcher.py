"""Launch the CPU colour conversion kernel, opkernels/cvt_color/cpu/kernel.py."""

from collections.abc import Callable
from typing import NamedTuple

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import streams
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.cpu.frame import packer
from opkernels.cvt_color.param import DTYPES, Param, Problem

FACTORY = "opkernels.cvt_color.cpu.kernel:converter"
TASK_BYTES = 1 << 16


class Arguments(NamedTuple):
    height: int
    width: int
    lines: int  # the rows of cells in an image
    all_lines: int
    task_lines: int
    non_temporal: int  # whether to use non-temporal stores, as the frames do not fit in the cache


class Convert(Kernel):
    family, device, name = "cvt_color", "cpu", "cvt_color_vector"
    dtypes = DTYPES
    tile = (2, 64)

    def prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, source, target = problem, problem.source, problem.target
        kernel = compiler.function(FACTORY, p.conversion, device.traits.isa)
        # A mosaic's last row is a copy of the one above, so it needs no line of its own.
        lines = source.height // 2 if source.format.mosaic else p.sizes().lines
        read, written = source.nbytes, target.nbytes
        all_lines = source.images * lines
        task_lines = ceil_div(TASK_BYTES * all_lines, read + written)
        arguments = Arguments(
            source.height, source.width, lines, all_lines, task_lines, streams(read, written)
        )
        tasks = Parallel(kernel, arguments, ceil_div(all_lines, task_lines), device.traits.threads)
        pack_src, pack_dst = packer(source), packer(target)

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            return tasks.bind_words(pack_src(src) + pack_dst(dst))

        return Launch(bind)


KERNELS = (Convert(),)
