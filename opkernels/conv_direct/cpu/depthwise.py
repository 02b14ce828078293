"""This module launches depthwise_kernel.py, the CPU's depthwise convolution."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import CPU, Cpu, aligned_empty
from opkernels._core import activations
from opkernels._core.dtypes import BFLOAT16, FLOAT32, FLOATS, UINT8
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.cpu.blocks import Patch, Window, finishing_time, splits
from opkernels._kernels.conv.layout import Layout, padded
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_direct.cpu.abi import CHUNK, Depthwise

FACTORY = "opkernels.conv_direct.cpu.depthwise_kernel:depthwise"
# Each variant is (run, stride). A run is the neighbouring taps of a row, which share their loads.
RUNS = [(1, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
PIXELS = {"avx512": 7, "avx2": 4, "neon": 4, "generic": 2}  # output pixels in a register tile
BLOCK_FLOATS = 16 << 10
MAX_FLOAT_TAPS = 1024  # One running sum of so many products is still well within the error bound.


class Block(NamedTuple):
    rows: int
    columns: int
    channels: int


@dataclass(frozen=True, repr=False)
class OverChannels(launcher.CpuKernel):
    run: int
    stride: int
    dtypes, folds_volumes = (*FLOATS, UINT8), False

    @property
    def name(self) -> str:
        return "direct_depthwise" + f"_{self.run}s{self.stride}" * (self.run > 1)

    @property
    def tile(self) -> tuple[int, int, int]:
        return 7, LINE, 1

    @property
    def needs(self) -> dict[str, Any]:
        return {"depthwise": True} | ({"x": (self.run, self.stride, 1)} if self.run > 1 else {})

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.group_in > 1 or problem.group_out > 1:
            return "it takes groups of one input and one output channel"
        if problem.is_volume and not _in_place(problem):
            return "in three dimensions, it takes zeros as padding and 16 channels or more, last"
        x = problem.x
        if self.run > 1 and (x.taps, x.stride, x.dilation) != self.needs["x"]:
            return f"it is for kernels {self.run} wide, with stride {self.stride} and no dilation"
        return None

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        isa = traits.isa
        pixels, channels = PIXELS[isa], round_up(p.groups, LINE)
        vectors = p.planes * p.y.out * round_up(p.x.out, pixels) * channels / LANES[isa]
        loads = ((pixels - 1) * self.stride + 2 * self.run) / (pixels * self.run)
        products = vectors * p.taps
        features = costs.Features(products=products, loads=2 * products * loads, kept=vectors)
        if _in_place(p):
            return features
        y, x = Window.of(p.y, p.y.out), Window.of(p.x, p.x.out)
        return features.plus(
            costs.copy_features(
                p, isa, p.batch * y.size * x.bands, x.length, channels, False, x.step
            ),
            costs.copy_features(p, isa, p.batch * p.y.out, p.x.out, channels, False),
        )

    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, (isa, threads, _) = problem, device.traits
        in_place, block = _in_place(p), _block(p, isa, threads)
        # A run's inputs start at its first tap. They are a pixel apart, or a stride for one tap.
        inputs = np.arange((PIXELS[isa] - 1) * self.stride + self.run)
        taps = np.arange(0, p.taps, self.run) % p.x.taps
        columns = np.add.outer(taps * p.x.dilation, inputs * (p.x.stride // self.stride))
        if in_place:
            patch, acc_size = Patch.in_place(p, 1, *block[:2], 1), 2 * columns.size
        else:
            patch = Patch.of(p, 1, *block, planar=False)
            acc_size = (block.rows * block.columns + SQUARE) * block.channels
        step = patch.blocks.x.stride // self.stride * patch.blocks.pitch
        offsets = np.add.outer(patch.offsets[0, :: self.run], inputs * step)

        lanes = _lanes(p, isa)
        weights, zeros = param._pack(("depthwise", p.dtype, lanes), lambda: _pack(p, param, lanes))
        planar, channel_blocks = None if in_place else False, ceil_div(p.groups, block.channels)
        arguments = Depthwise(
            layer=launcher.make_layer(p, param, isa, planar_patch=planar, planar_acc=planar),
            blocks=patch.blocks, weights=weights, tap_pitch=weights.shape[1], zeros=zeros,
            offsets=offsets, columns=columns.astype(np.int64), runs_in_row=p.x.taps // self.run,
            block_channels=block.channels, channel_blocks=channel_blocks,
            **workspace_layout(patch=patch.size, acc_buf=acc_size),
        )  # fmt: skip
        tasks = p.planes * patch.blocks.down * patch.blocks.across * channel_blocks
        build = activations.build_of(p.activation if in_place else None)
        tile = PIXELS[isa], lanes, self.run, self.stride
        dtype = p.dtype if in_place else None
        kernel = compiler.function(FACTORY, isa, *tile, dtype, build, p.is_volume)
        return launcher.launch(kernel, arguments, tasks, threads)


def _in_place(p: Problem) -> bool:
    most = MAX_FLOAT_TAPS if p.is_volume and not p.quantised else CHUNK
    return p.channels_last and p.groups >= LINE and p.taps <= most and p.border == "zeros"


def _lanes(p: Problem, isa: str) -> int:
    """Return the channels in a register tile."""
    is_wide = isa == "avx512" and p.dtype == BFLOAT16 and p.groups >= 2 * LINE and _in_place(p)
    return LINE * (1 + is_wide)


def _pack(p: Problem, param: Param, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights as a row of channels for each tap, and a pixel of the source's zeros."""
    pitch, dtype = (ceil_div(p.groups, lanes) | 1) * lanes, p.dtype if lanes > LINE else FLOAT32
    layout = Layout.of_panels(padded(np.arange(p.groups), pitch)[None], np.arange(p.taps), dtype)
    zeros = aligned_empty((pitch,), p.dtype)
    zeros[:] = p.src_zero
    return param._constant(CPU, "weight", layout, p).reshape(p.taps, pitch), zeros


@functools.lru_cache(256)
def _block(p: Problem, isa: str, threads: int) -> Block:
    """Return the block with the least estimated time."""
    staged, taps, lanes = not _in_place(p), p.taps, LANES[isa]
    widths = {round_up(n, PIXELS[isa]) for n in splits(p.x.out, 512)}
    unit = _lanes(p, isa)
    depths = {round_up(n, unit) for n in splits(p.groups, 1024)}
    if not staged:  # In place, the last block must hold a whole vector.
        depths = {n for n in depths if not 0 < p.groups % n < unit} or {p.groups}
    # Each size of a block comes with its patch's size and the number of blocks along that axis.
    down = [(n, Window.of(p.y, n).size, ceil_div(p.y.out, n)) for n in splits(p.y.out, 64)]
    across = [(n, Window.of(p.x, n).size, ceil_div(p.x.out, n)) for n in sorted(widths)]
    shares = [(n, p.planes * ceil_div(p.groups, n)) for n in sorted(depths)]
    room, channels_last = BLOCK_FLOATS * (1 if staged else 4), p.channels_last
    least, best = math.inf, (0, 0, 0)
    for (rows, height, high), (columns, width, wide) in itertools.product(down, across):
        pixels, patch = rows * columns, height * width * p.z.taps
        for channels, parts in shares:
            # Short runs of channels, and in NCHW short rows, are slow to fetch.
            run = channels if channels_last else columns
            task = channels * (pixels * taps + patch * (2 + 64 / run)) / lanes + 300
            if (cycles := finishing_time(task, high * wide * parts, threads)) < least:
                cycles *= max(channels * (patch + pixels) / room, 1)
                if cycles < least:
                    least, best = cycles, (rows, columns, channels)
    return Block(*best)


KERNELS = tuple(OverChannels(*run) for run in RUNS)
