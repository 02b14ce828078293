"""This module launches planes_kernel.py, the CPU's direct kernel that vectorises over pixels."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import FLOATS, UINT8
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.cpu.blocks import (
    Patch,
    Window,
    finishing_time,
    odd_line_pitch,
    splits,
)
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_direct.cpu.abi import CHUNK, ROWS, Planes

# A register tile is output channels by pixels.
TILES = {
    "avx512": [(1, 128), (3, 64), (4, 64)],
    "avx2": [(1, 64), (3, 32), (4, 16)],
    "neon": [(1, 32), (3, 32), (4, 16)],
    "generic": [(1, 32), (3, 16)],
}
MODULE = "opkernels.conv_direct.cpu.planes_kernel"
BLOCK_FLOATS = 48 << 10  # A block's patch and its accumulator buffer share L2.
BLOCK_PIXELS = 8192


class Block(NamedTuple):
    rows: int
    columns: int
    groups: int
    panels: int


@dataclass(frozen=True, repr=False)
class OverPixels(launcher.IsaKernel):
    isa: str
    height: int
    width: int
    dtypes = (*FLOATS, UINT8)
    rows = 1  # the rows of pixels in a register tile

    @property
    def name(self) -> str:
        return f"direct_{self.isa}_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.width, self.height, 8

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        isa = traits.isa
        p = p.flattened()
        y, x = Window.of(p.y, p.y.out, True), Window.of(p.x, p.x.out, True)
        covered = p.batch * min(self._lanes(p, p.y.out, p.x.out))
        vectors = covered / LANES[isa] * p.groups * ceil_div(p.group_out, self.height)
        lines, channels = p.batch * y.size * x.bands, p.groups * p.group_in
        unaligned, other_loads = self._loads_per_step()
        return costs.Features(
            products=vectors * p.depth * self.height,
            loads=vectors * p.depth * other_loads,
            unaligned=vectors * p.depth * unaligned,
            kept=vectors * self.height * ceil_div(p.depth, min(_slab(p) * p.taps, CHUNK)),
        ).plus(
            costs.weight_features(p.groups * p.group_out * p.depth, covered, 256),
            costs.copy_features(p, isa, lines, x.length, channels, True, x.step),
            costs.copy_features(p, isa, p.batch * p.y.out, p.x.out, p.groups * p.group_out, True),
        )

    def _loads_per_step(self) -> tuple[float, float]:
        """Return the unaligned loads and the others, for each vector of pixels and each tap."""
        return 1, (self.height + 1) * LANES[self.isa] / self.width

    def _depth_order(self, p: Problem) -> np.ndarray:
        """Return the order in which a channel's taps are added."""
        return np.arange(p.taps)

    def _compiled(self) -> int:
        return compiler.function(f"{MODULE}:planes", self.height, self.width)

    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, threads = problem.flattened(), device.traits.threads
        block, slab = self._block(p, threads), _slab(p)
        patch = Patch.of(p, 1, *block[:2], block.groups * slab, planar=True, unit_stride=True)
        order = self._depth_order(p)
        depth = np.arange(p.depth).reshape(p.group_in, p.taps)[:, order]
        weights = launcher.weights(
            p, param, self, lambda: Layout.of_panels(packing.panel_rows(p, self.height), depth)
        )
        panels, flat = len(weights) // p.groups, self._is_flat(p, block)
        row_pitch = patch.blocks.row_pitch if flat else round_up(block.columns, self.width)
        pitch = odd_line_pitch(round_up(block.rows, self.rows) * row_pitch + self.width)
        planes = block.groups * block.panels * self.height
        acc_size = round_up(planes, SQUARE if launcher.transposes_output(p) else 1) * pitch
        overrun = (self.rows - 1) * patch.blocks.row_pitch + self.width
        arguments = Planes(
            layer=launcher.make_layer(p, param, self.isa, planar_patch=True, planar_acc=True),
            blocks=patch.blocks, weights=weights, offsets=patch.offsets[:slab, order].flatten(),
            slab=slab, panels=panels, block_groups=block.groups, block_panels=block.panels,
            group_blocks=ceil_div(p.groups, block.groups),
            panel_blocks=ceil_div(panels, block.panels),
            flat=flat, acc_row_pitch=row_pitch, acc_pitch=pitch,
            **workspace_layout(patch=patch.size + overrun, acc_buf=acc_size + LINE),
        )  # fmt: skip
        return launcher.launch(self._compiled(), arguments, self._tasks(p, block), threads)

    def _lanes(self, p: Problem, rows: int, columns: int) -> tuple[int, int]:
        """Return the lanes that a block's tiles cover: if tiled row by row, and if tiled flat."""
        pitch = Window.of(p.x, columns, unit_stride=True).length
        flat = round_up((rows - 1) * pitch + columns, self.width)
        return rows * round_up(columns, self.width), flat

    def _is_flat(self, p: Problem, block: Block) -> bool:
        by_row, flat = self._lanes(p, block.rows, block.columns)
        return flat < by_row

    def _tasks(self, p: Problem, block: Block) -> int:
        totals = (p.y.out, p.x.out, p.groups, ceil_div(p.group_out, self.height))
        rows, columns, groups, panels = map(ceil_div, totals, block)
        return p.batch * rows * columns * groups * panels

    @functools.lru_cache(256)  # noqa: B019  # Kernels live for ever.
    def _block(self, p: Problem, threads: int) -> Block:
        """Return the block with the least estimated time."""
        lanes, slab, panels = LANES[self.isa], _slab(p), ceil_div(p.group_out, self.height)
        shares = [(1, n) for n in splits(panels)]
        if slab == p.group_in:
            shares += [(min(n, p.groups), panels) for n in (2, 4, 8, 16, 32) if n < 2 * p.groups]
        # NHWC is transposed, whole cache lines at a time.
        unit, depth = min(LINE, p.groups * p.group_in) if p.channels_last else 1, p.depth
        counts = [p.batch * ceil_div(p.groups, a) * ceil_div(panels, b) for a, b in shares]
        widths = {n for n in splits(p.x.out, BLOCK_PIXELS) if n == p.x.out or n >= 4 * self.width}
        least, best = math.inf, (0, 0, 0, 0)
        for columns in {min(round_up(n, self.width), p.x.out) for n in widths}:
            width = Window.of(p.x, columns, True).size
            for rows in splits(p.y.out, max(BLOCK_PIXELS // columns, 1)):
                height, pixels = Window.of(p.y, rows, True).size, min(self._lanes(p, rows, columns))
                blocks = ceil_div(p.y.out, rows) * ceil_div(p.x.out, columns)
                for (groups, n), parts in zip(shares, counts, strict=True):
                    outs = n * self.height
                    staged = round_up(groups * p.group_in, unit) * height * (width + 4 * lanes)
                    task = groups * pixels * outs * depth / lanes + 3 * staged / lanes + 500
                    if (cycles := finishing_time(task, blocks * parts, threads)) < least:
                        floats = groups * (slab * height * width + outs * pixels)
                        if (cycles := cycles * max(floats / BLOCK_FLOATS, 1)) < least:
                            least, best = cycles, (rows, columns, groups, n)
        return Block(*best)


@dataclass(frozen=True, repr=False)
class DownColumns(OverPixels):
    """With one output channel, a tile of several rows reuses each load for `taps` of them."""

    taps: int
    rows = ROWS

    @property
    def name(self) -> str:
        return f"direct_{self.isa}_columns_{self.taps}"

    @property
    def needs(self) -> dict[str, Any]:
        return {"y": (self.taps, 1, 1), "one_output": True}

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.group_out > 1:
            return "it takes groups of one output channel"
        if (problem.y.taps, problem.y.stride, problem.y.dilation) != self.needs["y"]:
            return f"it is for kernels {self.taps} high, with no vertical stride or dilation"
        return None

    def _loads_per_step(self) -> tuple[float, float]:
        return (ROWS + self.taps - 1) / (ROWS * self.taps), 1 / ROWS

    def _depth_order(self, p: Problem) -> np.ndarray:
        return np.arange(p.taps).reshape(self.taps, -1).T.ravel()

    def _compiled(self) -> int:
        return compiler.function(f"{MODULE}:columns", self.taps, self.width)

    def _lanes(self, p: Problem, rows: int, columns: int) -> tuple[int, int]:
        covered = round_up(rows, ROWS) * round_up(columns, self.width)
        return covered, covered


def _slab(p: Problem) -> int:
    """Return the input channels in a patch. For NHWC, these fill whole squares of the transpose."""
    return even_part(p.group_in, CHUNK // p.taps, SQUARE if p.channels_last else 1)


KERNELS = (
    *(OverPixels(isa, *tile) for isa, tiles in TILES.items() for tile in tiles),
    *(DownColumns(isa, 1, LANES[isa], taps) for isa in TILES for taps in (3, 5, 7)),
)
