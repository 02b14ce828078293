"""This module launches kernel.py, the CPU's Winograd convolution, and transforms its weights."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES
from opkernels._backends.host import Cpu, aligned_empty
from opkernels._core.dtypes import FLOAT32
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.cpu.blocks import even_part, finishing_time, odd_line_pitch, splits
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.cpu.abi import Arguments, TileAxis
from opkernels.conv_winograd.filtering import Filtering, pairs
from opkernels.conv_winograd.matrices import Filter

SQUARES = [Filter(2, 3), Filter(4, 3), Filter(5, 3), Filter(6, 3), Filter(2, 5), Filter(4, 5)]
ROWS = [Filter(4, 3), Filter(6, 3), Filter(4, 5), Filter(4, 7), Filter(6, 7)]
# A register tile is Winograd tiles by output channels. The widest comes first.
TILES = {"avx512": [(6, 64), (6, 32)], "avx2": [(6, 16)], "neon": [(6, 16)], "generic": [(3, 16)]}
SLAB, SHEET = 128, 32  # in channels; a longer slab would also accumulate more rounding error
STRIP_COLUMNS, STRIP_CHANNELS = 32, 32
BLOCK_FLOATS = 176 << 10  # for a block's transformed inputs and its accumulator buffer
FACTORY = "opkernels.conv_winograd.cpu.kernel:winograd"
TRANSFORMS = "opkernels.conv_winograd.cpu.transform"


class Block(NamedTuple):
    tiles: int
    panels: int


@dataclass(frozen=True, repr=False)
class Winograd(Filtering, launcher.CpuKernel):
    handicap = 4 * costs.HANDICAP  # With only a few tiles, threads help GEMM but not Winograd.

    @property
    def tile(self) -> tuple[int, int, int]:
        return 6 * self.x.outputs, SHEET, SLAB

    def cost_features(self, p: Problem, isa: str) -> costs.Features:
        (height, width), lanes, tiles = _register_tile(p, isa), LANES[isa], self._tiles(p)
        ins, outs = round_up(p.group_in, LINE), round_up(p.group_out, width)
        block = min(tiles, BLOCK_FLOATS // (self.points * (min(ins, SLAB) + SHEET)))
        runs = ceil_div(tiles, height)
        acc_vectors = p.groups * self.points * max(tiles, height - 2) * outs / lanes
        # If a block cannot hold every output's accumulators, the inputs are transformed repeatedly.
        repeats = 1 if ins <= SLAB else ceil_div(self.points * block * outs, BLOCK_FLOATS)
        forward = ins * repeats * self.y.inputs * (self.x.outputs + self.x.inputs)
        inverse = round_up(p.group_out, LINE) * (self.points + self.y.inputs * self.x.outputs)
        strips = p.batch * p.groups * ceil_div(p.y.out, self.y.outputs)
        staged, written = strips * self.y.inputs * repeats, p.batch * p.groups * p.y.out
        steps = p.groups * self.points * p.group_in * outs // width
        return costs.Features(
            products=acc_vectors * p.group_in,
            loads=steps * (tiles + runs * (width // lanes + 1)),
            kept=acc_vectors * ceil_div(p.group_in, SLAB),
            runs=2 * runs * steps / p.group_in,
            winograd=p.groups * tiles * (forward + inverse) / lanes,
        ).plus(
            costs.weight_features(steps * width, tiles, block),
            costs.copy_features(
                p, isa, 0 if _in_place(p) else staged, p.x.padded, ins, planar=False
            ),
            costs.copy_features(p, isa, written, p.x.out, max(p.group_out, LINE), planar=False),
            costs.repair_features(p),
        )

    def prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, (isa, threads, _) = problem, device.traits
        height, width = _register_tile(p, isa)
        weights = param._pack((self, p.dtype), lambda: self._pack(p, param, width))
        arguments = Arguments(
            layer=launcher.make_layer(p, param, isa, planar_patch=False, planar_acc=False),
            repair=launcher.repair(p, param, isa, planar=False),
            y=_tile_axis(self.y, p.y.out, isa), x=_tile_axis(self.x, p.x.out, isa),
            weights=weights, **self._blocking(p, isa, threads),
        )  # fmt: skip
        tasks = p.groups * arguments.tile_blocks * arguments.panel_blocks
        return launcher.launch(compiler.function(FACTORY, height, width), arguments, tasks, threads)

    @functools.lru_cache(64)  # noqa: B019  # Kernels live for ever.
    def _blocking(self, p: Problem, isa: str, threads: int) -> dict[str, Any]:
        """Return the arguments that do not depend on the weights, which equal layers share."""
        height, width = _register_tile(p, isa)
        slab, panels = even_part(p.group_in, SLAB, LINE), ceil_div(p.group_out, width)
        block = self._block(p, width, slab, LANES[isa], threads)
        tile_blocks = ceil_div(self._tiles(p), block.tiles)
        panel_blocks = ceil_div(panels, block.panels)
        sheet = even_part(block.panels, max(SHEET // width, 1))
        y, x = self.y, self.x

        strip_tiles = even_part(ceil_div(p.x.out, x.outputs), STRIP_COLUMNS // x.outputs)
        lines = odd_line_pitch(((strip_tiles - 1) * x.outputs + x.inputs) * STRIP_CHANNELS + LINE)
        inputs = odd_line_pitch(round_up(slab, LINE) * block.tiles)
        acc_pitch = odd_line_pitch((block.tiles + height) * width)
        parts = workspace_layout(
            patch=y.inputs * lines + SQUARE * STRIP_CHANNELS,
            lines=y.inputs * lines,
            inputs=self.points * inputs + height * LINE,
            acc_buf=self.points * acc_pitch * (sheet if slab == p.group_in else block.panels),
            masks=2 * block.tiles,
        )
        unit, lane = np.divmod(np.arange(slab, dtype=np.int64), LINE)
        return dict(
            offsets=unit * block.tiles * LINE + lane,
            in_place=_in_place(p), result_bytes=p.channels_last * p.dtype.itemsize,
            slab=slab, panels=panels, sheet=sheet,
            block_tiles=block.tiles, block_panels=block.panels,
            tile_blocks=tile_blocks, panel_blocks=panel_blocks,
            weights_dominate=p.group_out > self._tiles(p),
            strip_tiles=strip_tiles, strip_channels=STRIP_CHANNELS,
            lines_pitch=lines, inputs_pitch=inputs, acc_pitch=acc_pitch, **parts,
        )  # fmt: skip

    def _block(self, p: Problem, width: int, slab: int, lanes: int, threads: int) -> Block:
        """Return the block with the least estimated time."""
        tiles, panels, points = self._tiles(p), ceil_div(p.group_out, width), self.points
        shares = [(n, n * width, p.groups * ceil_div(panels, n)) for n in splits(panels)]
        least, best = math.inf, (0, 0)
        for size in {*splits(tiles, 96), *range(6, min(tiles, 97), 6)}:
            blocks, per_output = ceil_div(tiles, size), max(size, 4) / lanes / 2  # two a cycle
            for n, outs, parts in shares:
                per_input = (
                    outs * per_output
                    + outs / 6  # fetching the weights
                    + size * 4 / lanes  # the transform, which each block of panels repeats
                )
                task = points * p.group_in * per_input + 1000
                if (cycles := finishing_time(task, blocks * parts, threads)) < least:
                    floats = points * size * (slab + (outs if slab < p.group_in else 64))
                    if (cycles := cycles * max(floats / BLOCK_FLOATS, 1)) < least:
                        least, best = cycles, (size, n)
        return Block(*best)

    def _pack(self, p: Problem, param: Param, width: int) -> np.ndarray:
        """Transform the weights in float64 and pack them, one panel at a time."""
        weight = packing.rounded_weight(p, param).transpose(0, 1, 3, 2)
        plain = packing.panels(weight.reshape(p.groups, p.group_out, p.depth), width)
        packed = aligned_empty((*plain.shape[:2], self.points, p.group_in * width), np.float32)
        with np.errstate(all="ignore"):
            for panel in np.ndindex(plain.shape[:2]):
                packed[panel] = self._transformed(plain[panel].reshape(p.y.taps, p.x.taps, -1))
        return packed


def _in_place(p: Problem) -> bool:
    return p.channels_last and p.dtype == FLOAT32 and p.group_in % LINE == 0


def _register_tile(p: Problem, isa: str) -> tuple[int, int]:
    """Return the widest of the register tiles that leave the fewest lanes empty."""
    return min(TILES[isa], key=lambda tile: round_up(p.group_out, tile[1]))


def _tile_axis(f: Filter, outputs: int, isa: str) -> TileAxis:
    forward = compiler.function(f"{TRANSFORMS}:forward", LANES[isa], f.inputs)
    inverse = compiler.function(f"{TRANSFORMS}:inverse", LANES[isa], f.inputs, f.outputs)
    return TileAxis(f.inputs, f.outputs, ceil_div(outputs, f.outputs), forward, inverse)


KERNELS = (*itertools.starmap(Winograd, pairs(SQUARES, ROWS)),)
