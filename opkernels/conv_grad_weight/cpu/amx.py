"""This module launches amx_kernel.py, lays out its operands and estimates its time."""

import math
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import TILE_ROWS, Traits
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv.cpu import costs
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.blocks import Patch, odd_line_pitch
from opkernels._kernels.conv.cpu.tile_formats import SIDE, SIX_PRODUCTS, Format, format_of
from opkernels.conv_grad_weight.cpu.abi import AmxArguments
from opkernels.conv_grad_weight.cpu.blocking import Blocking, as_one_group, block_of, slab_of, zeros
from opkernels.conv_grad_weight.param import Gradient, Problem

FACTORY = f"{__package__}.amx_kernel:gradient"
BLOCK_PIXELS = 384  # A panel of so many pixels of one piece takes half of L1.
SLAB_WEIGHTS, SLAB_INS, BLOCK_OUTS = 576, 256, 256  # A task's sums and operands should stay in L2.
MIN_SPLIT_PIXELS = 3 * BLOCK_PIXELS


class Tiling(NamedTuple):
    """A tiling says how a task's operands lie in tiles."""

    form: Format
    blocking: Blocking
    patch: Patch
    windows: np.ndarray  # Each strip starts here in a window.

    @classmethod
    def of(cls, problem: Problem) -> "Tiling":
        p, q = problem.layer, as_one_group(problem.layer)
        # Four products would serve float16 only if one operand were finite and split beforehand.
        form = SIX_PRODUCTS if p.dtype == FLOAT16 else format_of(p.dtype, p.precision)
        pixels = BLOCK_PIXELS // form.pieces
        slab = slab_of(p, min(SLAB_WEIGHTS, SLAB_INS * p.y.taps * p.x.taps))
        outs, block = even_part(p.group_out, BLOCK_OUTS, SIDE), block_of(q, pixels)
        blocking = Blocking(problem, q, block, slab, outs, MIN_SPLIT_PIXELS // pixels)
        patch = Patch.of(q, *block, _pixel_pitch(slab), planar=False)
        return cls(form, blocking, patch, _strips(patch.offsets[:slab]))

    def arguments(self, isa: str) -> AmxArguments:
        form, b, patch, windows = self
        pieces, in_pixels = form.pieces, b.layer.channels_last
        staged = FLOAT32 if pieces > 1 else BFLOAT16
        tasks = b.tasks(isa, staged, patch, planar_patch=False, planar_gradient=not in_pixels)
        inputs = patch.offsets[: b.slab].ravel()
        strips = np.searchsorted(windows, inputs, "right") - 1
        columns = (strips * LINE + inputs - windows[strips]).astype(np.int64)

        depth, outs = round_up(b.pixels, SIDE), round_up(b.block_outs, SIDE)
        row_pitch = (depth // SIDE + 1 | 1) * SIDE  # A row has a spare line, and an odd number.
        pixel_pitch = _pixel_pitch(outs) * in_pixels
        patch_size = round_up(patch.size, SIDE)
        rows_size = max(outs * row_pitch, depth * pixel_pitch + SIDE)
        sums_pitch = odd_line_pitch(round_up(len(windows), 2) * LINE)
        return AmxArguments(
            tasks, windows, len(windows), columns, patch_size, rows_size, row_pitch, pixel_pitch,
            sums_pitch,
            **workspace_layout(
                patch=pieces * patch_size // 2, floats=max(patch_size, rows_size) * (pieces > 1),
                pixels=pieces * rows_size // 2 * in_pixels, rows=pieces * rows_size // 2,
                panel=depth // SIDE * form.step_bytes // 4, offsets=2 * depth,
                sums=b.block_outs * sums_pitch,
            ),
        )  # fmt: skip

    def cost_features(self, isa: str) -> costs.Features:
        form, b, _, windows = self
        blocks, steps = b.pixel_blocks * math.prod(b.grid), ceil_div(b.pixels, SIDE)
        strips, rows = blocks * len(windows), ceil_div(b.block_outs, TILE_ROWS)
        products, in_pixels = strips * rows * steps, b.layer.channels_last
        lines = blocks * (self.patch.size / SIDE + steps * b.block_outs)
        staging = b.staging_features(isa, planar_patch=False, planar_gradient=not in_pixels)
        return costs.Features(
            tile_products=products * len(form.terms),
            tile_loads=products * form.pieces * (1 + (rows == 1) / 2),
            drained=strips * b.block_outs,
            pieces=lines * form.pieces * (form.pieces > 1),
            copied_lines=strips * steps * TILE_ROWS * form.pieces,
            transposed=blocks * steps * b.block_outs * form.pieces * in_pixels,
        ).plus(staging)


class OnTiles(Gradient):
    name, device, dtypes = "grad_weight_amx", "cpu", FLOATS
    tile = BLOCK_PIXELS, SIDE, SIDE

    @property
    def needs(self) -> dict[str, Any]:
        return {"depthwise": False}

    def unavailable(self, traits: Traits) -> str | None:
        return traits.lacks_matrix_unit

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.is_depthwise:
            return "depthwise layers and biases have a kernel of their own"
        return None

    def cost(self, problem: Problem, traits: Traits) -> float:
        p = problem.layer
        if not p.batch or (p.groups > 1 and min(p.group_in, p.group_out) < TILE_ROWS):
            return math.inf  # Tiny groups leave the tiles mostly empty.
        return costs.cycles(Tiling.of(problem).cost_features(traits.isa), traits) + costs.HANDICAP

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        if not problem.layer.batch:
            return zeros(problem, device)
        tiling, traits = Tiling.of(problem), device.traits
        kernel = compiler.function(FACTORY, tiling.form, traits.emulates_tiles)
        return tiling.blocking.launch(kernel, tiling.arguments(traits.isa), device)


def _pixel_pitch(channels: int) -> int:
    """Keep pixels together, unless an even number of lines would crowd the cache's sets."""
    return channels if channels % (2 * SIDE) else channels + SIDE


def _strips(offsets: np.ndarray) -> np.ndarray:
    """Return the starts of the fewest strips that cover the offsets."""
    starts = [0]
    for offset in np.unique(offsets).tolist():
        if offset >= starts[-1] + LINE:
            starts.append(offset)
    return np.array(starts, np.int64)


KERNELS = (OnTiles(),)
