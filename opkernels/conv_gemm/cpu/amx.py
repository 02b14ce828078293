"""This module launches amx_kernel.py, the implicit GEMM on the CPU's matrix unit."""

import functools
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import TILE_ROW_BYTES, TILE_ROWS, Traits
from opkernels._backends.host import CPU, Cpu
from opkernels._core import activations
from opkernels._core.dtypes import BFLOAT16, FLOATS, UINT8
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher, tile_formats
from opkernels._kernels.conv.cpu.abi import SQUARE
from opkernels._kernels.conv.cpu.tile_formats import SIDE
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cpu import blocking
from opkernels.conv_gemm.cpu.abi import AmxArguments
from opkernels.conv_gemm.cpu.amx_blocking import MAX_PATCH_BYTES, Tiling

FACTORY = "opkernels.conv_gemm.cpu.amx_kernel:implicit_gemm"
STAGERS = "opkernels.conv_gemm.cpu.amx_stage"


class AmxGemm(launcher.MatrixUnitKernel):
    name, tile, dtypes = "gemm_amx", (SIDE, SIDE, SIDE), (*FLOATS, UINT8)
    handicap, takes_prologue, takes_planar_source = 2000, True, True

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.guarded:
            return "the matrix unit flushes subnormal numbers"
        tiling = Tiling.of(problem)
        if tiling.measure(1, 1, TILE_ROWS)[0] * tiling.pixel_bytes > MAX_PATCH_BYTES:
            return "the inputs of one tile would not fit in the cache"
        return None

    def packing_cost(self, problem: Problem) -> float | None:
        return 0.0 if problem.dtype == BFLOAT16 else None  # Only NumPy splits weights into pieces.

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        tiling = Tiling.of(p)
        p, form, isa = tiling.p, tiling.form, traits.isa
        patch, tiles = tiling.measure(p.batch, p.y.out, p.x.out)
        width = p.groups * ceil_div(p.group_out, TILE_ROWS)
        steps = tiles * width * tiling.steps
        lines = 0 if tiling.in_place else p.groups * patch * tiling.planes
        weights = width * tiling.steps * form.step_bytes / 8
        features = costs.Features(
            tile_products=steps * len(form.terms),
            tile_loads=steps * form.pieces * (1 + (p.group_out <= TILE_ROWS) / 2),
            drained=p.pixels * width * ceil_div(tiling.steps, tiling.chunk),
            pieces=lines * form.pieces * (form.pieces > 1),
            copied_lines=lines * (form.pieces == 1),
        ).plus(costs.weight_features(weights, p.pixels, 256))
        if not _reads_pixels(tiling):
            rows = p.batch * p.groups * tiling.windows(p.y.out, 1)[0].size
            features = features.plus(
                costs.copy_features(p, isa, rows, p.x.padded, p.group_in, planar=False)
            )
        return features.plus(costs.transposed_result_features(p, isa))

    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        tiling, traits = Tiling.of(problem), device.traits
        p, form, isa = tiling.p, tiling.form, traits.isa
        layer = launcher.make_layer(
            p, param, isa, patch_dtype=p.dtype,
            planar_patch=None, planar_acc=None if p.channels_last else False,
        )._replace(stage=_stager(tiling, isa))  # fmt: skip
        key = self, p.dtype, form, tiling.folded
        weights, ones, shifts = param._pack(key, lambda: _pack(tiling, param))
        sizes = _blocking(tiling, traits.threads)
        # For NCHW, `write` applies the epilogue, so one build serves all activations.
        build = activations.build_of(p.activation if p.channels_last else None)
        return launcher.launch(
            compiler.function(FACTORY, isa, p.dtype, form, build, traits.emulates_tiles),
            AmxArguments(layer, weights=weights, ones=ones, shifts=shifts, **sizes),
            p.groups * sizes["pixel_blocks"] * sizes["panel_blocks"],
            traits.threads,
        )


def _reads_pixels(tiling: Tiling) -> bool:
    p = tiling.p
    in_planes = not p.folded or p.group_in // p.folded.taps % tiling.form.depth == 0
    return p.reads_channels_last and not tiling.folded and in_planes


def _stager(tiling: Tiling, isa: str) -> int:
    p, form = tiling.p, tiling.form
    if _reads_pixels(tiling):
        # It is compiled even if it is not needed, since a smaller image would need it.
        constants = isa, p.dtype, form, p.prologue, p.is_plain
        routine = compiler.function(f"{STAGERS}:from_pixels", *constants)
        return 0 if tiling.in_place else routine
    layout = launcher.stages_pixels(p, planar=False), tiling.folded, p.is_plain
    return compiler.function(f"{STAGERS}:through_rows", isa, p.src_dtype, p.dtype, form, *layout)


@functools.lru_cache(64)
def _blocking(tiling: Tiling, threads: int) -> dict[str, Any]:
    """Return the arguments that do not depend on the weights, which equal layers share."""
    p, block = tiling.p, tiling.choose(threads)
    counts, (blocks, offsets, size) = blocking.counts(p, block, SIDE), tiling.patch(block)
    slots, sums = block.pixels + SIDE, (block.pixels + SQUARE) * SIDE
    return dict(
        blocks=blocks, offsets=offsets, steps=tiling.steps, chunk=tiling.chunk,
        counting=np.arange(TILE_ROWS, dtype=np.int64),
        pitch=p.src_pixel_stride * p.dtype.itemsize if tiling.in_place else TILE_ROW_BYTES,
        piece_pitch=blocks.pitch * TILE_ROW_BYTES,
        last_start=p.x.size - TILE_ROWS if tiling.in_place else blocks.pitch,
        panels=ceil_div(p.group_out, SIDE), block_panels=block.panels,
        pixel_blocks=counts.pixels, panel_blocks=counts.panels,
        weights_dominate=blocking.weights_dominate(p), slots=slots,
        **workspace_layout(
            tables=8 * slots, acc_buf=sums, window_sums=sums * p.quantised, patch=size // 4
        ),
    )  # fmt: skip


def _pack(tiling: Tiling, param: Param) -> tuple[np.ndarray, Any, Any]:
    """Return the weights. For uint8 that does not fit int8, add a panel of ones and shifts."""
    p, form = tiling.p, tiling.form
    if p.dtype == BFLOAT16:
        depth = tiling.by_step(1 + np.arange(p.depth).reshape(p.group_in, p.taps)) - 1
        rows = packing.panel_rows(p, SIDE).reshape(-1, 2, TILE_ROWS)
        layout = Layout(rows, depth.reshape(-1, TILE_ROWS, 2), BFLOAT16)
        return param._constant(CPU, "weight", layout, p), None, None

    def packed(filters: np.ndarray) -> np.ndarray:
        outer = len(filters), ceil_div(filters.shape[1], SIDE)
        result = tile_formats.empty_weights(outer, tiling.steps * form.depth, form)
        for panel in range(outer[1]):
            own = filters[:, panel * SIDE : (panel + 1) * SIDE]
            tile_formats.pack_panel(tiling.by_step(own), form, result[:, panel])
        return result

    weight = packing.rounded_weight(p, param)
    if not (p.quantised and (shifts := packing.shifts_into_int8(weight)).any()):
        return packed(weight), None, None
    ones = packed(np.ones_like(weight[:1, :1]))
    shifted = packed(weight - shifts[..., None, None])
    return shifted, ones, launcher.with_spare(shifts.ravel(), np.int32)


KERNELS = (AmxGemm(),)
