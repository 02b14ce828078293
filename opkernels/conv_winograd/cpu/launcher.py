"""This module launches kernel.py, the CPU's Winograd convolution, and transforms its weights."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import CPU, Cpu
from opkernels._core.dtypes import FLOAT32
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE, Repair
from opkernels._kernels.conv.cpu.blocks import finishing_time, odd_line_pitch, splits
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.cpu.abi import Arguments, TileAxis
from opkernels.conv_winograd.filtering import Filtering, pairs, step_of, tiling
from opkernels.conv_winograd.matrices import Filter

SQUARES = [Filter(2, 3), Filter(4, 3), Filter(5, 3), Filter(6, 3), Filter(2, 5), Filter(4, 5)]
ROWS = [Filter(4, 3), Filter(6, 3), Filter(4, 5), Filter(4, 7), Filter(6, 7)]
# A register tile is Winograd tiles by output channels. The widest comes first.
TILES = {"avx512": [(6, 64), (6, 32)], "avx2": [(6, 16)], "neon": [(6, 16)], "generic": [(3, 16)]}
SLAB, SHEET = 128, 32  # in channels; a longer slab would also accumulate more rounding error
STRIP_COLUMNS, STRIP_CHANNELS = 32, 32
BLOCK_FLOATS = 176 << 10  # for a block's transformed inputs and its accumulator buffer
TRANSFORM_CYCLES = 1.5  # for each point of a live weight
NO_REPAIR = Repair(0, 0, False, False)
MODULE = "opkernels.conv_winograd.cpu.on_vectors"
TRANSFORMS = "opkernels.conv_winograd.cpu.transform"


class Block(NamedTuple):
    tiles: int
    panels: int


class Products(NamedTuple):
    """This says how a kernel multiplies: in which tiles, at what cost, and with how much room."""

    height: int  # The micro-kernel takes this many Winograd tiles by `width` channels.
    width: int
    slab: int
    sheet: int  # in channels
    floats: float  # in a transformed input or weight
    block_floats: int  # for a block's transformed inputs and its accumulator buffer
    cycles: float  # for one multiply-add
    row_multiple: int  # The micro-kernel wastes what a block lacks of a multiple of this.


@dataclass(frozen=True, repr=False)
class Winograd(Filtering, launcher.CpuKernel):
    handicap = 4 * costs.HANDICAP  # With only a few tiles, threads help GEMM but not Winograd.
    takes_dilation = True
    staged = FLOAT32  # the dtype of the inputs, before and after their transform

    @property
    def tile(self) -> tuple[int, int, int]:
        return 6 * self.x.outputs, SHEET, SLAB

    def packing_cost(self, problem: Problem) -> float | None:
        filters = problem.groups * problem.group_out * problem.group_in * problem.z.taps
        return TRANSFORM_CYCLES * filters * self.points

    def cost(self, problem: Problem, traits: Traits) -> float:
        """GEMM skips rows of taps that lie in the padding, which a large dilation has many of."""
        y = problem.y
        skipped = (y.before + y.after) / (y.taps * y.out) if step_of(y) > 1 else 0
        return super().cost(problem, traits) / max(1 - skipped, 1 / y.taps)

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        isa, tiles, how = traits.isa, self._tiles(p), self._products(p, traits.isa)
        ins, outs = round_up(p.group_in, LINE), round_up(p.group_out, how.width)
        per_tile = self.points * (min(ins, how.slab) * how.floats + SHEET)
        block = min(tiles, int(how.block_floats // per_tile))
        # If a block cannot hold every output's accumulators, the inputs are transformed repeatedly.
        repeats = ceil_div(self.points * block * outs, how.block_floats)
        repeats = 1 if how.slab == p.group_in else repeats
        words = round_up(ceil_div(ins * self.staged.itemsize, 4), LINE)
        forward = words * repeats * self.y.inputs * (self.x.outputs + self.x.inputs)
        inverse = round_up(p.group_out, LINE) * (self.points + self.y.inputs * self.x.outputs)
        strips = p.batch * p.groups * math.prod(tiling(p.y, self.y))
        staged, written = strips * self.y.inputs * repeats, p.batch * p.groups * p.y.out
        weights = p.groups * self.points * p.group_in * outs * how.floats
        return costs.Features(winograd=p.groups * tiles * (forward + inverse) / LANES[isa]).plus(
            self._product_features(p, isa, how, repeats),
            costs.weight_features(weights, tiles, block),
            costs.copy_features(
                p, isa, 0 if _in_place(p) else staged, p.x.padded, words, planar=False
            ),
            costs.copy_features(p, isa, written, p.x.out, max(p.group_out, LINE), planar=False),
            costs.Features() if p.quantised else costs.repair_features(p),
        )

    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, (isa, threads, _) = problem, device.traits
        how = self._products(p, isa)
        weights = param._pack((self, p.dtype), lambda: self._pack(p, param, how))
        (kernel, multiply), (y, x) = self._compiled(p, how, device.traits), self._axes(p, isa)
        arguments = Arguments(
            layer=launcher.make_layer(
                p, param, isa, planar_patch=False, planar_acc=False, patch_dtype=self.staged
            )._replace(box_step_y=step_of(p.y), box_step_x=step_of(p.x)),
            repair=NO_REPAIR if p.quantised else launcher.repair(p, param, isa, planar=False),
            y=y, x=x, weights=weights, point_pitch=weights[0, 0, 0].nbytes // 4,
            channel_pitch=int(how.width * how.floats), multiply=multiply, width=how.width,
            **self._blocking(p, how, LANES[isa], threads),
        )  # fmt: skip
        tasks = p.groups * arguments.tile_blocks * arguments.panel_blocks
        return launcher.launch(kernel, arguments, tasks, threads)

    # amx.py and integers.py override these methods.

    def _products(self, p: Problem, isa: str) -> Products:
        """Take the widest of the register tiles that leave the fewest lanes empty."""
        tile = min(TILES[isa], key=lambda tile: round_up(p.group_out, tile[1]))
        slab = even_part(p.group_in, SLAB, LINE)
        return Products(*tile, slab, SHEET, 1, BLOCK_FLOATS, 0.5 / LANES[isa], 1)  # two a cycle

    def _product_features(
        self, p: Problem, isa: str, how: Products, repeats: int
    ) -> costs.Features:
        tiles, vectors = self._tiles(p), how.width // LANES[isa]
        panels = p.groups * self.points * ceil_div(p.group_out, how.width)
        runs, sums = ceil_div(tiles, how.height), panels * max(tiles, how.height - 2) * vectors
        return costs.Features(
            products=sums * p.group_in,
            loads=panels * p.group_in * (tiles + runs * (vectors + 1)),
            kept=sums * ceil_div(p.group_in, SLAB),
            runs=2 * runs * panels,
        )

    def _compiled(self, p: Problem, how: Products, traits: Traits) -> tuple[int, int]:
        """Return the addresses of the kernel and of its `multiply` routine."""
        tile = how.height, how.width, traits.isa, self.staged
        kernel = compiler.function(f"{MODULE}:winograd", self.staged)
        return kernel, compiler.function(f"{MODULE}:multiplier", *tile)

    def _pack(self, p: Problem, param: Param, how: Products) -> np.ndarray:
        layout = self._layout(p, how.width)
        return param._constant(CPU, "weight", layout, p).reshape(p.groups, -1, *layout.shape[1:])

    def _axes(self, p: Problem, isa: str) -> tuple[TileAxis, TileAxis]:
        return _tile_axis(self.y, p.y, isa), _tile_axis(self.x, p.x, isa)

    def _layout(self, p: Problem, width: int) -> Layout:
        rows, taps = packing.panel_rows(p, width), np.arange(p.depth).reshape(p.group_in, -1, 1)
        matrices = tuple(np.array(f.weight_matrix, float, order="C") for f in (self.y, self.x))
        return Layout(rows[:, None], taps, transforms=matrices)

    @functools.lru_cache(64)  # noqa: B019  # Kernels live for ever.
    def _blocking(self, p: Problem, how: Products, lanes: int, threads: int) -> dict[str, Any]:
        """Return the arguments that do not depend on the weights, which equal layers share."""
        (height, width, slab, *_), block = how, self._block(p, how, lanes, threads)
        panels, sheet = ceil_div(p.group_out, width), max(how.sheet // width, 1)
        tile_blocks = ceil_div(self._tiles(p), block.tiles)
        panel_blocks = ceil_div(panels, block.panels)
        y, x, sheet = self.y, self.x, even_part(block.panels, sheet)

        strip_tiles = even_part(tiling(p.x, x)[1], STRIP_COLUMNS // x.outputs)
        lines = odd_line_pitch(((strip_tiles - 1) * x.outputs + x.inputs) * STRIP_CHANNELS + LINE)
        inputs = odd_line_pitch(int(round_up(slab, STRIP_CHANNELS) * how.floats) * block.tiles)
        acc_pitch = odd_line_pitch((block.tiles + height) * width)
        parts = workspace_layout(
            patch=y.inputs * lines + SQUARE * STRIP_CHANNELS,
            lines=y.inputs * lines,
            inputs=self.points * inputs + height * LINE,
            acc_buf=self.points * acc_pitch * (sheet if slab == p.group_in else block.panels),
            masks=2 * block.tiles,
        )
        word = 4 // self.staged.itemsize
        unit, lane = np.divmod(np.arange(ceil_div(slab, word), dtype=np.int64), LINE)
        return dict(
            offsets=(unit * block.tiles * LINE + lane) * word,
            in_place=_in_place(p), result_bytes=p.channels_last * p.dtype.itemsize,
            slab=slab, panels=panels, sheet=sheet,
            block_tiles=block.tiles, block_panels=block.panels,
            tile_blocks=tile_blocks, panel_blocks=panel_blocks,
            weights_dominate=p.group_out > self._tiles(p),
            strip_tiles=strip_tiles, strip_channels=STRIP_CHANNELS,
            lines_pitch=lines, inputs_pitch=inputs, acc_pitch=acc_pitch, **parts,
        )  # fmt: skip

    def _block(self, p: Problem, how: Products, lanes: int, threads: int) -> Block:
        """Return the block with the least estimated time."""
        tiles, panels, points = self._tiles(p), ceil_div(p.group_out, how.width), self.points
        shares = [(n, n * how.width, p.groups * ceil_div(panels, n)) for n in splits(panels)]
        least, best, step = math.inf, (0, 0), max(how.height, 6)
        for size in {*splits(tiles, 96), *range(step, min(tiles, 97), step)}:
            blocks = ceil_div(tiles, size)
            per_output = max(round_up(size, how.row_multiple), 4) * how.cycles
            for n, outs, parts in shares:
                per_input = (
                    outs * per_output
                    + outs * how.floats / 6  # fetching the weights
                    + size * 4 * how.floats**2 / lanes  # the transform, repeated for each block
                )
                task = points * p.group_in * per_input + 1000
                if (cycles := finishing_time(task, blocks * parts, threads)) < least:
                    sums = outs if how.slab < p.group_in else 64
                    floats = points * size * (how.slab * how.floats + sums)
                    if (cycles := cycles * max(floats / how.block_floats, 1)) < least:
                        least, best = cycles, (size, n)
        return Block(*best)


def _in_place(p: Problem) -> bool:
    return p.channels_last and p.dtype == FLOAT32 and p.group_in % LINE == 0 and p.is_plain


def _tile_axis(f: Filter, axis: Axis, isa: str) -> TileAxis:
    forward = compiler.function(f"{TRANSFORMS}:forward", LANES[isa], f.inputs)
    inverse = compiler.function(f"{TRANSFORMS}:inverse", LANES[isa], f.inputs, f.outputs)
    return TileAxis(f.inputs, f.outputs, *tiling(axis, f), forward, inverse)


KERNELS = (*itertools.starmap(Winograd, pairs(SQUARES, ROWS)),)
