"""This module launches gemm_kernel.py, the CPU's implicit GEMM, and packs its weights."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import Cpu
from opkernels._core import activations
from opkernels._core.dtypes import FLOAT32, FLOATS, INT16, UINT8
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.cpu.blocks import Patch, Window
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cpu import blocking
from opkernels.conv_gemm.cpu.abi import Arguments
from opkernels.conv_gemm.cpu.blocking import Steps

# A register tile is pixels by output channels. Its accumulators and one row of weights fill the
# vector registers. The narrow tiles are for channel counts that would leave a wide tile partly
# empty. Widths are powers of two, because LLVM splits no other vector into whole registers.
TILES = {
    "avx512": [(6, 64), (10, 32), (10, 16)],
    "avx2": [(6, 16), (10, 8)],
    "neon": [(6, 16), (10, 8)],
    "generic": [(6, 8)],
}
MODULE = "opkernels.conv_gemm.cpu.gemm_kernel"
FACTORY = f"{MODULE}:sweeper"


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

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        """Return cost features that rank the tiles by the channel counts alone.

        A different image size then needs neither another compilation nor repacked weights.
        """
        isa, steps = traits.isa, Steps.of(p, traits)
        p, vectors, depth, planar = steps.p, self.width // LANES[isa], steps.total, steps.is_planar
        rows = p.pixels * p.groups * ceil_div(p.group_out, self.width)
        products, in_pairs = rows * depth * vectors, steps.staged == INT16
        features = costs.Features(
            products=products * (not in_pairs),
            pairs=products * in_pairs,
            loads=rows * depth * (self.height + vectors + 1) / self.height,
            unaligned=rows * depth * planar / (3 * p.taps),  # Each channel is another cache line.
            kept=rows * (vectors + 0.25) * ceil_div(depth, steps.chunk),
        ).plus(costs.weight_features(p.groups * p.group_out * depth, p.pixels, 256))
        if not steps.in_place:
            y, x = Window.of(p.y, p.y.out), Window.of(p.x, p.x.out)
            lines = p.batch * p.groups * y.size * x.bands
            features = features.plus(
                costs.copy_features(p, isa, lines, x.length, p.group_in, planar, x.step)
            )
        return features.plus(costs.transposed_result_features(p, isa))

    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        traits, fits = device.traits, functools.partial(_fits_int8, problem, param)
        p, staged = steps = Steps.of(problem, traits, param._pack("fits int8", fits))
        layer = launcher.make_layer(
            p, param, self.isa, patch_dtype=staged,
            planar_patch=None if steps.in_place else steps.is_planar,
            planar_acc=None if p.channels_last else False,
        )  # fmt: skip
        weights = launcher.weights(p, param, (self, staged), lambda: self._layout(steps))
        sizes = self._blocking(steps, traits.threads)
        # For NCHW, `write` applies the epilogue, so one build serves all floats and activations.
        dtype = p.dtype if p.channels_last or p.quantised else FLOAT32
        build = activations.build_of(p.activation if p.channels_last else None)
        sweep = compiler.function(FACTORY, self.height, self.width, self.isa, dtype, build, staged)
        arguments = Arguments(
            layer=layer, weights=weights, panels=len(weights) // p.groups,
            sweep=sweep, width=self.width, itemsize=staged.itemsize, **sizes,
        )  # fmt: skip
        tasks = p.groups * sizes["pixel_blocks"] * sizes["panel_blocks"]
        kernel = compiler.function(f"{MODULE}:implicit_gemm")
        return launcher.launch(kernel, arguments, tasks, traits.threads)

    @functools.lru_cache(64)  # noqa: B019  # Kernels live for ever.
    def _blocking(self, steps: Steps, threads: int) -> dict[str, Any]:
        """Return the arguments that do not depend on the weights, which equal layers share."""
        p, width, slab, planar = steps.p, self.width, steps.slab, steps.is_planar
        block = blocking.choose(steps, self.height, width, LANES[self.isa], threads)
        counts, sizes = blocking.counts(p, block, width), (*block[:3], steps.patch_channels)
        patch = Patch.in_place(p, *sizes) if steps.in_place else Patch.of(p, *sizes, planar=planar)

        slots = round_up(block.pixels + max(self.height, SQUARE), LINE)
        acc_pitch = width * steps.spills_accumulators
        acc_size = max(slots * block.panels * acc_pitch, self.height * width)
        last = (p.group_in - 1) % slab + 1
        patch_floats = ceil_div(patch.size, steps.word) + LINE
        return dict(
            blocks=patch.blocks,
            offsets=np.concatenate([steps.in_order(patch.offsets[:n])[:, 0] for n in (slab, last)]),
            column_pitch=1 if planar else patch.blocks.pitch,
            slab=slab, slab_steps=steps.over(slab), steps=steps.total,
            chunk=steps.chunk, block_panels=block.panels,
            pixel_blocks=counts.pixels, panel_blocks=counts.panels,
            weights_dominate=blocking.weights_dominate(p),
            slots=slots, acc_pitch=acc_pitch,
            **workspace_layout(tables=4 * slots, acc_buf=acc_size, patch=patch_floats),
        )  # fmt: skip

    def _layout(self, steps: Steps) -> Layout:
        p, slab = steps.p, steps.slab
        numbers = 1 + np.arange(p.depth).reshape(p.group_in, p.taps)  # `in_order` pads with 0.
        slabs = [steps.in_order(numbers[c : c + slab]) for c in range(0, p.group_in, slab)]
        kind = np.int8 if steps.staged.itemsize == 1 else steps.staged.numpy
        rows = packing.panel_rows(p, self.width)[:, None]
        return Layout(rows, np.concatenate(slabs)[:, None] - 1, kind)


def _fits_int8(p: Problem, param: Param) -> bool:
    return p.quantised and not packing.shifts_into_int8(packing.rounded_weight(p, param)).any()


KERNELS = tuple(Gemm(isa, *tile) for isa, tiles in TILES.items() for tile in tiles)
