"""Launch the CPU kernels of the norms, which are in layer_kernel.py and group_kernel.py."""

from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core import activations
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._kernels.norm.cpu.abi import LANES, GroupArguments, LayerArguments
from opkernels._kernels.norm.problem import STAGES, GroupProblem, LayerProblem, Norm

VECTORS_PER_TASK = 256  # A task's data stays in the L1 cache.
MIN_CHUNK = 64  # pixels whose moments one task finds


class Rows(Norm):
    family, device, name, tile = "layer_norm", "cpu", "layer_norm_vectors", (LANES,)

    def prepare(self, problem: LayerProblem, param: Any, device: Cpu) -> Launch:
        p, (isa, threads, _), vectors = problem, device.traits, _vectors(problem)
        block, numbers = ceil_div(VECTORS_PER_TASK, vectors), np.array([p.weight, p.epsilon], "f")
        arguments = LayerArguments(p.constants(), numbers, p.rows, p.columns, block)
        factory = "opkernels._kernels.norm.cpu.layer_kernel:rows"
        kernel = compiler.function(factory, isa, p.source.dtype, p.result_dtype, p.kind)
        tasks, loads = ceil_div(p.rows, block), 8 * p.rows * vectors
        parallel = Parallel(kernel, arguments, tasks, threads, loads=loads)
        return Launch(lambda src, dst, workspace: parallel.bind(dst, src))


class Groups(Norm):
    family, device, name, tile = "group_norm", "cpu", "group_norm_vectors", (LANES,)

    def prepare(self, problem: GroupProblem, param: Any, device: Cpu) -> Launch:
        p, (isa, threads, _), vectors = problem, device.traits, _vectors(problem)
        chunk = max(VECTORS_PER_TASK // vectors, MIN_CHUNK)
        arguments = GroupArguments(
            p.constants(), np.array([p.epsilon], "f"), p.pixels, p.columns, p.groups,
            chunks := ceil_div(p.pixels, chunk), chunk, activations.selector(p.activation),
        )  # fmt: skip
        applied = p.result_dtype, activations.build_of(p.activation)
        builds = (isa, p.source.dtype), (isa, p.source.dtype), (isa, p.source.dtype, *applied)
        binds = [
            Parallel(
                compiler.function(f"opkernels._kernels.norm.cpu.group_kernel:{stage}", *build),
                arguments, p.images * tasks, threads, loads=4 * p.rows * vectors,
            ).bind
            for stage, build, tasks in zip(STAGES, builds, (chunks, p.groups, chunks), strict=True)
        ]  # fmt: skip
        return p.in_stages(device, chunk, binds)


def _vectors(p: Any) -> int:
    return max(ceil_div(p.columns, LANES), 1)


KERNELS = (Rows(), Groups())
