"""This module launches float64_kernel.py."""

import math
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import LANES
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import FLOAT64
from opkernels._core.geometry import BORDERS
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.kernel import ConvKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.structs import Axis
from opkernels.conv_gemm.cpu import abi

FACTORY = "opkernels.conv_gemm.cpu.float64_kernel:implicit_gemm"
PIXELS, OUTS, CHUNK = abi.FLOAT64_PIXELS, abi.FLOAT64_OUTS, abi.FLOAT64_CHUNK
BLOCK_PANELS = 32


class Float64Gemm(ConvKernel):
    device, name, dtypes, tile = "cpu", "gemm_float64", (FLOAT64,), (PIXELS, OUTS, CHUNK)
    takes_volumes = takes_borders = True

    def prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, (isa, threads, _) = problem, device.traits

        def pack() -> list[np.ndarray]:
            weights = param._constant(device, "weight", packing.gemm_layout(p, OUTS, 1, FLOAT64), p)
            return [weights, *packing.channel_constants(p, param, device, 1)[:2]]

        def strides(channels: int, pixels: int) -> tuple[int, int, int]:
            return channels * pixels, *((1, channels) if p.channels_last else (pixels, 1))

        area, pixels = math.prod(a.size for a in p.axes), math.prod(a.out for a in p.axes)
        panels = ceil_div(p.group_out, OUTS)
        block = min(panels, BLOCK_PANELS)
        counts = ceil_div(panels, block), ceil_div(pixels, PIXELS)
        fields: list[Any] = [
            *map(Axis.of, (p.z, p.y, p.x)), BORDERS.index(p.border),
            p.groups, p.group_in, p.group_out, p.depth, pixels,
            *strides(p.src_pixel_stride, area), *strides(p.out_pixel_stride, pixels),
            *param._pack(self, pack), p.residual_last, np.arange(CHUNK, dtype=np.int64) * PIXELS,
            panels, block, *counts, 2 * PIXELS * (1 + CHUNK + block * OUTS),
        ]  # fmt: skip
        arguments = abi.Float64Arguments(*fields)
        kernel = compiler.function(
            FACTORY, max(LANES[isa], 8) * (1 + (isa == "avx512")), p.activation
        )
        tasks, products = p.batch * p.groups * math.prod(counts), p.pixels * p.groups * p.depth
        parallel = Parallel(kernel, arguments, tasks, threads, 32 * products * panels)
        return Launch(
            lambda src, dst, workspace, residual=None: parallel.bind(src, dst, workspace, residual),
            workspace=4 * arguments.share * parallel.threads,
        )


KERNELS = (Float64Gemm(),)
