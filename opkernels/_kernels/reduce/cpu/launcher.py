"""Launch the CPU kernels for reductions and scans, which are in kernel.py."""

from collections.abc import Callable

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import DType
from opkernels._core.integers import ceil_div
from opkernels._kernels.reduce.cpu.abi import BATCH, LANES, Arguments
from opkernels._kernels.reduce.problem import identity
from opkernels._kernels.reduce.stages import Box, Stage, Staged, accumulator

MAX_LOADS = BATCH * BATCH  # in one strip. This bounds the rounding error.
LOADS_PER_TASK = 1024


class Strips(Staged):
    device, name, tile = "cpu", "reduce_vectors", (LANES,)

    def split(self, box: Box, dtype: DType, scanning: bool) -> tuple[int, int]:
        return 2 * BATCH if scanning else MAX_LOADS * (LANES if box.inner == 1 else 1), 1

    def binder(self, stage: Stage, count: int, device: Cpu) -> Callable[..., Callable[[], None]]:
        (outer, size, inner), (isa, threads, _) = stage.box, device.traits
        strips = outer * stage.parts * ceil_div(inner, LANES)
        loads = min(size, stage.chunk) // (LANES if inner == 1 and not stage.scan else 1) + 4
        block = ceil_div(LOADS_PER_TASK, loads)
        start = np.array([identity(stage.kind.combine, stage.src)], accumulator(stage.src).numpy)
        arguments = Arguments(
            start, size * inner, inner, stage.parts, stage.chunk * inner, count, strips, block,
            *(stage.scan or (False, False)),
        )  # fmt: skip
        factory = f"opkernels._kernels.reduce.cpu.kernel:{'scan' if stage.scan else 'reduce'}"
        kernel = compiler.function(factory, isa, stage.src, stage.dst, *stage.kind)
        tasks = ceil_div(strips, block)
        return Parallel(kernel, arguments, tasks, threads, loads=2 * strips * loads).bind


KERNELS = (Strips(),)
