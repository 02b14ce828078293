"""Launch the CPU warp kernel, opkernels/_kernels/warp/cpu/kernel.py."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import abi, compiler
from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.cpu.frame import packer
from opkernels._kernels.warp.problem import DTYPES, Problem

FACTORY = "opkernels._kernels.warp.cpu.kernel:warper"
ROWS, COLUMNS = 32, 256  # the shape of a tile


class Arguments(NamedTuple):
    images: int
    height: int
    width: int
    source_height: int
    source_width: int
    own_source: int
    own_coordinates: int
    levels: Floats  # the gains, the offsets and the fills, four of each
    across: int  # tiles
    down: int


class Warp(Kernel):
    family, device, name = "warp", "cpu", "warp_vectors"
    dtypes, tile = DTYPES, (ROWS, 16)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, s = problem, problem.settings()
        kernel = compiler.function(FACTORY, p.build, device.traits.isa)
        tiles = ceil_div(s.width, COLUMNS), ceil_div(s.height, ROWS)
        arguments = Arguments(*s[:-3], np.array(s[-3:], np.float32), *tiles)
        tasks = Parallel(
            kernel, arguments, p.images * math.prod(tiles), device.traits.threads,
            loads=math.prod(p.dst.shape),
        )  # fmt: skip
        pack = packer(p.source, near=True)

        def bind(src: Array, dst: Array, workspace: None, *extras: Array) -> Callable[[], None]:
            return tasks.bind_words(pack(src) + abi.pack((dst, *extras)))

        return Launch(bind)


KERNELS = (Warp(),)
