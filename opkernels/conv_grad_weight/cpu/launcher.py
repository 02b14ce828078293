"""This module launches kernel.py, and chooses its blocks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import FLOAT64
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv.cpu import costs
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.blocks import Patch, odd_line_pitch
from opkernels.conv_gemm.cpu.gemm import TILES
from opkernels.conv_grad_weight.cpu.abi import Arguments
from opkernels.conv_grad_weight.cpu.blocking import Blocking, as_one_group, block_of, slab_of, zeros
from opkernels.conv_grad_weight.param import Gradient, Problem

FACTORY = f"{__package__}.kernel:gradient"
BLOCK_PIXELS, DEPTHWISE_PIXELS = 128, 256  # A panel of so many pixels should stay in L1.
SLAB_WEIGHTS, BLOCK_OUTS = 384, 256  # A task's sums should stay in L2.
MIN_SPLIT_BLOCKS = 8


@dataclass(frozen=True, repr=False)
class OverPixels(Gradient):
    isa: str
    height: int
    width: int
    is_depthwise: bool = False
    device = "cpu"

    @property
    def name(self) -> str:
        kind = "depthwise" if self.is_depthwise else "gemm"
        return f"grad_weight_{kind}_{self.isa}_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return BLOCK_PIXELS, self.width, self.height

    @property
    def needs(self) -> dict[str, Any]:
        return {"depthwise": self.is_depthwise}

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.isa == self.isa else f"it is for {self.isa}, not {traits.isa}"

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if self.is_depthwise != problem.is_depthwise:
            return "depthwise layers and biases have a kernel of their own"
        return None

    def cost(self, problem: Problem, traits: Traits) -> float:
        p, (height, width) = problem.layer, self._tile(problem)
        if self.is_depthwise or not p.batch:
            return 0.0  # There is nothing to choose.
        vectors = width * problem.accumulator.itemsize / (4 * LANES[self.isa])
        tiles = ceil_div(p.group_in * p.y.taps * p.x.taps, height) * ceil_div(p.group_out, width)
        # Operations rank the tiles. To compare with the matrix unit, half of them count as loads.
        each = height * vectors + (height + vectors + 1) / 2
        operations = tiles * each * p.groups * p.z.taps * p.pixels
        features = costs.Features(products=operations / 2, loads=operations / 2)
        b, _, planar = self._blocking(problem)
        staging = b.staging_features(self.isa, planar_patch=planar, planar_gradient=False)
        return costs.cycles(features.plus(staging), traits)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        if not problem.layer.batch:
            return zeros(problem, device)
        real, (height, width) = problem.accumulator, self._tile(problem)
        (b, patch, planar), floats = self._blocking(problem), real.itemsize // 4
        arguments = Arguments(
            b.tasks(self.isa, real, patch, planar_patch=planar, planar_gradient=False),
            np.pad(patch.offsets[: b.slab].ravel(), (0, height)),
            **workspace_layout(
                patch=floats * (patch.size + width), panels=floats * (b.pixels * width + 2 * LINE),
                offsets=2 * b.pixels, sums=floats * b.block_outs * (b.slab * b.taps + height),
            ),
        )  # fmt: skip
        mode = "bias" if problem.of_bias else "depthwise" if self.is_depthwise else "dense"
        return b.launch(compiler.function(FACTORY, height, width, real, mode), arguments, device)

    def _tile(self, problem: Problem) -> tuple[int, int]:
        width = self.width // 2 if problem.accumulator == FLOAT64 else self.width
        return 1 if problem.of_bias else self.height, width

    def _blocking(self, problem: Problem) -> tuple[Blocking, Patch, bool]:
        """Return the blocking, the patch, and whether that is planar."""
        p, q, (_, width) = problem.layer, as_one_group(problem.layer), self._tile(problem)
        if self.is_depthwise:
            slab, block_outs = 1, width * (4 if p.channels_last else 1)
            channels = min(block_outs, round_up(p.groups, width))
        else:
            channels = slab = slab_of(p, SLAB_WEIGHTS)
            block_outs = round_up(even_part(p.group_out, BLOCK_OUTS, width), width)
        planar = not (p.channels_last or self.is_depthwise)
        block = block_of(q, DEPTHWISE_PIXELS if self.is_depthwise else BLOCK_PIXELS)
        pitch = channels if planar or channels <= LINE else odd_line_pitch(channels)
        patch = Patch.of(q, *block, pitch, planar=planar)
        return Blocking(problem, q, block, slab, block_outs, MIN_SPLIT_BLOCKS), patch, planar


KERNELS = (
    *(OverPixels(isa, *tile) for isa, tiles in TILES.items() for tile in tiles),
    *(OverPixels(isa, 9 if isa == "avx512" else 5, LINE, is_depthwise=True) for isa in TILES),
)
