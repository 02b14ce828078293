"""Launch kernels_cl/conv/conv_winograd_cpu.cl, the fused Winograd for OpenCL's CPU drivers."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opkernels._backends.opencl.arguments import Local, scalar
from opkernels._backends.opencl.traits import Traits
from opkernels._core import structs
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.filtering import pairs
from opkernels.conv_winograd.matrices import Filter
from opkernels.conv_winograd.opencl.base import OpenClWinograd

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

SQUARES = [Filter(2, 3), Filter(4, 3), Filter(5, 3), Filter(6, 3), Filter(2, 5), Filter(4, 5)]
ROWS = [Filter(4, 3), Filter(4, 5), Filter(6, 7)]
LANES, MICRO_ROWS, SLAB = 16, 6, 64
TILE_BYTES = 12  # This is the size of the kernel's own struct Tile.
MAX_LOCAL_BYTES, MAX_TILES = 1 << 20, 48  # the limits on a block's local bytes and tiles


class Block(NamedTuple):
    tiles: int
    panels: int
    all_slabs: bool  # This says whether local memory holds every slab of input channels at once.


@dataclass(frozen=True, repr=False)
class Winograd(OpenClWinograd):
    schedule = kernel.CPU

    @property
    def tile(self) -> tuple[int, int, int]:
        return MICRO_ROWS * self.x.outputs, 2 * LANES, SLAB

    @property
    def min_local_bytes(self) -> int:
        return sum(part.size for part in self._local(Block(MICRO_ROWS // 3, 1, False), SLAB, LANES))

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        outs = round_up(p.group_out, self._panel(traits))
        return 4 * self.points * p.groups * outs * p.group_in

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        block = _best_block(self, p, traits)
        tiles, panel = self._tiles(p), self._panel(traits)
        outs, blocks = round_up(p.group_out, panel), ceil_div(tiles, block.tiles)
        points, wide = p.groups * self.points, 1 + (traits.lanes >= LANES)
        steps = points * p.group_in * outs / LANES
        repeats = ceil_div(outs, block.panels * panel)
        forward = points * tiles * ceil_div(p.group_in, LANES) * repeats
        inverse = points * tiles * ceil_div(p.group_out, LANES)
        mebibytes = self.largest_buffer(p, traits) / 2**20
        outputs = p.groups * p.pixels * p.group_out
        ragged = min(p.group_in % LANES, 1) / ceil_div(p.group_in, LANES)
        return {
            "serial": {
                "launch": 1,
                "products": steps * round_up(tiles, MICRO_ROWS // 3) / wide,
                "steps": steps * blocks * ceil_div(block.tiles, MICRO_ROWS) / wide,
                "kept": inverse * ceil_div(p.group_in, SLAB),
                "near": steps * blocks * min(mebibytes, 1),
                "far": steps * blocks * min(mebibytes / 16, 1),
                "forward": forward,
                "inverse": inverse,
                "long_lines": (forward + inverse) * (self.y.inputs + self.x.inputs),
                "gathered": forward * (ragged if p.channels_last else 1),
                "written": outputs,
                "scattered": p.groups * p.pixels * (p.group_out % LANES)
                if p.channels_last
                else outputs,
            }
        }

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p, traits = problem.as_planes(), device.traits
        panel, block = self._panel(traits), _best_block(self, p, traits)
        source = self._build(
            "conv/conv_winograd_cpu.cl",
            p,
            traits,
            WIDTH=LANES,
            ROWS=MICRO_ROWS,
            VECTORS=panel // LANES,
        )
        weights = param._pack(
            (self, panel, p.dtype, device), lambda: device.constant(self._weights(p, param, panel))
        )
        launch = device.launcher(
            source, self._blocks(p, block, panel),
            *kernel.repairable_layer(p, param, device, panel), weights,
            structs.pack(block), scalar(p.few_products),
            *self._local(block, p.group_in, panel), group=1,
        )  # fmt: skip
        return kernel.single(launch, device)

    def _panel(self, traits: Traits) -> int:
        """Return the panel width: two vectors if each fits a register and memory allows, or one."""
        return LANES * (
            1 + (traits.lanes >= LANES and traits.local_bytes >= 4 * self.min_local_bytes)
        )

    def _fitting_blocks(self, p: Problem, traits: Traits) -> Iterator[Block]:
        panel = self._panel(traits)
        room = min(traits.local_bytes, MAX_LOCAL_BYTES) - kernel.RESERVED_LOCAL_BYTES
        panels, tiles = ceil_div(p.group_out, panel), max(self._tiles(p), 1)
        counts = {ceil_div(tiles, n) for n in (2, 4, *range(MICRO_ROWS, MAX_TILES + 1, MICRO_ROWS))}
        counts |= {round_up(n, traits.processors) for n in counts}
        parts = {*range(1, 5), *(traits.processors << n for n in range(4)), 6, 8, 12, 16, panels}
        for size in {round_up(ceil_div(tiles, n), MICRO_ROWS // 3) for n in counts}:
            for block_panels in {ceil_div(panels, n) for n in parts}:
                for block in (Block(size, block_panels, True), Block(size, block_panels, False)):
                    if sum(part.size for part in self._local(block, p.group_in, panel)) <= room:
                        yield block
                        break

    def _blocks(self, p: Problem, block: Block, panel: int) -> int:
        across = ceil_div(p.group_out, block.panels * panel)
        return p.groups * ceil_div(self._tiles(p), block.tiles) * across

    def _local(self, block: Block, ins: int, panel: int) -> tuple[Local, ...]:
        """Size the kernel's local arrays: `staged`, `block_totals`, `tiles` and `nans`."""
        staged = round_up(ins if block.all_slabs else min(ins, SLAB), LANES)
        totals = panel * (1 if block.all_slabs else block.panels)
        each = 4 * self.points * block.tiles
        sizes = each * staged, each * totals, TILE_BYTES * block.tiles, 8 * block.tiles
        return tuple(map(Local, sizes))

    def _weights(self, p: Problem, param: Param, panel: int) -> np.ndarray:
        """Pack the transformed weights as (groups, panels, slabs, points, channels, panel)."""
        matrix = self._filters(p, param)
        rows, depth = packing.panel_rows(p, panel), np.arange(matrix.shape[2])
        filters = Layout.of_panels(rows, depth).pack(matrix.reshape(-1, len(depth)))
        slabs = np.split(
            filters.reshape(-1, self.points, p.group_in, panel), range(SLAB, p.group_in, SLAB), 2
        )
        return np.concatenate([slab.reshape(len(slab), -1) for slab in slabs], 1)

    def _filters(self, p: Problem, param: Param) -> np.ndarray:
        """Return the transformed weights with the shape (groups, out, points × in)."""
        transformed = self._transformed_weight(p, param).transpose(1, 2, 0, 3)
        return transformed.reshape(p.groups, p.group_out, -1)


@functools.lru_cache(256)
def _best_block(k: Winograd, p: Problem, traits: Traits) -> Block:
    """Choose the block size that fits in local memory and lets the cores finish soonest."""
    panel, ins = k._panel(traits), round_up(p.group_in, LANES)
    # Waiting for the weights to load costs a block about as much as this many more tiles.
    weight_wait = 1 + min(k.largest_buffer(p, traits) >> 20, 8)

    def time(block: Block) -> tuple[float, Block]:
        """Estimate the relative time. The input transform costs about 12 more output channels."""
        rounds = ceil_div(k._blocks(p, block, panel), traits.processors) + kernel.TAIL_BLOCKS
        rows = block.tiles + (block.tiles % MICRO_ROWS > 0) + weight_wait
        size = sum(part.size for part in k._local(block, p.group_in, panel))
        each = rows * block.panels * panel * p.group_in + 12 * block.tiles * ins
        return rounds * each * (1 + size / traits.local_bytes / 16), block

    return min(map(time, k._fitting_blocks(p, traits)))[1]


KERNELS = tuple(Winograd(y, x) for y, x in pairs(SQUARES, ROWS))
