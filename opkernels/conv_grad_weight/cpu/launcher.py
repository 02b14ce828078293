"""This module launches kernel.py, and chooses its blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import FLOAT64
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.pipeline import chain
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.conv.cpu import launcher
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.blocks import Patch, odd_line_pitch
from opkernels._kernels.conv.problem import ONE_PIXEL
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels.conv_gemm.cpu.gemm import TILES
from opkernels.conv_grad_weight.cpu.abi import Arguments, Finish
from opkernels.conv_grad_weight.param import Gradient, Problem, over_result

KERNEL = f"{__package__}.kernel"
BLOCK_PIXELS, DEPTHWISE_PIXELS = 128, 256  # A panel of so many pixels should stay in L1.
SLAB_WEIGHTS, BLOCK_OUTS = 384, 256  # A task's sums should stay in L2.
WANTED_TASKS, MIN_SPLIT_BLOCKS = 32, 8
MAX_SPLIT_BLOCKS = 512  # This limits the rounding error.
FINISHED_WEIGHTS = 4096  # in a task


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
        vectors = width * problem.accumulator.itemsize / (4 * LANES[self.isa])
        tiles = ceil_div(p.group_in * p.y.taps * p.x.taps, height) * ceil_div(p.group_out, width)
        return tiles * (height * vectors + (height + vectors + 1) / 2)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, real, threads = problem.layer, problem.accumulator, device.traits.threads
        if not p.batch:
            zeros = _finish(problem, 0, device)
            return Launch(lambda src, dst, workspace: zeros.bind(None, dst, None))
        a, (height, width) = self._arguments(problem), self._tile(problem)
        mode = "bias" if problem.of_bias else "depthwise" if self.is_depthwise else "dense"
        splits = ceil_div(a.pixel_blocks, a.split_blocks)
        tasks = splits * a.groups * a.planes * a.slabs * a.out_blocks
        kernel = compiler.function(f"{KERNEL}:gradient", height, width, real, mode)
        parallel = Parallel(kernel, a, tasks, threads, p.pixels * problem.weights)

        def bind(src: Any, dst: np.ndarray, workspace: np.ndarray) -> Callable[[], None]:
            return parallel.bind(unpacked(src)[0], dst, workspace, unpacked(src)[-1])

        first = Launch(bind, 4 * a.share * parallel.threads)
        if splits == 1 and problem.result_dtype == real:
            return first
        sums = TensorSpec((splits, problem.weights), real)
        return chain([first, _finish(problem, splits, device)], [sums], device)

    def _tile(self, problem: Problem) -> tuple[int, int]:
        width = self.width // 2 if problem.accumulator == FLOAT64 else self.width
        return 1 if problem.of_bias else self.height, width

    def _arguments(self, problem: Problem) -> Arguments:
        p, real, (height, width) = problem.layer, problem.accumulator, self._tile(problem)
        whole = replace(p, groups=1, group_in=p.src_channels, group_out=p.groups * p.group_out)
        q, floats = whole.as_planes().flattened(), real.itemsize // 4
        planes, taps = q.group_in // p.src_channels, q.y.taps * q.x.taps
        if self.is_depthwise:
            groups, outs, slab, block_outs = 1, p.groups, 1, width * (4 if p.channels_last else 1)
            channels = min(block_outs, round_up(outs, width))
        else:
            groups, outs = p.groups, p.group_out
            channels = slab = even_part(p.group_in, SLAB_WEIGHTS // taps, LINE if taps <= 64 else 1)
            block_outs = round_up(even_part(outs, BLOCK_OUTS, width), width)
        planar = not (p.channels_last or self.is_depthwise)
        block = _block(q, DEPTHWISE_PIXELS if self.is_depthwise else BLOCK_PIXELS)
        pitch = channels if planar or channels <= LINE else odd_line_pitch(channels)
        patch = Patch.of(q, *block, pitch, planar=planar)

        slabs, out_blocks = ceil_div(p.group_in, slab), ceil_div(outs, block_outs)
        blocks = ceil_div(q.batch, block[0]) * patch.blocks.down * patch.blocks.across
        splits = ceil_div(WANTED_TASKS, groups * planes * slabs * out_blocks)
        each = min(max(ceil_div(blocks, splits), MIN_SPLIT_BLOCKS), MAX_SPLIT_BLOCKS)
        in_step, tap_step = (1, p.group_in) if problem.inputs_last else (p.taps, 1)
        places = np.add.outer(np.arange(slab) * in_step, np.arange(taps) * tap_step)
        windows, pixels = np.pad(patch.offsets[:slab].ravel(), (0, height)), math.prod(block)
        gradient = replace(over_result(q), y=ONE_PIXEL, x=Axis(q.y.out * q.x.out))
        layers = (
            launcher.make_layer(
                x, None, self.isa, planar_patch=is_planar, planar_acc=None, patch_dtype=real
            )
            for x, is_planar in [(q, planar), (gradient, False)]
        )
        return Arguments(
            next(layers), next(layers), patch.blocks, 1 if planar else patch.blocks.pitch, windows,
            places.astype(np.int64), taps, planes, p.group_in, outs, in_step, taps * tap_step,
            p.depth, slab, slabs, block_outs, out_blocks, groups, blocks,
            even_part(blocks, each), problem.weights,
            **workspace_layout(
                patch=floats * (patch.size + width), panels=floats * (pixels * width + 2 * LINE),
                offsets=2 * pixels, sums=floats * block_outs * (slab * taps + height),
            ),
        )  # fmt: skip


def _finish(p: Problem, splits: int, device: Cpu) -> Launch:
    (isa, threads, _), sizes = device.traits, Finish(p.weights, splits, FINISHED_WEIGHTS)
    kernel = compiler.function(f"{KERNEL}:finish", isa, p.accumulator, p.result_dtype)
    return Launch(Parallel(kernel, sizes, ceil_div(p.weights, FINISHED_WEIGHTS), threads).bind)


def _block(p: Forward, pixels: int) -> tuple[int, int, int]:
    """Return the images, rows and columns of a block, whose pixels are consecutive in an image."""
    rows, columns = p.y.out, p.x.out
    if rows * columns <= pixels:
        return even_part(p.batch, pixels // (rows * columns)), rows, columns
    return 1, even_part(rows, max(pixels // columns, 1)), even_part(columns, pixels)


KERNELS = (
    *(OverPixels(isa, *tile) for isa, tiles in TILES.items() for tile in tiles),
    *(OverPixels(isa, 9 if isa == "avx512" else 5, LINE, is_depthwise=True) for isa in TILES),
)
