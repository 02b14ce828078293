"""This module launches gemm_kernel.py, the CPU's implicit GEMM, and packs its weights."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES
from opkernels._backends.host import Cpu
from opkernels._core import activations
from opkernels._core.dtypes import FLOAT32, FLOATS, UINT8
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.cpu.blocks import Patch, Window
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cpu import blocking
from opkernels.conv_gemm.cpu.abi import Arguments

# A register tile is pixels by output channels. Its accumulators and one row of weights fill the
# vector registers. The narrow tiles are for channel counts that would leave a wide tile partly
# empty. Widths are powers of two, because LLVM splits no other vector into whole registers.
TILES = {
    "avx512": [(6, 64), (10, 32), (10, 16)],
    "avx2": [(6, 16), (10, 8)],
    "neon": [(6, 16), (10, 8)],
    "generic": [(6, 8)],
}
FACTORY = "opkernels.conv_gemm.cpu.gemm_kernel:implicit_gemm"


@dataclass(frozen=True, repr=False)
class Gemm(launcher.IsaKernel):
    isa: str
    height: int
    width: int
    dtypes = (*FLOATS, UINT8)
    handicap, takes_prologue, takes_planar_source = 0, True, True

    @property
    def name(self) -> str:
        return f"gemm_{self.isa}_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, blocking.CHUNK

    def cost_features(self, p: Problem, isa: str) -> costs.Features:
        """Return cost features that rank the tiles by the channel counts alone.

        A different image size then needs neither another compilation nor repacked weights.
        """
        p, vectors = p.flattened(), self.width // LANES[isa]
        rows = p.pixels * p.groups * ceil_div(p.group_out, self.width)
        steps, planar = blocking.steps(p, p.group_in), blocking.is_planar(p)
        products = rows * steps * vectors
        features = costs.Features(
            products=products * (not p.quantised),
            pairs=products * p.quantised,
            loads=rows * steps * (self.height + vectors + 1) / self.height,
            unaligned=rows * steps * planar / (3 * p.taps),  # Each channel is another cache line.
            kept=rows * (vectors + 0.25) * ceil_div(steps, blocking.chunk(p)),
        ).plus(costs.weight_features(p.groups * p.group_out * steps, p.pixels, 256))
        if not blocking.in_place(p):
            y, x = Window.of(p.y, p.y.out), Window.of(p.x, p.x.out)
            lines = p.batch * p.groups * y.size * x.bands
            features = features.plus(
                costs.copy_features(p, isa, lines, x.length, p.group_in, planar, x.step)
            )
        if not p.channels_last:
            images, outs = p.batch * p.groups, max(p.group_out, 2)
            features = features.plus(
                costs.copy_features(p, isa, images, p.y.out * p.x.out, outs, planar=False)
            )
        return features

    def prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        p, (_, threads, vnni) = problem.flattened(), device.traits
        layer = launcher.make_layer(
            p, param, self.isa, pairs=p.quantised,
            planar_patch=None if blocking.in_place(p) else blocking.is_planar(p),
            planar_acc=None if p.channels_last else False,
        )  # fmt: skip
        weights = param._pack((self, p.dtype), lambda: self._pack(p, param))
        sizes = self._blocking(p, threads)
        # For NCHW, `write` applies the epilogue, so one build serves all floats and activations.
        dtype = p.dtype if p.channels_last or p.quantised else FLOAT32
        build = activations.build_of(p.activation if p.channels_last else None)
        constants = self.height, self.width, self.isa, dtype, build, p.quantised and vnni
        return launcher.launch(
            compiler.function(FACTORY, *constants),
            Arguments(layer=layer, weights=weights, panels=weights.shape[1], **sizes),
            p.groups * sizes["pixel_blocks"] * sizes["panel_blocks"],
            threads,
        )

    @functools.lru_cache(64)  # noqa: B019  # Kernels live for ever.
    def _blocking(self, p: Problem, threads: int) -> dict[str, Any]:
        """Return the arguments that do not depend on the weights, which equal layers share."""
        width = self.width
        block = blocking.choose(p, self.height, width, LANES[self.isa], threads)
        counts, slab = blocking.counts(p, block, width), blocking.slab(p)
        in_place, planar = blocking.in_place(p), blocking.is_planar(p)
        sizes = (*block[:3], slab)
        patch = Patch.in_place(p, *sizes) if in_place else Patch.of(p, *sizes, planar=planar)

        slots = round_up(block.pixels + max(self.height, SQUARE), LINE)
        acc_pitch = width * blocking.spills_accumulators(p)
        acc_size = max(slots * block.panels * acc_pitch, self.height * width)
        last = (p.group_in - 1) % slab + 1
        patch_floats = ceil_div(patch.size, 1 + p.quantised)
        return dict(
            blocks=patch.blocks,
            offsets=np.concatenate([_by_step(p, patch.offsets[:n])[:, 0] for n in (slab, last)]),
            column_pitch=1 if planar else patch.blocks.pitch,
            slab=slab, slab_steps=blocking.steps(p, slab), steps=blocking.steps(p, p.group_in),
            chunk=blocking.chunk(p), block_panels=block.panels,
            pixel_blocks=counts.pixels, panel_blocks=counts.panels,
            weights_dominate=p.group_out * p.taps > p.batch * p.y.size * p.x.size,
            slots=slots, acc_pitch=acc_pitch,
            **workspace_layout(tables=4 * slots, acc_buf=acc_size, patch=patch_floats),
        )  # fmt: skip

    def _pack(self, p: Problem, param: Param) -> np.ndarray:
        weight, slab = packing.rounded_weight(p, param), blocking.slab(p)

        def panel(filters: np.ndarray) -> np.ndarray:
            slabs = [_by_step(p, filters[:, :, c : c + slab]) for c in range(0, p.group_in, slab)]
            steps = np.concatenate(slabs, axis=2)
            return (steps.view(np.int32) if p.quantised else steps)[..., 0]

        depth, kind = blocking.steps(p, p.group_in), np.int32 if p.quantised else np.float32
        return packing.panels_of(weight, panel, depth, self.width, kind)


def _by_step(p: Problem, slab: np.ndarray) -> np.ndarray:
    """Reshape (..., channels, taps) to (..., steps, values in a step), tap row by tap row."""
    outer = slab.shape[:-2]
    if p.taps == 1 and not p.quantised:
        return slab
    rows = slab.reshape(*outer, -1, p.y.taps, p.x.taps).swapaxes(-3, -2)
    if not p.quantised:
        return rows.reshape(*outer, -1, 1)
    if blocking.pairs_cross_pixels(p):
        rows = rows.swapaxes(-2, -1).reshape(*outer, p.y.taps, -1, 1)
    channels, across = rows.shape[-2:]
    pairs = np.zeros((*outer, p.y.taps, ceil_div(channels, 2), across, 2), slab.dtype)
    pairs[..., 0], pairs[..., : channels // 2, :, 1] = rows[..., ::2, :], rows[..., 1::2, :]
    return pairs.reshape(*outer, -1, 2)  # An unpaired channel is paired with zero.


KERNELS = tuple(Gemm(isa, *tile) for isa, tiles in TILES.items() for tile in tiles)
