"""Softmax and LRN on the CPU: the arguments of the kernels in cpu_kernel.py."""

from typing import Any

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.normalise.cpu.abi import LANES, Arguments
from opkernels._kernels.normalise.problem import Normalise, Problem

TASK = 256  # vectors
SHORT = 24  # the longest contiguous line that is better gathered than left to fill a vector in part


class Strips(Normalise):
    device, name, tile = "cpu", "normalise_strips", (LANES,)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, (isa, threads, _), (outer, size, inner) = problem, device.traits, problem.box
        gathered = inner == 1 and size <= min(SHORT, outer)
        pitch = 1 if inner == 1 and not gathered else LANES
        strips = ceil_div(outer, LANES) if gathered else outer * ceil_div(inner, LANES)
        block = ceil_div(TASK, ceil_div(size * pitch, LANES))
        share = round_up((size + sum(p.reach)) * pitch + 2 * LANES, 2 * LANES)
        arguments = Arguments(
            *p.box, *p.reach, p.numbers(), p.mode == "log_softmax", gathered, strips, block, share
        )
        factory = f"opkernels._kernels.normalise.cpu.kernel:{p.mode.removeprefix('log_')}"
        kernel = compiler.function(factory, isa, p.operand.dtype)
        parallel = Parallel(kernel, arguments, ceil_div(strips, block), threads)
        return Launch(parallel.bind, workspace=4 * share * parallel.threads)


KERNELS = (Strips(),)
