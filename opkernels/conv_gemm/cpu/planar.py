"""This module launches planar_kernel.py, the CPU's GEMM for 1×1 convolutions in NCHW."""

import itertools
from dataclasses import dataclass
from typing import Any

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import Cpu
from opkernels._core import activations
from opkernels._core.dtypes import FLOATS
from opkernels._core.integers import ceil_div, even_part
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.blocks import finishing_time, splits
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cpu.abi import PlanarArguments
from opkernels.conv_gemm.cpu.blocking import ACC_FLOATS, CHUNK

# A register tile is output channels by pixels.
TILES = {"avx512": (6, 64), "avx2": (6, 16), "neon": (6, 16), "generic": (6, 8)}
FACTORY = "opkernels.conv_gemm.cpu.planar_kernel:pointwise"
PACKING_CYCLES = 1.0  # for a live weight, since a panel fills few lanes of the packer
WEIGHT_FLOATS = 128 << 10  # A task's weights should stay in L2.


@dataclass(frozen=True, repr=False)
class Planar(launcher.IsaKernel):
    isa: str
    height: int
    width: int
    dtypes = FLOATS
    handicap = 0

    @property
    def name(self) -> str:
        return f"gemm_planar_{self.isa}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.width, self.height, CHUNK

    @property
    def needs(self) -> dict[str, Any]:
        return {"y": (1, None, None), "x": (1, None, None), "layout": "NCHW"}

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.taps > 1 or problem.channels_last or problem.folded:
            return "it takes 1×1 windows of NCHW"
        return None

    def packing_cost(self, problem: Problem) -> float:
        return PACKING_CYCLES * problem.groups * problem.group_out * problem.group_in

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        isa = traits.isa
        p, area = p.flattened(), p.y.out * p.x.out
        images, panels = p.batch * p.groups, ceil_div(p.group_out, self.height)
        wide = (area + (self.width - 1) // 2) // self.width
        narrow = ceil_div(max(area - wide * self.width, 0), LANES[isa])
        vectors = images * panels * (wide * self.width // LANES[isa] + narrow)
        return costs.Features(
            products=vectors * p.group_in * self.height,
            loads=(vectors + images * panels * (wide + narrow) * (self.height + 1)) * p.group_in,
            kept=vectors * self.height * ceil_div(p.group_in, CHUNK),
        ).plus(
            costs.weight_features(p.groups * p.group_out * p.group_in, p.pixels, 256),
            costs.copy_features(p, isa, images * p.y.out, p.x.out, p.group_in, True, p.x.stride),
        )

    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, threads = problem.flattened(), device.traits.threads
        area, panels = p.y.out * p.x.out, ceil_div(p.group_out, self.height)
        chunk, (pixels, block_panels) = even_part(p.group_in, CHUNK), self._block(p, threads)
        pixel_blocks, panel_blocks = ceil_div(area, pixels), ceil_div(panels, block_panels)
        arguments = PlanarArguments(
            layer=launcher.make_layer(p, param, self.isa, planar_patch=True, planar_acc=None),
            weights=launcher.weights(p, param, self, lambda: packing.plain_layout(p, self.height)),
            chunk=chunk, panels=panels, block_panels=block_panels, block_pixels=pixels,
            panel_blocks=panel_blocks, pixel_blocks=pixel_blocks,
            **workspace_layout(
                patch=chunk * (self.width + LINE), acc_buf=block_panels * self.height * self.width
            ),
        )  # fmt: skip
        build = activations.build_of(p.activation)
        kernel = compiler.function(FACTORY, self.height, self.width, self.isa, p.dtype, build)
        tasks = p.batch * p.groups * pixel_blocks * panel_blocks
        return launcher.launch(kernel, arguments, tasks, threads)

    def _block(self, p: Problem, threads: int) -> tuple[int, int]:
        """Return the pixels and the panels of the block with the least estimated time."""
        area, panels = p.y.out * p.x.out, ceil_div(p.group_out, self.height)

        def cycles(block: tuple[int, int]) -> float:
            pixels, outs = min(block[0], area), block[1] * self.height
            vectors = pixels / LANES[self.isa]
            staging = 4 * vectors + 16 * pixels / p.x.out + 30
            task = p.group_in * (vectors * outs / 2 + outs / 4 + staging) + 300
            tasks = p.batch * p.groups * ceil_div(area, pixels) * ceil_div(panels, block[1])
            reread = outs * p.group_in * (pixels > self.width)
            excess = max(reread / WEIGHT_FLOATS, outs * self.width / ACC_FLOATS, 1)
            return finishing_time(task, tasks, threads) * excess**0.25

        runs = (n * self.width for n in splits(ceil_div(area, self.width)))
        return min(itertools.product(runs, splits(panels)), key=cycles)


KERNELS = tuple(Planar(isa, *tile) for isa, tile in TILES.items())
