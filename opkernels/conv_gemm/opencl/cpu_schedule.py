"""Launch kernels_cl/gemm/conv_gemm_cpu.cl, the implicit GEMM for OpenCL's CPU drivers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from opkernels._backends.opencl.arguments import Local
from opkernels._backends.opencl.traits import Traits
from opkernels._core import structs
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.structs import CHUNK

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

# Each is a micro-kernel's register tile: (pixels, lanes in a vector, vectors of output channels).
TILES = [(6, 16, 1), (12, 8, 1), (6, 16, 2)]
LINES_HELD = 8
WINDOW_BYTES = 32  # This is the size of the kernel's own struct Window.
MAX_PIXELS, MAX_CHANNELS = 96, 128  # These limits keep a block in the L2 cache.


class Block(NamedTuple):
    pixels: int
    panels: int


@dataclass(frozen=True, repr=False)
class Gemm(kernel.OpenClKernel):
    rows: int
    lanes: int
    vectors: int
    algorithm, schedule, dtypes = "gemm", kernel.CPU, kernel.DTYPES
    takes_prologue = takes_volumes = takes_borders = True

    @property
    def name(self) -> str:
        return f"gemm_cpu_{self.rows}x{self.panel}"

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.rows, self.panel, CHUNK

    @property
    def min_local_bytes(self) -> int:
        return sum(part.size for part in self._local(Block(self.rows, 1)))

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        return 4 * p.groups * round_up(p.group_out, self.panel) * p.depth

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        panels, wide = ceil_div(p.group_out, self.panel), traits.lanes >= 16
        registers = self.panel / min(self.lanes, 16 if wide else 8)
        rows = p.groups * panels * round_up(p.pixels, self.rows // 3)
        steps = p.groups * panels * ceil_div(p.pixels, self.rows) * p.depth
        weights = p.groups * panels * self.panel * p.depth * ceil_div(p.pixels, MAX_PIXELS)
        stagings = p.groups * p.pixels * ceil_div(p.group_out, MAX_CHANNELS)
        merged = p.channels_last and p.groups == 1 and p.x.dilation == 1
        outputs = p.groups * p.pixels * p.group_out
        return {
            "serial": {
                "launch": 1,
                "blocks": p.groups * ceil_div(p.pixels, MAX_PIXELS),
                "products": rows * p.depth * registers,
                "broadcasts": rows * p.depth,
                "spilled": steps * (self.rows * registers > (24 if wide else 12)),
                "steps": steps,
                "kept": rows * registers * ceil_div(p.depth, CHUNK),
                "weights": weights * min(self.largest_buffer(p, traits) / (16 << 20), 1),
                "staged": stagings * p.depth,
                "runs": stagings * (p.z.taps * p.y.taps if merged else p.taps) * p.channels_last,
                "planar": stagings * p.depth * (not p.channels_last) * min(p.x.stride, 2),
                "written": outputs,
                "scattered": p.groups * p.pixels * (p.group_out % self.lanes)
                if p.channels_last
                else outputs,
            }
        }

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p, traits = problem.flattened() if problem.pixels < 2**31 else problem, device.traits
        source = self._source(
            "gemm/conv_gemm_cpu.cl", p, traits, ROWS=self.rows, WIDTH=self.lanes,
            VECTORS=self.vectors, CHANNELS_LAST=p.channels_last,
        )  # fmt: skip
        layer = kernel.layer(
            p, param, device, Gemm,
            lambda: packing.gemm_layout(p, self.panel), self.panel,
        )  # fmt: skip
        block = self._block(p, traits)
        fixed = *layer, structs.pack(block), *self._local(block)
        return kernel.single(
            device.launcher(source, self._blocks(p, block), *fixed, group=1), device
        )

    def _block(self, p: Problem, traits: Traits) -> Block:
        """Choose the block size that fits in local memory and lets the cores finish soonest."""
        panels = ceil_div(p.group_out, self.panel)

        def even_sizes(total: int, most: int, multiple: int) -> list[int]:
            """List sizes that split `total` evenly, each rounded up to a multiple of `multiple`."""
            fewest = ceil_div(total, most)
            counts = {fewest, round_up(fewest, traits.processors), *(fewest << n for n in range(5))}
            return sorted({multiple, *(round_up(ceil_div(total, n), multiple) for n in counts)})

        def fits(block: Block) -> bool:
            size = sum(part.size for part in self._local(block))
            return size + kernel.RESERVED_LOCAL_BYTES <= traits.local_bytes

        def time(block: Block) -> float:
            """Estimate the relative time that the whole problem takes with this block size."""
            # Staging costs about as much as 8 more channels, and loading weights as 4 more pixels.
            rounds = ceil_div(self._blocks(p, block), traits.processors) + kernel.TAIL_BLOCKS
            return rounds * (block.pixels + 4) * (block.panels * self.panel + 8)

        blocks = (
            Block(pixels, count)
            for pixels in even_sizes(p.pixels, MAX_PIXELS, self.rows)
            for count in even_sizes(panels, MAX_CHANNELS // self.panel, 1)
        )
        return min(filter(fits, blocks), key=time)

    def _blocks(self, p: Problem, block: Block) -> int:
        across = ceil_div(p.group_out, block.panels * self.panel)
        return p.groups * ceil_div(p.pixels, block.pixels) * across

    def _local(self, block: Block) -> tuple[Local, ...]:
        """Size the kernel's local arrays: `block_totals`, `staged`, `lines` and `windows`."""
        return (
            Local(4 * (block.pixels * block.panels + self.lanes) * self.panel),
            Local(4 * block.pixels * (CHUNK + self.lanes)),
            Local(4 * LINES_HELD * (block.pixels + self.lanes)),
            Local(WINDOW_BYTES * block.pixels),
        )


KERNELS = tuple(Gemm(*tile) for tile in TILES)
