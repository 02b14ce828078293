"""This module launches kernel.py, the CPU's FFT convolution, and transforms its weights."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import Cpu, aligned_empty
from opkernels._core.dtypes import FLOAT32
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div, even_part
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.cpu.blocks import finishing_time, odd_line_pitch, splits
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.fft import roots
from opkernels.conv_fft import guard, limits
from opkernels.conv_fft.cpu.abi import Arguments, Fft, Filters, Guard

KERNEL, TRANSFORMS = "opkernels.conv_fft.cpu.kernel", "opkernels.conv_fft.cpu.transform"
OUTLIERS = "opkernels.conv_fft.cpu.outliers:adder"
GUARD = "opkernels.conv_fft.cpu.guard_kernel:guard"
SLAB_FLOATS = 32 << 10  # for the spectra of one tile's slab
BLOCK_FLOATS = 512 << 10  # for a block's input spectra and its accumulator buffer


class Tiling(NamedTuple):
    rows: int
    columns: int
    down: int  # the number of tiles down an image
    across: int

    @property
    def area(self) -> int:
        return self.rows * self.columns


class Block(NamedTuple):
    tiles: int
    outs: int


@dataclass(frozen=True, repr=False)
class OverlapSave(launcher.CpuKernel):
    """Each side of this kernel's tile is the power of two nearest to `ratio` times the filter's."""

    ratio: int
    dtypes = (FLOAT32,)

    @property
    def name(self) -> str:
        return f"fft_{self.ratio}x"

    @property
    def tile(self) -> tuple[int, int, int]:
        # These are a small tile's row, the register tile's side, and the planes staged together.
        return 32, 2, SQUARE

    @property
    def needs(self) -> dict[str, Any]:
        return {"y": (None, 1, 1), "x": (None, 1, 1)}

    def packing_cost(self, problem: Problem) -> None:
        return None

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        return limits.refusal(problem, self._weight_bytes(problem, traits.isa))

    def cost(self, problem: Problem, traits: Traits) -> float:
        penalty = limits.penalty(problem, self._weight_bytes(problem.as_planes(), traits.isa))
        return super().cost(problem, traits) * penalty

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        isa = traits.isa
        tiling = self._tiling(p, isa)
        tiles, bins = p.batch * tiling.down * tiling.across, tiling.area / 2 / LANES[isa]
        # If a block cannot hold every output's accumulators, the inputs are transformed repeatedly.
        held = min(tiles, 4) * p.group_out * tiling.area
        repeats = ceil_div(held, BLOCK_FLOATS)
        transformed = tiles * p.groups * (p.group_in * repeats + p.group_out) * bins
        levels, filters = math.log2(tiling.area / 2), p.groups * p.group_in * p.group_out
        products = tiles * filters * bins
        lines = tiles * p.groups * repeats * tiling.rows
        written = p.batch * p.groups * p.y.out * tiling.across
        return costs.Features(
            butterflies=transformed * (levels + 3) / 2,
            distant=transformed * (max(levels - 11, 0) + 4 * min(held / BLOCK_FLOATS, 1)),
            spectra=products,
            kept=2 * products / _slab(p, tiling),
        ).plus(
            costs.weight_features(filters * tiling.area, tiles, 4),
            _copy_features(p, isa, lines, tiling.columns, p.group_in),
            _copy_features(p, isa, written, ceil_div(p.x.out, tiling.across), p.group_out),
            costs.repair_features(p),
        )

    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, (isa, threads, _) = problem, device.traits
        lanes, tiling = LANES[isa], self._tiling(p, isa)
        fft, slab = _fft(tiling.rows, tiling.columns, lanes), _slab(p, tiling)
        pack = functools.partial(_pack, p, param, fft, slab, lanes, threads)
        block = _block(p, tiling, threads)
        counts = _counts(p, tiling, block)

        planes = min(SQUARE if p.channels_last else 1, max(slab, block.outs))
        plane = odd_line_pitch(tiling.area + LINE)
        inputs, acc_pitch = (_bins_pitch(block.tiles * n, lanes) for n in (slab, block.outs))
        # When `write` transposes, it reads 8 planes at a time, however few are in use.
        read = SQUARE * plane if launcher.transposes_output(p) else 0
        parts = workspace_layout(
            planes=planes * plane,
            inputs=fft.bins * inputs,
            acc_buf=fft.bins * acc_pitch,
            guard=(plane + guard.STRIP_ROWS * tiling.columns) * p.guarded,
        )
        parts["share"] = max(parts["share"], read + LINE)
        arguments = Arguments(
            layer=launcher.make_layer(p, param, isa, planar_patch=True, planar_acc=True),
            repair=launcher.repair(p, param, isa, planar=True)._replace(recompute_all=True),
            few_products=p.few_products, guard=_guard(p, param, isa, parts.pop("guard_start")),
            add_outliers=compiler.function(OUTLIERS, launcher.reads_channels_last(p)),
            fft=fft, weights=param._pack(("fft", tiling.rows, tiling.columns), pack),
            tiles_y=tiling.down, tiles_x=tiling.across, slab=slab, slabs=ceil_div(p.group_in, slab),
            block_tiles=block.tiles, block_outs=block.outs,
            tile_blocks=counts.tiles, out_blocks=counts.outs,
            planes=planes, plane_pitch=plane, inputs_pitch=inputs, acc_pitch=acc_pitch, **parts,
        )  # fmt: skip
        kernel = compiler.function(f"{KERNEL}:overlap_save", lanes)
        return launcher.launch(kernel, arguments, p.groups * counts.tiles * counts.outs, threads)

    def _weight_bytes(self, p: Problem, isa: str) -> int:
        return 4 * p.groups * p.group_out * p.group_in * self._tiling(p, isa).area

    def _tiling(self, p: Problem, isa: str) -> Tiling:
        rows, columns = self._side(p.y), self._side(p.x)
        # The transform's last levels transpose `lanes` bins at a time, so a tile needs that many.
        while rows * columns < 2 * LANES[isa] ** 2:
            tall_enough = columns <= rows or p.y.taps == 1 or rows >= p.y.padded
            widen = tall_enough and columns < p.x.padded
            rows, columns = (rows, 2 * columns) if widen else (2 * rows, columns)
        down, across = (ceil_div(a.out, n - a.taps + 1) for a, n in ((p.y, rows), (p.x, columns)))
        return Tiling(rows, columns, down, across)

    def _side(self, axis: Axis) -> int:
        wanted = max(int(self.ratio * (axis.taps - 1) / 2**0.5), 8)
        return 1 << (min(wanted, axis.padded) - 1).bit_length()


def _guard(p: Problem, param: Param, isa: str, inputs_start: int) -> Guard:
    numbers, segments = np.arange(LINE, dtype=np.float32), guard.Segments.of(p)
    if not p.guarded:
        return Guard(0, 0, 0, segments, numbers, 0)
    # With 16 registers, a strip of the full height would not fit.
    height = guard.STRIP_ROWS if isa in ("avx512", "neon") else guard.STRIP_ROWS // 2
    routine = compiler.function(GUARD, LANES[isa], height)
    filters, starts = param._pack("guard", lambda: guard.tables(p, param))
    return Guard(routine, filters, starts, segments, numbers, inputs_start)


def _copy_features(p: Problem, isa: str, rows: int, columns: int, channels: int) -> costs.Features:
    """Return the cost features of staging or writing planes.

    In NHWC, copying a few planes at a time uses little of each cache line that it touches.
    """
    if not p.channels_last or p.groups * channels == 1:
        return costs.copy_features(p, isa, rows, columns, channels, planar=True)
    features = costs.copy_features(p, isa, rows, columns, max(channels, SQUARE), planar=True)
    return features._replace(scattered=features.transposed * min(p.groups * channels / LINE, 4))


def _slab(p: Problem, tiling: Tiling) -> int:
    """Return the input channels whose spectra are held together: a multiple of 8, if that fits.

    Eight channels fill a square of the transpose.
    """
    unit = SQUARE if SQUARE * tiling.area <= BLOCK_FLOATS // 4 else 1
    return even_part(p.group_in, min(SLAB_FLOATS // tiling.area, 32), unit)


def _counts(p: Problem, tiling: Tiling, block: Block) -> Block:
    return Block(*map(ceil_div, (p.batch * tiling.down * tiling.across, p.group_out), block))


def _block(p: Problem, tiling: Tiling, threads: int) -> Block:
    """Return the block with the least estimated time."""
    slab = _slab(p, tiling)

    def cycles(block: Block) -> float:
        """Estimate the cycles for each vector of a tile."""
        transforms = 30 * block.tiles * (p.group_in + block.outs)
        products = p.group_in * block.outs * (2 * block.tiles + (8 if p.group_in > 1 else 1))
        floats, counts = tiling.area * block.tiles * (slab + block.outs), _counts(p, tiling, block)
        time = finishing_time(transforms + products, p.groups * counts.tiles * counts.outs, threads)
        return time * (1 + floats / BLOCK_FLOATS / 4) * max(floats / BLOCK_FLOATS, 1)

    tiles = [n for n in (1, 2, 4, 6, 8, 12, 16) if n <= p.batch * tiling.down * tiling.across + 1]
    return min(itertools.starmap(Block, itertools.product(tiles, splits(p.group_out))), key=cycles)


def _bins_pitch(bins: int, lanes: int) -> int:
    return odd_line_pitch(2 * lanes * bins) if bins > 1 else 2 * lanes


@functools.lru_cache(8)
def _fft(rows: int, columns: int, lanes: int) -> Fft:
    points = rows * columns // 2
    twiddles = roots.for_vectors(points, lanes, np.float32)
    routines = (compiler.function(f"{TRANSFORMS}:{name}", lanes) for name in ("forward", "inverse"))
    return Fft(rows, columns, points, points // lanes, *twiddles, *routines)


def _pack(p: Problem, param: Param, fft: Fft, slab: int, lanes: int, threads: int) -> np.ndarray:
    shape = (p.groups, ceil_div(p.group_in, slab), fft.bins, p.group_out, slab, 2, lanes)
    spectra = aligned_empty(shape, np.float32)
    weight = np.ascontiguousarray(packing.rounded_weight(p, param))
    arguments = Filters(fft, p.y.taps, p.x.taps, p.group_in, p.group_out, slab, 2 * fft.points)
    kernel = compiler.function(f"{KERNEL}:transform_filters", lanes)
    job = launcher.launch(kernel, arguments, p.groups * p.group_out * p.group_in, threads)
    workspace = aligned_empty((job.workspace,), np.uint8)
    job.bind(weight, spectra, workspace)()
    return spectra


KERNELS = tuple(map(OverlapSave, (2, 4, 8)))
