"""Implicit GEMM on the CPU: its tiles, and the arguments of the kernel in cpu_kernel.py."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels.conv import packing
from opkernels.conv.param import Param
from opkernels.conv.problem import ACTIVATIONS, Problem
from opkernels.conv_gemm import cpu_blocking as blocking
from opkernels.conv_gemm.cpu_abi import LINE, SQUARE, Arguments
from opkernels.conv_gemm.cpu_blocking import Window
from opkernels.runtime.cpu import compiler
from opkernels.runtime.cpu.target import LANES, Traits
from opkernels.runtime.cpu.threads import Parallel
from opkernels.runtime.integers import ceil_div, round_up
from opkernels.runtime.kernel import Kernel, Launch, register

# Pixels by output channels. A tile's sums and one row of weights fill the vector registers; the
# narrow ones are for channel counts that would leave a wide one partly empty. Widths are powers
# of two: LLVM splits no other vector into whole registers.
TILES = {
    "avx512": [(6, 64), (10, 32), (10, 16)],
    "avx2": [(6, 16), (10, 8)],
    "neon": [(6, 16), (10, 8)],
    "generic": [(6, 8)],
}
FACTORY = "opkernels.conv_gemm.cpu_kernel:implicit_gemm"


class Pitches(NamedTuple):
    """Of a patch, or of the source where that is read in place. In floats."""

    image: int
    row: int
    column: int
    channel: int


@dataclass(frozen=True, repr=False)
class Gemm(Kernel):
    isa: str
    height: int
    width: int
    family, device = "conv", "cpu"
    dtypes = ("float32",)

    @property
    def name(self) -> str:
        return f"gemm_{self.isa}_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, blocking.CHUNK

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.isa == self.isa else f"it is for {self.isa}, not {traits.isa}"

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Cycles on one core. The choice follows the channels alone, so that a new image size
        needs neither a new compile nor a new packing of the weights."""
        vectors = self.width // LANES[self.isa]
        products, loads = self.height * vectors, self.height + vectors + 1
        step = (max(products, loads) + loads / 8) / 2
        panels = problem.groups * ceil_div(problem.group_out, self.width)
        return max(problem.pixels, 1) * problem.depth * panels * step / self.height

    def prepare(self, problem: Problem, param: Param, device: Any) -> Launch:
        p, width, threads = blocking.flattened(problem), self.width, device.traits.threads
        block = blocking.choose(p, self.height, width, LANES[self.isa], threads)
        counts = blocking.counts(p, block, width)
        y, x = Window.of(p.y, block.rows), Window.of(p.x, block.columns)
        slab, pitches = blocking.slab(p), _pitches(p, y, x)
        weights, bias, slope = param._pack((self, p.dtype), lambda: self._pack(p, param))

        # A thread's workspace: two tables with a word for each pixel, the sums, and the patch.
        slots = round_up(block.pixels + max(self.height, SQUARE), LINE)
        sums = round_up(slots * block.panels * width, LINE) * blocking.keeps_sums(p)
        patch = 0 if blocking.in_place(p) else block.images * pitches.image
        share = round_up(4 * slots + sums + patch + LINE, 2 * LINE)

        arguments = Arguments(
            weights=weights, bias=bias, slope=slope, offsets=_offsets(p, y, x, pitches),
            batch=p.batch, height=p.y.size, width=p.x.size, out_height=p.y.out, out_width=p.x.out,
            groups=p.groups, group_in=p.group_in, group_out=p.group_out, taps=p.taps,
            stride_y=p.y.stride, stride_x=p.x.stride, pad_top=p.y.before, pad_left=p.x.before,
            dilation_y=p.y.dilation, dilation_x=p.x.dilation,
            activation=ACTIVATIONS.index(p.activation),
            slab=slab, chunk=blocking.chunk(p), panels=weights.shape[1],
            block_images=block.images, block_rows=block.rows, block_columns=block.columns,
            block_panels=block.panels, row_blocks=counts.rows, column_blocks=counts.columns,
            pixel_blocks=counts.pixels, panel_blocks=counts.panels,
            weights_dominate=p.group_out * p.taps > p.batch * p.y.size * p.x.size,
            in_place=blocking.in_place(p),
            bands_y=y.bands, reach_y=y.reach, band_pitch_y=y.tap_step * pitches.row,
            bands_x=x.bands, reach_x=x.reach, band_pitch_x=x.tap_step * pitches.column,
            image_pitch=pitches.image, row_pitch=pitches.row, column_pitch=pitches.column,
            channel_pitch=pitches.channel,
            share=share, slots=slots, patch_start=4 * slots + sums,
        )  # fmt: skip
        kernel = compiler.function(FACTORY, self.height, width, LANES[self.isa], p.channels_last)
        tasks = Parallel(kernel, arguments, p.groups * counts.pixels * counts.panels, threads)
        return Launch(tasks.bind, workspace=4 * share * tasks.threads)

    def _pack(self, p: Problem, param: Param) -> tuple[np.ndarray, ...]:
        """Channel by channel, as the weights come, so that any slab is a run of them."""
        matrix = packing.rounded_weight(p, param).reshape(p.groups, p.group_out, p.depth)
        return packing.constants(p, param, matrix, self.width)


def _pitches(p: Problem, y: Window, x: Window) -> Pitches:
    def odd_lines(floats: int) -> int:  # so that rows spread over the cache's sets
        return (ceil_div(floats, LINE) | 1) * LINE

    if blocking.in_place(p):
        channels = p.groups * p.group_in
        return Pitches(p.y.size * p.x.size * channels, p.x.size * channels, channels, 1)
    slab = blocking.slab(p)
    if p.channels_last:
        row = odd_lines(x.size * slab)
        return Pitches(y.size * row, row, slab, 1)
    plane = odd_lines(y.size * x.size)
    return Pitches(slab * plane, x.size, 1, plane)


def _offsets(p: Problem, y: Window, x: Window, pitches: Pitches) -> np.ndarray:
    """Where each product of a slab finds its input, counted from the window's first."""
    channel, row, column = np.ogrid[: blocking.slab(p), : p.y.taps, : p.x.taps]
    across = row * y.tap_step * pitches.row + column * x.tap_step * pitches.column
    return (channel * pitches.channel + across).astype(np.int64).ravel()


KERNELS = register(*(Gemm(isa, *tile) for isa, tiles in TILES.items() for tile in tiles))
