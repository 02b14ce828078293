"""Implicit GEMM on OpenCL: the launcher of kernels_cl/conv_gemm.cl."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels.conv import packing
from opkernels.conv.param import Param
from opkernels.conv.problem import Problem
from opkernels.runtime.device import Array
from opkernels.runtime.integers import ceil_div, round_up
from opkernels.runtime.kernel import Kernel, Launch, register
from opkernels.runtime.opencl.traits import Traits
from opkernels.runtime.sources import Source

TILES = [(6, 16), (8, 8)]  # pixels by output channels
CHUNK = 256  # products in one running sum
TILE_RUN = 16  # tiles that take a panel of weights one after another


@dataclass(frozen=True, repr=False)
class Gemm(Kernel):
    height: int
    width: int
    family, device = "conv", "opencl"
    dtypes = ("float32",)

    @property
    def name(self) -> str:
        return f"gemm_vector_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, CHUNK

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Multiply-adds of eight lanes, and loads."""
        vectors = self.width // 8
        step = (self.height * vectors + (self.height + vectors) / 2) / self.height
        return problem.depth * problem.groups * ceil_div(problem.group_out, self.width) * step

    def prepare(self, problem: Problem, param: Param, device: Any) -> Launch:
        p = problem
        source = Source.of(
            "conv_gemm.cl", ROWS=self.height, WIDTH=self.width, CHUNK=CHUNK, TILE_RUN=TILE_RUN,
            CHANNELS_LAST=p.channels_last,
        )  # fmt: skip
        program = device.program(source)

        def pack() -> list[Any]:
            packed = packing.constants(p, param, packing.tap_major(p, param), self.width)
            return [device.constant(a) for a in (*packed, np.zeros(p.group_in, np.float32))]

        rest = (*param._pack((self, p.dtype, device), pack), p.geometry().tobytes())
        tiles = round_up(ceil_div(p.pixels, self.height), TILE_RUN)
        items = p.groups * tiles * ceil_div(p.group_out, self.width)

        def bind(src: Array, dst: Array, workspace: None, residual: Array) -> Callable[[], None]:
            return program.bind(device.queue(src), items, (dst,), (src, residual), *rest)

        return Launch(bind)


KERNELS = register(*(Gemm(*tile) for tile in TILES))
