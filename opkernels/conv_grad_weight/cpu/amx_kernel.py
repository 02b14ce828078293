"""This kernel computes a weight gradient on the CPU's matrix unit, as an implicit GEMM over pixels.

Tiling: its tasks are those of kernel.py. The rows of the sums are output channels, and a step takes
32 pixels. A block's inputs and gradients are each staged and split into pieces once, and the
gradients are laid out with a row for each channel. A strip is 16 neighbouring elements of a window,
which span several taps if there are few channels. Two strips at a time are interleaved by pairs of
pixels into a panel, which stays in L1 while the micro-kernel runs down the output channels.

Contract: that of kernel.py, with float32 sums. Past a block's last pixel both operands are zero,
since 0 × Inf is NaN. Rows and columns of the sums that belong to no weight may hold anything.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.jit import inline, on_stack, outline, pointer_to
from opkernels._backends.cpu.shuffles import interleave, load_transposed
from opkernels._backends.cpu.simd import ZERO, load, load_part, splat, store, store_part, store_rows
from opkernels._backends.cpu.target import TILE_BYTES, TILE_ROWS
from opkernels._backends.cpu.tiles import claim_tiles, release_tiles
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE, Buffers
from opkernels._kernels.conv.cpu.patch import Region, find_region, stage_patch
from opkernels._kernels.conv.cpu.tile_formats import SIDE, Format
from opkernels._kernels.conv.cpu.tile_product import (
    Rows,
    clear_sums,
    microkernel_on_tiles,
    splitter,
    store_sums,
)
from opkernels.conv_grad_weight.cpu.abi import AmxArguments
from opkernels.conv_grad_weight.cpu.tasks import Task, find_task, list_pixels, stage_gradients

_SUMS, _TILE = SIDE * SIDE, TILE_BYTES // 2  # in elements


def gradient(form: Format, emulated: bool) -> Callable[..., None]:
    step, step_bytes, pieces = microkernel_on_tiles(form), form.step_bytes, form.pieces
    (stage_inputs, stage_rows), pack_panel = _stagers(pieces), _packer(pieces)

    def run_task(io: Buffers, a: AmxArguments, task: int, thread: int) -> None:
        own, workspace = find_task(a.tasks, task), io.workspace + thread * a.share
        patch, sums = pointer_to(np.uint16, workspace), workspace + a.sums_start
        rows = pointer_to(np.uint8, workspace + a.rows_start)
        panel = pointer_to(np.uint8, workspace + a.panel_start)
        offsets = pointer_to(np.int64, workspace + a.offsets_start)
        pitch, plane, square = 2 * a.row_pitch, 2 * a.rows_size, on_stack(np.float32, _SUMS)
        for i in range(0, own.outs * a.sums_pitch, LINE):
            store(sums + i, splat(ZERO, LINE))

        tiles = claim_tiles(emulated)
        for block in range(own.first_block, own.end_block):
            region = find_region(a.tasks.src, a.tasks.blocks, block)
            pixels = list_pixels(a.tasks, region, offsets)
            stage_rows(io, a, own, region, pixels, workspace)
            stage_inputs(io, a, own, region, workspace)
            for strip in range(0, a.strips, 2):
                pack_panel(a, patch, strip, offsets, pixels, pointer_to(np.uint16, panel))
                for out in range(0, own.outs, SIDE):
                    upper, count = rows + out * pitch, min(SIDE, own.outs - out)
                    lower, has_right = upper + TILE_ROWS * pitch, strip + 1 < a.strips
                    at = Rows(upper, lower, pitch, plane, count > TILE_ROWS, has_right)
                    clear_sums(tiles)
                    for i in range((pixels + SIDE - 1) // SIDE):
                        step(tiles, at, 2 * SIDE * i, panel + i * step_bytes, panel, 0)
                    store_sums(tiles, at, square)
                    _add(square, count, sums + (out * a.sums_pitch + strip * LINE), a.sums_pitch)
        release_tiles(tiles)
        _write(a, own, sums, io.dst + own.start)

    return run_task


def _stagers(pieces: int) -> tuple[Any, Any]:
    """Return the helpers that stage a block's inputs and its gradients, in a plane for each piece.

    With one piece, the `stage` routines write bfloat16. With more, they write float32 elsewhere.
    """
    is_split, in_pieces = pieces > 1, splitter(pieces)
    kind, itemsize = (np.float32, 4) if is_split else (np.uint16, 2)

    @inline
    def split(floats: Floats, count: int, dst: Floats, plane: int) -> None:
        for i in range(0, count if is_split else 0, SIDE):
            store_rows(pointer_to(np.uint16, dst) + i, plane, in_pieces(load(floats + i, SIDE)))

    @outline
    def stage_inputs(io: Buffers, a: AmxArguments, own: Task, at: Region, patch: Floats) -> None:
        t, staged = a.tasks, patch + a.floats_start if is_split else patch
        stage_patch(io, t.src, t.blocks, at, staged, itemsize, own.first_in, own.ins)
        split(staged, a.patch_size, patch, a.patch_size)

    @outline
    def stage_rows(
        io: Buffers, a: AmxArguments, own: Task, at: Region, pixels: int, workspace: Floats
    ) -> None:
        rows, depth = workspace + a.rows_start, (pixels + SIDE - 1) // SIDE * SIDE
        planes = workspace + a.pixels_start if a.pixel_pitch else rows
        staged = pointer_to(kind, workspace + a.floats_start if is_split else planes)
        pitch, step = (a.pixel_pitch, a.pixel_pitch) if a.pixel_pitch else (a.row_pitch, 1)
        stage_gradients(io, a.tasks, at, own.first_out, own.outs, staged, pitch, step)
        if a.pixel_pitch:
            for i in range(pixels * pitch, depth * pitch, SIDE):
                store(staged + i, splat(kind(0), SIDE))
        else:
            for out in range(own.outs):
                store(staged + (out * pitch + pixels), splat(kind(0), SIDE))
        size = (depth if a.pixel_pitch else own.outs) * pitch
        split(pointer_to(np.float32, staged), size, planes, a.rows_size)
        for piece in range(pieces if a.pixel_pitch else 0):
            src, dst = pointer_to(np.uint16, planes), pointer_to(np.uint16, rows)
            first = piece * a.rows_size
            _transpose(src + first, pitch, depth, own.outs, dst + first, a.row_pitch)

    return stage_inputs, stage_rows


@outline
def _transpose(src: Any, pitch: int, pixels: int, outs: int, dst: Any, row_pitch: int) -> None:
    for k in range(0, pixels, SIDE):
        for out in range(0, outs, SQUARE):
            lines = load_transposed(src + (k * pitch + out), pitch, SIDE, SQUARE)
            store_rows(dst + (out * row_pitch + k), row_pitch, lines)


def _packer(pieces: int) -> Any:
    """Return the helper that packs a strip and the next one as the micro-kernel's weights."""

    @inline
    def read(src: Any, offsets: Longs, k: int, pixels: int) -> Any:
        return load(src + offsets[k], LINE) if k < pixels else splat(np.uint16(0), LINE)

    @inline
    def pack_tile(src: Any, offsets: Longs, pixels: int, tile: Any) -> None:
        for k in range(0, SIDE, 2):
            pair = read(src, offsets, k, pixels), read(src, offsets, k + 1, pixels)
            store(tile + k * LINE, interleave(pair))

    @outline
    def pack_panel(
        a: AmxArguments, patch: Any, strip: int, offsets: Longs, pixels: int, panel: Any
    ) -> None:
        for k in range(0, pixels, SIDE):
            for piece in range(pieces):
                for side in range(min(2, a.strips - strip)):
                    src = patch + (piece * a.patch_size + a.windows[strip + side])
                    if k + SIDE <= pixels:  # A constant count leaves no comparisons in the tile.
                        pack_tile(src, offsets + k, SIDE, panel + side * _TILE)
                    else:
                        pack_tile(src, offsets + k, pixels - k, panel + side * _TILE)
                panel = panel + 2 * _TILE

    return pack_panel


@inline
def _add(square: Floats, count: int, sums: Floats, pitch: int) -> None:
    """Add a block's sums to the task's. One running sum in the tiles would be less accurate."""
    for i in range(count):
        store(sums + i * pitch, load(sums + i * pitch, SIDE) + load(square + i * SIDE, SIDE))


@outline
def _write(a: AmxArguments, own: Task, sums: Floats, dst: Floats) -> None:
    t = a.tasks
    for out in range(own.outs):
        row, weights = sums + out * a.sums_pitch, dst + out * t.out_step
        if t.in_step == 1:
            for tap in range(t.taps):
                for c in range(0, own.ins, LINE):
                    values = load_part(row + (a.columns[tap] + c), LINE, own.ins - c)
                    store_part(weights + (t.places[tap] + c), values, own.ins - c)
        else:
            for i in range(own.ins * t.taps):
                weights[t.places[i]] = row[a.columns[i]]
