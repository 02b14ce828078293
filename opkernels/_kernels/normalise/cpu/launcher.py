"""Launch the CPU kernels for softmax and LRN, which are in kernel.py."""

from typing import Any

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.normalise.cpu.abi import LANES, Arguments
from opkernels._kernels.normalise.problem import Normalise, Problem

VECTORS_PER_TASK = 256
LOADS_PER_VECTOR = 16  # A vector's passes and its exponential take about as long as so many loads.
# Up to this length, gathering contiguous lines is faster than running with partly filled vectors.
MAX_GATHERED_LENGTH = 24


class Strips(Normalise):
    device, name, tile = "cpu", "normalise_strips", (LANES,)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, (isa, threads, _), (outer, size, inner) = problem, device.traits, problem.box
        gathered = inner == 1 and size <= min(MAX_GATHERED_LENGTH, outer)
        pitch = 1 if inner == 1 and not gathered else LANES
        strips = ceil_div(outer, LANES) if gathered else outer * ceil_div(inner, LANES)
        block = ceil_div(VECTORS_PER_TASK, ceil_div(size * pitch, LANES))
        share = round_up((size + sum(p.reach)) * pitch + 2 * LANES, 2 * LANES)
        arguments = Arguments(
            *p.box,
            *p.reach,
            p.lrn_constants(),
            gathered,
            strips,
            block,
            share,
        )
        factory = f"opkernels._kernels.normalise.cpu.kernel:{p.mode.removeprefix('log_')}"
        logarithm = () if p.mode == "lrn" else (p.mode == "log_softmax",)
        kernel = compiler.function(factory, isa, p.operand.dtype, p.dst.dtype, *logarithm)
        loads = strips * ceil_div(size * pitch, LANES) * (LOADS_PER_VECTOR + sum(p.reach))
        parallel = Parallel(kernel, arguments, ceil_div(strips, block), threads, loads=loads)
        return Launch(parallel.bind, workspace=4 * share * parallel.threads)


KERNELS = (Strips(),)
