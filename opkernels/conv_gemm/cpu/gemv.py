"""This module launches gemv_kernel.py, the CPU's GEMV."""

import math

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import Cpu
from opkernels._core import activations
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cpu.abi import GemvArguments
from opkernels.conv_gemm.cpu.blocking import CHUNK
from opkernels.conv_gemm.gemv import Gemv

# These sizes count outputs. If rows of weights were short, the hardware prefetcher would fetch even
# the rows that the kernel skips.
PANEL, MIN_WIDTH = 1024, 128


class CpuGemv(Gemv, launcher.CpuKernel):
    name, tile, handicap = "gemm_row", (1, PANEL, CHUNK), 0

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        isa = traits.isa
        weights = p.group_in * p.group_out / 2
        return costs.Features(products=weights / LANES[isa]).plus(
            costs.weight_features(weights, 1, 1)
        )

    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, (isa, threads, _) = problem, device.traits
        panels = ceil_div(p.group_out, PANEL)
        panel = round_up(ceil_div(p.group_out, panels), LINE)
        parts = threads // math.gcd(panels, threads) if panels < 4 * threads else 1
        width = max(round_up(ceil_div(panel, parts), LINE), MIN_WIDTH)
        listed = p.group_in + 2 * LINE
        weights = launcher.weights(p, param, self, lambda: packing.plain_layout(p, panel, p.dtype))
        arguments = GemvArguments(
            layer=launcher.make_layer(p, param, isa, planar_patch=None, planar_acc=None),
            weights=weights,
            panel=panel, width=width, chunk=CHUNK,
            **workspace_layout(offsets=2 * listed, values=listed, acc_buf=2 * width),
        )  # fmt: skip
        kernel = compiler.function(
            "opkernels.conv_gemm.cpu.gemv_kernel:gemv",
            isa,
            p.dtype,
            activations.build_of(p.activation),
        )
        return launcher.launch(kernel, arguments, panels * ceil_div(panel, width), threads)


KERNELS = (CpuGemv(),)
